"""The script's own code that runs when its job fails: `on_failure` callbacks and exit handlers. Then the exit."""

import atexit
import contextlib
import functools
import gc
import io
import itertools
import json
import logging
import multiprocessing
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import psutil
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import background, messages
from ..diagnosis.report import Report
from ..diagnosis.wording import printable
from ..errors import exit_code
from .activity import CALLBACK_SECONDS, activity

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_COMPRESSED = (("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile"), ("zipfile", "ZipFile"))
_FIRST_PID = os.getpid()


def _start(function: Callable[[], object], seconds: float) -> Callable[[], bool]:
    """On an ordinary thread, whose child processes take signals. Returns a test of whether to go on waiting."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        activity.cleanup_threads.add(threading.get_ident())
        try:
            function()
        finally:
            activity.cleanup_threads.discard(threading.get_ident())

    thread, deadline = threading.Thread(target=run, name="safe_accelerate", daemon=True), time.monotonic() + seconds
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread once it is exiting
        run()
    return lambda: thread.is_alive() and time.monotonic() < deadline


@functools.cache
def hold_optimizers() -> None:
    """While callbacks run. The hook stays, since torch may be looping over its hooks at any later moment."""
    register_optimizer_step_pre_hook(lambda *_: activity.wait_for_callbacks())


def start_callbacks(report: Report) -> Callable[[], bool]:
    def run_all() -> None:
        for callback in list(activity.callbacks):
            try:
                callback(report)
            except BaseException as error:
                messages.say("an on_failure callback raised", logging.ERROR, error)

    activity.given_to_callbacks = report
    return _start(run_all, CALLBACK_SECONDS) if activity.callbacks else lambda: False


def has_own_exit_handlers() -> bool:
    """Those of a child that multiprocessing has forked are its parent's, and are never run."""
    is_spawned = "--multiprocessing-fork" in sys.orig_argv and os.getpid() == _FIRST_PID
    return is_spawned or multiprocessing.parent_process() is None


def start_exit_handlers(seconds: float) -> Callable[[], bool]:
    """For a main thread that cannot get to them."""
    if not has_own_exit_handlers():
        return lambda: False

    def keep_the_main_thread_out() -> None:
        if threading.get_ident() not in activity.cleanup_threads:
            threading.Event().wait()

    atexit.register(keep_the_main_thread_out)
    is_running = _start(atexit._run_exitfuncs, seconds)
    return lambda: is_running() and not activity.exiting


def end_process(report: Report) -> NoReturn:
    """Raising is not exiting: a pending collective blocks teardown, and retry loops swallow RuntimeError."""
    try:
        messages.finish()
        background.Task(_flush).wait(1.0)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(child.pid) == os.getsid(0):  # one that was detached is meant to outlive the rank
                    child.terminate()
    finally:
        os._exit(exit_code(report))


def _instances_of(kinds: Iterable[object]) -> list[Any]:
    """In one native call: another thread would raise SystemError on a tuple that it is building and that we hold."""
    everything: list[Any] = []
    is_wanted = map(set(map(id, kinds)).__contains__, map(id, map(type, everything)))
    fill = functools.partial(everything.extend, itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    steps = [fill, functools.partial(list, itertools.compress(everything, is_wanted)), everything.clear]
    return list(list(map(operator.methodcaller("__call__"), steps))[1])


def _flush() -> None:
    """Every open file, as the interpreter's teardown would."""
    compressed = {getattr(sys.modules.get(module), name, None) for module, name in _COMPRESSED}
    found = _instances_of([*_FILES, *compressed])
    plain = [*(file for file in found if type(file) in _FILES), sys.stdout, sys.stderr]
    # A compressed file is whole only once it is closed. Plain ones lie both above and below it.
    for file in [*plain, *(file for file in found if type(file) in compressed), *plain]:
        with contextlib.suppress(Exception):
            if type(file) in compressed:
                file.close()
            elif file.writable():  # flushing what reads a pipe or a socket would wait for its reader's lock
                file.flush()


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
