"""What a module's caller gets back when the module was given copies: their changes, and its own tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import aliases, findings, private
from .copies import Copy, memory_of
from .nested import Arguments, Move, tensors_in
from .reach import attributes_below, tensors_behind
from .state import Placement


def link_inputs(state: Placement, moves: Iterable[Move]) -> list[aliases.Link]:
    """The first calls that get copies show whether it matters that they are copies."""
    copies = [copy for move in moves for copy in move.copies]
    state.copied_calls += bool(copies)
    return [link for copy in copies if (link := aliases.link(state, copy.original, copy.twin, in_call=True))]


def are_kept(moves: Iterable[Move], module: nn.Module, given: Arguments, output: Any) -> bool:
    """Whether a copy has been stored in the module, or in an object that its caller holds."""
    stored = tensors_behind([output, *given[0], *given[1].values(), *attributes_below(module)])
    returned = list(tensors_in(output))
    twins = [copy.twin for move in moves for copy in move.copies]
    return any(_is_among(twin, stored) and not _is_among(twin, returned) for twin in twins)


def settle(state: Placement, move: Move, links: list[aliases.Link], arguments: Arguments, output: Any) -> Any:
    """Apply the module's writes to the caller's objects, and link the copies that the caller now gets to see."""
    for copy in move.copies:
        if copy.is_changed():
            _write_back(state, move.copies, arguments, linked=bool(links))
            break
    handed = output
    if move.containers:
        output, refilled = move.restore(output)
        handed = output, refilled
    elif not move.copies:
        return output
    tensors = [handed] if type(handed) is Tensor else list(tensors_in(handed))
    for copy in move.copies:
        returned = _is_among(copy.twin, tensors)
        if (returned or state.keeps_inputs) and (link := aliases.link(state, copy.original, copy.twin)):
            link.kept, link.may_be_saved = not returned, not returned and torch.is_grad_enabled()
            state.shares_inputs |= link.has_gaps and returned
    for link in links:
        state.shares_inputs |= any(clone.is_written() or _is_among(clone.twin, tensors) for clone in link.clones)
    return output


def _is_among(wanted: Tensor, tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        if private.may_share_memory(wanted, tensor) and memory_of(wanted) is memory_of(tensor):
            return True
    return False


def _write_back(state: Placement, copies: list[Copy], arguments: Arguments, linked: bool) -> None:
    # Listed first, since one write-back outdates the other views of the same memory.
    for copy in [copy for copy in copies if copy.is_changed()]:
        written = copy.is_written()
        doubtful = memory_of(copy.original) is not None and (not written or is_entangled(copy, copies, arguments))
        state.shares_inputs |= doubtful
        if linked and memory_of(copy.original) is not None:
            continue
        if (written and not copy.pass_on()) or doubtful:
            findings.lost_write(state, copy.original.device)


def is_entangled(copy: Copy, copies: list[Copy], arguments: Arguments) -> bool:
    """A copy at the end is not enough: the module may have read stale values, or meant to write to a new tensor."""
    others = [other.original for other in copies if other is not copy]
    reachable = tensors_behind((*arguments[0], *arguments[1].values()))
    return _is_among(copy.original, others + reachable) or aliases.has_gaps(copy.original, copy.twin)


class Return(Move):
    """The move of a model's output. What was the caller's own tensor comes back as that tensor, or a view of it."""

    def __init__(self, state: Placement, device: torch.device, load: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__(device, load, records=False)
        self._state = state

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad or id(tensor) not in self._moved:
            self._moved[id(tensor)] = self._hand_back(tensor)
        return self._moved[id(tensor)]  # type: ignore[no-any-return]

    def _hand_back(self, tensor: Tensor) -> Tensor:
        origin = aliases.origin_of(tensor) if aliases.thread.links else tensor
        if origin is tensor or origin.device != self._device:
            return self._send(tensor)
        if not tensor.requires_grad:
            return origin.detach() if origin.requires_grad else origin
        # Its history may hold a hook or a custom backward, which the original's lacks.
        twin = self._send(tensor)
        aliases.link(self._state, origin, twin)
        return twin
