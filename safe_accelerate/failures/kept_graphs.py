"""Looks for autograd graphs that a failed script still holds, and for the variables that hold them."""

import itertools
import traceback
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..compat import autograd_graph, torch_internals
from ..runtime import user_code
from ..system import interpreter
from ..system.clock import Deadline
from ..tensors import nested
from . import holdings

_SECONDS = 0.4  # The other ranks' reports wait only briefly for this one.
_NODE_BYTES = 500  # A node takes about this much host memory, even after its backward pass.


class Kept(NamedTuple):
    """What graphs hold on one device."""

    size: int  # bytes, without the weights
    holder: str | None  # the variable that holds the most, if that is known
    passes: int  # the fewest times that the holder's graph has saved any one weight
    is_complete: bool  # False if the search has run out of time


def frames_of(error: BaseException) -> list[FrameType]:
    """Returns the frames that the error has passed through, outermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def variables(frames: list[FrameType]) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields the name of each of the user's variables that leads to tensors with a graph, and those tensors."""
    users = [each for each in frames if user_code.owner(each.f_code.co_filename) == user_code.USER]
    scopes = {id(scope): scope for each in reversed(users) for scope in (each.f_locals, each.f_globals)}
    for name, value in [item for scope in scopes.values() for item in list(scope.items())]:
        if not name.startswith("__") and (found := [it for it in nested.tensors_behind([value]) if it.grad_fn]):
            yield name, found


def find(error: BaseException, device: torch.device, old_nodes_end: int | None = None, expected: float = 0) -> Kept:
    """Measures the graphs that the script holds outside any module's forward pass.

    With `old_nodes_end`, only nodes with a lower number count. If the script's variables lead to fewer than `expected`
    bytes, all tensors of the process are searched, which takes longer.
    """
    outside = list(itertools.takewhile(lambda each: not autograd_graph.is_module_call(each), frames_of(error)))
    deadline, seen, counted, found = Deadline(_SECONDS), set[object](), {0}, list[Kept]()

    def roots() -> Iterator[tuple[str | None, list[Tensor]]]:
        yield from variables(outside)
        if sum(each.size for each in found) < expected:
            yield None, interpreter.instances_of([Tensor])

    for name, tensors in roots():
        size, saves = 0, Counter[int]()
        for node in autograd_graph.nodes_behind(tensors, seen):
            if deadline.is_over():
                break
            if old_nodes_end is not None and autograd_graph.number_of(node) >= old_nodes_end:
                continue
            size += _NODE_BYTES * (device.type == "cpu")
            for each in autograd_graph.saved_by(node):
                if isinstance(base := torch_internals.base(each), nn.Parameter):
                    saves[id(base)] += 1
                elif (storage := holdings.storage_on(device, each))[0] not in counted:
                    counted.add(storage[0])
                    size += storage[1]
        found.append(Kept(size, name, min(saves.values(), default=0), True))
        if deadline.is_over():
            break
    # A variable that holds the first tensors of a long list is the holder of the rest too.
    named = [each for each in found if each.holder and each.size * 10 >= sum(it.size for it in found)]
    most = max(named, key=lambda each: each.size, default=Kept(0, None, 0, True))
    return most._replace(size=sum(each.size for each in found), is_complete=not deadline.is_over())
