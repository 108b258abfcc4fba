"""Looks at weights without changing them, whatever holds them."""

from weakref import ref

import torch
from torch import Tensor

from ..compat import torch_internals

_SAMPLE_SIZE = 64


def local_values(tensor: Tensor | None) -> Tensor | None:
    """This rank's part as a plain tensor. None for what cannot simply be read: quantized, sparse, freed or remote."""
    if tensor is None:
        return None
    values = tensor.detach()
    values = values if type(values) is Tensor else torch_internals.local_shard(values)
    is_plain = type(values) is Tensor and (values.is_cuda or values.is_cpu) and values.layout is torch.strided
    return values if is_plain and values.numel() and values.untyped_storage().nbytes() else None


def first_values(values: Tensor, count: int) -> Tensor:
    """A view of the first in memory, whatever the layout."""
    return values.as_strided((min(values.numel(), count) if 0 not in values.stride() else 1,), (1,))


class WeightSample:
    """A few of an optimizer's weights, by which to tell later whether the script has changed them."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        matrix = next((each for each in parameters if each.requires_grad and each.ndim > 1), None)
        chosen = [each for each in (matrix, last_trained(optimizer)) if each is not None]
        self._parameters = list(map(ref, chosen))
        self._values = [None if each is None else each.clone() for each in self._now()]

    def _now(self) -> list[Tensor | None]:
        found = (local_values(each()) for each in self._parameters)
        return [None if each is None else first_values(each, _SAMPLE_SIZE) for each in found]

    def has_changed(self) -> bool:
        """It waits for the current stream, and launches no kernel."""
        return _bytes(self._now()) != _bytes(self._values)

    def differs_from(self, other: "WeightSample") -> bool:
        return _bytes(self._values) != _bytes(other._values)


def _bytes(samples: list[Tensor | None]) -> list[list[int] | None]:
    return [None if each is None else each.cpu().view(torch.uint8).tolist() for each in samples]


def last_trained(optimizer: torch.optim.Optimizer) -> Tensor | None:
    parameters = (each for group in reversed(optimizer.param_groups) for each in reversed(group["params"]))
    return next((each for each in parameters if each.requires_grad), None)
