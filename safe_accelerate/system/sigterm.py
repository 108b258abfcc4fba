"""Takes SIGTERM over for a rescue: in a rank, and in its loader's workers, which a launcher signals too."""

import mmap
import multiprocessing.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from signal import SIGTERM
from typing import Any

from . import background, processes, signal_log, signals

_HANDLER_SECONDS = 0.05  # for a rank that has signalled its own process group to note that


class _Catchers:
    """The one in force in this process, and the one that was in its parent as that forked."""

    own: "SigtermCatcher | None" = None
    parents: "SigtermCatcher | None" = None


class SigtermCatcher:
    """Notes the signal, and keeps the script's own handler for later."""

    def __init__(self, is_forking_a_worker: Callable[[], bool]) -> None:
        """Such a child has to call `leave_to_parent`."""
        self.is_forking_a_worker = is_forking_a_worker
        self._flag = mmap.mmap(-1, 2)  # whether it has come, and whether the process exits; forked workers share them
        self._scripts: Any = signal.SIG_DFL
        # It runs just before multiprocessing terminates the workers that are left, and waits for them.
        multiprocessing.util.Finalize(None, self._flag.__setitem__, (1, 1), exitpriority=0)

    def __call__(self, *_: object) -> None:
        self._flag[0] = 1

    @property
    def has_come(self) -> bool:
        return bool(self._flag[0])

    @property
    def needs_its_workers(self) -> bool:
        return self.has_come and not self._flag[1]

    def poll(self) -> None:
        """Notes a signal whose handler cannot run, since the main thread is inside a collective."""
        if _Catchers.own is self and signal_log.came_at(SIGTERM) is not None:
            self()

    def catch(self) -> None:
        """Call it often: the script may set a handler at any time. One that ignores the signal goes on doing so."""
        if (handler := signals.handler_of(SIGTERM)) is not self and signals.is_main_thread():
            _Catchers.own = None if handler == signal.SIG_IGN else self
            if _Catchers.own:
                self._scripts, self._was_logged = handler, signal_log.is_logged(SIGTERM)
                self._action = signals.native_action(SIGTERM)
                signal.signal(SIGTERM, self)
                signal.siginterrupt(SIGTERM, False)
                signal_log.reset_in_children(_release_in_child)

    def release(self) -> None:
        if signals.handler_of(SIGTERM) is self and signals.is_main_thread():
            signal.signal(SIGTERM, signal.SIG_DFL if self._scripts is None else self._scripts)
            if not self._was_logged or signal_log.is_registered(SIGTERM):  # else that handler would drop the signal
                signals.set_native_action(SIGTERM, self._action)
        _Catchers.own = None

    def run_scripts_handler(self) -> None:
        """Once, if the signal has come to this process."""
        if self.has_come and callable(handler := self._scripts):
            self._scripts = signal.SIG_DFL
            handler(SIGTERM, sys._getframe())


def was_parent_catching() -> bool:
    return _Catchers.parents is not None


def leave_to_parent() -> None:
    """In a loader's worker: SIGTERM ends it only if its rank means to end it, or has ended."""
    rank = multiprocessing.parent_process()  # under a fork server that is not the parent
    parent, start_child = (rank and rank.pid) or os.getppid(), subprocess.Popen.__init__

    def is_meant() -> bool:
        if signal.sigwaitinfo([SIGTERM]).si_pid != parent:
            return False
        time.sleep(_HANDLER_SECONDS)
        return not (_Catchers.parents and _Catchers.parents.needs_its_workers)

    def wait() -> None:
        while not is_meant():
            background.Task(end_with_parent, is_loop=True)
        os._exit(0)  # as torch's own handler does

    def end_with_parent() -> None:
        while processes.state_of(parent) != "gone":
            time.sleep(0.05)
        os._exit(0)

    def start_unblocked(*args: Any, **kwargs: Any) -> None:
        """A child would inherit the mask, and the worker could not end it."""
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
        try:
            start_child(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    if hasattr(signal, "sigwaitinfo") and background.Task(wait, is_loop=True).is_running:
        signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])
        subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]
        os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM]))


def _release_in_child() -> bool:
    """A worker that is still starting must not die either."""
    if (catcher := _Catchers.own) is None:
        _Catchers.parents = None
        return False
    _Catchers.parents = catcher
    catcher.release()
    return catcher.is_forking_a_worker() and hasattr(signal, "sigwaitinfo")
