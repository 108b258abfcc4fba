"""Copies that would be one piece of memory on one device, kept equal after every operation.

They stay separate tensors, with the devices and strides that upstream gives them, so code that writes to none of them
computes just what it did.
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
_MOST_KEPT = 16  # each link slows every operation under the retry mode, and a module may collect all its inputs
_MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})


class _Thread(threading.local):
    """What each thread keeps."""

    links: tuple["Link", ...] = ()  # oldest first


thread = _Thread()


def _geometry(tensor: Tensor) -> _Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def has_gaps(original: Tensor, twin: Tensor) -> bool:
    layouts = zip(original.shape, original.stride(), twin.stride(), strict=False)
    return any(size > 1 and theirs != ours for size, theirs, ours in layouts)


class _End:
    """One side of a link. It is held weakly, or the link would keep an activation on its device."""

    def __init__(self, tensor: Tensor) -> None:
        self.memory = weakref.ref(tensor.untyped_storage())
        self.base = weakref.ref(torch_internals.base(tensor))
        self.geometry, self.dtype, self.device = _geometry(tensor), tensor.dtype, tensor.device
        self.seen = self.version()
        self.flagged = False  # a write that no version shows, as in inference mode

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
        if not write_into(self.view(self.geometry), other.view(other.geometry)):
            return False
        self.flagged = True  # for the other links to this memory
        return True


class Link:
    """A tensor and its copy, which would be one piece of memory on one device."""

    def __init__(self, state: Placement, original: Tensor, twin: Tensor, in_call: bool) -> None:
        self.state = weakref.ref(state)  # it leads to the offloaded weights, and a link can outlive the model
        self.original, self.twin = _End(original), _End(twin)
        self.in_call = in_call  # the module that got the twin is still running
        self.clones: list[Copy] = []  # made in that call, in place of views that the original would not have given
        self.kept = False  # the module stored the twin, and did not return it
        self.may_be_saved = False  # by autograd: a write to the twin would then end a job that upstream lets run
        self.stale = False  # such a twin has missed a write, which matters once it is read
        self.broken = False
        self.has_gaps = has_gaps(original, twin)

    def ends(self) -> tuple[_End, _End]:
        return self.original, self.twin

    def locate(self, view: Tensor) -> _Geometry | None:
        """Where a view of the twin lies in the original, if the original's strides allow such a view."""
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
                return None  # it runs over the end of a row, where the original has a gap
        return tuple(view.shape), tuple(map(address, steps)), self.original.geometry[2] + address(index(start))

    def give_up(self) -> None:
        self.broken = True
        if state := self.state():
            messages.lost_write(state, self.original.device)

    def proved_necessary(self) -> None:
        if self.in_call and (state := self.state()):
            state.shares_inputs = True


def link(state: Placement, original: Tensor, twin: Tensor, in_call: bool = False) -> Link | None:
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
    """Writes travel up to the originals, and from there down to every other copy."""
    if not any(link.twin.is_written() or link.original.is_written() for link in _live()):
        return
    _held = [end.memory() for link in thread.links for end in link.ends()]  # against a collection in mid-copy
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
            # The twin has no gaps, so these give a view of it where on the original they would make a new tensor.
            place = link.locate(result)
            if place is None or (name_of(function) == "contiguous" and not link.original.view(place).is_contiguous()):
                clone = Copy(result, Tensor.clone)
                link.clones += [clone] if link.in_call else []
                result = clone.twin
    synchronize()
    return result


def need_retry_mode(arguments: object) -> bool:
    """Whether a module that gets these arguments could make or miss a write that its return would not pass on."""
    for link in _live():
        delicate = [end for end in link.ends() if link.has_gaps or end.version() is None]
        if link.in_call or link.stale or any(end.holds(tensors_in(arguments)) for end in delicate):
            return True
    return False


def origin_of(tensor: Tensor) -> Tensor:
    """The same view of the tensor that this one was copied from, if there is one."""
    for older in reversed(_live()):
        if not older.kept and older.twin.holds([tensor]) and (place := older.locate(tensor)) is not None:
            tensor = older.original.view(place)
    return tensor


def end_call() -> None:
    """Ends links that outlived the model's call: no operation of the script's has been seen since."""
    # A script that refills its input buffer counts on the model having a copy.
    kept = [link for link in _live() if link.kept and not (link.original.is_written() or link.twin.is_written())]
    for link in [link for link in thread.links if not link.kept]:
        base = link.original.base()
        trains = base is not None and base.is_leaf and base.requires_grad  # an optimizer writes to it between calls
        if link.twin.is_written() or (link.original.is_written() and not trains):
            link.give_up()
    thread.links = tuple(kept[-_MOST_KEPT:])
