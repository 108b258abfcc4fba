"""Finds an optimizer that was built before its model got an adapter, a new layer or a wrapper with new parameters.

Parameters with gradients and no optimizer prove nothing alone, since a script may train only a part of its model. So
the optimizer must also hold tensors that get no gradient: the ones that the new parameters have replaced.

The gradients are looked at after a few of the first backward passes, and then whenever the number of steps has doubled.
Only an optimizer that is suspected gets a hook, which confirms the finding at its next steps. All of this runs on the
training thread.
"""

import bisect
import gc
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from ...compat import huggingface, torch_internals
from ...log import contained
from ...patching.table import CHECKING_OPTIMIZERS
from ...runtime import events, state
from ...tensors import weights
from . import common
from .common import Optimizers

_PASSES_TO_LOOK_AT = (1, 2, 4)  # A GAN's models take turns.
_MOST_LOOKS, _MOST_SUSPECTS, _MOST_PASSES = 96, 8, 1024
_STEPS_TO_CONFIRM = 3
_NO_GRADIENT_TO_UNSCALE = "No inf checks were recorded"  # GradScaler's error for an optimizer with no gradient
_ADVICE = (
    "An optimizer keeps the tensors that the model had when the optimizer was built. An adapter, a resized or replaced "
    "layer, fully_shard and to_empty all make new ones.\nBuild the optimizer after the last such change to the model."
)


class Untrained(NamedTuple):
    """The evidence against one optimizer."""

    parameters: dict[str, Tensor]  # They have gradients, and no optimizer holds them.
    reason: str  # what the optimizer holds instead


@dataclass
class _Suspect:
    """An optimizer that has our hook."""

    hook: Any
    steps: int = 0  # in a row, at which the evidence has held
    values: list[Any] = field(default_factory=list)  # a sample of the untrained parameters at the first of those steps
    is_decided: bool = False


class _Check:
    """The state of this check on this rank."""

    passes = looks = 0  # Passes are counted from the latest `prepare`, and looks from the start.
    next_step = 0  # the step at which to look again
    accelerator: "ref[Any] | None" = None

    def __init__(self) -> None:
        self.suspects = WeakKeyDictionary[Any, _Suspect]()
        self.unprepared: list[ref[nn.Module]] | None = None  # None until they have been searched for


def on_prepared(accelerator: Any) -> None:
    """Handles PREPARED by starting the check again, since a new model or optimizer may begin a new stage."""
    check = state.current[_Check]
    if common.can_see_gradients(accelerator) and check.looks < _MOST_LOOKS:
        check.passes, check.next_step, check.accelerator = 0, state.current.steps, ref(accelerator)
        events.switch(CHECKING_OPTIMIZERS, True)


def on_after_backward(_accelerator: Any) -> None:
    """Handles the first AFTER_BACKWARD events. They cover an optimizer that is not prepared, too."""
    check = state.current[_Check]
    check.passes += 1
    if check.passes in _PASSES_TO_LOOK_AT:
        _look(check)
    last_pass = _MOST_PASSES if _remove_hooks(check) else _PASSES_TO_LOOK_AT[-1]
    events.switch(CHECKING_OPTIMIZERS, check.passes < last_pass)


def on_sampled_step() -> None:
    """Handles SAMPLED_STEP, which covers a model that changes later and a script that calls `loss.backward()`."""
    check = state.current[_Check]
    _remove_hooks(check)
    if state.current.steps >= check.next_step:
        check.next_step = 2 * state.current.steps
        _look(check)


def _remove_hooks(check: _Check) -> bool:
    """Removes the hooks that have decided, and returns whether any is left. A running hook cannot remove itself."""
    for suspect in check.suspects.values():
        if suspect.is_decided:
            suspect.hook.remove()
    return not all(each.is_decided for each in check.suspects.values())


def _look(check: _Check) -> None:
    """Gives each optimizer that seems to be stale its hook."""
    check.looks += 1
    for optimizer in list(_evidence(check, may_search=False))[:_MOST_SUSPECTS] if check.looks <= _MOST_LOOKS else ():
        if optimizer not in check.suspects:
            check.suspects[optimizer] = _Suspect(optimizer.register_step_pre_hook(_before_step))


def _before_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    """Reports the optimizer if the evidence holds at several steps, and nothing else has moved those parameters."""
    if torch.compiler.is_compiling() or state.current.is_capturing:
        return
    with contained("the check on optimizers"):
        check = state.current[_Check]
        if (suspect := check.suspects.get(optimizer)) is None or suspect.is_decided:
            return
        # Master weights have got their gradients by now, which clears their optimizer.
        found = _evidence(check).get(optimizer)
        suspect.steps, values = suspect.steps + 1, _sample(found) if found else []
        suspect.values = suspect.values or values
        suspect.is_decided = not found or values != suspect.values or suspect.steps == _STEPS_TO_CONFIRM
        if found and suspect.is_decided and values == suspect.values:
            _report(optimizer, found)


def on_error(error: Exception) -> None:
    """Handles ERROR by naming the cause of a loss scaler's error, which comes before the optimizer's first step."""
    if _NO_GRADIENT_TO_UNSCALE in str(error):
        for optimizer, found in _evidence(state.current[_Check]).items():
            if found:
                _report(optimizer, found, is_certain=False)


