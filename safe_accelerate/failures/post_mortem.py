"""Runs in the monitor's process after its rank has died or received a signal. Finds the cause, and reports it."""

import contextlib
import json
import os
import re
import select
import signal
import sys
import time
from pathlib import Path
from typing import Any

from .. import settings
from ..report import causes
from ..report.causes import Cause
from ..report.schema import Report, Row
from ..runtime import user_code
from ..runtime.records import RNG_BYTES, STEP_BYTES, Exit, Membership, RescueCandidate
from ..runtime.user_code import Folders, Line
from ..shutdown import reporting, rescues
from ..shutdown.failure import Failure
from ..system import processes, signals
from ..system.clock import wait_until
from ..system.memory_file import MemoryFile
from . import exits, growth, pending_command
from .exits import Peers

_CRASH = re.compile(r"Fatal Python error: (.*)")
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
}
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
# This heads the stack of a Python thread that has crashed. From Python 3.14 every crash has another section,
# "Current thread's C stack trace", whichever thread it was.
_CRASHED_THREAD = "Current thread 0x"
_IN_A_COLLECTIVE = re.compile(r"torch/(distributed/|nn/parallel/|autograd/)")
_TOLD_TO_END = ("SIGTERM", "SIGHUP", "SIGINT")
_HOLD_SECONDS = 1.0


def main(descriptors: str, first_line: str, stat: str) -> None:
    """Works out how the rank ended, reports that if it is a failure, and waits for the alerts.

    The shell in `monitor.py` starts this, with its end of the socket as stdin. `descriptors` lists the rank's state
    file, its step file and, if available, a pidfd. `first_line` is the first line that the rank wrote to the socket,
    and is empty after a kill. `stat` is the rank's line from /proc, and is empty if the rank had been reaped.
    """
    signals.stop_ignoring()  # The ON_FAILURE command would inherit the signals that the shell ignores.
    state_file, step_file, *pidfd = map(int, descriptors.split())
    if not (text := MemoryFile.read(state_file)) or (known := json.loads(text))["is_reported"]:
        return _end_if_held(state_file)
    os.environ.update(known["env"])
    settings.current = settings.Settings(
        report_dir=Path(known["report_dir"]), on_failure=known["on_failure"], on_report=known["on_report"]
    )
    row, member = Row.decode(known["row"]), Membership(*known["member"])
    if (step := int.from_bytes(os.pread(step_file, STEP_BYTES, 0), sys.byteorder)) != row.step:
        row = row._replace(step=step, place=None, phase="")  # The sampled line is from an earlier step.
    if not first_line and not processes.is_exiting(stat):
        return None  # The rank is alive: it has called exec, or closed all its descriptors.
    log = first_line + "\n" + _read_for(0.05)
    status = processes.exit_status(stat, *pidfd)
    with contextlib.closing(Peers(member)) as peers:
        if known["is_rescue_on"]:  # with its RNG states, another rank's checkpoint resumes exactly
            offer = RescueCandidate("is gone", rng=rescues.encode(os.pread(step_file, RNG_BYTES, STEP_BYTES)))
            peers.ask(lambda store: rescues.make_offer(store, member.rank, offer))
        with contextlib.ExitStack() as until_alerted:
            own = _describe(row, known, log, status)
            if reported := _fail_or_publish(peers, own, known["hang"], until_alerted):
                _alert(peers, reported.report, known["is_rescue_on"])
        if reported:
            peers.wait_for_alerts(reported.request)
    return _end_if_held(state_file)


def _alert(peers: Peers, report: Report, is_rescue_on: bool) -> None:
    """Waits for the rescue, if there is one, and then runs the ON_FAILURE command."""
    if is_rescue_on and peers.member.world_size == 1:
        rescues.add_to(report, rescues.nothing_saved("the job's only rank is gone"), is_said=True)
    elif is_rescue_on and (outcome := rescues.wait_for_outcome(peers.store)):
        rescues.add_to(report, outcome)
    if reporting.has_command_for(report):
        reporting.run_command(report)


