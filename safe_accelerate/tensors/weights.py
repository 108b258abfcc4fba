"""Reads weights without changing them, whether they are plain tensors, parameters or DTensors."""

from collections.abc import Container, Iterable, Iterator
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from ..compat import torch_internals
from ..system import signals

_FEW_TENSORS = 4


def local_values(tensor: Tensor | None) -> Tensor | None:
    """Returns this rank's part as a plain tensor, or None if it is quantized, sparse, freed or on another rank."""
    if tensor is None or nn.parameter.is_lazy(tensor):
        return None
    values = tensor.detach() if tensor.requires_grad else tensor
    values = values if type(values) is Tensor else torch_internals.local_shard(values.detach())
    is_plain = type(values) is Tensor and (values.is_cuda or values.is_cpu) and values.layout is torch.strided
    is_plain = is_plain and not (values.is_quantized or values.is_nested)
    return values if is_plain and values.numel() and values.untyped_storage().nbytes() else None


def first_values(tensor: Tensor | None, count: int) -> Tensor | None:
    """Returns a view of the first `count` values in memory order, or None if they cannot simply be read."""
    values = tensor.data if type(tensor) is nn.Parameter else local_values(tensor)  # `.data` is the faster way.
    try:
        return None if values is None or values.is_meta else values.as_strided((min(values.numel(), count),), (1,))
    except RuntimeError as error:  # The tensor is sparse or expanded, or its memory has been freed.
        signals.reraise_from_handler(error)
        return None


def fit_for_a_sample(parameters: list[Tensor], leave_out: Container[int] = ()) -> list[Tensor]:
    """Returns the readable parameters that are being trained, on the device of the first.

    If there are more than a few, only those with two or more dimensions are returned.
    """
    used = [each for each in parameters if each.grad is not None] or parameters
    found = [(each, local_values(each)) for each in used if each.requires_grad and id(each) not in leave_out]
    fit = [(each, it) for each, it in found if it is not None and it.is_floating_point() and it.element_size() > 1]
    fit = [(each, it) for each, it in fit if it.device == fit[0][1].device and 0 not in it.stride()]
    return [each for each, it in fit if it.ndim > 1 and len(fit) > _FEW_TENSORS] or [each for each, _ in fit]


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class ParameterRef:
    """Finds a parameter again through its optimizer or module, and keeps none of them alive.

    A weak reference to the parameter would make `swap_tensors` fail, and with it `Module.to` of a sharded model.
    """

    def __init__(self, parameter: Tensor, owners: Iterable[Any]) -> None:
        """`owners` are optimizers or modules, of which one holds the parameter."""
        self._id = id(parameter)
        holder, self._group, self._key = next(it[1:] for each in owners for it in _slots(each) if it[0] is parameter)
        self._holder = ref(holder)

    def __call__(self) -> Tensor | None:
        """Returns the parameter, or None if it is no longer where it was."""
        if (holder := self._holder()) is None:
            return None
        try:
            is_in_a_module = self._group is None
            found = (
                getattr(holder, self._key) if is_in_a_module else holder.param_groups[self._group]["params"][self._key]
            )
        except (AttributeError, LookupError):
            return None
        return found if id(found) == self._id else None


def _slots(owner: Any) -> Iterator[tuple[Tensor, Any, int | None, Any]]:
    """Yields each parameter with its direct holder, the number of its group if it has one, and its position or name."""
    if isinstance(owner, nn.Module):
        for module in owner.modules():
            yield from ((each, module, None, name) for name, each in module.named_parameters(recurse=False))
    else:
        for number, group in enumerate(owner.param_groups):
            yield from ((each, owner, number, position) for position, each in enumerate(group["params"]))
