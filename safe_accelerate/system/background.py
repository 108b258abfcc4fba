"""Threads that the script cannot notice: `threading` does not list them, and they take none of its signals."""

import _thread
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from . import interpreter, signals

T = TypeVar("T")

running: set[int] = set()  # their ids


class Task:
    """Runs a function on a background thread. Use it for anything that may block: a lock, a pipe, a disk, a driver."""

    def __init__(self, function: Callable[[], object], is_loop: bool = False) -> None:
        """Starts the thread.

        If no thread can start, as during Python 3.12's exit, the function runs on the calling thread instead, or not at
        all if `is_loop` is set.
        """
        self._done = threading.Event()
        try:
            with signals.blocked():  # the new thread inherits this
                _thread.start_new_thread(self._run, (function,))
            return
        except RuntimeError:
            self._done.set()
        if not is_loop:
            function()

    def _run(self, function: Callable[[], object]) -> None:
        running.add(threading.get_ident())
        try:
            function()
        finally:
            stay_unlisted()
            running.discard(threading.get_ident())
            self._done.set()

    @property
    def is_running(self) -> bool:
        return not self._done.is_set()

    def wait(self, seconds: float) -> bool:
        """Blocks for up to `seconds`, and returns whether the function has ended."""
        return self._done.wait(seconds)


def stay_unlisted() -> None:
    """Removes this background thread from `threading`'s list.

    A thread is added to that list when it calls `current_thread()`, as logging does.
    """
    if threading.get_ident() in running:
        interpreter.listed_threads.pop(threading.get_ident(), None)


def within(seconds: float, function: Callable[[], T], otherwise: T) -> T:
    """Runs `function` on a background thread, and returns its result or raises its error.

    After `seconds` it returns `otherwise`, and leaves the function running.
    """
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(function())
        except Exception as error:
            answer.set_exception(error)

    return answer.result() if Task(run).wait(seconds) else otherwise


os.register_at_fork(after_in_child=running.clear)
