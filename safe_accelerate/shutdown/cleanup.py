"""Runs the script's callbacks and exit handlers on side threads when the job fails, and ends the process."""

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
    """Returns whether the calling thread was started by `start`."""
    return threading.get_ident() in state.current.cleanup_threads


def start(function: Callable[[], object], seconds: float, after: Callable[[], bool] = bool) -> Callable[[], bool]:
    """Runs `function` on a side thread, and returns a function that tells whether to keep waiting for it.

    `function` is called once `after()` is false, and its `seconds` count from then. The thread is not stopped when they
    run out. Unlike our background threads it blocks no signals, since child processes would inherit the mask.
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
    """Runs the atexit handlers on a side thread, for a main thread that is stuck and cannot reach them.

    Returns a function that tells whether to keep waiting for them.
    """
    if not interpreter.has_own_exit_handlers():
        return lambda: False
    # If the main thread does exit, this blocks it so that the handlers do not run twice.
    atexit.register(lambda: is_cleanup_thread() or threading.Event().wait())
    is_running = start(interpreter.run_exit_handlers, seconds)
    return lambda: is_running() and not state.current.is_exiting


def end_process(report: Report) -> NoReturn:
    """Flushes files, terminates child processes, and exits with the report's exit code. Any thread may call this.

    Raising would not be enough: a pending collective blocks the interpreter's teardown, and retry loops swallow errors.
    """
    sequence.current().advance(Phase.EXITING)
    try:
        log.finish()
        background.Task(flush_files).wait(1.0)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(child.pid) == os.getsid(0):  # A detached child is meant to outlive the rank
                    child.terminate()
    finally:
        os._exit(exit_code(report))


def flush_files() -> None:
    """Flushes every open file, as the interpreter's teardown would."""
    compressed = {getattr(sys.modules.get(module), name, None) for module, name in _COMPRESSED}
    found = interpreter.instances_of([*_FILES, *compressed])
    plain = [*(file for file in found if type(file) in _FILES), sys.stdout, sys.stderr]
    # A compressed file is complete only once closed. A plain file may wrap it or be wrapped by it, so plain files are
    # flushed both before and after.
    for file in [*plain, *(file for file in found if type(file) in compressed), *plain]:
        with contextlib.suppress(Exception):
            if type(file) in compressed:
                file.close()
            elif file.writable():  # Flushing a reader of a pipe or a socket would block on that reader's lock.
                file.flush()
