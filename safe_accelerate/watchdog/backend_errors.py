"""Has the watchdog diagnose an error that the backend raised first, so that the user still gets our report."""

import dis
import threading
import time
import traceback
from contextlib import nullcontext
from dataclasses import replace

from .. import settings
from ..compat import c10d, flight_recorder, frames
from ..errors import SafeAccelerateError
from ..report.text import shorten
from ..runtime import stacks, state, user_code
from ..runtime.groups import Channel, RefusedCall
from ..runtime.job import Job
from ..runtime.records import Wait
from ..runtime.stacks import ThreadSample
from ..shutdown import alerts, policy, sequence, stop
from ..shutdown.sequence import Phase
from ..store import keys
from ..system import signals, sigterm
from . import watchdog_thread

_DIAGNOSIS_SECONDS = 8.0
_STORE_READ_SECONDS = 0.5  # for the watchdog to read whether a stop was requested
_STOP_BEGIN_SECONDS = 2.0  # for it to begin that stop on this rank


def raise_if_peer_lost(error: BaseException) -> None:
    """Replaces a backend error that means a lost peer with our own error, if the watchdog then stops the job.

    Guards call this on the script's thread. It blocks for up to 8 s for the diagnosis, and then for the callbacks. If
    it returns, the caller raises the original error.
    """
    if wait := _failed_wait(error):
        _await_diagnosis(wait)
        policy.raise_stop_error(error)


def note_lost_peer(error: BaseException) -> None:
    """Records a lost peer without waiting for a diagnosis, since the script may recover. Raises during a stop.

    The error is diagnosed later if the rank leaves the job without having run another collective.
    """
    if (job := state.current.job) and (wait := _failed_wait(error)):
        _wait_for_a_requested_stop(job)
        policy.raise_stop_error(error)
        job.uncaught_failure = wait, job.groups.total_count()


def _wait_for_a_requested_stop(job: Job) -> None:
    """Waits until this rank has begun the job's stop, if one was requested.

    A peer that has heard of the stop first closes its connections, and that is then the cause of this rank's error.
    """
    requests: list[object] = []

    def look() -> None:
        with job.tolerating_loss():
            requests.append(job.store and job.store.get(keys.STOP_REQUEST))

    if state.current.stop.report is None:
        watchdog_thread.current().submit(look, wait=_STORE_READ_SECONDS)  # The store may not answer.
        if any(requests):
            sequence.current().wait_for(Phase.REPORTED, _STOP_BEGIN_SECONDS)


def diagnose_before_leaving(job: Job, error: BaseException | None) -> None:
    """Waits for a diagnosis if the rank is leaving because of a lost peer, seen in `error` or recorded earlier."""
    wait, operations = job.uncaught_failure or (None, 0)
    if wait := (error and _failed_wait(error)) or (wait if operations == job.groups.total_count() else None):
        _await_diagnosis(wait)


def note_refused_call(error: BaseException) -> None:
    """Records a call that the backend has refused after the recorder had listed and numbered it."""
    if (job := state.current.job) is None or is_lost_contact(error):
        return
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    if (call := frames.operation_in(innermost)) and call.group and call.op != "new_group":
        for channel in job.groups.of(call.group):
            if flight_recorder.lists_calls_first(channel.recorder):
                channel.refused_calls.append(RefusedCall(threading.get_ident(), call.op, time.time_ns()))
                channel.stop_numbering("the backend has refused a collective")


def is_lost_contact(error: BaseException) -> bool:
    """Returns whether the error is the backend's, and means that a peer or the store is unreachable.

    An error from a Python `raise` statement or a signal handler never counts, whatever its text.
    """
    if not isinstance(error, RuntimeError) or isinstance(error, SafeAccelerateError) or not (at := error.__traceback__):
        return False
    while at.tb_next:
        at = at.tb_next
    code = at.tb_frame.f_code
    if dis.opname[code.co_code[at.tb_lasti]] == "RAISE_VARARGS" or signals.is_from_a_handler(error):
        return False
    # A collective may fail in the script's own frame. A store error there comes from the script's own use of a store.
    is_in_torch = user_code.owner(code.co_filename) == user_code.FRAMEWORK
    return bool(c10d.LOST_CONTACT.search(str(error)) or (is_in_torch and c10d.STORE_FAILED.search(str(error))))


def _failed_wait(error: BaseException) -> Wait | None:
    """Returns the wait that the error has ended, or None if no peer was lost or the script set that timeout itself."""
    if (job := state.current.job) is None or not is_lost_contact(error) or "hangs" in settings.current.disable:
        return None
    if (wait := _wait_behind(job, error)) is None or wait.has_user_timeout:
        return None
    return stacks.locate(replace(wait, error=shorten(str(error).partition("\n")[0], 400)), stacks.lines_of_error(error))


def _wait_behind(job: Job, error: BaseException) -> Wait | None:
    if declared := state.current.declared_waits.get(threading.get_ident()):
        return declared
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if (sample := ThreadSample(frame)).op:
            return sample.wait(job.groups, job.rank)
    channel = job.groups.for_device("cpu" if "gloo" in str(error) else "cuda")
    if channel and any(each.has_user_timeout for each in job.groups.channels.values()):
        channel = _last_used(job, channel)
    return channel.wait(channel.number(), "a collective") if channel else None


def _last_used(job: Job, default: Channel) -> Channel | None:
    """Returns the most recently used channel of the same kind as `default`.

    Returns None if that is unknown, since the error may then be a timeout that the script means to catch.
    """
    may_dump = default.recorded and not state.current.is_capturing
    entries = flight_recorder.entries(default.recorder)[0] if default.recorder and may_dump else {}
    group = max(entries, key=lambda name: entries[name][-1].id, default=None)
    return job.groups.channels.get(f"{group}/{default.kind}")


def _await_diagnosis(wait: Wait) -> None:
    """Hands the failed wait to the watchdog, and blocks with signals deferred until the verdict and the callbacks."""
    rank, thread = state.current, watchdog_thread.current()
    if rank.stop.report is not None or not thread.is_working:
        return
    # When a rank crashes, its launcher ends the others within a tenth of a second. The diagnosis needs longer.
    is_ending = sigterm.has_come_while_held()  # A second SIGTERM will come once the callbacks are done.
    with signals.deferred(), nullcontext() if is_ending else sigterm.deferred(drops_it=stop.make_final):
        rank.failed_wait = wait
        thread.wake()
        sequence.current().wait_for(Phase.REPORTED, _DIAGNOSIS_SECONDS if policy.may_act() else 1.0)
        alerts.wait_for_callbacks()
        rank.failed_wait = None
        if rank.job:
            rank.job.uncaught_failure = None