def _fail_or_publish(peers: Peers, own: Exit, hang: Any, until_alerted: contextlib.ExitStack) -> Failure | None:
    """Reports the job's failure if this rank's exit is one and no other process has claimed it.

    Otherwise it publishes the exit for the reporting process, and returns None. `hang` is the report to give if the job
    had stalled and was then ended from outside.
    """

    def make_report() -> Report:
        until_alerted.enter_context(pending_command.marked(peers.member.launch))
        if own.cause:
            return peers.explain_exit(own)
        peers.publish(own)
        return Report(hang, summary=f"{hang['summary']}, and then the job was ended from outside")

    if (own.cause or (hang and own.was_terminated)) and (reported := peers.fail(make_report)):
        return reported
    # The monitor of a rank that has failed starts at about the same time as this one.
    wait_until(lambda: peers.publish(own), exits.COLLECT_SECONDS * (peers.member.world_size > 1))
    return None


def _read_for(seconds: float) -> str:
    """Reads the socket until it closes or is silent for `seconds`. A rank that holds its SIGTERM keeps it open."""
    data = b""
    with contextlib.suppress(OSError):
        while select.select([0], [], [], seconds)[0] and (more := os.read(0, 65536)):
            data += more
    return data.decode(errors="replace")


def _describe(row: Row, known: dict[str, Any], log: str, status: int | None) -> Exit:
    folders, stack = Folders(*known["folders"]), _stack_in(log)
    cause = _cause(known, log, status, stack)
    is_told = cause is None and not log.startswith("exit ")
    place, state = (
        user_code.place(stack, folders),
        cause.state if cause else "ended from outside" if is_told else "has left",
    )
    row = row._replace(state=state if place or not row.place else f"{state}; last seen at", place=place or row.place)
    return Exit(row, cause, user_code.format_stack(stack, folders=folders), time.time(), bool(place), False, is_told)


def _cause(known: dict[str, Any], log: str, status: int | None, stack: list[Line]) -> Cause | None:
    """Returns why the rank failed. Returns None if it was told to end, exited normally, or may have done either."""
    if abrupt := re.match(r"exit (-?\d+)", log):
        return causes.of_exit_code(int(abrupt[1])) if int(abrupt[1]) and not known["signal"] else None
    if crash := _CRASH.match(log):
        name: str | None = _SIGNALS.get(crash[1], "SIGFPE")
    elif log.strip() or known["signal"] or (status is None and not known["is_sigterm_logged"]):
        return None
    elif status is not None and not os.WIFSIGNALED(status):
        return causes.of_exit_code(os.WEXITSTATUS(status)) if status else None
    else:
        name = None if status is None else signals.name_of(os.WTERMSIG(status))
    # gloo checks sizes on a thread of its own, where an exception aborts the process.
    if name == "SIGABRT" and _CRASHED_THREAD not in log:
        if known["backends"] == ["gloo"] and any(_IN_A_COLLECTIVE.search(line.file) for line in stack):
            return causes.UNLIKE_SIZES
        if "nccl" in known["backends"]:
            return causes.ABORTED_ON_NCCL
    if name in _TOLD_TO_END:
        return None
    samples = {unit: [growth.Sample(*it) for it in each] for unit, each in known.get("memory", {}).items()}
    grown = growth.find(samples, growth.HOST)
    return causes.of_signal(name, processes.oom_kills() != known["oom_kills"], str(grown or ""))


def _stack_in(log: str) -> list[Line]:
    """Returns the crashed thread's stack from faulthandler's output, or else the main thread's, which comes last."""
    threads = re.split(rf"\n\n(?=Thread |{_CRASHED_THREAD})", log.partition("\nExtension modules")[0])
    chosen = next((each for each in threads if each.startswith(_CRASHED_THREAD) and _CRASH.match(log)), threads[-1])
    unescaped = chosen.encode("ascii", "backslashreplace").decode("unicode_escape", "replace")
    return [Line(file, int(number), function) for file, number, function in _FRAME.findall(unescaped)]


def _end_if_held(state_file: int) -> None:
    """Sends a second SIGTERM to a rank that is holding the first and does not end by itself.

    The rank normally sends that signal itself, but cannot while a native call holds its GIL.
    """

    def known() -> Any:
        return json.loads(MemoryFile.read(state_file) or "null")

    def has_ended() -> bool:
        return bool(select.select([0], [], [], 0)[0]) and not _read_for(0)

    if not (now := known()) or not now["holds_sigterm"] or wait_until(has_ended, _HOLD_SECONDS):
        return
    if not wait_until(has_ended, (settings.CALLBACK_SECONDS + 5) * known()["is_holding"]):
        with contextlib.suppress(ProcessLookupError):
            os.kill(Row.decode(now["row"]).pid or os.getpid(), signal.SIGTERM)
