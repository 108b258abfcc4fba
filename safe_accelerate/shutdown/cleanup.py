"""Runs the script's own code on a side thread when its job fails, its exit handlers included. Then the exit."""

import atexit
import contextlib
import io
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import psutil

from .. import log
from ..errors import exit_code
from ..report.schema import Report
from ..runtime import state
from ..system import background, interpreter, signals
from ..system.clock import wait_until
from . import sequence
from .sequence import Phase

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_COMPRESSED = (("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile"), ("zipfile", "ZipFile"))


def is_cleanup_thread() -> bool:
    return threading.get_ident() in state.current.cleanup_threads


def start(function: Callable[[], object], seconds: float, after: Callable[[], bool] = bool) -> Callable[[], bool]:
    """Runs it on an ordinary thread, whose children take signals. Returns a test of whether to go on waiting.

    It begins, and its `seconds` count, once `after` is false.
    """
    deadline = math.inf

    def run() -> None:
        nonlocal deadline
        signals.unblock()
        state.current.cleanup_threads.add(threading.get_ident())
        try:
            wait_until(lambda: not after())
            deadline = time.monotonic() + seconds
            function()
        finally:
            state.current.cleanup_threads.discard(threading.get_ident())

    thread = threading.Thread(target=run, name="safe_accelerate", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread once it is exiting
        run()
    return lambda: thread.is_alive() and time.monotonic() < deadline


def start_exit_handlers(seconds: float) -> Callable[[], bool]:
    """Runs the exit handlers for a main thread that cannot get to them."""
    if not interpreter.has_own_exit_handlers():
        return lambda: False
    atexit.register(lambda: is_cleanup_thread() or threading.Event().wait())  # so that they do not run twice
    is_running = start(interpreter.run_exit_handlers, seconds)
    return lambda: is_running() and not state.current.is_exiting


def end_process(report: Report) -> NoReturn:
    """Exits at once. A raise would not do: a pending collective blocks teardown, and retry loops swallow it."""
    sequence.current().advance(Phase.EXITING)
    try:
        log.finish()
        background.Task(flush_files).wait(1.0)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(child.pid) == os.getsid(0):  # one that was detached is meant to outlive the rank
                    child.terminate()
    finally:
        os._exit(exit_code(report))


def flush_files() -> None:
    """Flushes every open file, as the interpreter's teardown would."""
    compressed = {getattr(sys.modules.get(module), name, None) for module, name in _COMPRESSED}
    found = interpreter.instances_of([*_FILES, *compressed])
    plain = [*(file for file in found if type(file) in _FILES), sys.stdout, sys.stderr]
    # A compressed file is whole only once it is closed. Plain ones lie both above and below it.
    for file in [*plain, *(file for file in found if type(file) in compressed), *plain]:
        with contextlib.suppress(Exception):
            if type(file) in compressed:
                file.close()
            elif file.writable():  # flushing what reads a pipe or a socket would wait for its reader's lock
                file.flush()
