"""The last resort for a call that hangs while it holds the GIL, so that no Python thread can report it.

The kernel's timer fires, faulthandler prints every stack, and the signal then ends the process. The watchdog winds
the timer back on every tick, so it fires only when the watchdog itself cannot run.
"""

import faulthandler
import signal
import threading

_MARGIN = 3.0  # the watchdog's own report comes first wherever it can
_STDERR = 2

_lock = threading.Lock()
_seconds: float | None = None


def arm(limit: float) -> bool:
    """Does nothing if the script has an alarm of its own."""
    global _seconds
    with _lock:
        if _seconds or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL or signal.getitimer(signal.ITIMER_REAL)[0]:
            return False
        _seconds = limit + _MARGIN
        faulthandler.register(signal.SIGALRM, _STDERR, all_threads=True, chain=True)
        signal.setitimer(signal.ITIMER_REAL, _seconds)
        return True


def wind_back() -> None:
    with _lock:
        if _seconds and _is_still_ours():
            signal.setitimer(signal.ITIMER_REAL, _seconds)


def disarm() -> None:
    global _seconds
    with _lock:
        if _seconds:
            handler = signal.getsignal(signal.SIGALRM)
            if _is_still_ours():
                signal.setitimer(signal.ITIMER_REAL, 0)
            faulthandler.unregister(signal.SIGALRM)
            if not _is_still_ours() and handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGALRM, handler)  # unregister has just put the default back
            _seconds = None


def _is_still_ours() -> bool:
    """A hook inside the call may have set an alarm of its own."""
    return signal.getsignal(signal.SIGALRM) == signal.SIG_DFL


def reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    disarm()
