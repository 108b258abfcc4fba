"""Keeps a loader's workers alive through the SIGTERM that a launcher sends to their rank's whole process group.

A rank that catches the signal for a rescue still needs its batches. `sigterm.py` is about the rank's own process.
"""

import contextlib
import functools
import multiprocessing.sharedctypes
import multiprocessing.util
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from multiprocessing import forkserver, popen_forkserver, popen_spawn_posix, resource_tracker
from signal import SIGTERM
from typing import Any

import wrapt

from . import background, processes
from .sigterm import CAN_SHIELD, Catchers, SigtermCatcher

_HANDLER_SECONDS = 0.05  # for a rank that has signalled its own process group to note that
_RANK_POLL_SECONDS = 0.5


class _Worker:
    """The state of this process, if it is a loader's worker."""

    shielded_pid: int | None = None  # its id, once it has left SIGTERM to its rank


def was_parent_catching() -> bool:
    """Returns whether the parent was catching SIGTERM for a rescue when it started this process."""
    return Catchers.parents_flags is not None


def _does_parent_need_its_workers() -> bool:
    has_come, is_exiting = Catchers.parents_flags or (False, False)
    return has_come and not is_exiting


def leave_to_parent(pid: int | None = None) -> None:
    """Makes this loader worker survive SIGTERM for as long as its rank needs it. Call this in the worker.

    The worker still exits if the rank itself terminates it, or if the rank has ended. `pid` is the rank's process id.
    """
    if _Worker.shielded_pid == os.getpid():
        return
    _Worker.shielded_pid = os.getpid()
    rank = multiprocessing.parent_process()  # under a fork server that is not the parent
    parent, start_child = pid or (rank and rank.pid) or os.getppid(), subprocess.Popen.__init__

    def is_meant() -> bool:
        if signal.sigwaitinfo([SIGTERM]).si_pid != parent:
            return False
        time.sleep(_HANDLER_SECONDS)
        return not _does_parent_need_its_workers()

    def wait() -> None:
        while not is_meant():
            background.Task(end_with_parent, is_loop=True)
        os._exit(0)  # as torch's own handler does

    def end_with_parent(pause: float = 0.05) -> None:
        while processes.state_of(parent) != "gone":
            time.sleep(pause)
        os._exit(0)

    def start_unblocked(*args: Any, **kwargs: Any) -> None:
        """Starts a subprocess with SIGTERM unblocked. With the inherited mask, the worker could not terminate it."""
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
        try:
            start_child(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    if CAN_SHIELD and background.Task(wait, is_loop=True).is_running:
        signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])
        subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]
        os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM]))
        if parent != os.getppid():  # torch watches only the fork server, which stays for as long as any worker does.
            background.Task(lambda: end_with_parent(_RANK_POLL_SECONDS), is_loop=True)


@functools.cache
def shield_unforked_workers() -> None:
    """Makes workers that are spawned, or that come from a fork server, outlive SIGTERM as forked ones do.

    The wrappers stay, and only pass calls on unless a loader starts a worker while SIGTERM is being caught.
    """
    if CAN_SHIELD:
        for module in (popen_spawn_posix, popen_forkserver):
            wrapt.wrap_function_wrapper(module, "Popen._launch", _launch)
        wrapt.wrap_function_wrapper(forkserver, "connect_to_new_process", _connect)


def _catcher_for_a_worker() -> SigtermCatcher | None:
    """Returns the active catcher if this thread is starting a loader's worker, and otherwise None."""
    return catcher if (catcher := Catchers.own) and catcher.is_forking_a_worker() else None


class _Shield:
    """Travels with a worker's pickled process, and has the worker call `_arrive` as it unpickles that."""

    def __init__(self, catcher: SigtermCatcher) -> None:
        self._flags = catcher.flags

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (os.getpid(), self._flags)


def _arrive(parent: int, flags: Any) -> None:
    Catchers.parents_flags = flags
    leave_to_parent(parent)


@contextlib.contextmanager
def _blocked_for_children() -> Iterator[None]:
    """Blocks SIGTERM on this thread, so that a program started in the block has it blocked from the start."""
    resource_tracker.ensure_running()  # Starting that later would unblock the signal.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _launch(launch: Callable[..., Any], _popen: object, args: Any, kwargs: Any) -> Any:
    if not (catcher := _catcher_for_a_worker()):
        return launch(*args, **kwargs)
    args[0]._config["safe_accelerate.sigterm"] = _Shield(catcher)
    with _blocked_for_children():
        return launch(*args, **kwargs)


def _connect(connect: Callable[..., Any], _instance: object, args: Any, kwargs: Any) -> Any:
    if _catcher_for_a_worker():
        connect = _server_for_workers(os.getpid()).connect_to_new_process
    return connect(*args, **kwargs)


@functools.cache
def _server_for_workers(_pid: int) -> forkserver.ForkServer:
    """Returns a second fork server, which starts with SIGTERM blocked and ends once its clients have.

    The script's own server cannot be used. It may already be running, and the script must be able to terminate the
    other children that come from it.
    """
    server = forkserver.ForkServer()
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return server
