"""Passes a module's writes to its copied inputs back to the caller, and returns the caller's own tensors as such."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import accelerate_hooks, torch_internals
from ..compat.accelerate_hooks import HOOK, OLD_FORWARD
from ..shutdown import policy
from ..tensors.nested import children, refill, tensors_behind, tensors_in
from . import aliases, messages
from .arguments import Arguments, Loader, Move
from .peer_copies import host_bytes
from .placement import ATTRIBUTE, TRIAL_CALLS, Placement
from .writes import Copy, memory_of

Pairs = list[tuple[Any, Any]]
_MACHINERY = torch_internals.MODULE_MACHINERY | {HOOK, OLD_FORWARD, "forward", ATTRIBUTE}


def link_inputs(state: Placement, moves: Iterable[Move]) -> list[aliases.Link]:
    """Links the copied inputs to their originals for one call. A module's first calls show whether it needs this."""
    copies = [copy for move in moves for copy in move.copies]
    state.copied_calls += bool(copies)
    return [link for copy in copies if (link := aliases.link(state, copy.original, copy.twin, in_call=True))]


def are_kept(moves: Iterable[Move], module: nn.Module, given: Arguments, output: Any) -> bool:
    """Returns whether a copied input has been stored in the module, or in an object that the caller holds."""
    attributes = [it for each in module.modules() for name, it in list(vars(each).items()) if name not in _MACHINERY]
    stored = tensors_behind([output, *given[0], *given[1].values(), *attributes])
    returned = tensors_in(output)
    twins = [copy.twin for move in moves for copy in move.copies]
    return any(_is_among(twin, stored) and not _is_among(twin, returned) for twin in twins)


def after_call(state: Placement, move: Move, links: list[aliases.Link], arguments: Arguments, output: Any) -> Any:
    """Applies the module's writes to the caller's objects, links the copies that live on, and returns the output."""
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
    tensors = [handed] if type(handed) is Tensor else tensors_in(handed)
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
        if torch_internals.may_share_memory(wanted, tensor) and memory_of(wanted) is memory_of(tensor):
            return True
    return False


def _write_back(state: Placement, copies: list[Copy], arguments: Arguments, linked: bool) -> None:
    # The list is made first, because one write-back changes the versions of other views of the same memory.
    for copy in [copy for copy in copies if copy.is_changed()]:
        written = copy.is_written()
        doubtful = memory_of(copy.original) is not None and (not written or has_other_views(copy, copies, arguments))
        state.shares_inputs |= doubtful
        if linked and memory_of(copy.original) is not None:
            continue
        if (written and not copy.pass_on()) or doubtful:
            messages.lost_write(state, copy.original.device)


def has_other_views(copy: Copy, copies: list[Copy], arguments: Arguments) -> bool:
    """Returns whether other arguments view the original's memory, so that the module could have read stale values."""
    others = [other.original for other in copies if other is not copy]
    reachable = tensors_behind((*arguments[0], *arguments[1].values()))
    return _is_among(copy.original, others + reachable) or aliases.has_gaps(copy.original, copy.twin)


class OutputMove(Move):
    """Moves a model's output. A copy of the caller's own tensor comes back as that tensor, or as a view of it."""

    def __init__(self, state: Placement, device: torch.device, load: Loader) -> None:
        super().__init__(device, load, in_dataclasses=False)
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
        # The tensor's autograd history may hold a hook or a custom backward that the original's lacks.
        twin = self._send(tensor)
        aliases.link(self._state, origin, twin)
        return twin


@contextlib.contextmanager
def between_graphs(state: Placement, pairs: Pairs, received: Arguments) -> Iterator[None]:
    """Applies to the caller's objects what a compiled module does to the copies that accelerate's hook made."""
    pairs = [] if not policy.may_act() else pairs
    containers = [(*pair, *map(children, pair)) for pair in mutable(pairs)]
    copies = [Copy(original, twin) for original, twin in pairs if _was_moved(original, twin)]
    # A tensor made in inference mode does not count the writes to it, so the first calls compare its values.
    on_trial = state.shares_inputs or state.copied_calls < TRIAL_CALLS
    values = {copy: host_bytes(copy.twin) for copy in copies if on_trial and _counts_no_writes(copy.twin)}
    state.copied_calls += bool(values)
    yield
    for original, twin, originals_parts, twins_parts in containers:
        if not is_changed(twins_parts, twin):
            continue
        if is_changed(originals_parts, original):
            messages.lost_change(state)
        else:
            unchanged = {key: originals_parts[key] for key in unchanged_keys(twins_parts, twin)}
            refill(original, children(twin) | unchanged)
    for copy in copies:
        differs = copy in values and not torch.equal(host_bytes(copy.twin), values[copy])
        state.shares_inputs |= differs
        if (differs or copy.is_written()) and (has_other_views(copy, copies, received) or not copy.pass_on()):
            messages.lost_write(state, copy.original.device)


def _was_moved(original: object, twin: Any) -> bool:
    return type(twin) is Tensor and isinstance(original, Tensor) and original.device != twin.device


def _counts_no_writes(twin: Tensor) -> bool:
    return twin.is_inference() and memory_of(twin) is not None and not twin.is_quantized


# dynamo traces the functions below, so they use plain Python and inspect no value that accelerate's hook does not.


def pairs_of(hook: Any, given: Any, received: Any) -> Pairs:
    """Pairs each value in the caller's arguments with the value that the module gets in its place."""
    from accelerate.hooks import AlignDevicesHook, SequentialHook

    hooks = hook.hooks if type(hook) is SequentialHook else [hook]
    if not all(type(each) is AlignDevicesHook for each in hooks):
        return []  # another hook may replace an argument on purpose
    skip_keys = [key for each in hooks for key in accelerate_hooks.skipped_keys(each)]
    return _within(given[0], received[0], []) + _within(given[1], received[1], skip_keys)


def _within(given: Any, received: Any, skip_keys: list[str]) -> Pairs:
    found: Pairs = []
    if isinstance(given, (tuple, list, dict)) and not hasattr(given, "to"):
        theirs = children(received)
        for key, part in children(given).items():
            if key in theirs and key not in skip_keys:
                found += [(part, theirs[key]), *_within(part, theirs[key], skip_keys)]
    return found


def mutable(found: Pairs) -> Pairs:
    return [(given, received) for given, received in found if isinstance(given, (list, dict))]


def unchanged_keys(before: dict[Any, Any], container: Any) -> list[Any]:
    return [key for key, part in children(container).items() if key in before and _is_same(before[key], part)]


def is_changed(before: dict[Any, Any], container: Any) -> bool:
    return not len(before) == len(container) == len(unchanged_keys(before, container))


def _is_same(before: Any, after: Any) -> bool:
    if type(before) is not type(after):
        return False
    if isinstance(before, (int, float, str)):
        return bool(before == after or (before != before and after != after))  # NaN is not equal to itself
    return before is after
