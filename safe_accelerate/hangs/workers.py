"""Lets a rank see the stacks of its workers. Each worker writes its stacks to an in-memory file once a second.

The workers are those of a DataLoader, and the forked ones of `Pool`, `ProcessPoolExecutor` and `datasets.map`. A signal
could fetch a stack on demand instead, but it would interrupt a read that is only slow.

Any other child is left as it is, because one that makes a sandbox has to have a single thread. Only the line that
started it is known.
"""

import contextlib
import json
import os
import sys
import threading
import time
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from .. import settings
from ..compat import data_loader
from ..patching.installer import active_guards
from ..runtime import stacks, state, user_code
from ..runtime.user_code import Line
from ..system import background, interpreter, processes, standard_frames
from ..system.memory_file import MemoryFile
from .diagnosis.snapshot import Worker

_NAME = "safe_accelerate_worker {}"  # by pid, since a worker's own children inherit its file
_SECONDS = 1.0
_STALE_SECONDS = 5.0  # A worker that has not written for this long is in a native call that holds the GIL.
_MOST_THREADS = 8


@dataclass
class _Publisher:
    """Whether this process publishes its stacks."""

    is_started: bool = False


def on_worker() -> None:
    """Starts a background thread that publishes this worker's stacks, unless there is one. It does not block.

    Handles the `WORKER` event, in a DataLoader worker as it starts.
    """
    main, own = threading.get_ident(), state.current[_Publisher]

    def publish() -> None:
        # The worker's code may close our file, or delete functions of the standard library to make a sandbox.
        with contextlib.suppress(Exception):
            time.sleep(_SECONDS)  # most workers of a short epoch are gone by then
            file = MemoryFile(_NAME.format(os.getpid()), owns_descriptor=False)
            while main in interpreter.listed_threads and file.is_still_open:
                file.write(json.dumps(_own_stacks(main)))
                os.utime(file.descriptor)
                time.sleep(_SECONDS)

    if not own.is_started:
        own.is_started = True
        background.Task(publish, is_loop=True)


def _own_stacks(main: int) -> list[list[Line]]:
    """Returns the stacks of this worker's threads, with the main thread's first."""
    frames = stacks.scripts_frames()
    found = [stacks.lines(frames.pop(main, None)), *map(stacks.lines, list(frames.values())[:_MOST_THREADS])]
    return [standard_frames.since_the_fork(stack) for stack in found]


class _Starts(WeakKeyDictionary[Any, tuple[Line, ...]]):
    """The script's line that started each forked child, by multiprocessing's handle for that child."""


def _is_forking_a_child(caller: FrameType | None) -> bool:
    is_on = "job" in active_guards and "hangs" not in settings.current.disable
    return is_on and caller is not None and standard_frames.forks_a_worker(caller.f_code.co_filename)


def _before_fork() -> None:
    if _is_forking_a_child(caller := sys._getframe().f_back) and caller:
        state.current[_Starts][caller.f_locals["self"]] = stacks.call_site(1)


def _after_fork() -> None:
    if _is_forking_a_child(caller := sys._getframe().f_back):
        library = takewhile(lambda line: user_code.owner(line.file) == user_code.STANDARD, stacks.lines(caller))
        if standard_frames.is_in_a_pool(list(library)):
            on_worker()


def start_of(pid: int) -> list[Line]:
    """Returns the script's line that started a forked child, or an empty list if that is not known."""
    return next(
        (list(site) for child, site in list(state.current[_Starts].items()) if vars(child).get("pid") == pid), []
    )


def stacks_of(pid: int) -> list[list[Line]]:
    """Returns a worker's stacks, with its main thread's first. The list is empty if it has sent none lately."""
    with contextlib.suppress(OSError, ValueError):
        text = MemoryFile.read_from(pid, _NAME.format(pid), _STALE_SECONDS)
        return [[Line(*line) for line in stack] for stack in json.loads(text)]
    return []


def stacks_of_all() -> dict[int, list[list[Line]]]:
    """Returns the stacks of each descendant that has sent some, by pid. This is slow, as it lists all processes."""
    return {child.pid: found for child in processes.descendants() if (found := stacks_of(child.pid))}


def has_a_task(stack: list[Line]) -> bool:
    """Returns whether a child that is not a loader's worker runs anything but multiprocessing's own code."""
    is_for_a_loader = any(data_loader.is_worker_loop(line.function) for line in stack)
    return not is_for_a_loader and any(user_code.owner(line.file) != user_code.STANDARD for line in stack)


def loader_worker_waited_for(thread: int) -> list[Worker]:
    """Returns the DataLoader worker whose batch `thread` is waiting for, if there is one."""
    if (worker := data_loader.worker_waited_for(stacks.scripts_frames().get(thread))) is None:
        return []
    stack = next(iter(stacks_of(worker.pid)), [])
    own = stack[: next((at for at, line in enumerate(stack) if data_loader.is_worker_loop(line.function)), None)]
    return [Worker(*worker, user_code.place(own), user_code.format_stack(own))]


def may_wait_for_one(stack: list[Line]) -> bool:
    """Returns whether the thread with this stack is in a call of multiprocessing or of an executor."""
    call = list(takewhile(lambda line: user_code.owner(line.file) == user_code.STANDARD, stack))
    return standard_frames.is_in_multiprocessing(call)


def waited_for() -> list[Worker]:
    """Returns the workers of a pool that a thread may be waiting for. This is slow."""
    found = {pid: main for pid, (main, *_) in stacks_of_all().items() if has_a_task(main)}
    return [Worker(None, pid, user_code.place(stack), user_code.format_stack(stack)) for pid, stack in found.items()]


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
