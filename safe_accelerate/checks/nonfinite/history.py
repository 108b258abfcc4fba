"""Records a rank's latest steps: each loss and batch, one gradient before the sync, and some weights afterwards."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...compat import data_loader
from ...runtime import stacks
from ...runtime.user_code import Line
from ...tensors.readback import AsyncScalar
from .batches import MOST_INDICES, Batches

SCAN_EVERY = 100  # steps
_MOST_BACKWARDS = 256  # per step; fewer steps are kept if each has many
_MOST_KEPT = 2048


def _is_bad(late: AsyncScalar | None, position: int = 0) -> bool:
    return late is not None and late.is_nonfinite(position)


@dataclass(slots=True)
class Backward:
    """One backward pass."""

    loss: AsyncScalar | None  # Here and below, None stands for a number that is finite or is not known.
    site: stacks.PlainSite
    batches: list[Any]  # the indices of each batch that this pass may have used
    gradient: AsyncScalar | None = None  # the sum of this rank's own gradient of one early parameter


class Seen(NamedTuple):
    """What one rank tells the others of one step."""

    step: int
    in_loss: bool
    in_own_gradient: bool
    in_gradients: bool  # in the gradients that the optimizer received
    indices: list[Any]  # of the batch that showed the NaN, or else of all the step's batches
    about: dict[str, Any]
    is_batch_unsure: bool


@dataclass(slots=True)
class Step:
    """One optimizer step that was not skipped."""

    number: int
    backwards: tuple[Backward, ...]
    norm: AsyncScalar | None  # of the gradients, where the script clips
    samples: AsyncScalar | None  # the sum of some weights after the step, and the sum of their gradients
    is_probed: bool  # False if there was no time to take those sums

    @property
    def has_arrived(self) -> bool:
        return self.looks_wrong is not None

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
    def looks_wrong(self) -> bool | None:
        """Whether any of the step's numbers is non-finite, or None until they have reached the host.

        This runs on every step, so it avoids helper calls.
        """
        total = 0.0
        for late in (self.samples, self.norm):
            if late:
                if (values := late.read()) is None:
                    return None
                total += sum(values)
        for backward in self.backwards:
            if backward.loss:
                if (values := backward.loss.read()) is None:
                    return None
                total += values[0]
        return not math.isfinite(total)

    def seen(self) -> Seen:
        by_loss = [each for each in self.backwards if _is_bad(each.loss)]
        by_gradient = [each for each in self.backwards if _is_bad(each.gradient)]
        shown = (by_loss or by_gradient)[:1] or list(self.backwards)
        indices = [index for each in shown for batch in each.batches for index in data_loader.plain_keys(batch)][
            :MOST_INDICES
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
    """This rank's latest steps. The training thread writes them, and the watchdog thread may read them."""

    steps: deque[Step] = field(default_factory=lambda: deque(maxlen=SCAN_EVERY + 28))
    backwards: deque[Backward] = field(default_factory=lambda: deque(maxlen=_MOST_BACKWARDS))  # since the last step
    batches: Batches = field(default_factory=Batches)
    norm: AsyncScalar | None = None
    is_clipped: bool = False  # the script has clipped in this step, so the norm is known

    def discard_backwards(self) -> None:
        """Forgets the pending backward passes, after the script has skipped their step and cleared their gradients."""
        self.batches.discard(len(self.backwards))
        self.backwards.clear()
        self.norm, self.is_clipped = None, False

    def end_step(self, number: int, samples: AsyncScalar | None, is_probed: bool) -> Step:
        if by_backward := self.batches.end_step(len(self.backwards)):
            for backward, batches in zip(self.backwards, by_backward, strict=False):
                backward.batches = batches
        step = Step(number, tuple(self.backwards), self.norm, samples, is_probed)
        self.steps.append(step)
        while len(self.steps) * len(step.backwards) > _MOST_KEPT:
            self.steps.popleft()
        self.backwards.clear()
        self.norm, self.is_clipped = None, False
        return step

    def skip_step(self) -> None:
        self.backwards.clear()
        self.batches.end_step(0)
        self.norm, self.is_clipped = None, False
