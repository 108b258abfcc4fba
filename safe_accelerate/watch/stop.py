"""Ends this rank after a verdict. A launcher kills the other ranks when the first exits, so all go together."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from ..diagnosis.report import Report
from ..diagnosis.wording import printable
from ..errors import exit_code
from ..messages import contained, logger
from .activity import activity
from .job import Job

CALLBACK_SECONDS = 60.0
_UNWIND_SECONDS = 1.5  # for the script's own handlers, once a guard has raised
_NOTICE_SECONDS = 0.15  # for a guard to notice the verdict
_SILENT_PEER_SECONDS = 3.0
_POLL = 0.02


class Verdict(NamedTuple):
    report: Report
    ranks: int = 1  # that are able to stop
    savers: int = 0  # of them
    save_patience: float = 60.0  # how long a save may show no sign of work

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "Verdict":
        report, *rest = json.loads(text)
        return cls(Report(report), *rest)


def in_background(function: Callable[[], object]) -> Callable[[], bool]:
    """Returns a test of whether it is still running. Any of the user's locks, pipes or disks may be stuck."""
    thread = threading.Thread(target=function, name="safe_accelerate stop", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread once it is exiting
        function()
    return thread.is_alive


def run_briefly(function: Callable[[], object], seconds: float) -> None:
    is_running, deadline = in_background(function), time.monotonic() + seconds
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.002)


def start_callbacks(report: Report) -> Callable[[], bool]:
    def run_all() -> None:
        for callback in list(activity.callbacks):
            try:
                callback(report)
            except BaseException:
                logger.exception("safe_accelerate: an on_failure callback raised")

    is_running, deadline = in_background(run_all), time.monotonic() + CALLBACK_SECONDS
    return lambda: is_running() and time.monotonic() < deadline


def stay_while(job: Job | None, condition: Callable[[], bool]) -> None:
    """Keep the other ranks from going."""
    next_pulse = 0.0
    while condition():
        if job and (board := job.board) and time.monotonic() >= next_pulse:
            next_pulse = time.monotonic() + 0.5
            with job.tolerating_loss():
                board.add("pulse")
        time.sleep(_POLL)


def wait_for_the_others(job: Job | None, verdict: Verdict, meeting: str = "stopped") -> None:
    if not job or not (board := job.board):
        return
    with job.tolerating_loss():
        board.add(meeting)
        last, changed_at = None, 0.0
        while True:
            done, saved, _ = state = [int(value or 0) for value in board.get_many([meeting, "saved", "pulse"])]
            if state != last:
                last, changed_at = state, time.monotonic()
            # A save that holds the GIL sends no pulse.
            patience = verdict.save_patience if saved < verdict.savers else _SILENT_PEER_SECONDS
            if done >= verdict.ranks or time.monotonic() - changed_at > patience:
                return
            time.sleep(max(_POLL, job.world_size / 4000))


def stop(job: Job | None, verdict: Verdict, is_saving: Callable[[], bool], was_saver: bool) -> NoReturn:
    activity.verdict = verdict.report
    activity.verdict_given.set()
    with contained("the stop"):
        tell_launcher(verdict.report)
        callbacks_run, began = start_callbacks(verdict.report), time.monotonic()

        def is_unwinding() -> bool:
            grace = _UNWIND_SECONDS if activity.verdict_raised else _NOTICE_SECONDS
            return not activity.exiting and time.monotonic() - began < grace

        stay_while(job, lambda: is_saving() or callbacks_run() or is_unwinding())
        if was_saver and job and (board := job.board):
            with job.tolerating_loss():
                board.add("saved")
        wait_for_the_others(job, verdict)
    end_process(verdict.report)


def end_process(report: Report) -> NoReturn:
    """Raising is not exiting: a pending collective blocks teardown, and retry loops swallow RuntimeError."""
    try:
        run_briefly(_flush, 1.0)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(child.pid) == os.getsid(0):  # one that was detached is meant to outlive the rank
                    child.terminate()
    finally:
        os._exit(exit_code(report))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def tell_launcher(report: Report) -> None:
    """torchrun takes the earliest error, in whole seconds, as the root cause; so this is dated a second back."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        lines = [f"{report.kind}: {report.summary}", *report.advice.split("\n"), *filter(None, [report.get("path")])]
        text = "\n".join(map(printable, lines))
        error = {
            "message": {"message": text, "extraInfo": {"py_callstack": text, "timestamp": str(int(time.time()) - 1)}}
        }
        with contextlib.suppress(OSError):
            Path(f"{path}.part").write_text(json.dumps(error))
            os.replace(f"{path}.part", path)
