"""Finds a `zero_grad` that discards gradients before the optimizer's step has used them.

Scripts also discard gradients on purpose: a GAN those of its critic, adversarial training those of its attack, and
gradient surgery those that it has copied. So a discarded pass counts only if it was a micro-batch like the one that the
step did use, or if the step had no gradient left at all. That has to happen at each of an optimizer's first steps.

The handlers run on the training thread. They wait for a GPU only at a step that is already suspected.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from ...compat import huggingface
from ...patching.call import Call
from ...patching.table import CHECKING_ZERO_GRAD
from ...runtime import events, stacks, state
from ...runtime.user_code import Line
from ...tensors import weights
from . import common
from .common import Optimizers

_STEPS_TO_CONFIRM, _MOST_STEPS, _MOST_PASSES, _MOST_OPTIMIZERS = 3, 8, 1024, 8
_VALUES_SAMPLED = 64
_WITH_ACCUMULATE = (
    "Inside accumulate(), a prepared optimizer's zero_grad() acts only on the last micro-batch, and any other "
    "zero_grad() acts on every one.\nCall optimizer.zero_grad() right after optimizer.step(), and nowhere else."
)
_BY_HAND = "Call zero_grad() only right after optimizer.step(), under the same condition as that step."


class Pass(NamedTuple):
    """One backward pass."""

    site: tuple[Line, ...]
    is_accumulated: bool  # accelerate was told that more micro-batches follow before the step
    batches: int  # how many batches the loaders had given by then


@dataclass
class _Window:
    """What has happened to one optimizer's gradients since any optimizer last stepped."""

    discarded: int = 0  # how many of the passes came before the latest `zero_grad`
    cleared_at: tuple[Line, ...] = ()
    is_judged: bool = False
    # One of the optimizer's parameters, and a copy of its gradient's first values after the latest pass.
    witness: tuple[weights.ParameterRef, Tensor] | None = None


@dataclass
class _Check:
    """The state of this check on this rank."""

    accelerator: "ref[Any] | None" = None
    passes: list[Pass] = field(default_factory=list)  # since the latest step
    windows: dict[int, _Window] = field(default_factory=dict)  # by the id of accelerate's optimizer
    # For each optimizer, how many steps in a row have lost gradients, or None once it has been decided on.
    bad_steps: WeakKeyDictionary[Any, int | None] = field(default_factory=WeakKeyDictionary)
    has_stepped: bool = False  # An optimizer has stepped since the latest pass.
    steps: int = 0
    passes_in_all: int = 0


def on_prepared(accelerator: Any) -> None:
    """Handles PREPARED by starting the check again, since a new optimizer may begin a new stage."""
    if common.can_see_gradients(accelerator) and huggingface.prepared(accelerator, "optimizers"):
        state.current[_Check].steps = 0
        events.switch(CHECKING_ZERO_GRAD, True)


def _optimizers(check: _Check) -> list[Any]:
    accelerator = check.accelerator and check.accelerator()
    return huggingface.prepared(accelerator, "optimizers")[-_MOST_OPTIMIZERS:] if accelerator else []


def _with_gradients(optimizer: Any) -> Iterator[Tensor]:
    """Yields the optimizer's parameters that have a gradient, from the last. The first is often a sparse embedding."""
    return filter(common.has_gradient, reversed(weights.parameters_of(optimizer)))


def on_after_backward(accelerator: Any) -> None:
    """Handles AFTER_BACKWARD by recording the pass, and retires the check after the first steps."""
    check = state.current[_Check]
    if check.has_stepped:
        check.passes, check.windows, check.has_stepped, check.steps = [], {}, False, check.steps + 1
    check.accelerator, check.passes_in_all = ref(accelerator), check.passes_in_all + 1
    is_decided = all(check.bad_steps.get(each, 0) is None for each in _optimizers(check))
    if is_decided or check.steps >= _MOST_STEPS or check.passes_in_all > _MOST_PASSES:
        check.passes, check.windows = [], {}
        return events.switch(CHECKING_ZERO_GRAD, False)
    batches = sum(each.given for each in state.current.epochs)
    check.passes.append(Pass(stacks.call_site(), not accelerator.sync_gradients, batches))
    for optimizer in _optimizers(check):
        parameter = max(islice(_with_gradients(optimizer), 2), key=Tensor.numel, default=None)  # not a head's bias
        if parameter is not None and (values := weights.first_values(parameter.grad, _VALUES_SAMPLED)) is not None:
            window = check.windows.setdefault(id(optimizer), _Window())
            known = window.witness[0] if window.witness and window.witness[0]() is parameter else None
            window.witness = known or weights.ParameterRef(parameter, [optimizer]), values.clone()
    return None


