"""Saves and restores the RNG states of a loader's workers, so that a resume need not repeat earlier fetches.

Once a worker has drawn a random number, it writes its RNG states to an in-memory file after each fetch. The rank reads
that file at a save. On a resume, each state is sent to the worker with the indices of the batch that needs it.
"""

import itertools
import os
import struct
from typing import Any

import wrapt

from ..compat import data_loader
from ..log import contained
from ..runtime import state
from ..system import memory_file, processes, signals
from ..tensors import rng

_FILE = "safe_accelerate worker RNG"
_SLOTS = 64  # states kept per worker; a state is lost if the worker gets this many fetches ahead of the script
_HEADER = struct.Struct("=qI")  # the fetches that the worker had made, and the length of the state


class _Worker:
    """A worker's fetch counter and its file of RNG states. The file is created after the worker's first random draw."""

    def __init__(self) -> None:
        self.fetches = itertools.count(1)
        self.is_fetching = False
        self.untouched: bytes | None = None  # the state before the first fetch
        self.file: memory_file.MemoryFile | None = None

    def note_fetch(self) -> None:
        number, now = next(self.fetches), rng.take()
        if self.file or now != self.untouched:
            with signals.suppress(OSError):
                self.file = self.file or memory_file.MemoryFile(_FILE)
                os.pwrite(self.file.descriptor, _HEADER.pack(number, len(now)) + now, _offset(number))


def _offset(fetches: int) -> int:
    return fetches % _SLOTS * rng.SLOT_BYTES


def on_worker() -> None:
    """Handles WORKER in the worker's process, by wrapping `fetch` to record the RNG states after each call."""
    for fetcher in data_loader.fetcher_classes():
        wrapt.wrap_function_wrapper(fetcher, "fetch", _fetch)


def _fetch(original: Any, _fetcher: Any, args: Any, kwargs: Any) -> Any:
    worker = state.current[_Worker]
    if worker.is_fetching:  # The dataset reads from a loader of its own.
        return original(*args, **kwargs)
    if worker.untouched is None:
        worker.untouched = rng.take()
    try:
        worker.is_fetching = True
        return original(*args, **kwargs)
    finally:
        worker.is_fetching = False
        with contained("the record of a worker's RNG"):
            worker.note_fetch()


class IndicesWithRng:
    """Wraps a batch's indices for a worker. Unpickling it sets the worker's RNG states and gives the plain indices."""

    def __init__(self, indices: Any, states: bytes) -> None:
        self.indices, self.states = indices, states

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.indices, self.states)


def _arrive(indices: Any, states: bytes) -> Any:
    with contained("the restoring of a worker's RNG"):
        rng.put(states)
        # Record every fetch from now on, since the seed no longer gives this state.
        state.current[_Worker].untouched = b""
    return indices


def has_drawn(pid: int) -> bool:
    """Returns whether that worker is alive and has drawn a random number in a fetch."""
    return any(name == _FILE for _, name in memory_file.held_by(pid))


def rng_after(pid: int, fetches: int) -> bytes | None:
    """Returns the RNG states that worker `pid` had after its first `fetches` fetches.

    Returns b"" if the worker had drawn nothing by then, and None if it has exited or has overwritten those states.
    """
    for path in (path for path, name in memory_file.held_by(pid) if name == _FILE):
        with signals.suppress(OSError), open(path, "rb") as file:
            slot = os.pread(file.fileno(), rng.SLOT_BYTES, _offset(fetches)).ljust(_HEADER.size, b"\0")
            number, length = _HEADER.unpack_from(slot)
            return slot[_HEADER.size :][:length] if number in (0, fetches) else None
    return b"" if processes.state_of(pid) != "gone" else None
