"""The guards on data loaders.

Each batch emits one FETCH and one FETCHED event, even though accelerate's loaders call torch's.
"""

import threading
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from ..compat import data_loader, huggingface
from ..patching.call import Call
from ..runtime import events, state
from ..runtime.records import Batch, FirstIndices

_MOST_PREFETCHED, _MOST_INDICES = 4096, 16_384
_DRAWN = "_safe_accelerate_drawn"  # an attribute on torch's iterator, which is faster than a weak dictionary


@dataclass(slots=True)
class _Drawn:
    """The indices that a loader has drawn from its sampler in one epoch, and whose batches it has yet to give."""

    sampler: object  # its iterator, which is new in each epoch
    indices: deque[Any]
    is_in_order: bool


def prepared_iter(call: Call) -> Any:
    """Guards `__iter__` of accelerate's loaders, and returns a generator that emits the events for each batch."""
    return _batches(call.args[0], call())


def _batches(loader: Any, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
    # accelerate's loader reads one batch ahead of the script. A dispatching loader reads all ranks' batches on the main
    # rank.
    taken, has_indices = deque[Any](maxlen=2), huggingface.gives_its_own_batches(loader)
    dataset, number, is_exhausted = loader.dataset, 0, False
    try:
        while True:
            fetching, thread = state.current.fetching, threading.get_ident()
            if is_outermost := thread not in fetching:
                events.FETCH.emit(dataset, is_exhausted)
                fetching[thread] = taken
            try:
                batch = [next(batches)]
            except StopIteration:
                return
            finally:
                if is_outermost:
                    fetching.pop(thread, None)
            is_exhausted = getattr(loader, "end_of_dataloader", False)
            if is_outermost:
                indices = taken.popleft() if taken and has_indices else None
                events.FETCHED.emit(Batch(dataset, loader, number, indices, batch[0], True, is_exhausted))
            number += 1
            yield batch.pop()  # a name for it here would keep it in memory during the next fetch
    finally:
        batches.close()


def plain_iter(call: Call) -> Any:
    """Guards `DataLoader.__iter__`, and emits FETCH, because starting an epoch draws a seed from the RNG."""
    if threading.get_ident() not in state.current.fetching:
        events.FETCH.emit(call.args[0].dataset, False)
    return call()


def next_index(call: Call) -> Any:
    """Guards a loader iterator's draw from its sampler, and keeps the indices until their batch is returned."""
    indices, iterator = call(), call.args[0]
    sampler = data_loader.sampler_iterator(iterator)
    if (drawn := iterator.__dict__.get(_DRAWN)) is None or drawn.sampler is not sampler:
        is_in_order = data_loader.gives_indices_in_order(iterator)
        drawn = iterator.__dict__[_DRAWN] = _Drawn(sampler, deque(maxlen=_MOST_PREFETCHED), is_in_order)
    # A sampler may fill one list again and again.
    if type(indices) is list:
        drawn.indices.append(tuple(indices) if len(indices) <= _MOST_INDICES else _first_of(indices))
    else:
        drawn.indices.append(indices)
    return indices


def _first_of(indices: list[Any]) -> FirstIndices:
    (first := FirstIndices(indices[:_MOST_INDICES])).full_length = len(indices)
    return first


def _indices_given(iterator: Any) -> Any:
    drawn = iterator.__dict__.get(_DRAWN)
    indices = drawn.indices.popleft() if drawn and drawn.indices else None
    return indices if drawn and drawn.is_in_order else None


def plain_next(call: Call) -> Any:
    """Guards `__next__` of torch's loader iterators, and emits the events unless an outer loader does."""
    fetching, thread, iterator = state.current.fetching, threading.get_ident(), call.args[0]
    if thread in fetching:
        try:
            return call()
        finally:
            if call.error is None and (taken := fetching.get(thread)) is not None:
                taken.append(_indices_given(iterator))
    events.FETCH.emit(dataset := data_loader.dataset_of(iterator), False)
    try:
        fetching[thread] = None
        batch = call()
    except StopIteration:
        events.FETCH.emit(dataset, True)
        raise
    finally:
        fetching.pop(thread, None)
        indices = _indices_given(iterator)  # a batch that has raised is used up too
    events.FETCHED.emit(Batch(dataset, iterator, data_loader.batches_given(iterator) - 1, indices, batch))
    return batch


def worker_loop(call: Call) -> Any:
    """Guards the main loop of a loader's worker process, and emits WORKER in that process."""
    events.WORKER.emit()
    return call()
