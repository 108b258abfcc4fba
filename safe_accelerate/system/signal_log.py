"""Logs signals to a descriptor from native code that needs no GIL. Each signal then has its usual effect.

Python's own view of the handlers does not change, and a script that sets a handler simply takes that signal over.
"""

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

from . import signals

ENDING = (signal.SIGTERM, signal.SIGHUP)
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)


class _Log:
    """This process's logging state.

    faulthandler cannot tell whose file it writes to, so `stop` redirects our descriptor to /dev/null and never closes
    it.
    """

    descriptor: int | None = None
    registered: ClassVar[dict[int, int]] = {}  # by signal, faulthandler's native handler
    wakeup: tuple[int, int] | None = None
    handled: ClassVar[dict[int, float]] = {}  # when each signal last came for a handler in Python
    masks: ClassVar[dict[int, Any]] = {}  # of the threads that are forking
    resets: ClassVar[set[Callable[[], bool]]] = set()


def start(descriptor: int) -> None:
    """Logs the stack to `descriptor` on a crash, a SIGTERM or a SIGHUP, except for signals that have a handler."""
    is_first = _Log.descriptor is None
    if _Log.descriptor is None:
        _Log.descriptor = os.dup(descriptor)
    os.dup2(descriptor, _Log.descriptor, inheritable=False)
    # A runtime that handles SIGSEGV, such as Java's, gets it all the time, and must not lose it even for a moment.
    if is_first and not faulthandler.is_enabled() and not signals.native_handler(signal.SIGSEGV):
        theirs = {number: signals.native_action(number) for number in _CRASHES if signals.native_handler(number)}
        faulthandler.enable(_Log.descriptor, all_threads=True)
        for number, action in theirs.items():  # faulthandler takes all of these signals or none.
            signals.set_native_action(number, action)
    for number in ENDING:
        if not signals.native_handler(number):
            faulthandler.register(number, _Log.descriptor, all_threads=False, chain=True)
            _Log.registered[number] = signals.native_handler(number)


def is_logged(number: int) -> bool:
    """Returns whether our logging handler is still the one that the kernel calls for this signal."""
    return _Log.registered.get(number) == signals.native_handler(number)


def is_registered(number: int) -> bool:
    """Returns whether `start` has registered this signal, even if another handler has replaced ours since."""
    return number in _Log.registered


def reset_in_children(function: Callable[[], bool]) -> None:
    """Registers `function` to run in each forked child, before the child can receive SIGTERM.

    If the function returns True, SIGTERM stays blocked in that child.
    """
    _Log.resets.add(function)


def log_without_acting(number: int) -> bool:
    """Makes the signal be logged and then ignored. Returns False, and does nothing, if it is not being logged."""
    if _Log.descriptor is None or not is_logged(number):
        return False
    # The other threads run on while their frames are read, which can crash the process.
    faulthandler.register(number, _Log.descriptor, all_threads=False, chain=False)
    return True


def stop() -> None:
    """Stops logging. Handlers that other code has installed since `start` are kept."""
    for number in list(_Log.registered):
        theirs = None if is_logged(number) else signals.native_action(number)
        del _Log.registered[number]
        faulthandler.unregister(number)
        if theirs:
            signals.set_native_action(number, theirs)
    if _Log.descriptor is not None:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _Log.descriptor, inheritable=False)


def note_handled_signals() -> None:
    """Sets the signal wakeup descriptor, so that `came_at` sees a signal even before its Python handler has run.

    It does nothing outside the main thread, or if an event loop already uses that descriptor.
    """
    if _Log.wakeup is None and signals.is_main_thread():
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if (theirs := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) == -1:
            _Log.wakeup = reading, writing
        else:  # an event loop's
            signal.set_wakeup_fd(theirs)
            os.close(reading)
            os.close(writing)


def came_at(number: int) -> float | None:
    """Returns the monotonic time at which this signal's latest arrival was noticed, or None.

    Only signals with a Python handler are seen, and only after `note_handled_signals`.
    """
    with contextlib.suppress(OSError):
        if _Log.wakeup:
            _Log.handled |= dict.fromkeys(os.read(_Log.wakeup[0], 65536), time.monotonic())
    return _Log.handled.get(number)


def forget_handled_signals() -> None:
    """Undoes `note_handled_signals`."""
    if _Log.wakeup and signals.is_main_thread():
        (reading, writing), _Log.wakeup = _Log.wakeup, None
        if (theirs := signal.set_wakeup_fd(-1)) != writing:
            with contextlib.suppress(OSError, ValueError):  # it may have been closed
                signal.set_wakeup_fd(theirs)
        os.close(reading)
        os.close(writing)
    _Log.handled = {}


def _before_fork() -> None:
    """Blocks SIGTERM and SIGHUP across a fork, so that a child terminated at once cannot write to its parent's log."""
    if _Log.registered or _Log.resets:
        _Log.masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)


def _restore_mask() -> None:
    if (mask := _Log.masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset_in_child() -> None:
    try:
        stop()
        forget_handled_signals()
        if any([function() for function in _Log.resets]):  # noqa: C419
            _Log.masks[threading.get_ident()].add(signal.SIGTERM)
    finally:
        _restore_mask()


os.register_at_fork(before=_before_fork, after_in_parent=_restore_mask, after_in_child=_reset_in_child)
