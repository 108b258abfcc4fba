"""Remembers the sizes of recent batches, so that an out-of-memory report can compare the last with the others."""

import statistics
from collections import UserDict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

_MOST_BATCHES, _MOST_DATASETS, _MOST_FIELDS = 256, 4, 32
_LEAST_EARLIER = 2
_UNUSUAL = 1.25  # times the median
_Size = tuple[int, tuple[int, ...], int]  # the largest tensor's elements and shape, and the backward passes so far


class Comparison(NamedTuple):
    """How a batch compares with the earlier ones of its dataset, by the shape of each one's largest tensor."""

    shape: tuple[int, ...]
    largest: tuple[int, ...]
    usual: tuple[int, ...]
    is_largest: bool
    is_unusual: bool


@dataclass(slots=True)
class _OfADataset:
    recent: deque[_Size] = field(default_factory=deque)
    largest_before: _Size = (0, (), 0)  # of those that are no longer recent


class BatchSizes:
    """The sizes of the batches of the few datasets that were first fetched from most recently."""

    def __init__(self) -> None:
        self._by_dataset: dict[int, _OfADataset] = {}
        self._latest = _OfADataset()

    def note(self, dataset: Any, value: Any, backwards: int) -> bool:
        """Records a batch, and returns whether its dataset is new. This runs for each batch, so it has to be quick.

        Only the top level of a batch is looked at, and none of the script's own methods is called.
        """
        if is_new := (own := self._by_dataset.get(id(dataset))) is None:
            if len(self._by_dataset) == _MOST_DATASETS:
                self._by_dataset.pop(next(iter(self._by_dataset)), None)
            own = self._by_dataset[id(dataset)] = _OfADataset()
        assert own
        self._latest, kind = own, type(value)
        if kind is not list and kind is not tuple:
            if kind is not dict and UserDict in kind.__mro__:  # A tokenizer returns such a mapping.
                kind = type(value := vars(value).get("data"))
            value = dict.values(value) if issubclass(kind, dict) else (value,)
        most, largest = 0, None
        for each in value if len(value) <= _MOST_FIELDS else ():
            if type(each) is Tensor and (count := each.numel()) > most:
                most, largest = count, each
        own.recent.append((most, () if largest is None or largest.is_nested else largest.shape, backwards))
        if len(own.recent) > _MOST_BATCHES and (oldest := own.recent.popleft())[0] > own.largest_before[0]:
            own.largest_before = oldest
        return is_new

    def compare(self, backwards_done: int | None) -> Comparison | None:
        """Compares the batch in use with the earlier ones. Returns None if there are too few, or they have no tensors.

        That batch is the latest. But Trainer fetches all of a step's batches first, so in its training step
        `backwards_done` has to give the number of finished backward passes.
        """
        sizes = list(self._latest.recent)
        if sizes and backwards_done is not None:
            fetched_at = sizes[-1][2]
            first = next(index for index, each in enumerate(sizes) if each[2] == fetched_at)
            sizes = sizes[: first + max(backwards_done - fetched_at, 0) + 1]
        if len(sizes) <= _LEAST_EARLIER or not all(shape for _, shape, _ in sizes):
            return None
        *earlier, (count, shape, _) = sizes
        largest, usual = max([*earlier, self._latest.largest_before]), statistics.median_low(earlier)
        is_largest = count > largest[0]
        return Comparison(shape, largest[1], usual[1], is_largest, is_largest and count >= _UNUSUAL * usual[0])
