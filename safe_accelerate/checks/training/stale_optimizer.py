"""Finds an optimizer that was built before its model got an adapter, a new layer or a wrapper with new parameters.

Parameters with gradients and no optimizer prove nothing alone, since a script may train only a part of its model. So
the optimizer must also hold tensors that get no gradient: the ones that the new parameters have replaced.

The gradients are looked at after a few of the first backward passes. Only an optimizer that is suspected then gets a
hook, which confirms the finding at its next steps. All of this runs on the training thread.
"""

import gc
from dataclasses import dataclass, field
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
_MOST_LOOKS, _MOST_PASSES = 48, 1024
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
    accelerator: "ref[Any] | None" = None

    def __init__(self) -> None:
        self.suspects = WeakKeyDictionary[Any, _Suspect]()
        self.unprepared: list[ref[nn.Module]] | None = None  # None until they have been searched for


def on_prepared(_accelerator: Any) -> None:
    state.current[_Check].passes = 0


def on_after_backward(accelerator: Any) -> None:
    """Handles AFTER_BACKWARD by looking for suspects, and retires the check when none is left."""
    check = state.current[_Check]
    check.passes, check.accelerator = check.passes + 1, ref(accelerator)
    if check.passes in _PASSES_TO_LOOK_AT and check.looks < _MOST_LOOKS:
        check.looks += 1
        for optimizer in _evidence(check):
            if optimizer not in check.suspects:
                check.suspects[optimizer] = _Suspect(optimizer.register_step_pre_hook(_before_step))
    is_decided = all(each.is_decided for each in check.suspects.values())
    if check.passes >= (_PASSES_TO_LOOK_AT[-1] if is_decided else _MOST_PASSES):
        for suspect in check.suspects.values():  # A hook cannot remove itself while torch runs the hooks.
            suspect.hook.remove()
            suspect.is_decided = True
        events.switch(CHECKING_OPTIMIZERS, False)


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
            _report(optimizer, found, is_certain=False)


def _sample(found: Untrained) -> list[Any]:
    """Returns some values of the untrained parameters. It waits for the GPU, which only a suspected job pays for."""
    parts = (weights.first_values(each, 256) for each in list(found.parameters.values())[-8:])
    return [str(each.tolist()) for each in parts if each is not None]


def _evidence(check: _Check) -> dict[Any, Untrained]:
    """Returns the evidence against each optimizer that seems to be stale, from the gradients as they are now."""
    held = {optimizer: weights.parameters_of(optimizer) for optimizer in list(state.current[Optimizers])}
    if not held or not (accelerator := check.accelerator and check.accelerator()):
        return {}
    is_nothing_trained = all(each.grad is None for tensors in held.values() for each in tensors if each.is_leaf)
    models = list(huggingface.prepared(accelerator, "models"))
    if is_nothing_trained and not models:
        models = _unprepared_models(check)
    named = [common.named_parameters(model) for model in models if isinstance(model, nn.Module)]
    in_a_model = {id(each) for parameters in named for each in parameters.values()}
    in_an_optimizer = {id(each) for tensors in held.values() for each in tensors}
    found = {}
    for parameters in named:
        untrained = {
            name: each for name, each in parameters.items() if id(each) not in in_an_optimizer and each.grad is not None
        }
        for optimizer, tensors in held.items() if untrained else ():
            if reason := _why_stale(tensors, list(parameters.values()), len(untrained), in_a_model, is_nothing_trained):
                found[optimizer] = Untrained(untrained, reason)
    return found


def _why_stale(
    held: list[Tensor], model: list[Tensor], untrained: int, in_a_model: set[int], is_nothing_trained: bool
) -> str | None:
    """Says what an optimizer holds in place of a model's untrained parameters, or returns None if it may be meant."""
    own = set(map(id, model))
    trained = [each for each in held if not each.is_leaf or each.grad is not None]
    left = [each for each in held if id(each) not in in_a_model and each.is_leaf and each.grad is None]
    if trained:
        # A large part that is not trained on purpose is not what replaced a few unused tensors.
        trained_here = sum(id(each) in own for each in trained)
        is_replacement = left and trained_here and untrained <= max(2 * len(left), trained_here)
        return (
            f"holds {len(left):,} tensor{'s' * (len(left) > 1)} that the model no longer has"
            if is_replacement
            else None
        )
    # Another model's optimizer may be idle for now, so this one must have been built for this model.
    shapes = {each.shape for each in model if not nn.parameter.is_lazy(each)}
    frozen = [each for each in held if id(each) in own and not each.requires_grad]
    alike = sum(not nn.parameter.is_lazy(each) and each.shape in shapes for each in left)
    is_for_this_model = is_nothing_trained or 2 * (len(frozen) + alike) > len(held)
    if held and len(frozen) + len(left) == len(held) and is_for_this_model:
        return "holds only frozen weights" if not left else "holds no tensor that gets a gradient"
    return None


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
