"""Keeps a tensor and its twin equal after every operation, since on one device they would be the same memory.

They stay separate tensors, with the devices and strides that upstream gives them, so code that writes to neither
computes exactly what it did before.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..compat import torch_internals
from ..tensors.nested import tensors_in
from . import messages
from .placement import Placement
from .writes import Copy, memory_of, name_of, write_into, written_by

_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # sizes, strides and offset
_MOST_KEPT = 16  # Each link slows every operation under the retry mode, and a module may store all its inputs.
_MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})


class _Thread(threading.local):
    links: tuple["Link", ...] = ()  # oldest first


thread = _Thread()


def _geometry(tensor: Tensor) -> _Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def has_gaps(original: Tensor, twin: Tensor) -> bool:
    """Returns whether the original's strides differ from those of its dense twin, as for a slice."""
    layouts = zip(original.shape, original.stride(), twin.stride(), strict=False)
    return any(size > 1 and theirs != ours for size, theirs, ours in layouts)


class _End:
    """One side of a link. It holds its tensor weakly, so that the link does not keep an activation in memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.memory = weakref.ref(tensor.untyped_storage())
        self.base = weakref.ref(torch_internals.base(tensor))
        self.geometry, self.dtype, self.device = _geometry(tensor), tensor.dtype, tensor.device
        self.seen = self.version()
        self.flagged = False  # marks a write that the version counter misses, as in inference mode

    def version(self) -> int | None:
        base = self.base()
        return None if base is None else torch_internals.version(base)

    def is_written(self) -> bool:
        return self.flagged or self.version() not in (None, self.seen)

    def holds(self, tensors: Iterable[Tensor]) -> bool:
        memory = self.memory()
        return memory is not None and any(memory_of(tensor) is memory for tensor in tensors)

    def view(self, geometry: _Geometry) -> Tensor:
        base, (sizes, strides, offset) = self.base(), geometry
        if base is None or base.dtype != self.dtype or not self.holds([base]):
            memory: Any = self.memory()
            return torch.empty(0, dtype=self.dtype, device=self.device).set_(memory, offset, sizes, strides)
        return base if _geometry(base) == geometry else base.as_strided(sizes, strides, offset)

    def take(self, other: "_End") -> bool:
        """Copies the other end's values into this end, and returns whether that was possible."""
        if not write_into(self.view(self.geometry), other.view(other.geometry)):
            return False
        self.flagged = True  # Other links to this memory must see the write.
        return True


