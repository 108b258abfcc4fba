"""Looks at weights without changing them, whatever holds them. One small sample after each step serves all checks."""

from collections.abc import Container, Iterable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from ..compat import torch_internals
from ..system import signals
from . import state

_SAMPLED_TENSORS, _SAMPLED_VALUES = 4, 4096


def local_values(tensor: Tensor | None) -> Tensor | None:
    """This rank's part as a plain tensor. None for what cannot simply be read: quantized, sparse, freed or remote."""
    if tensor is None or nn.parameter.is_lazy(tensor):
        return None
    values = tensor.detach() if tensor.requires_grad else tensor
    values = values if type(values) is Tensor else torch_internals.local_shard(values.detach())
    is_plain = type(values) is Tensor and (values.is_cuda or values.is_cpu) and values.layout is torch.strided
    return values if is_plain and values.numel() and values.untyped_storage().nbytes() else None


def first_values(tensor: Tensor, count: int) -> Tensor | None:
    """A view of at most that many values, in the order of memory. None if they cannot simply be read."""
    values = local_values(tensor)
    is_plain = values is not None and 0 not in values.stride() and not values.is_quantized
    return values.as_strided((min(values.numel(), count),), (1,)) if values is not None and is_plain else None


class Sampler:
    """The first values of a few parameters, from the first layer to the last. It keeps none of them alive."""

    def __init__(self, parameters: list[Tensor], leave_out: Container[int] = ()) -> None:
        used = [each for each in parameters if each.grad is not None] or parameters
        found = [(each, local_values(each)) for each in used if each.requires_grad and id(each) not in leave_out]
        fit = [(each, it) for each, it in found if it is not None and it.is_floating_point() and it.element_size() > 1]
        fit = [(each, it) for each, it in fit if it.device == fit[0][1].device and 0 not in it.stride()]
        # Weights and biases alternate, and matrices are what a script is most likely to edit.
        spread = [each for each in fit if each[1].ndim > 1 and len(fit) > _SAMPLED_TENSORS] or fit
        places = {round(number * (len(spread) - 1) / (_SAMPLED_TENSORS - 1)) for number in range(_SAMPLED_TENSORS)}
        chosen = [spread[at] for at in sorted(places) if spread]
        self._parts = [(ref(each), (min(values.numel(), _SAMPLED_VALUES),)) for each, values in chosen]
        self.is_whole = len(chosen) == len(used) and all(it.numel() <= _SAMPLED_VALUES for _, it in chosen)

    def parameters(self) -> list[Tensor | None]:
        return [reference() for reference, _ in self._parts]

    def take(self, tensors: Iterable[Tensor | None] | None = None) -> Tensor | None:
        """A copy, made by one kernel, of the weights or else of their gradients. None if one cannot be read."""
        plain = [
            each.data if type(each) is nn.Parameter else local_values(each) for each in tensors or self.parameters()
        ]
        try:
            views = [
                each.as_strided(size, (1,))
                for each, (_, size) in zip(plain, self._parts, strict=True)
                if each is not None
            ]
            return torch.cat(views) if views and len(views) == len(plain) else None
        except RuntimeError as error:  # it has been freed, resharded or moved
            signals.reraise_from_handler(error)
            return None


class Sample:
    """What a sampler has taken at one moment."""

    __slots__ = ("moment", "sampler", "values")

    def __init__(self, sampler: Sampler, moment: object = None) -> None:
        self.sampler, self.moment, self.values = sampler, moment, sampler.take()

    def has_changed(self) -> bool:
        """Whether the script has changed these weights since. It waits for the current stream."""
        return self.differs_from(Sample(self.sampler))

    def differs_from(self, other: "Sample") -> bool:
        if self.values is None or other.values is None:
            return self.values is not other.values
        return not torch.equal(*(each.cpu().view(torch.uint8) for each in (self.values, other.values)))


class _Latest(WeakKeyDictionary[Any, Sample]):
    """By torch's optimizer."""


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def after_step(optimizer: Any, is_new: bool = False) -> Sample:
    """Takes it once for each step. `is_new` is for a step that accelerate's counts do not show."""
    rank, optimizer = state.current, getattr(optimizer, "optimizer", optimizer)
    latest, moment = rank[_Latest], (rank.backwards, rank.steps)
    if (sample := latest.get(optimizer)) is None or is_new or sample.moment != moment:
        sampler = sample.sampler if sample and sample.values is not None else Sampler(parameters_of(optimizer))
        sample = latest[optimizer] = Sample(sampler, moment)
    return sample


def choose_again(leave_out: Container[int]) -> None:
    """Other parameters may be in training by now."""
    latest = state.current[_Latest]
    for optimizer in list(latest):
        latest[optimizer] = Sample(Sampler(parameters_of(optimizer), leave_out))