def _sample(found: Untrained) -> list[Any]:
    """Returns some values of the untrained parameters. It waits for the GPU, which only a suspected job pays for."""
    parts = (weights.first_values(each, 256) for each in list(found.parameters.values())[-8:])
    return [str(each.tolist()) for each in parts if each is not None]


def _evidence(check: _Check, may_search: bool = True) -> dict[Any, Untrained | None]:
    """Returns the evidence against each optimizer that seems to be stale, from the gradients as they are now.

    If no optimizer has a gradient and no model is prepared, the models have to be searched for. Unless `may_search`,
    all optimizers are then returned with None.
    """
    optimizers, accelerator = state.current[Optimizers], check.accelerator and check.accelerator()
    if not accelerator or not optimizers.is_complete:
        return {}
    held = {each: weights.parameters_of(each) for each in list(optimizers) if hasattr(each, "param_groups")}
    is_nothing_trained = not any(common.has_gradient(each) for tensors in held.values() for each in tensors)
    models = list(huggingface.prepared(accelerator, "models"))
    if is_nothing_trained and not models:
        if not may_search:
            return dict.fromkeys(held)
        models = _unprepared_models(check)
    named = [common.named_parameters(model) for model in models if isinstance(model, nn.Module)]
    in_a_model = {id(each) for parameters in named for each in parameters.values()}
    in_an_optimizer = {id(each) for tensors in held.values() for each in tensors}
    found: dict[Any, Untrained | None] = {}
    for parameters in named:
        model = list(parameters.values())
        untrained = {
            name: it for name, it in parameters.items() if id(it) not in in_an_optimizer and common.has_gradient(it)
        }
        for optimizer, tensors in held.items() if untrained else ():
            outside = [each for each in tensors if id(each) not in in_a_model and each.is_leaf and each.grad is None]
            if any(not each.is_leaf or each.grad is not None for each in tensors):
                if outside and _have_been_replaced(optimizer, outside, list(untrained.values()), model):
                    count = f"{len(outside):,} tensor{'s' * (len(outside) > 1)}"
                    found[optimizer] = Untrained(untrained, f"holds {count} that the model no longer has")
            elif tensors and _was_built_for(model, tensors, outside, is_nothing_trained):
                is_frozen = not any(each.requires_grad for each in tensors)
                reason = "holds only frozen weights" if is_frozen else "holds no tensor that gets a gradient"
                found[optimizer] = Untrained(untrained, reason)
    return found


def _have_been_replaced(optimizer: Any, outside: list[Tensor], untrained: list[Tensor], model: list[Tensor]) -> bool:
    """Returns whether the optimizer's unused tensors stand where the untrained parameters stand in the model.

    An optimizer's groups keep the model's order. An unused head of the script's own stands elsewhere.
    """
    position, unused = {id(each): at for at, each in enumerate(model)}, set(map(id, outside))
    trained = sum(id(each) in position for each in weights.parameters_of(optimizer))
    if len(untrained) > max(2 * len(outside), trained):
        return False  # Most of the model is left out, which is a backbone that is not meant to be trained.
    gaps = sorted(position[id(each)] for each in untrained)
    for group in optimizer.param_groups:
        places = [position.get(id(each)) for each in group["params"] if id(each) in position or id(each) in unused]
        known = [(at, place) for at, place in enumerate([-1, *places, len(model)]) if place is not None]
        for (first, before), (last, after) in pairwise(known):
            has_a_gap = len(known) > 2 and bisect.bisect_right(gaps, before) < bisect.bisect_left(gaps, after)
            if last > first + 1 and not has_a_gap:
                return False
    return True


def _was_built_for(model: list[Tensor], held: list[Tensor], outside: list[Tensor], is_nothing_trained: bool) -> bool:
    """Returns whether an optimizer with no gradient was meant to train this model. Another's may be idle for now."""
    own = set(map(id, model))
    inside = [each for each in held if id(each) in own]
    if any(each.requires_grad for each in inside):
        return False  # That part of the model may be used later.
    shapes = {each.shape for each in model if not nn.parameter.is_lazy(each)}
    alike = sum(not nn.parameter.is_lazy(each) and each.shape in shapes for each in outside)
    return is_nothing_trained or len(inside) + alike > len(held) / 2


def _unprepared_models(check: _Check) -> list[nn.Module]:
    """Returns the outermost modules in this process. The search is slow, so it is made only once."""
    if check.unprepared is None:
        modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
        modules = [each for each in modules if torch_internals.is_initialized_module(each)]
        children = {id(child) for each in modules for child in nn.Module.children(each)}
        check.unprepared = [ref(each) for each in modules if id(each) not in children]
    return [model for each in check.unprepared if (model := each()) is not None]


def _report(optimizer: Any, found: Untrained, is_certain: bool = True) -> None:
    first, count = next(iter(found.parameters)), len(found.parameters)
    kind, verbs = type(optimizer).__name__, "get gradients but are" if count > 1 else "gets a gradient but is"
    summary = f"{common.and_more(first, count)} {verbs} never updated: the optimizer ({kind}) {found.reason}"
    site = state.current[Optimizers].get(optimizer, ())
    common.report("stale_optimizer", summary, _ADVICE, "built the optimizer", site, is_certain, tensor=first)