class Link:
    """A tensor and its copy, which would be one piece of memory on one device."""

    def __init__(self, state: Placement, original: Tensor, twin: Tensor, in_call: bool) -> None:
        # Held weakly, because the state leads to the offloaded weights and a link can outlive the model.
        self.state = weakref.ref(state)
        self.original, self.twin = _End(original), _End(twin)
        self.in_call = in_call  # the module that got the twin is still running
        # Copies made during that call, where the twin gave a view but the original would not have.
        self.clones: list[Copy] = []
        self.kept = False  # the module stored the twin, and did not return it
        # Autograd may have saved the twin. Writing to it would then fail a job that runs under upstream.
        self.may_be_saved = False
        self.stale = False  # such a twin has missed a write, which matters only if it is read
        self.broken = False
        self.has_gaps = has_gaps(original, twin)

    def ends(self) -> tuple[_End, _End]:
        return self.original, self.twin

    def locate(self, view: Tensor) -> _Geometry | None:
        """Returns where a view of the twin lies in the original, or None if the strides there allow no such view."""
        sizes, strides, _ = self.twin.geometry
        dimensions = [dimension for dimension, size in enumerate(sizes) if size > 1]
        start = int(view.storage_offset())

        def index(offset: int) -> list[int]:
            return [offset // strides[d] % sizes[d] for d in dimensions]

        def address(indices: list[int]) -> int:
            return sum(i * self.original.geometry[1][d] for i, d in zip(indices, dimensions, strict=True))

        if view.dtype != self.twin.dtype or not view.numel():
            return None
        if not self.has_gaps:
            return tuple(view.shape), view.stride(), self.original.geometry[2] + start
        steps = [index(stride) for stride in view.stride()]
        for position, (first, d) in enumerate(zip(index(start), dimensions, strict=True)):
            if first + sum(step[position] * (n - 1) for step, n in zip(steps, view.shape, strict=True)) >= sizes[d]:
                return None  # The view runs over the end of a row, where the original has a gap.
        return tuple(view.shape), tuple(map(address, steps)), self.original.geometry[2] + address(index(start))

    def give_up(self) -> None:
        """Marks the link as broken, and warns that a write was lost."""
        self.broken = True
        if state := self.state():
            messages.lost_write(state, self.original.device)

    def proved_necessary(self) -> None:
        """Makes the module link its inputs on all later calls, and not only on its first calls."""
        if self.in_call and (state := self.state()):
            state.shares_inputs = True


def link(state: Placement, original: Tensor, twin: Tensor, in_call: bool = False) -> Link | None:
    """Links `twin` to `original` for this thread. Returns None if either has no plain storage."""
    if memory_of(original) is None or memory_of(twin) is None:
        return None
    thread.links += (made := Link(state, original, twin, in_call),)
    return made


def unlink(links: Iterable[Link]) -> None:
    gone = set(links)
    thread.links = tuple(link for link in thread.links if link not in gone)


def _live() -> tuple[Link, ...]:
    whole = (link for link in thread.links if not link.broken and link.original.memory() is not None)
    thread.links = tuple(link for link in whole if link.twin.memory() is not None)
    return thread.links


def synchronize() -> None:
    """Propagates this thread's writes from twins to their originals, and from there to every other twin."""
    if not any(link.twin.is_written() or link.original.is_written() for link in _live()):
        return
    # This keeps the storages from being freed in the middle of a copy.
    _held = [end.memory() for link in thread.links for end in link.ends()]
    links = _live()
    ends = [end for link in links for end in link.ends()]
    sources = []
    for link in reversed(links):
        if link.twin.is_written():
            sources.append(link)
            base = link.original.base()
            if (base is not None and torch_internals.is_saved_by_its_maker(base)) or not link.original.take(link.twin):
                link.give_up()
            _spread_flags(ends)
    for link in links:
        if link not in sources and link.original.is_written():
            link.proved_necessary()
            if link.may_be_saved:
                link.stale = True
            elif not link.twin.take(link.original):
                link.give_up()
            _spread_flags(ends)
    for end in ends:
        end.seen, end.flagged = end.version(), False


def _spread_flags(ends: list[_End]) -> None:
    flagged = {id(end.memory()) for end in ends if end.flagged}
    for end in ends:
        end.flagged = id(end.memory()) in flagged


def after_operation(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """Propagates an operation's writes to linked tensors, and returns its result, cloned if it must not be a view.

    The retry mode calls this after every operation while the thread has links.
    """
    links = _live()
    if blind := [end for link in links for end in link.ends() if end.version() is None]:
        written = written_by(function, args, kwargs)
        for end in blind:
            end.flagged |= end.holds(written)
    for link in links:
        if link.in_call and link.original.holds(tensors_in((args, kwargs))):
            link.proved_necessary()
        if link.stale and link.twin.holds(tensors_in((args, kwargs))):
            link.give_up()
        if link.has_gaps and name_of(function) in _MAY_COPY and link.twin.holds(tensors_in(result)):
            # The twin is dense, so these functions return a view of it where they would have copied the original.
            place = link.locate(result)
            if place is None or (name_of(function) == "contiguous" and not link.original.view(place).is_contiguous()):
                clone = Copy(result, Tensor.clone)
                link.clones += [clone] if link.in_call else []
                result = clone.twin
    synchronize()
    return result


def need_retry_mode(arguments: object) -> bool:
    """Returns whether a module with these arguments could make or miss a write that syncing on return would not fix."""
    for link in _live():
        delicate = [end for end in link.ends() if link.has_gaps or end.version() is None]
        if link.in_call or link.stale or any(end.holds(tensors_in(arguments)) for end in delicate):
            return True
    return False


def origin_of(tensor: Tensor) -> Tensor:
    """Returns the matching view of the tensor from which `tensor` was copied, or `tensor` itself if there is none."""
    for older in reversed(_live()):
        if not older.kept and older.twin.holds([tensor]) and (place := older.locate(tensor)) is not None:
            tensor = older.original.view(place)
    return tensor


def end_call() -> None:
    """Drops the links left from the model's last call, and warns of writes that the script has made since, unseen."""
    # A stored twin is unlinked once written, since a script that refills its input buffer relies on it being a copy.
    kept = [link for link in _live() if link.kept and not (link.original.is_written() or link.twin.is_written())]
    for link in [link for link in thread.links if not link.kept]:
        base = link.original.base()
        # An optimizer writes to such a tensor between calls.
        trains = base is not None and base.is_leaf and base.requires_grad
        if link.twin.is_written() or (link.original.is_written() and not trains):
            link.give_up()
    thread.links = tuple(kept[-_MOST_KEPT:])
