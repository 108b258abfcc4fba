"""Carries the RNG states of a loader's workers into a checkpoint and back, so that no batch is fetched again.

A worker that has drawn a random number keeps its states after its latest fetches in a file in memory, which the rank
reads at a save. On a resume, a state travels to the worker with the indices of the batch that needs it.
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
_SLOTS = 64  # A worker is at most this many fetches ahead of the batch at which the script saves.
_HEADER = struct.Struct("=qI")  # the fetches that the worker had made, and the length of the state


class _Worker:
    """This worker's count of its fetches, and its file once it has drawn."""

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
    """Handles WORKER, in the worker's process, by following its fetches."""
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
    """Stands for a batch's indices on their way to a worker. It arrives as the indices, and sets the worker's RNG."""

    def __init__(self, indices: Any, states: bytes) -> None:
        self.indices, self.states = indices, states

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.indices, self.states)


def _arrive(indices: Any, states: bytes) -> Any:
    with contained("the restoring of a worker's RNG"):
        rng.put(states)
        state.current[_Worker].untouched = b""  # The worker's seed no longer explains its state.
    return indices


def has_drawn(pid: int) -> bool:
    """Returns whether that worker is alive and has drawn a random number in a fetch."""
    return any(name == _FILE for _, name in memory_file.held_by(pid))


def rng_after(pid: int, fetches: int) -> bytes | None:
    """Returns the RNG states that a worker had after so many fetches.

    They are empty if it had drawn nothing by then, and None if the worker has ended or has come too far since.
    """
    for path in (path for path, name in memory_file.held_by(pid) if name == _FILE):
        with signals.suppress(OSError), open(path, "rb") as file:
            slot = os.pread(file.fileno(), rng.SLOT_BYTES, _offset(fetches)).ljust(_HEADER.size, b"\0")
            number, length = _HEADER.unpack_from(slot)
            return slot[_HEADER.size :][:length] if number in (0, fetches) else None
    return b"" if processes.state_of(pid) != "gone" else None