def zero_grad(call: Call) -> Any:
    """Guards `zero_grad` of optimizers and modules, and records whose unused gradients it discards."""
    check, holder = state.current[_Check], call.args[0]
    if check.passes and not check.has_stepped:
        cleared = set(map(id, holder.parameters() if isinstance(holder, nn.Module) else weights.parameters_of(holder)))
        for optimizer in _optimizers(check):
            used = set(map(id, _with_gradients(optimizer)))
            if used and used <= cleared and (window := check.windows.get(id(optimizer))):
                window.discarded, window.cleared_at = len(check.passes), stacks.call_site(1)
    return call()


def on_after_step(optimizer: Any) -> None:
    """Handles AFTER_STEP by judging what was discarded before this step."""
    check = state.current[_Check]
    check.has_stepped, window = True, check.windows.get(id(optimizer))
    if not window or window.is_judged or (count := check.bad_steps.get(optimizer, 0)) is None:
        return
    window.is_judged = True
    if not _has_lost_gradients(check, window):
        if len(check.passes) > 1:  # The first step, or an epoch's last, may have one micro-batch, which shows nothing.
            check.bad_steps[optimizer] = None
        return
    check.bad_steps[optimizer] = count + 1 if count + 1 < _STEPS_TO_CONFIRM else None
    if check.bad_steps[optimizer] is None:
        _report(check, window)


def _has_lost_gradients(check: _Check, window: _Window) -> bool:
    """Returns whether the discarded passes were meant for this step."""
    if not window.discarded or not window.witness or (parameter := window.witness[0]()) is None:
        return False
    known = state.current[Optimizers]
    # An optimizer that is not prepared may have used those passes.
    are_all_steps_seen = known.is_complete and len(known) <= len(_optimizers(check))
    last, used = window.witness[1], weights.first_values(parameter.grad, _VALUES_SAMPLED)
    discarded, kept = check.passes[: window.discarded], check.passes[window.discarded :]
    if not kept:
        is_all_cleared = all(each.discarded == len(discarded) for each in check.windows.values())
        return are_all_steps_seen and is_all_cleared and (used is None or not used.any()) and bool(last.any())
    sites = {each.site for each in kept}
    alike = [each for each in discarded if each.site in sites]
    has_other_batches = are_all_steps_seen and any(each.batches < kept[0].batches for each in alike)
    are_micro_batches = has_other_batches or any(each.is_accumulated for each in alike)
    return are_micro_batches and used is not None and _is_a_multiple(used, last)


def _is_a_multiple(used: Tensor, last: Tensor) -> bool:
    """Returns whether the step used the last pass's gradient, perhaps clipped or unscaled, with nothing added back."""
    if used.shape != last.shape or not used.is_floating_point():
        return False
    first, second = (each.cpu().double() for each in (used, last))
    tolerance = max(4 * torch.finfo(used.dtype).eps, 1e-5)
    if len(first) == 1:  # Any number is a multiple of another.
        return bool(first == second)
    return bool((first / first.norm() - second / second.norm()).norm() < tolerance)


def _report(check: _Check, window: _Window) -> None:
    parameter = window.witness and window.witness[0]()
    accelerator = check.accelerator and check.accelerator()
    models = huggingface.prepared(accelerator, "models") if accelerator else []
    name = None if parameter is None else common.name_of(parameter, models)
    count, is_accumulated = len(check.passes), check.passes[0].is_accumulated
    if window.discarded == count:
        summary = "zero_grad discards all gradients before each optimizer step, so nothing is learned"
    else:
        summary = (
            f"zero_grad discards the gradients of {window.discarded:,} of the {count:,} backward passes of each step"
        )
    summary += f" (seen on {name})" if name else ""
    advice = _WITH_ACCUMULATE if is_accumulated else _BY_HAND
    common.report("cleared_gradients", summary, advice, "cleared the gradients", window.cleared_at, tensor=name)
