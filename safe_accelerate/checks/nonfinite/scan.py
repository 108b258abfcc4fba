"""Looks at the trained weights: at all of them now and then, and at a few values after each step."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ...compat import huggingface, torch_internals
from ...tensors import weights
from ...tensors.readback import AsyncScalar, Readback

_PROBED_VALUES = 4096


def _prepared(accelerators: list[Any], kind: str) -> list[Any]:
    return [each for accelerator in accelerators for each in huggingface.prepared(accelerator, kind)]


def trained_parameters(accelerators: list[Any]) -> list[Tensor]:
    """Those of their optimizers, or else of their models."""
    optimizers = _prepared(accelerators, "optimizers")
    of_models = (each for model in _prepared(accelerators, "models") for each in model.parameters())
    found = [each for optimizer in optimizers for each in weights.parameters_of(optimizer)] or of_models
    return [each for each in found if each.requires_grad]


def names_by_id(accelerators: list[Any]) -> dict[int, str]:
    models = _prepared(accelerators, "models")
    return {id(each): name.removeprefix("module.") for model in models for name, each in model.named_parameters()}


class Scan:
    """One number for each parameter, which is NaN or infinite if any value is. It makes no copy of them."""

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
        """The ids of those with a NaN, and of those with an infinity."""
        pairs = list(zip(self.ids, self._numbers.read() or (), strict=False))
        return {at for at, value in pairs if math.isnan(value)}, {at for at, value in pairs if math.isinf(value)}


class Probe:
    """Sums the first values of one parameter, which shows the step in which an optimizer has ruined its weights.

    It takes an early layer, since a bad gradient reaches all layers before its origin. The very first is often an
    embedding, most of whose rows get no gradient.
    """

    def __init__(self, parameters: list[Tensor], leave_out: Container[int]) -> None:
        fit = weights.fit_for_a_sample(parameters, leave_out)
        self.parameter = ref(fit[len(fit) > 2]) if fit else lambda: None

    def take(self, has_norm: bool) -> AsyncScalar | None:
        """Returns that sum, and then the gradient's if no norm tells of it. None if it is finite or cannot be read."""
        if (values := weights.first_values(parameter := self.parameter(), _PROBED_VALUES)) is None:
            return None
        total = values.sum(dtype=torch.float32) if values.dtype is torch.float16 else values.sum()  # fp16 overflows.
        if values.is_cpu and math.isfinite(total.item()):
            return None
        gradient = None if has_norm or parameter is None else weights.first_values(parameter.grad, _PROBED_VALUES)
        if gradient is not None and gradient.device == values.device:
            total = torch.stack([total.float(), gradient.sum(dtype=torch.float32)])
        return AsyncScalar(total)
