"""Decides what SIGTERM does to a rank. No other file changes that.

| Mode     | When                                      | What the signal does                                   |
|----------|-------------------------------------------|--------------------------------------------------------|
| Logged   | The rank has a monitor                    | Its stack goes to the monitor, and it ends as usual    |
| Held     | It also has alerts, and other ranks exist | The first is only logged. A second follows the alerts  |
| Deferred | It reports an error, or awaits a report   | It acts when that is over                              |
| Caught   | Rescue is on                              | It sets a flag, and the job saves at a safe point      |

The first three leave a signal alone that the script handles or ignores. The last takes precedence, and runs the
script's handler after the save. `signal_log.py` does the logging, for this signal as for others.

While SIGTERM is caught, so are SIGUSR1 and a first Ctrl-C, unless the script has handlers of its own for them.
"""

import contextlib
import multiprocessing.sharedctypes
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from signal import SIGTERM
from typing import Any

from . import signal_log, signals

_SA_RESETHAND = 0x80000000  # With this flag, Linux puts the default action back as it delivers the signal.
_UNHANDLED: dict[int, Any] = {signal.SIGUSR1: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
_SAME_CTRL_C_SECONDS = 0.5  # A launcher may pass on a Ctrl-C that the terminal has also sent.
CAN_SHIELD = hasattr(signal, "sigwaitinfo")


class _Modes:
    """What this process has done with the signal."""

    held_with: int | None = None  # the kernel's flags for it, while it is held
    has_deferred = False


# Logged and held.


def start_logging(descriptor: int) -> None:
    """Makes a SIGTERM, a SIGHUP or a crash write the stack to `descriptor`. Call this on the main thread."""
    signal_log.start(descriptor)


def stop_logging() -> None:
    """Ends the logging and the holding. Any thread may call this."""
    signal_log.stop()
    _Modes.held_with = None


def hold() -> None:
    """Makes the first SIGTERM only be logged.

    The reader of the log has to send a second one, which ends the process.
    """
    if not is_held() and signal_log.log_without_acting(SIGTERM):
        action = signals.native_action(SIGTERM)
        _Modes.held_with = action.flags = action.flags | _SA_RESETHAND
        signals.set_native_action(SIGTERM, action)


def is_held() -> bool:
    return _Modes.held_with is not None


def has_come_while_held() -> bool:
    """Returns whether the first SIGTERM has arrived since `hold`.

    The kernel has then restored the default action but kept our flags. A script that restores it changes the flags too.
    """
    return is_held() and not (action := signals.native_action(SIGTERM)).handler and action.flags == _Modes.held_with


# Deferred.


@contextlib.contextmanager
def deferred(drops_it: Callable[[bool], bool] = lambda _: False) -> Iterator[None]:
    """Defers SIGTERM to the end of the block. It does nothing outside the main thread, or if SIGTERM has a handler.

    At the end, `drops_it` is called with whether the signal has arrived. If it returns True, the signal is discarded,
    and so is any later SIGTERM.
    """
    if not signals.is_main_thread() or signal.getsignal(SIGTERM) != signal.SIG_DFL:
        yield
        return
    received, action, _Modes.has_deferred = [], signals.native_action(SIGTERM), True
    signal.signal(SIGTERM, lambda *_: received.append(True))
    try:
        yield
    finally:
        if not drops_it(bool(received)):
            signal.signal(SIGTERM, signal.SIG_DFL)
            if received:
                signal.raise_signal(SIGTERM)
            signals.set_native_action(SIGTERM, action)


def has_been_deferred() -> bool:
    """Returns whether `deferred` has ever set its handler, so that a SIGTERM seen may not have been the script's."""
    return _Modes.has_deferred


# Caught.


class Catchers:
    """This process's active SigtermCatcher, and the flags of the catcher that its parent had when starting it."""

    own: "SigtermCatcher | None" = None
    parents_flags: Any = None


class SigtermCatcher:
    """A SIGTERM handler that only sets a flag, and keeps the script's own handler to be run later."""

    def __init__(self, is_forking_a_worker: Callable[[], bool]) -> None:
        """Makes the catcher, without installing it.

        `is_forking_a_worker` returns whether the child being started is a loader's worker. Such a child starts with
        SIGTERM blocked, and has to call `sigterm_in_workers.leave_to_parent`.
        """
        self.is_forking_a_worker = is_forking_a_worker
        # Whether the signal has come, and whether the process exits. The workers share both.
        self.flags: Any = multiprocessing.sharedctypes.RawArray("b", 2)
        self.number: signal.Signals | None = None  # the signal that has come
        self.defers_ctrl_c: Callable[[], bool] = bool  # whether there is anything to save
        self.has_interrupted = False  # The latest Ctrl-C has raised KeyboardInterrupt without a save.
        self._ctrl_c_at, self._raises_next = 0.0, False
        self._scripts: Any = signal.SIG_DFL
        # It runs just before multiprocessing terminates the workers that are left, and waits for them.
        multiprocessing.util.Finalize(None, self.flags.__setitem__, (1, 1), exitpriority=0)

    def __call__(self, number: int = SIGTERM, frame: Any = None) -> None:
        if number == signal.SIGINT and self._raises_next:
            self._raises_next = False
            signal.default_int_handler(number, frame)
        if number == signal.SIGINT and self.number is None and self.defers_ctrl_c():
            self._ctrl_c_at, self.has_interrupted = time.monotonic(), False
        elif number == signal.SIGINT and time.monotonic() - self._ctrl_c_at > _SAME_CTRL_C_SECONDS:
            self.has_interrupted = True
            signal.default_int_handler(number, frame)
        if self.number in (None, signal.SIGINT):
            self.number = signal.Signals(number)
        self.flags[0] = 1

    def interrupt_now(self) -> None:
        """Raises KeyboardInterrupt on the main thread, as a second Ctrl-C would. Any thread may call this."""
        self._raises_next = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def forget_ctrl_c(self) -> None:
        """Makes the catcher ready for another signal, since the script may catch its KeyboardInterrupt and go on."""
        if self.number in (None, signal.SIGINT):
            self.number, self.flags[0], self.has_interrupted = None, 0, False

    @property
    def has_come(self) -> bool:
        return bool(self.flags[0])

    def poll(self) -> None:
        """Sets the flag if SIGTERM has arrived but its handler cannot run, as during a collective."""
        for number in (SIGTERM, signal.SIGUSR1):
            if signals.handler_of(number) is self and signal_log.came_at(number) is not None:
                self(number)

    def catch(self, can_save: bool) -> None:
        """Installs this catcher as the SIGTERM handler, unless the script ignores the signal.

        A handler of the script's is left in place too unless `can_save`, because it may be how the script saves.

        It works only on the main thread. Call it often, since the script may set its own handler at any time.
        """
        if (handler := signals.handler_of(SIGTERM)) is not self and signals.is_main_thread():
            Catchers.own = None if handler == signal.SIG_IGN or (callable(handler) and not can_save) else self
            if Catchers.own:
                self._scripts, self._was_logged = handler, signal_log.is_logged(SIGTERM)
                self._action = signals.native_action(SIGTERM)
                signal.signal(SIGTERM, self)
                signal.siginterrupt(SIGTERM, False)
                signal_log.reset_in_children(_release_in_child)
                for number in _unhandled():
                    signal.signal(number, self)
                    signal.siginterrupt(number, number == signal.SIGINT)

    def release(self) -> None:
        """Restores the script's SIGTERM handler. Call this on the main thread."""
        if signals.handler_of(SIGTERM) is self and signals.is_main_thread():
            signal.signal(SIGTERM, signal.SIG_DFL if self._scripts is None else self._scripts)
            if not self._was_logged or signal_log.is_registered(SIGTERM):  # else that handler would drop the signal
                signals.set_native_action(SIGTERM, self._action)
        for number, unhandled in _UNHANDLED.items():
            if signals.handler_of(number) is self and signals.is_main_thread():
                signal.signal(number, unhandled)
        Catchers.own = None

    def run_scripts_handler(self) -> None:
        """Calls the script's own handler, at most once, if SIGTERM has arrived."""
        if self.number == SIGTERM and callable(handler := self._scripts):
            self._scripts = signal.SIG_DFL
            handler(SIGTERM, sys._getframe())


def leave_notices_to_parent() -> None:
    """Has a loader's worker ignore SIGUSR1 and Ctrl-C, which reach it too, since its rank still needs it."""
    for number in _unhandled():
        signal.signal(number, lambda *_: None)  # A program that the worker runs would inherit SIG_IGN.


def _unhandled() -> list[int]:
    """Returns those of SIGUSR1 and SIGINT that have no handler of the script's. Python does not see a native one."""
    found = [number for number, unhandled in _UNHANDLED.items() if signal.getsignal(number) == unhandled]
    return [number for number in found if number == signal.SIGINT or not signals.native_handler(number)]


def _release_in_child() -> bool:
    """Removes the catcher in a forked child, and returns whether SIGTERM should stay blocked there.

    It stays blocked in a loader's worker, which has to survive the signal even while it starts.
    """
    if (catcher := Catchers.own) is None:
        Catchers.parents_flags = None
        return False
    Catchers.parents_flags = catcher.flags
    catcher.release()
    return catcher.is_forking_a_worker() and CAN_SHIELD


def _forget_holding() -> None:
    _Modes.held_with = None


os.register_at_fork(after_in_child=_forget_holding)
