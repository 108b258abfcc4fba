"""Tells whether a model holds the weights that training goes on with, and not an EMA or a merged adapter.

It keeps a few values of the weights after each step. They stay on their device, and are compared only in a rescue.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..compat import huggingface
from ..system.clock import TimeBudget
from ..tensors import weights

_STEPS_LOOKED_AT = 8  # for what a script does in every step
_MOST_TENSORS, _VALUES = 2048, 16
_TRAINED_TENSORS, _TRAINED_VALUES = 4, 4096
UNTRAINED_SHARE = 0.0005  # of the time, at most


class Sampler:
    """Chooses a few trained parameters, from the first layer to the last. It keeps none of them alive."""

    def __init__(self, optimizer: Any) -> None:
        fit = weights.fit_for_a_sample(weights.parameters_of(optimizer))
        places = {round(number * (len(fit) - 1) / (_TRAINED_TENSORS - 1)) for number in range(_TRAINED_TENSORS)}
        self._chosen = [weights.ParameterRef(fit[at], [optimizer]) for at in sorted(places) if fit]

    def take(self) -> Tensor | None:
        """Copies their first values with one kernel. Returns None if one has been freed, resharded or moved."""
        views = [it for each in self._chosen if (it := weights.first_values(each(), _TRAINED_VALUES)) is not None]
        is_readable = len(views) == len(self._chosen) and len({each.device for each in views}) == 1
        return torch.cat(views) if is_readable else None


class Sample:
    """What a sampler has taken at one moment."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.values = sampler, sampler.take()

    def has_changed(self) -> bool:
        """Whether the script has changed these weights since. It waits for the current stream."""
        return self.differs_from(Sample(self.sampler))

    def differs_from(self, other: "Sample") -> bool:
        if self.values is None or other.values is None:
            return self.values is not other.values
        return not torch.equal(*(each.cpu().view(torch.uint8) for each in (self.values, other.values)))


def untrained(accelerator: Any, optimizers: Iterable[Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The prepared models' parameters that no optimizer trains, and their buffers. Both are given by name."""
    trained = {id(each) for it in optimizers for each in weights.parameters_of(it) if each.requires_grad}
    parameters, buffers = dict[str, Tensor](), dict[str, Tensor]()
    for number, model in enumerate(huggingface.prepared(accelerator, "models")):
        named = islice(model.named_parameters(), 2 * _MOST_TENSORS)
        parameters |= {f"{number} {name}": each for name, each in named if id(each) not in trained}
        buffers |= {f"{number} {name}": each for name, each in islice(model.named_buffers(), _MOST_TENSORS)}
    return parameters, buffers


class _Values:
    """The first values of each of some tensors, copied by one kernel for each device and dtype."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        alike = defaultdict[object, dict[str, Tensor]](dict)
        for name, tensor in islice(tensors.items(), _MOST_TENSORS):
            if (values := weights.first_values(weights.local_values(tensor), _VALUES)) is not None:
                alike[values.device, values.dtype][name] = values
        self._groups = [({n: len(v) for n, v in it.items()}, torch.cat(list(it.values()))) for it in alike.values()]

    def _on_host(self) -> dict[str, Tensor]:
        parts = (zip(sizes, copy.cpu().split(list(sizes.values())), strict=True) for sizes, copy in self._groups)
        return {name: values for part in parts for name, values in part}

    def changed_in(self, later: "_Values") -> set[str]:
        """The names of those that differ by more than rounding, which undoing a merge leaves. It waits for the GPU."""
        before, after = self._on_host(), later._on_host()
        return {name for name in before.keys() & after.keys() if _differ(before[name], after[name])}


def _differ(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape or not (before.is_floating_point() and after.is_floating_point()):
        return before.tolist() != after.tolist()
    rounding, before, after = torch.finfo(before.dtype).eps, before.double(), after.double()
    scale = before.nan_to_num(0, 0, 0).abs().mean().item()
    return not torch.allclose(after, before, 2 * rounding, rounding * scale, equal_nan=True)


class Swaps:
    """One rank's samples. The training thread takes them, and waits for nothing."""

    def __init__(self) -> None:
        self.after_step: Sample | None = None
        self._samplers = WeakKeyDictionary[Any, Sampler | None]()  # by optimizer
        self._at_backward: Sample | None = None  # of the next step
        self._step_before: tuple[Sample, Sample] | None = None  # the same two, a step earlier
        self._untrained: deque[tuple[_Values, _Values]] = deque(maxlen=2)  # parameters and buffers, after two steps
        self._budget = TimeBudget(share=UNTRAINED_SHARE, saved_up=0.02, longest_pause=60)

    def begin_step(self) -> None:
        if self.after_step and self._at_backward:
            self._step_before, self._at_backward = (self.after_step, self._at_backward), None

    def end_step(self, stepped: Any, optimizers: Iterable[Any], accelerator: Any, is_urgent: bool) -> None:
        """`stepped` is the one of the optimizers that has just stepped."""
        self.after_step = Sample(self._samplers.get(stepped) or Sampler(stepped))
        self._samplers[stepped] = None if self.after_step.values is None else self.after_step.sampler
        if accelerator and (is_urgent or len(self._untrained) < 2 or time.monotonic() >= self._budget.free_at):
            began, (parameters, buffers) = time.thread_time(), untrained(accelerator, optimizers)
            self._untrained.append((_Values(parameters), _Values(buffers)))
            self._budget.charge(time.monotonic(), time.thread_time() - began)

    def begin_backward(self, steps: int) -> None:
        if self.after_step and steps <= _STEPS_LOOKED_AT:
            self._at_backward = Sample(self.after_step.sampler)

    def have_trained_weights_changed(self, is_at_a_training_fetch: bool) -> bool:
        """Whether they have changed since the step, and not as they do after every step. It waits for the GPU."""
        if not (self.after_step and self.after_step.has_changed()):
            return False
        if self._at_backward:
            return self._at_backward.has_changed()
        before = self._step_before  # A script may clip or normalise its weights after every step.
        return not (is_at_a_training_fetch and before and before[0].differs_from(before[1]))

    def have_frozen_weights_changed(self, optimizers: list[Any], accelerator: Any) -> bool:
        """Likewise for the other parameters. Those that move from step to step, as an EMA's do, are left out."""
        if not (accelerator and self._untrained):
            return False
        earlier, latest = self._untrained[0][0], self._untrained[-1][0]
        return bool(latest.changed_in(_Values(untrained(accelerator, optimizers)[0])) - earlier.changed_in(latest))

    def moving_buffers(self, accelerator: Any) -> list[str]:
        """The names of the buffers that training changes, such as a batch norm's statistics. It waits for the GPU."""
        now = _Values(untrained(accelerator, [])[1] if accelerator else {})
        names = {name for _, buffers in list(self._untrained) for name in buffers.changed_in(now)}
        return sorted(name.partition(" ")[2].removeprefix("module.") for name in names)
