"""A look at every trained weight."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...compat import huggingface, torch_internals
from ...runtime import weights
from ...runtime.readback import Readback


def trained_parameters(accelerator: Any) -> list[Tensor]:
    """Those of its optimizers, or else of its models."""
    optimizers = huggingface.prepared(accelerator, "optimizers")
    of_models = (each for model in huggingface.prepared(accelerator, "models") for each in model.parameters())
    found = [each for optimizer in optimizers for each in weights.parameters_of(optimizer)] or of_models
    return [each for each in found if each.requires_grad]


def names_by_id(accelerator: Any) -> dict[int, str]:
    models = huggingface.prepared(accelerator, "models")
    return {id(each): name.removeprefix("module.") for model in models for name, each in model.named_parameters()}


class Scan:
    """One number for each parameter, which is NaN or infinite if any value is. It makes no copy of them."""

    def __init__(self, parameters: list[Tensor], step: int) -> None:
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
