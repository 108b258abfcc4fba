"""Defers the script's signal handlers, sets signal masks, and runs the alarm for calls that hang with the GIL.

`signal_log.py` logs signals, and `sigterm.py` decides what SIGTERM does.
"""

import contextlib
import ctypes
import faulthandler
import functools
import inspect
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .clock import wait_until

_NUMBERS = sorted(map(int, signal.valid_signals()))
# These go to the thread that caused them, and blocking them would only silence faulthandler.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_native = sys.modules["_signal"]  # the public functions are 20 times slower
handler_of: Callable[[int], Any] = _native.getsignal
_sigaction = ctypes.PyDLL(None).sigaction

_deferring_process: int | None = None  # another thread may fork meanwhile, and the child defers nothing
_SECOND_STEP_SECONDS = 4
_SIGEV_THREAD = 2
_TimerSpec = ctypes.c_long * 4  # an interval and a value, each in seconds and nanoseconds
_alarm_lock = threading.Lock()
_alarm_seconds: float | None = None
_armed_by = 0


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _handlers() -> dict[int, Any]:
    return {number: handler for number in _NUMBERS if callable(handler := handler_of(number))}


def is_from_a_handler(error: BaseException) -> bool:
    """Returns whether a signal handler raised the error.

    A handler can run on top of any frame, including ours. It is recognized by its code, or by having received the
    interrupted frame as an argument.
    """
    codes = {getattr(handler, "__code__", None) for handler in _handlers().values()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(inner.f_code in codes or _was_given(inner, outer) for outer, inner in itertools.pairwise(frames))


def _was_given(callee: FrameType, caller: FrameType) -> bool:
    if callee.f_globals.get("__name__", "").startswith("safe_accelerate."):
        return False
    names, varargs, _, values = inspect.getargvalues(callee)
    more = values.get(varargs or "")
    return any(each is caller for each in [*map(values.get, names), *(more if type(more) is tuple else [more])])


def reraise_from_handler(error: BaseException) -> None:
    """Raises the error again if a signal handler raised it. Call this in `except` clauses on the main thread."""
    if is_from_a_handler(error):
        raise error


@contextlib.contextmanager
def suppress(*kinds: type[BaseException]) -> Iterator[None]:
    """Works like `contextlib.suppress`, but lets errors from signal handlers through.

    On the main thread, a handler's TimeoutError could otherwise be mistaken for an OSError of ours.
    """
    try:
        yield
    except kinds as error:
        reraise_from_handler(error)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delays Python's signal handlers until the block ends, as a blocking call into torch does.

    It does nothing outside the main thread, or when nested.
    """
    global _deferring_process
    if _deferring_process == (process := os.getpid()) or not is_main_thread():
        yield
        return
    received: dict[int, Any] = {}

    def note(handler: Any, number: int, frame: FrameType | None) -> None:
        if is_inside and os.getpid() == process:
            received[number] = handler
        else:  # another handler raised before this one was put back, or the script has kept it
            handler(number, frame)

    deferring = {number: functools.partial(note, handler) for number, handler in _handlers().items()}
    try:
        _deferring_process, is_inside = process, True
        for number, wrapper in deferring.items():
            _set_handler(number, wrapper)
        yield
    finally:
        _deferring_process, is_inside = None, False
        with contextlib.ExitStack() as rest:  # each runs, even if an earlier one raises
            for number, handler in sorted(received.items(), reverse=True):
                rest.callback(_run, handler, number)
            for number, wrapper in deferring.items():
                if handler_of(number) is wrapper:
                    _set_handler(number, wrapper.args[0])


def _run(handler: Any, number: int) -> None:
    """Calls the handler directly, and not by raising the signal again, which asyncio would count twice."""
    handler(number, sys._getframe())


def _set_handler(number: int, handler: Any) -> None:
    """Sets Python's handler only. The kernel keeps its flags, and any native handler that a library has installed."""
    action = native_action(number)
    try:
        _native.signal(number, handler)
    finally:
        set_native_action(number, action)


class Action(ctypes.Structure):
    """libc's struct sigaction, as Linux lays it out. Elsewhere only `handler` is right, and the rest only passed on."""

    _fields_ = (
        ("handler", ctypes.c_size_t),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


def native_action(number: int) -> Action:
    """Returns what the kernel does on that signal. Python's own functions know only of the handlers that it has set."""
    _sigaction(number, None, ctypes.byref(action := Action()))
    return action


def set_native_action(number: int, action: Action) -> None:
    _sigaction(number, ctypes.byref(action), None)


def native_handler(number: int) -> int:
    """Returns the handler's address, or 0 for the default action."""
    return int(native_action(number).handler)


def name_of(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def stop_ignoring() -> None:
    """Gives each ignored signal a handler that does nothing, because child processes would inherit SIG_IGN."""
    for number in _NUMBERS:
        if handler_of(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Blocks all signals on this thread inside the block, except crash signals such as SIGSEGV."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def unblock() -> None:
    """Unblocks all signals on this thread."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def die_of_a_closed_pipe() -> None:
    """Restores the default action of SIGPIPE, so that a command exits quietly when its reader has gone."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)


class _SignalEvent(ctypes.Structure):
    """Linux's struct sigevent."""

    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("how", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("unused", ctypes.c_char * 64),
    )


@functools.cache
def _timer(_pid: int) -> tuple[ctypes.CDLL, ctypes.c_void_p] | None:
    """Returns librt and this process's POSIX timer, or None. It is cached by pid, since a fork inherits no timers."""
    if sys.platform != "linux":
        return None
    library, timer = ctypes.PyDLL("librt.so.1"), ctypes.c_void_p()
    event = _SignalEvent(_SECOND_STEP_SECONDS, 0, _SIGEV_THREAD, ctypes.cast(library.alarm, ctypes.c_void_p))
    failed = library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer))
    return None if failed else (library, timer)


def _set_timer(seconds: float) -> bool:
    """Sets the timer, or stops it if `seconds` is 0. Returns whether the timer was still running."""
    found, before = _timer(os.getpid()), _TimerSpec()
    if found:
        found[0].timer_settime(found[1], 0, _TimerSpec(0, 0, int(seconds), int(seconds % 1 * 1e9)), before)
    return any(before)


def _reset_timer(seconds: float) -> None:
    if not _set_timer(seconds):  # so the second step has begun, or is just about to
        wait_until(lambda: signal.alarm(0), 1.0)


def arm_alarm(limit: float) -> None:
    """Ends the process if a call hangs while it holds the GIL, so that no Python thread can report it.

    A kernel timer runs out and, from a thread of libc's own, calls alarm(). faulthandler then prints every stack, and
    the signal ends the process. The watchdog restarts the timer on every tick, so it runs out only if the watchdog
    cannot run. It takes two steps because a suspended process outlasts any one timer: the second begins only once the
    process runs again, and the watchdog then has time to cancel it.
    """
    global _alarm_seconds, _armed_by
    with _alarm_lock:
        is_free = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL and not signal.getitimer(signal.ITIMER_REAL)[0]
        if is_free and not _alarm_seconds and _timer(os.getpid()):
            faulthandler.register(signal.SIGALRM, 2, all_threads=True, chain=True)
            _alarm_seconds, _armed_by = max(limit, 1), threading.get_ident()
            _set_timer(_alarm_seconds)


def postpone_alarm(extra_seconds: float = 0) -> None:
    """Restarts the alarm's timer, if it is armed, with `extra_seconds` added. The watchdog calls this on every tick."""
    with _alarm_lock:
        if _alarm_seconds:
            _reset_timer(_alarm_seconds + extra_seconds)


def disarm_alarm() -> None:
    """Cancels the alarm, if the calling thread armed it."""
    global _alarm_seconds
    with _alarm_lock:
        if _alarm_seconds and _armed_by == threading.get_ident():
            _reset_timer(0)
            _alarm_seconds, handler = None, signal.getsignal(signal.SIGALRM)
            faulthandler.unregister(signal.SIGALRM)
            # A hook inside the call may have set a handler, and unregister has just put the default back.
            if handler not in (None, signal.SIG_DFL) and is_main_thread():
                signal.signal(signal.SIGALRM, handler)


def _reset_after_fork() -> None:
    global _alarm_lock, _alarm_seconds
    if _alarm_seconds:
        faulthandler.unregister(signal.SIGALRM)
    _alarm_lock, _alarm_seconds = threading.Lock(), None


os.register_at_fork(after_in_child=_reset_after_fork)
