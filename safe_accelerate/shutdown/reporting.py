"""Saves and prints reports, and runs the ON_FAILURE and ON_REPORT commands. It does not import torch."""

import atexit
import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from .. import settings
from ..log import say
from ..report import files
from ..report.schema import Report
from ..report.text import printable, shorten
from ..runtime import state
from ..runtime.records import Exit
from ..store import once
from ..system import background, signals, supervisor_link
from ..system.atomic import write_atomically

PRINT_SECONDS = 10.0  # a disk or a pipe may block
_FOR_THE_SUPERVISOR = ("kind", "summary", "advice", "retryable", "step", "time", "launch", "interrupted")


@dataclass
class _Announced:
    """The reports that this process has saved, and whose command it has yet to run."""

    reports: set[str] = field(default_factory=set)
    given_to_on_report: set[str] = field(default_factory=set)


def announce(report: Report, level: int = logging.WARNING) -> None:
    """Saves the report, then prints it. A level of ERROR or above marks the report as fatal. May block on the disk."""
    report["fatal"] = level >= logging.ERROR
    try:
        files.save(report, settings.current.report_dir)
        ending = f"Full report: {files.short_path(report['path'])}"
    except OSError as error:
        signals.reraise_from_handler(error)
        ending = f"The report could not be saved: {error}"
    state.current[_Announced].reports.add(report.id)
    say(f"{report}\n{ending}", level, on_a_new_line=True)
    if report["fatal"]:
        tell_supervisor(report)
    else:
        start_on_report(report)


def tell_supervisor(report: Report) -> None:
    """Passes the verdict on a failure to this host's `supervise` command, if there is one."""
    if supervisor_link.is_supervised():
        brief = {name: report[name] for name in _FOR_THE_SUPERVISOR if name in report}
        brief["rescue"] = {"step": report.rescued_step}
        supervisor_link.send("report", report=brief | {"suspects": [], "ranks": [], "fatal": True})


def start_on_report(report: Report) -> None:
    """Runs ON_REPORT for a report that the job goes on after. It does not wait, but the process does as it exits."""
    if command := settings.current.on_report:
        state.current[_Announced].given_to_on_report.add(report.id)
        wait = _start_command("ON_REPORT", command, report)
        task = background.Task(wait)
        if state.current.is_exiting:
            task.wait(settings.CALLBACK_SECONDS)
        else:
            atexit.register(task.wait, settings.CALLBACK_SECONDS)


def announce_unless_saved(report: Report, launch: str, level: int) -> None:
    """Announces the report, unless the report folder already has one for `launch`.

    In that case `report` is overwritten with the saved one. This lets ranks without a store print a report only once.
    """
    report["launch"] = launch
    with files.saved_already(settings.current.report_dir, launch) as saved:
        if saved:
            report.clear()
            report.update(saved)
        else:
            announce(report, level)


def send_to_collector(launch: str, ending: Exit) -> bool:
    """Sends a rank's exit to the process on this host that reports the failure. Returns False if there is none."""
    with signals.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        return bool(sender.sendto(json.dumps(ending).encode(), socket.MSG_DONTWAIT, once.address_on_host(launch)))
    return False


def has_command_for(report: Report) -> bool:
    """Returns whether this process should run ON_FAILURE for the report.

    It returns True at most once, and only in the process that announced the report.
    """
    is_ours = report.id in (announced := state.current[_Announced].reports)
    announced.discard(report.id)
    return is_ours and bool(settings.current.commands)


def run_command(report: Report) -> None:
    """Runs ON_FAILURE and ON_REPORT for a failure, at the same time, and waits for them."""
    commands = settings.current.commands
    if report.id in state.current[_Announced].given_to_on_report:
        commands = {name: text for name, text in commands.items() if text != settings.current.on_report}
    for wait in [_start_command(name, command, report) for name, command in commands.items()]:
        wait()


def _start_command(name: str, text: str, report: Report) -> Callable[[], None]:
    """Starts a command with the report as JSON on its stdin, and returns a function that waits for it.

    That function logs a failure of the command. Shortly before CALLBACK_SECONDS have passed, it kills the command's
    whole process group.
    """
    command, deadline = ["/bin/sh", "-c", text], time.monotonic() + settings.CALLBACK_SECONDS - 1

    def complain(problem: str) -> None:  # Only the first word is printed, since the command may contain a secret.
        say(f"the {name} command {shorten(text.split()[0], 60)} {problem}", logging.ERROR)

    def wait() -> None:
        try:
            if code := child.wait(max(deadline - time.monotonic(), 0)):
                complain(f"exited with {code}")
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            complain(f"did not end within {settings.CALLBACK_SECONDS:g} s, and was killed")

    with contextlib.suppress(psutil.Error):
        if any(parent.cmdline() == command for parent in psutil.Process().parents()):
            return lambda: None  # This process was started by the command, which would otherwise recurse forever.
    try:
        # Writing to a pipe could block. /dev/shm is preferred because a full disk may be the cause of the failure.
        with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
            file.write(json.dumps(report).encode() + b"\n")
            file.seek(0)
            env = {name: value for name, value in os.environ.items() if name != supervisor_link.VARIABLE}
            child = subprocess.Popen(command, stdin=file, start_new_session=True, env=env)
    except OSError as error:
        complain(f"could not be started ({error})")
        return lambda: None
    return wait


def tell_launcher(report: Report, is_cause: bool = True) -> None:
    """Writes the report to torchrun's error file, unless that file exists.

    torchrun names the rank with the earliest timestamp, in whole seconds, as the root cause. So the timestamp is moved
    back if `is_cause`, and forward otherwise.
    """
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        lines = [f"{report.kind}: {report.summary}", *report.advice.split("\n"), *filter(None, [report.get("path")])]
        text = "\n".join(map(printable, lines))
        details = {"py_callstack": text, "timestamp": str(int(time.time()) + (-1 if is_cause else 2))}
        with contextlib.suppress(OSError):
            message = json.dumps({"message": {"message": text, "extraInfo": details}})
            write_atomically(Path(path), message, overwrite=False)  # torch's `record` may have written the traceback
