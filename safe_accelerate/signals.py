"""Keeps the script's signal handlers as they are without us: when they run, and where their errors go."""

import contextlib
import ctypes
import functools
import itertools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_SIGACTION_BYTES = 256
_NUMBERS = sorted(map(int, signal.valid_signals()))
_native = sys.modules["_signal"]  # the public functions are 20 times slower
_get_handler: Callable[[int], Any] = _native.getsignal
_sigaction = ctypes.PyDLL(None).sigaction

_deferring_process: int | None = None  # another thread may fork meanwhile, and the child defers nothing


def _handlers() -> dict[int, Any]:
    return {number: handler for number in _NUMBERS if callable(handler := _get_handler(number))}


def is_from_a_handler(error: BaseException) -> bool:
    """A handler runs on top of whatever frame it interrupts, ours too, and is given that frame."""
    codes = {getattr(handler, "__code__", None) for handler in _handlers().values()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(inner.f_code in codes or _was_given(inner, outer) for outer, inner in itertools.pairwise(frames))


def _was_given(callee: FrameType, caller: FrameType) -> bool:
    if callee.f_globals.get("__name__", "").startswith("safe_accelerate."):
        return False
    values = [each for value in callee.f_locals.values() for each in (value if type(value) is tuple else [value])]
    return any(value is caller for value in values)


def let_through(error: BaseException) -> None:
    """For an `except` clause that can run on the main thread."""
    if is_from_a_handler(error):
        raise error


@contextlib.contextmanager
def suppress(*kinds: type[BaseException]) -> Iterator[None]:
    """`contextlib.suppress` for the main thread, where a handler's TimeoutError would pass for an OSError of ours."""
    try:
        yield
    except kinds as error:
        let_through(error)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Handlers run when the block ends, as they do after a blocking call into torch."""
    global _deferring_process
    if _deferring_process == (process := os.getpid()) or threading.get_ident() != threading.main_thread().ident:
        yield
        return
    received: dict[int, Any] = {}

    def note(handler: Any, number: int, frame: FrameType | None) -> None:
        if is_inside and os.getpid() == process:
            received[number] = handler
        else:  # another handler raised before this one was put back, or the script has kept it
            handler(number, frame)

    stand_ins = {number: functools.partial(note, handler) for number, handler in _handlers().items()}
    try:
        _deferring_process, is_inside = process, True
        for number, stand_in in stand_ins.items():
            _set_handler(number, stand_in)
        yield
    finally:
        _deferring_process, is_inside = None, False
        with contextlib.ExitStack() as rest:  # each runs, even if an earlier one raises
            for number, handler in sorted(received.items(), reverse=True):
                rest.callback(_run, handler, number)
            for number, stand_in in stand_ins.items():
                if _get_handler(number) is stand_in:
                    _set_handler(number, stand_in.args[0])


def _run(handler: Any, number: int) -> None:
    """Not by raising the signal again, which asyncio would count twice."""
    handler(number, sys._getframe())


def _set_handler(number: int, handler: Any) -> None:
    """In Python alone. The kernel keeps its flags, and any native handler that a library has put in front."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, action)
    try:
        _native.signal(number, handler)
    finally:
        _sigaction(number, action, None)
