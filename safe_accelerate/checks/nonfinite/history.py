"""What a rank had in its latest steps: each loss and batch, a gradient before the sync, and samples after the step."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import data_loader
from ...runtime import stacks, weights
from ...runtime.readback import Late
from ...runtime.user_code import Line
from .batches import Batches

SCAN_EVERY = 100  # steps
_MOST_BACKWARDS = 256  # in a step; and fewer steps are kept if they have many
_MOST_KEPT = 2048
_SAMPLED_TENSORS, _SAMPLED_VALUES = 6, 4096
_MOST_INDICES = 256


def _is_bad(late: Late | None, position: int = 0) -> bool:
    values = late.read() if late else None
    return bool(values) and position < len(values or ()) and not math.isfinite((values or ())[position])


@dataclass(slots=True)
class Backward:
    """One backward pass."""

    loss: Late | None
    site: stacks.PlainSite
    batches: list[Any]  # the indices of each that it may have used
    gradient: Late | None = None  # the sum of this rank's own gradient of one early parameter


class Seen(NamedTuple):
    """What one rank tells the others of one step."""

    step: int
    in_loss: bool
    in_own_gradient: bool
    in_gradients: bool  # as the optimizer got them
    indices: list[Any]  # of the batch that showed it, or else of all the step's batches
    about: dict[str, Any]
    is_batch_unsure: bool


@dataclass(slots=True)
class Step:
    """One optimizer step that was not skipped."""

    number: int
    backwards: list[Backward]
    norm: Late | None  # of the gradients, where the script clips
    samples: Late | None  # the sums of a few weights after it, and of their gradients
    is_sample_whole: bool

    @property
    def has_arrived(self) -> bool:
        """A stream works in order, so its last value tells."""
        last = self.samples or self.norm or (self.backwards[-1].loss if self.backwards else None)
        return last is None or last.read() is not None

    @property
    def has_bad_weights(self) -> bool:
        return _is_bad(self.samples)

    @property
    def has_bad_loss(self) -> bool:
        return any(_is_bad(each.loss) for each in self.backwards)

    @property
    def has_bad_gradients(self) -> bool:
        return _is_bad(self.norm) or _is_bad(self.samples, 1)

    @property
    def looks_wrong(self) -> bool:
        return self.has_bad_weights or self.has_bad_gradients or self.has_bad_loss

    def seen(self) -> Seen:
        by_loss = [each for each in self.backwards if _is_bad(each.loss)]
        by_gradient = [each for each in self.backwards if _is_bad(each.gradient)]
        shown = (by_loss or by_gradient)[:1] or self.backwards
        indices = [index for each in shown for batch in each.batches for index in data_loader.plain_keys(batch)][
            :_MOST_INDICES
        ]
        about = stacks.about_this_rank([Line(*line) for each in shown[:1] for line in each.site], step=self.number)
        return Seen(
            self.number,
            bool(by_loss),
            bool(by_gradient),
            self.has_bad_gradients,
            indices,
            about,
            any(len(each.batches) > 1 for each in shown),
        )


@dataclass
class History:
    """The training thread writes it, and the watchdog may read it."""

    steps: deque[Step] = field(default_factory=lambda: deque(maxlen=SCAN_EVERY + 28))
    backwards: deque[Backward] = field(default_factory=lambda: deque(maxlen=_MOST_BACKWARDS))  # since the last step
    batches: Batches = field(default_factory=Batches)
    norm: Late | None = None

    def note_backward(self, loss: Any, site: stacks.PlainSite) -> None:
        values = weights.local_values(loss) if isinstance(loss, Tensor) else None
        late = Late(values) if values is not None and values.numel() == 1 and values.is_floating_point() else None
        self.backwards.append(Backward(late, site, self.batches.for_backward()))

    def discard_backwards(self) -> None:
        """The script has skipped their step, and cleared their gradients."""
        self.batches.discard(len(self.backwards))
        self.backwards.clear()
        self.norm = None

    def end_step(self, number: int, sampled: list[Tensor], is_whole: bool) -> Step:
        for backward, batches in zip(self.backwards, self.batches.by_backward(len(self.backwards)), strict=False):
            backward.batches = batches
        step = Step(number, list(self.backwards), self.norm, _sum_samples(sampled), is_whole)
        self.steps.append(step)
        while len(self.steps) > 8 and len(self.steps) * len(step.backwards) > _MOST_KEPT:
            self.steps.popleft()
        self.skip_step()
        return step

    def skip_step(self) -> None:
        self.backwards.clear()
        self.batches.end_step()
        self.norm = None


def choose_sample(parameters: list[Tensor]) -> tuple[list[Tensor], bool]:
    """A few from first to last, and whether that is all of them. A NaN spreads to every layer before its own."""
    readable = [
        each for each in parameters if (it := weights.local_values(each)) is not None and it.is_floating_point()
    ]
    alike = [each for each in readable if each.device == readable[0].device and each.element_size() > 1]
    positions = {round(number * (len(alike) - 1) / (_SAMPLED_TENSORS - 1)) for number in range(_SAMPLED_TENSORS)}
    chosen = [alike[at] for at in sorted(positions) if alike]
    return chosen, len(chosen) == len(parameters) and all(each.numel() <= _SAMPLED_VALUES for each in chosen)


def _sum_samples(parameters: list[Tensor]) -> Late | None:
    """With two kernels and one copy. A missing gradient counts as unknown for all."""
    values, gradients = [], []
    for parameter in parameters:
        if (own := weights.local_values(parameter)) is not None:
            values.append(weights.first_values(own, _SAMPLED_VALUES))
            if (gradient := weights.local_values(parameter.grad)) is not None and gradient.shape == own.shape:
                gradients.append(weights.first_values(gradient, _SAMPLED_VALUES))
    both = values + gradients if list(map(len, gradients)) == list(map(len, values)) else values
    if not both or any(each.device != both[0].device for each in both):
        return None
    return Late(torch.cat(both).view(len(both) // len(values), -1).sum(1, dtype=torch.float32))
