"""The last resort for a call that hangs while it holds the GIL, so that no Python thread can report it.

A kernel timer runs out and, from a thread of libc's own, calls alarm(). faulthandler then prints every stack, and the
signal ends the process. The watchdog winds the timer back on every tick, so it runs out only if the watchdog cannot
run. It takes two steps because a suspended process outlasts any one timer: the second begins only once the process
runs again, and the watchdog then has time to call it off.
"""

import ctypes
import faulthandler
import functools
import os
import signal
import sys
import threading
import time

_SECOND_STEP_SECONDS = 4
_STDERR = 2
_SIGEV_THREAD = 2
_TimerSpec = ctypes.c_long * 4  # an interval and a value, each in seconds and nanoseconds


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("how", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("unused", ctypes.c_char * 64),
    )


_lock = threading.Lock()
_seconds: float | None = None
_armed_by = 0


@functools.cache
def _timer(_pid: int) -> tuple[ctypes.CDLL, ctypes.c_void_p] | None:
    """One for each process, since a fork inherits no timers."""
    if sys.platform != "linux":
        return None
    library, timer = ctypes.PyDLL("librt.so.1"), ctypes.c_void_p()
    event = _SignalEvent(_SECOND_STEP_SECONDS, 0, _SIGEV_THREAD, ctypes.cast(library.alarm, ctypes.c_void_p))
    return (
        None
        if library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer))
        else (library, timer)
    )


def _set_timer(seconds: float) -> bool:
    """Returns whether it was still running."""
    found, before = _timer(os.getpid()), _TimerSpec()
    if found:
        found[0].timer_settime(found[1], 0, _TimerSpec(0, 0, int(seconds), int(seconds % 1 * 1e9)), before)
    return any(before)


def _reset_timer(seconds: float) -> None:
    if not _set_timer(seconds):  # so the second step has begun, or is just about to
        deadline = time.monotonic() + 1
        while not signal.alarm(0) and time.monotonic() < deadline:
            time.sleep(0.001)


def _script_has_an_alarm() -> bool:
    return signal.getsignal(signal.SIGALRM) != signal.SIG_DFL


def arm(limit: float) -> None:
    global _seconds, _armed_by
    with _lock:
        if _seconds or _script_has_an_alarm() or signal.getitimer(signal.ITIMER_REAL)[0] or not _timer(os.getpid()):
            return
        faulthandler.register(signal.SIGALRM, _STDERR, all_threads=True, chain=True)
        _seconds, _armed_by = max(limit, 1), threading.get_ident()
        _set_timer(_seconds)


def wind_back(patience: float = 0) -> None:
    with _lock:
        if _seconds:
            _reset_timer(_seconds + patience)


def disarm() -> None:
    global _seconds
    with _lock:
        if _seconds and _armed_by == threading.get_ident():
            _reset_timer(0)
            _seconds, handler = None, signal.getsignal(signal.SIGALRM)
            faulthandler.unregister(signal.SIGALRM)
            # A hook inside the call may have set a handler, and unregister has just put the default back.
            if _script_has_an_alarm() and handler is not None and _armed_by == threading.main_thread().ident:
                signal.signal(signal.SIGALRM, handler)


def reset_after_fork() -> None:
    global _lock, _seconds
    if _seconds:
        faulthandler.unregister(signal.SIGALRM)
    _lock, _seconds = threading.Lock(), None
