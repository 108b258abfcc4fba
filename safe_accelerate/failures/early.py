"""Reports an uncaught error from before the process has become a rank, such as a failed download or import.

It is on only if somebody is to hear of a failure: through a command in the settings, or through `supervise`. It does
not import torch.
"""

import atexit
import functools
import logging
import os
import re
import socket
import sys
import traceback
from dataclasses import dataclass
from typing import Any

import wrapt

from .. import settings
from ..errors import EXIT_WORTH_A_RETRY, SafeAccelerateError
from ..log import contained
from ..report import causes
from ..report.causes import Cause
from ..report.schema import Report, Row
from ..report.text import shorten
from ..runtime import state, user_code
from ..runtime.records import launch_from_environment
from ..runtime.user_code import Line
from ..shutdown import reporting
from ..system import interpreter, supervisor_link
from . import pending_command

LAUNCHERS_ERRORS = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError", "SignalException")
_OF_A_RENDEZVOUS = re.compile(r"\b(Rendezvous\w*Error|Dist(Network|Store)Error)\b")


@dataclass
class Handled:
    """Whether this process has become a rank, so that `errors.py` sees to its error."""

    is_so: bool = False
    is_watched: bool = False


def watch() -> None:
    """Has the process's uncaught error looked at as it exits. Calling it again does nothing."""
    if not state.current[Handled].is_watched:
        state.current[Handled].is_watched = True
        atexit.register(_at_exit)
    if supervisor_link.is_supervised():
        _watch_arguments()


def _at_exit() -> None:
    error = getattr(sys, "last_value", None)
    is_left_to_others = state.current[Handled].is_so or isinstance(error, SafeAccelerateError)
    if isinstance(error, Exception) and not is_left_to_others and not interpreter.is_interactive():
        with contained("the report of an early error"):
            _report(error)


def _report(error: Exception) -> None:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    stack = [Line(code.co_filename, line, code.co_name) for code, line in reversed(frames)]
    is_in_a_launcher = any("accelerate/commands/" in each.file for each in stack)
    if type(error).__name__ in LAUNCHERS_ERRORS or (is_in_a_launcher and hasattr(error, "returncode")):
        return  # Its ranks report for themselves.
    described = traceback.TracebackException(type(error), error, None)
    described.__notes__ = None
    text = shorten(list(described.format_exception_only())[-1].strip().partition("\n")[0], 200)
    cause = causes.of_error(text)
    code = getattr(error, "returncode", None)  # of a program that this one has run
    was_child_ended = isinstance(code, int) and (code < 0 or code == EXIT_WORTH_A_RETRY)
    is_retryable = cause.retryable or was_child_ended or bool(_OF_A_RENDEZVOUS.search(text))
    report = _report_of(cause._replace(retryable=is_retryable), stack)
    # A program that the job runs may fail without ending it, so a supervisor first sees whether the command fails.
    if not supervisor_link.send("early error", report=report) and settings.current.commands:
        _announce_and_alert(report)


def _report_of(cause: Cause, stack: list[Line]) -> Report:
    rank = int(given) if (given := os.environ.get("RANK", "")).isdecimal() else 0
    row = Row(rank, cause.state, user_code.place(stack), socket.gethostname(), pid=os.getpid())
    summary = causes.summary([row], cause._replace(what=f"{cause.what} before Accelerator()"))
    return Report.of(cause.kind, summary, cause.advice, [row], [rank], cause.retryable)


def _announce_and_alert(report: Report) -> None:
    """Announces the report once for all ranks. The others stay until the command has run, or the launcher would end."""
    launch = launch_from_environment() if "RANK" in os.environ else os.urandom(6).hex()
    with pending_command.marked(launch):
        reporting.announce_unless_saved(report, launch, logging.ERROR)
        if reporting.has_command_for(report):
            reporting.run_command(report)
    pending_command.wait(launch)


def _wrong_arguments(original: Any, _parser: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `ArgumentParser.error`, which exits without an exception. A retry cannot mend the command line."""
    with contained("the report of wrong arguments"):
        advice, detail = "The program has printed its usage in the job's log.", shorten(str(args[:1] and args[0]), 200)
        frames = interpreter.outwards(sys._getframe(1))
        stack = [Line(each.f_code.co_filename, each.f_lineno, each.f_code.co_name) for each in frames]
        cause = Cause("refused its arguments", "exited with 2", advice, False, detail)
        supervisor_link.send("early error", report=_report_of(cause, stack))
    return original(*args, **kwargs)


@functools.cache
def _watch_arguments() -> None:
    import argparse

    wrapt.wrap_function_wrapper(argparse.ArgumentParser, "error", _wrong_arguments)
