"""Reads the trained weights: all of them in an occasional `Scan`, and a few values after each step in a `Probe`."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat import huggingface, torch_internals
from ...tensors import weights
from ...tensors.readback import AsyncScalar, Readback

_PROBED_VALUES = 4096


def _prepared(accelerators: list[Any], kind: str) -> list[Any]:
    return [each for accelerator in accelerators for each in huggingface.prepared(accelerator, kind)]


def trained_parameters(accelerators: list[Any]) -> list[Tensor]:
    """Returns the trainable parameters of the accelerators' optimizers, or of their models if there is no optimizer."""
    optimizers = _prepared(accelerators, "optimizers")
    of_models = (each for model in _prepared(accelerators, "models") for each in model.parameters())
    found = [each for optimizer in optimizers for each in weights.parameters_of(optimizer)] or of_models
    return [each for each in found if each.requires_grad]


def names_by_id(accelerators: list[Any]) -> dict[int, str]:
    models = _prepared(accelerators, "models")
    return {id(each): name.removeprefix("module.") for model in models for name, each in model.named_parameters()}


class Scan:
    """Reduces each parameter to one number, which is non-finite if any value is. The weights are not copied."""

    def __init__(self, parameters: list[Tensor], step: int, probed: Sequence[AsyncScalar | None] = ()) -> None:
        self.probed = probed  # the probes' sums at the same moment
        self.step, alike = step, defaultdict[tuple[torch.device, torch.dtype], dict[int, Tensor]](dict)
        for parameter in parameters:
            if (values := weights.local_values(parameter)) is not None and values.element_size() > 1:
                alike[values.device, values.dtype][id(parameter)] = values
        self.ids = [each for group in alike.values() for each in group]
        numbers = [torch.stack(torch_internals.nonfinite_witnesses(list(each.values()))) for each in alike.values()]
        self._numbers = Readback([each.double() for each in numbers])

    @property
    def has_arrived(self) -> bool:
        return self._numbers.read() is not None

    def found(self) -> tuple[set[int], set[int]]:
        """Returns the ids of the parameters with a NaN, and of those with an infinity.

        Both are empty until `has_arrived`.
        """
        pairs = list(zip(self.ids, self._numbers.read() or (), strict=False))
        return {at for at, value in pairs if math.isnan(value)}, {at for at, value in pairs if math.isinf(value)}


class Probe:
    """Sums the first values of one parameter, which shows the step in which the weights became non-finite.

    It picks an early layer, because a non-finite gradient reaches all layers before its origin. It skips the very
    first, which is often an embedding whose rows mostly get no gradient.
    """

    def __init__(self, accelerators: list[Any], optimizer: Any, leave_out: Container[int]) -> None:
        """Picks one of the optimizer's parameters or, if that is None, one of any that the accelerators train."""
        parameters = weights.parameters_of(optimizer) if optimizer else trained_parameters(accelerators)
        owners = [optimizer] if optimizer else _prepared(accelerators, "optimizers") + _prepared(accelerators, "models")
        fit = weights.fit_for_a_sample(parameters, leave_out)
        self.parameter = weights.ParameterRef(fit[len(fit) > 2], owners) if fit else lambda: None

    def take(self, has_norm: bool) -> AsyncScalar | None:
        """Returns the sum of the weights, followed by that of their gradients unless `has_norm`.

        Returns None if the weights cannot be read, or are on the CPU and have a finite sum.
        """
        if (values := weights.first_values(parameter := self.parameter(), _PROBED_VALUES)) is None:
            return None
        # A sum in fp16 could overflow.
        total = values.sum(dtype=torch.float32) if values.dtype is torch.float16 else values.sum()
        if values.is_cpu and math.isfinite(total.item()):
            return None
        gradient = None if has_norm or parameter is None else weights.first_values(parameter.grad, _PROBED_VALUES)
        if gradient is not None and gradient.device == values.device:
            total = torch.stack([total.float(), gradient.sum(dtype=torch.float32)])
        return AsyncScalar(total)
