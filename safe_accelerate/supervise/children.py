"""Starts the job's command, and finds, signals and reaps its descendants, including those that detach."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence

import psutil

from ..system import processes

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # options of prctl


def adopt_orphans() -> None:
    """Makes this process a child subreaper, so that it becomes the parent of any descendant whose own parent exits."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def start(command: Sequence[str], env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """Starts the command in a new session, so that terminal signals reach it only when the supervisor forwards them.

    The command gets SIGTERM if the supervisor is killed. Raises OSError if the command cannot be run.
    """
    libc = ctypes.CDLL(None)

    def in_child() -> None:
        libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM, 0, 0, 0)

    return subprocess.Popen(command, env=env, start_new_session=True, preexec_fn=in_child, close_fds=False)


def reap() -> dict[int, int]:
    """Collects the children that have ended, and returns their exit codes by pid. A signal gives a negative code."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    return ended


def descendants(leaving_out: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
    """Returns the live descendants of this process, except the processes in `leaving_out` and their descendants."""
    found, others = psutil.Process().children(recursive=True), set(leaving_out)
    for each in leaving_out:
        with contextlib.suppress(psutil.Error):
            others.update(each.children(recursive=True))
    return alive(each for each in found if each not in others)


def alive(found: Iterable[psutil.Process]) -> list[psutil.Process]:
    return [each for each in found if _is_alive(each)]


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return not processes.has_ended(process)
    return False


def is_monitor(process: psutil.Process) -> bool:
    """Returns whether this is a rank's monitor, which may have yet to report the rank's death and to run the alerts."""
    with contextlib.suppress(psutil.Error):
        return any("safe_accelerate.failures.post_mortem" in each for each in process.cmdline())
    return False


def send(number: int, found: Iterable[psutil.Process]) -> None:
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
