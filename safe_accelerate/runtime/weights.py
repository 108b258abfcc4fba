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
    """A few of one parameter's values, by which to tell later whether the script has changed its weights."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter, values = ref(parameter), local_values(parameter)
        self._values = None if values is None else first_values(values, _SAMPLE_SIZE).clone()

    def has_changed(self) -> bool:
        """It waits for the current stream, and launches no kernel."""
        if self._values is None:
            return False
        if (values := local_values(self._parameter())) is None:
            return True
        both = first_values(values, _SAMPLE_SIZE), self._values
        return not torch.equal(*(each.cpu().view(torch.uint8) for each in both))


def last_trained(optimizer: torch.optim.Optimizer) -> Tensor | None:
    parameters = (each for group in optimizer.param_groups for each in reversed(group["params"]))
    return next((each for each in parameters if each.requires_grad), None)
