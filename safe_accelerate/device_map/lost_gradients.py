"""Warns of an offloaded weight whose gradient the script wants.

A gradient that offloading drops is no harm by itself: a script may only want those of its inputs, or of an adapter.
"""

import functools
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..compat import torch_internals
from ..log import contained
from ..runtime import state
from ..system import interpreter
from ..tensors import weights
from . import messages
from .placement import Placement, Slot


class _Dropped(WeakKeyDictionary[Placement, dict[torch.Size, tuple[str, torch.device]]]):
    """For each module and shape, the path and the device of a weight whose gradient was dropped."""

    def __init__(self) -> None:
        super().__init__()
        self.judged = WeakSet[Any]()  # the optimizers that have been checked since the latest weight was added


def note(placement: Placement, slot: Slot, shape: torch.Size, device: torch.device) -> None:
    """Records a dropped gradient, from a hook during backward.

    For a model's first one, it warns at once if the backward pass has no other purpose. Otherwise the warning comes
    when an optimizer steps with a parameter of that shape that has no gradient.
    """
    dropped = state.current[_Dropped]
    is_models_first = not any(each.reported is placement.reported for each in dropped)  # A model has one such set.
    if shape not in (known := dropped.setdefault(placement, {})):
        if is_models_first:
            with contained("the check of offloaded gradients"):
                if not _has_another_purpose():
                    _warn(placement, slot.path, device)
        known[shape] = slot.path, device
        dropped.judged.clear()
        _hook_optimizers()


def _has_another_purpose() -> bool:
    """Returns whether the running backward pass reaches an optimizer's weight, an input, or a watched activation.

    It searches all objects, so it is called only for the first gradient that a model drops.
    """
    kinds: list[type] = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = interpreter.instances_of([*kinds, torch.Tensor])
    trained = [it for each in found if type(each) is not torch.Tensor for it in weights.parameters_of(each)]
    tensors = [each for each in found if type(each) is torch.Tensor and torch_internals.is_gradient_kept(each)]
    return any(map(torch_internals.is_in_this_backward, trained + tensors))


@functools.cache
def _hook_optimizers() -> None:
    """Registers a global optimizer hook once. It is never removed, because torch may be iterating over its hooks."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not (dropped := state.current[_Dropped]) or optimizer in dropped.judged:
        return
    with contained("the check of offloaded gradients"):
        dropped.judged.add(optimizer)
        # The optimizer holds a placeholder, or the weight from before offloading. Neither ever gets a gradient.
        shapes = {each.shape for each in weights.parameters_of(optimizer) if each.requires_grad and each.grad is None}
        for placement, known in list(dropped.items()):
            for path, device in (found for shape, found in known.items() if shape in shapes):
                _warn(placement, path, device)


def _warn(placement: Placement, path: str, device: torch.device) -> None:
    summary = f"The offloaded weight {path} of {placement.model} gets a gradient that is dropped: it cannot train."
    advice = f"{messages.keep_resident(path, device)} If it need not train, call requires_grad_(False) on it."
    messages.warn(placement, "lost gradient", summary, advice, [device])
