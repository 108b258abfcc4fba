"""Keeps samples of the memory in use, and decides whether they show steady growth. It does not import torch."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..report.text import name_bytes

HOST = "cpu"
_MOST_SAMPLES, _RECENT_SAMPLES, _LEAST_SAMPLES = 32, 12, 4
_MOST_AFTER_A_JUMP = 4
_RISE = 2**20  # A smaller rise does not call for another sample.
_LEAST_GROWTH = 2**22
# The growth has to be this share of the memory in use. The host's figure also moves as malloc's pools fill.
_LEAST_SHARE_ON_A_GPU, _LEAST_SHARE_ON_THE_HOST = 0.02, 0.15


class Sample(NamedTuple):
    """The memory in use at the end of a step, or as a batch was fetched."""

    at: int  # the number of that step or batch
    used: int  # bytes
    next_node: int  # Autograd's nodes with a lower number were made before this sample.


class Growth(NamedTuple):
    """A stretch in which memory rose steadily, up to about the latest sample."""

    unit: str  # "step" or "batch"
    first: Sample
    last: Sample
    old_nodes_end: int  # Nodes with a lower number are from before the last finished step or batch.

    @property
    def total(self) -> int:
        return self.last.used - self.first.used

    @property
    def rate(self) -> float:
        return self.total / (self.last.at - self.first.at)

    def __str__(self) -> str:
        units = f"{self.last.at - self.first.at:,} {'steps' if self.unit == 'step' else 'batches'}"
        span = f"from {name_bytes(self.first.used)} to {name_bytes(self.last.used)}"
        return f"grew by {name_bytes(self.rate)} a {self.unit}, {span} in {units}"


@dataclass
class History:
    """This rank's samples, by unit and then by device. The training thread writes them, and any thread may read."""

    samples: dict[str, dict[str, list[Sample]]] = field(default_factory=lambda: {"step": {}, "batch": {}})

    def add(self, unit: str, device: str, sample: Sample) -> bool:
        """Adds a sample, and returns whether memory has risen since the one before."""
        kept = self.samples[unit].get(device, [])
        has_risen = bool(kept) and sample.used - kept[-1].used >= _RISE
        kept = [*(each for each in kept if each.at < sample.at), sample]  # A new model's steps count from 1 again.
        if len(kept) > _MOST_SAMPLES:  # The older samples are kept evenly spaced.
            del kept[min(range(1, len(kept) - _RECENT_SAMPLES), key=lambda at: kept[at + 1].at - kept[at - 1].at)]
        self.samples[unit][device] = kept
        return has_risen

    def on(self, device: str) -> dict[str, list[Sample]]:
        """Returns one device's samples by unit."""
        return {unit: by_device.get(device, []) for unit, by_device in self.samples.items()}


def find(by_unit: dict[str, list[Sample]], device: str, requested: int = 0) -> Growth | None:
    """Returns the largest steady growth in a device's samples, or None if there is none that explains a failure.

    `requested` is the size of the allocation that has failed. Growth that is small beside it is not its cause.
    """
    share = _LEAST_SHARE_ON_THE_HOST if device == HOST else _LEAST_SHARE_ON_A_GPU
    found = [
        Growth(unit, samples[start], samples[-1], samples[-2].next_node)
        for unit, all_samples in by_unit.items()
        for samples in [_before_a_last_jump(all_samples)]
        for start in range(len(samples) - _LEAST_SAMPLES + 1)
        if _is_steady(samples[start:])
    ]
    large = [each for each in found if each.total >= max(_LEAST_GROWTH, share * each.last.used, requested / 2)]
    return max(large, key=lambda each: (each.total, each.first.at), default=None)


def _before_a_last_jump(samples: list[Sample]) -> list[Sample]:
    """Leaves out a sudden rise in the last few samples, which would hide the steady growth that has led up to it."""
    for end in range(max(len(samples) - _MOST_AFTER_A_JUMP, _LEAST_SAMPLES), len(samples)):
        before = samples[end - 1].used
        if min(each.used for each in samples[end:]) - before > (before - min(each.used for each in samples)) / 2:
            return samples[:end]
    return samples


def _is_steady(samples: Sequence[Sample]) -> bool:
    """Returns whether memory rose in each third of the stretch, and not mostly at once as it does in a warm-up."""
    first, last = samples[0], samples[-1]
    total = last.used - first.used
    marks = [_used_at(samples, first.at + (last.at - first.at) * third / 3) for third in range(4)]
    rises_throughout = all(after - before >= total / 6 for before, after in itertools.pairwise(marks))
    return rises_throughout and all(after.used - it.used < total / 2 for it, after in itertools.pairwise(samples))


def _used_at(samples: Sequence[Sample], at: float) -> float:
    index = max(bisect.bisect_left(samples, at, key=lambda each: each.at), 1)
    before, after = samples[index - 1], samples[index]
    return before.used + (after.used - before.used) * (at - before.at) / (after.at - before.at)
