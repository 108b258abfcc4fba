"""Finds a `zero_grad` that discards gradients before the optimizer's step has used them.

Scripts also discard gradients on purpose: a GAN those of its critic, adversarial training those of its attack, and
gradient surgery those that it has copied. So a discarded pass counts only if it was a micro-batch like the one that the
step did use, or if the step had no gradient left at all. That has to happen at each of an optimizer's first steps.

The handlers run on the training thread, and read nothing from a GPU.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn

from ...compat import huggingface, torch_internals
from ...patching.call import Call
from ...patching.table import CHECKING_ZERO_GRAD
from ...runtime import events, stacks, state
from ...runtime.user_code import Line
from ...tensors import weights
from . import common
from .common import Optimizers

_STEPS_TO_CONFIRM, _MOST_STEPS, _MOST_PASSES, _MOST_OPTIMIZERS = 3, 8, 1024, 8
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
    # One of the optimizer's parameters, with the id and the version that its gradient had after the latest pass.
    witness: "tuple[ref[Tensor], int, int | None] | None" = None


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


def on_prepared(_accelerator: Any) -> None:
    state.current[_Check].steps = 0


def _optimizers(check: _Check) -> list[Any]:
    accelerator = check.accelerator and check.accelerator()
    return huggingface.prepared(accelerator, "optimizers")[-_MOST_OPTIMIZERS:] if accelerator else []


def _first_with_a_gradient(optimizer: Any) -> Tensor | None:
    return next((each for each in weights.parameters_of(optimizer) if each.is_leaf and each.grad is not None), None)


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
        if (parameter := _first_with_a_gradient(optimizer)) is not None and (gradient := parameter.grad) is not None:
            window = check.windows.setdefault(id(optimizer), _Window())
            window.witness = ref(parameter), id(gradient), torch_internals.version(gradient)
    return None


def zero_grad(call: Call) -> Any:
    """Guards `zero_grad` of optimizers and modules, and records whose unused gradients it discards."""
    check, holder = state.current[_Check], call.args[0]
    if check.passes and not check.has_stepped:
        cleared = set(map(id, holder.parameters() if isinstance(holder, nn.Module) else weights.parameters_of(holder)))
        for optimizer in _optimizers(check):
            used = {id(each) for each in weights.parameters_of(optimizer) if each.is_leaf and each.grad is not None}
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
        # An epoch's last step may have a single micro-batch, which shows nothing.
        if len(check.passes) > 1 or not count:
            check.bad_steps[optimizer] = None
        return
    check.bad_steps[optimizer] = count + 1 if count + 1 < _STEPS_TO_CONFIRM else None
    if check.bad_steps[optimizer] is None:
        _report(check, window)


def _has_lost_gradients(check: _Check, window: _Window) -> bool:
    """Returns whether the discarded passes were meant for this step."""
    if not window.discarded or not window.witness or (parameter := window.witness[0]()) is None:
        return False
    gradient, passes = parameter.grad, check.passes
    has_hidden_steps = len(state.current[Optimizers]) > len(_optimizers(check))  # Some optimizer is not prepared.
    if window.discarded == len(passes):
        is_empty = gradient is None or torch_internals.version(gradient) == (window.witness[2] or 0) + 1
        is_all_cleared = all(each.discarded == len(passes) for each in check.windows.values())
        return is_empty and is_all_cleared and not has_hidden_steps
    if gradient is None or id(gradient) != window.witness[1] or len({each.site for each in passes}) > 1:
        return False  # The script has put gradients of its own together, or the passes have different purposes.
    if passes[0].is_accumulated:
        return True
    batches = [each.batches for each in passes]
    # With no loader to tell the micro-batches apart, the proof is that nothing was added back to the last gradient.
    is_untouched = not any(batches) and torch_internals.version(gradient) == window.witness[2]
    return not has_hidden_steps and (len(set(batches)) == len(batches) or is_untouched)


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
            f"zero_grad discards the gradients of {window.discarded:,} of the {count:,} micro-batches of each step"
        )
    summary += f" (seen on {name})" if name else ""
    advice = _WITH_ACCUMULATE if is_accumulated else _BY_HAND
    common.report("cleared_gradients", summary, advice, "cleared the gradients", window.cleared_at, tensor=name)
