"""Reports an uncaught error from before the process has become a rank, such as a failed download or import.

It is active only if ON_FAILURE or ON_REPORT is set, or under `supervise`. It does not import torch.
"""

import atexit
import functools
import logging
import os
import re
import socket
import sys
import traceback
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


@functools.cache
def _register() -> None:
    atexit.register(_at_exit)


def watch() -> None:
    """Registers an exit handler that reports an uncaught error. Calling it again does nothing.

    Under `supervise`, it also wraps `ArgumentParser.error` to report a wrong command line.
    """
    _register()
    if supervisor_link.is_supervised():
        _watch_arguments()


def _at_exit() -> None:
    error = getattr(sys, "last_value", None)
    is_left_to_others = state.current.has_been_a_rank or isinstance(error, SafeAccelerateError)
    if isinstance(error, Exception) and not is_left_to_others and not interpreter.is_interactive():
        with contained("the report of an early error"):
            _report(error)


def _report(error: Exception) -> None:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    stack = [Line(code.co_filename, line, code.co_name) for code, line in reversed(frames)]
    is_in_a_launcher = any("accelerate/commands/" in each.file for each in stack)
    if type(error).__name__ in LAUNCHERS_ERRORS or (is_in_a_launcher and hasattr(error, "returncode")):
        return  # This process is a launcher, and its ranks report their own errors.
    described = traceback.TracebackException(type(error), error, None)
    described.__notes__ = None
    text = shorten(list(described.format_exception_only())[-1].strip().partition("\n")[0], 200)
    cause = causes.of_error(text)
    code = getattr(error, "returncode", None)  # the exit code of a failed subprocess
    was_child_ended = isinstance(code, int) and (code < 0 or code == EXIT_WORTH_A_RETRY)
    is_retryable = cause.retryable or was_child_ended or bool(_OF_A_RENDEZVOUS.search(text))
    report = _report_of(cause._replace(retryable=is_retryable), stack)
    # A helper program may fail without ending the job, so a supervisor announces this only if the command fails.
    if not supervisor_link.send("early error", report=report) and settings.current.commands:
        _announce_and_alert(report)


def _report_of(cause: Cause, stack: list[Line]) -> Report:
    rank = int(given) if (given := os.environ.get("RANK", "")).isdecimal() else 0
    row = Row(rank, cause.state, user_code.place(stack), socket.gethostname(), pid=os.getpid())
    summary = causes.summary([row], cause._replace(what=f"{cause.what} before Accelerator()"))
    return Report.of(cause.kind, summary, cause.advice, [row], [rank], cause.retryable)


def _announce_and_alert(report: Report) -> None:
    """Announces the report once for all ranks, and runs the alert command.

    Other ranks on this host wait here for up to a minute while the command runs. If they exited, the launcher would
    kill the rank that runs it.
    """
    launch = launch_from_environment() if "RANK" in os.environ else os.urandom(6).hex()
    with pending_command.marked(launch):
        reporting.announce_unless_saved(report, launch, logging.ERROR)
        if reporting.has_command_for(report):
            reporting.run_command(report)
    pending_command.wait(launch)


def _wrong_arguments(original: Any, _parser: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `ArgumentParser.error`, whose SystemExit `_at_exit` does not see. A retry cannot fix the command line."""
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
