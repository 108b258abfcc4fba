"""When the backend raises first, the user still gets our report."""

import contextlib
import dis
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import settings, signals
from ..diagnosis.snapshot import Wait
from ..diagnosis.wording import shorten
from ..errors import SafeAccelerateError
from . import recorder, stacks, threads, waits
from .activity import CLOSED_BY_US, activity
from .channel import Channel, FailedCall
from .job import Job

_DIAGNOSIS_SECONDS = 6.0
_BACKEND_LOST_CONTACT = re.compile(
    rf"gloo/transport/.*(closed|reset|broken pipe|timed out|timeout|read error|socket)|{CLOSED_BY_US}"
    r"|nccl(Remote|System)Error|NCCL communicator was aborted|Watchdog caught collective operation timeout",
    re.IGNORECASE,
)
_STORE_TIMED_OUT = re.compile(
    r"wait timeout after|Socket Timeout|Timed out after \d+ seconds waiting for clients|client socket has timed out",
    re.IGNORECASE,
)


def is_lost_contact(error: BaseException | None) -> bool:
    """Where it was raised says whose error it is. Only then does the text say what kind."""
    if not isinstance(error, RuntimeError) or isinstance(error, SafeAccelerateError) or not (at := error.__traceback__):
        return False
    while at.tb_next:
        at = at.tb_next
    code = at.tb_frame.f_code
    if dis.opname[code.co_code[at.tb_lasti]] == "RAISE_VARARGS" or signals.is_from_a_handler(error):
        return False
    # The script's own code may wait for a collective, but a store that it calls is its own affair.
    is_in_torch = stacks.owner(code.co_filename) == stacks.FRAMEWORK
    return bool(_BACKEND_LOST_CONTACT.search(str(error)) or (is_in_torch and _STORE_TIMED_OUT.search(str(error))))


def failed_wait(error: BaseException | None) -> Wait | None:
    """What this thread was waiting in, if the error is a loss of contact with other ranks and not the script's own."""
    job = activity.job
    if job is None or error is None or not is_lost_contact(error):
        return None
    if "hangs" in settings.current.disable or (wait := _wait_behind(job, error)) is None or wait.scripts_own:
        return None
    return waits.locate(replace(wait, error=shorten(str(error).partition("\n")[0], 400)), stacks.lines_of_error(error))


def note_refused_call(error: BaseException | None) -> None:
    """The backend may have refused a call that the recorder had already listed and numbered."""
    if (job := activity.job) is None or error is None or is_lost_contact(error):
        return
    sightings = [threads.sight(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if sightings and (seen := sightings[-1]).op and seen.arguments["group"]:
        for channel in job.groups.of(seen.arguments["group"]):
            if recorder.lists_calls_first(channel.recorder):
                channel.failed_calls.append(FailedCall(threading.get_ident(), seen.op, time.time_ns()))
                channel.stop_numbering("the backend has refused a collective")


def await_diagnosis(wait: Wait, wake_watchdog: Callable[[], None]) -> None:
    with signals.deferred(), _sigterm_deferred():
        activity.failure = wait
        wake_watchdog()
        activity.verdict_given.wait(1.0 if settings.current.observe else _DIAGNOSIS_SECONDS)
        activity.wait_for_callbacks()
        activity.failure = activity.unguarded_failure = None


def _wait_behind(job: Job, error: BaseException) -> Wait | None:
    if declared := activity.declared.get(threading.get_ident()):
        return declared
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if (seen := threads.sight(frame)).op:
            return waits.wait_in_sight(seen, job.groups, job.rank)
    channel = job.groups.for_device("cpu" if "gloo" in str(error) else "cuda")
    if channel and any(each.scripts_own for each in job.groups.channels.values()):
        channel = _last_used(job, channel)
    return waits.wait_on(channel, channel.number(), "a collective") if channel else None


def _last_used(job: Job, default: Channel) -> Channel | None:
    """Of the channels of its kind. None if that cannot be told, since the error may then be the script's to catch."""
    entries = recorder.entries(default.recorder)[0] if default.recorder and default.recorded else {}
    group = max(entries, key=lambda name: entries[name][-1]["record_id"], default=None)
    return job.groups.channels.get(f"{group}/{default.kind}")


@contextlib.contextmanager
def _sigterm_deferred() -> Iterator[None]:
    """When a rank crashes, its launcher ends the others within a tenth of a second."""
    if threading.get_ident() != threading.main_thread().ident or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    try:
        yield
    finally:
        activity.stopping |= bool(received and activity.verdict)  # without us it would be dead by now
        if not activity.stopping:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if received:
                signal.raise_signal(signal.SIGTERM)
