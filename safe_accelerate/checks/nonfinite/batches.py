"""Infers which batches each backward pass used, from the order of the fetches."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...compat import data_loader
from ...runtime.records import Batch

_MOST_BATCHES, _MOST_DATASETS = 256, 4
MOST_INDICES = 256  # per batch; limited because the batches of many steps are kept


@dataclass(slots=True)
class _Fetched:
    """The recent batches from one dataset."""

    in_this_step: deque[Any] = field(default_factory=lambda: deque(maxlen=_MOST_BATCHES))  # their indices
    latest: deque[Any] = field(default_factory=lambda: deque(maxlen=2))
    since_backward: int = 0
    is_first_step: bool = False  # this is the first step of an epoch
    is_ahead: bool = False  # the script fetches one batch more than it has used


def _first_of(indices: Any) -> Any:
    """Returns an array's first indices as a list, since a slice would keep the whole array in memory."""
    is_array = isinstance(indices, torch.Tensor | np.ndarray) and indices.ndim
    return data_loader.plain_keys(indices[:MOST_INDICES]) if is_array else indices


class Batches:
    """The recent batches of the few datasets that were fetched from most recently."""

    def __init__(self) -> None:
        self._fetched: dict[int, _Fetched] = {}
        self._latest = _Fetched()

    def note(self, batch: Batch) -> None:
        if batch.begins_a_skip:
            # Skipped batches are not noted. If the script trains on one, an earlier batch must not be blamed.
            self._fetched.pop(id(batch.dataset), None)
            self._latest = _Fetched()
            return
        if batch.indices is None or not torch.is_grad_enabled():
            return
        if (own := self._fetched.pop(key := id(batch.dataset), None)) is None:
            own = _Fetched()
            if len(self._fetched) == _MOST_DATASETS:
                del self._fetched[next(iter(self._fetched))]
        self._fetched[key] = self._latest = own
        indices = batch.indices[:MOST_INDICES] if isinstance(batch.indices, tuple) else _first_of(batch.indices)
        own.in_this_step.append(indices)
        own.latest.append(indices)
        own.since_backward += 1
        if batch.number == 0:
            own.is_first_step = True

    def for_backward(self) -> list[Any]:
        """Returns the batches for the backward pass that is starting.

        These are the latest batch, and that of each loader that gave exactly one since the last pass, as in a zip. A
        loader that gave more is taken to be an evaluation.
        """
        found: list[Any] = []
        for own in self._fetched.values():
            if own.since_backward == 1 or own is self._latest:
                found += own.latest if own.is_ahead else [own.latest[-1]]
            own.since_backward = 0
        return found

    def _by_backward(self, backwards: int) -> list[list[Any]]:
        """Assigns the step's batches to its backward passes, or returns an empty list if their order is no help.

        Trainer fetches all of a step's batches first, and some loops fetch one batch ahead.
        """
        own = self._latest
        fetched = list(own.in_this_step)
        if own.is_first_step:
            own.is_ahead = len(fetched) == backwards + 1
            if own.is_ahead:
                return [fetched[at : at + 2] for at in range(backwards)]
        is_alone = sum(len(each.in_this_step) == backwards for each in self._fetched.values()) == 1
        return [[each] for each in fetched] if len(fetched) == backwards and is_alone and not own.is_ahead else []

    def discard(self, backwards: int) -> None:
        """Forgets the batches of the given number of backward passes, whose step the script has skipped."""
        own = self._latest
        for _ in range(min(backwards, len(own.in_this_step) - 1)):
            own.in_this_step.popleft()

    def end_step(self, backwards: int) -> list[list[Any]]:
        """Ends the step.

        Returns the batches of each backward pass if they correct `for_backward`, or else an empty list.
        """
        is_due = backwards > 1 or (backwards and self._latest.is_first_step)
        found = self._by_backward(backwards) if is_due else []
        for own in self._fetched.values():
            own.in_this_step.clear()
            own.is_first_step = False
        return found
