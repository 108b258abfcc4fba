"""The guards on data loaders.

Each batch emits one FETCH and one FETCHED event, even though accelerate's loaders call torch's. The exception is a long
skip after a load, in which only the first batch emits them.
"""

import sys
import threading
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any
from weakref import ref

from ..compat import data_loader, huggingface
from ..patching.call import Call
from ..patching.temporary import unguarded
from ..runtime import events, state
from ..runtime.epochs import Epoch, Skip
from ..runtime.records import Batch, FirstIndices

_MOST_PREFETCHED, _MOST_INDICES = 4096, 16_384
_DRAWN = "_safe_accelerate_drawn"  # an attribute on torch's iterator, which is faster than a weak dictionary
_EPOCH = "_safe_accelerate_epoch"  # likewise, for a loader that is not prepared
_MOST_EPOCHS = 16


@dataclass(slots=True)
class _Drawn:
    """The indices that a loader has drawn from its sampler in one epoch, and whose batches it has yet to give."""

    sampler: object  # its iterator, which is new in each epoch
    indices: deque[Any]
    is_in_order: bool


def prepared_iter(call: Call) -> Any:
    """Guards `__iter__` of accelerate's loaders, and returns a generator that emits the events for each batch."""
    return _batches(call.args[0], call())


def _begin_epoch(loader: Any, is_prepared: bool) -> Epoch:
    rank = state.current
    epoch = Epoch(loader.dataset, is_prepared, rank.training_calls)
    rank.epochs = [*[each for each in rank.epochs[-_MOST_EPOCHS:] if each.is_live], epoch]
    events.EPOCH.emit(epoch, loader)
    return epoch


def _end_epoch(epoch: Epoch, is_complete: bool) -> None:
    epoch.is_over, epoch.calls_at_end = True, state.current.training_calls
    events.EPOCH_END.emit(epoch, is_complete)


def _batches(loader: Any, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
    # A dispatching loader reads all ranks' batches on the main rank.
    dataset, has_indices, is_complete = loader.dataset, huggingface.gives_its_own_batches(loader), False
    is_nested = threading.get_ident() in state.current.fetching
    epoch = Epoch(dataset, True, 0) if is_nested else _begin_epoch(loader, is_prepared=True)
    try:
        while True:
            if epoch.skip:
                yield from _skipped_batches(epoch, epoch.skip, batches)
            rank, thread = state.current, threading.get_ident()
            if is_outermost := thread not in (fetching := rank.fetching):
                events.FETCH.emit(dataset, epoch.is_exhausted)
                fetching[thread] = epoch
            try:
                if epoch.watchers:
                    epoch.tell("before_batch")
                batch = [next(batches)]
            except StopIteration:
                is_complete = epoch.is_exhausted = True
                return
            finally:
                if is_outermost:
                    fetching.pop(thread, None)
            epoch.is_exhausted = is_last = getattr(loader, "end_of_dataloader", False)
            epoch.given, epoch.calls_at_last_batch = epoch.given + 1, rank.backwards + rank.steps
            if epoch.watchers:
                epoch.tell("after_batch")
            if is_outermost:
                indices = epoch.taken.popleft() if epoch.taken and has_indices else None
                number, begins_a_skip = epoch.given - 1, epoch.skip is not None
                events.FETCHED.emit(Batch(dataset, loader, number, indices, batch[0], begins_a_skip, True, is_last))
            yield batch.pop()  # a name for it here would keep it in memory during the next fetch
    finally:
        if not (is_nested or sys.is_finalizing()):
            _end_epoch(epoch, is_complete)
        batches.close()


def _skipped_batches(epoch: Epoch, skip: Skip, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Yields batches until the skip is over. It does as little as it can for each, and emits no events."""
    rank, (until, calls, _), iterator = state.current, skip, epoch.iterator and epoch.iterator()
    fetching, drawn = rank.fetching, getattr(iterator, _DRAWN, None)
    # As many fetches will be under way afterwards as are now, but their indices will not have been seen.
    under_way = len(drawn.indices) if drawn else 0
    epoch.taken = deque([None] * len(epoch.taken), epoch.taken.maxlen)
    with unguarded(iterator):
        while epoch.given < until and rank.backwards + rank.steps == calls:
            if (thread := threading.get_ident()) in fetching:
                break
            try:
                fetching[thread] = epoch
                batch = next(batches)
            except StopIteration:
                break
            finally:
                fetching.pop(thread, None)
            epoch.given += 1
            yield batch
    epoch.end_skip()
    if drawn:
        drawn.indices = deque([None] * under_way, _MOST_PREFETCHED)


def plain_iter(call: Call) -> Any:
    """Guards `DataLoader.__iter__`. It emits EPOCH, and FETCH too, because starting an epoch draws a seed."""
    fetching, thread, loader = state.current.fetching, threading.get_ident(), call.args[0]
    if thread in fetching:
        return call()
    epoch = _begin_epoch(loader, is_prepared=False)
    events.FETCH.emit(loader.dataset, False)
    try:
        fetching[thread] = epoch
        iterator = call()
    finally:
        fetching.pop(thread, None)
        epoch.tell("after_start")
    if earlier := iterator.__dict__.get(_EPOCH):  # Persistent workers keep their iterator.
        earlier.is_over = True
    iterator.__dict__[_EPOCH], epoch.iterator = epoch, ref(iterator)
    return iterator


def _epoch_read_by(iterator: Any) -> Epoch | None:
    """Returns the epoch that this thread is reading, unless the iterator is that of a loader inside its dataset."""
    epoch = state.current.fetching.get(threading.get_ident())
    return epoch if epoch and epoch.dataset_id == id(data_loader.dataset_of(iterator)) else None


def next_index(call: Call) -> Any:
    """Guards a loader iterator's draw from its sampler, and keeps the indices until their batch is returned."""
    iterator, replacement = call.args[0], None
    drawn, epoch = iterator.__dict__.get(_DRAWN), state.current.fetching.get(threading.get_ident())
    is_first = drawn is None or drawn.sampler is not data_loader.sampler_iterator(iterator)
    if epoch := _epoch_read_by(iterator) if epoch and epoch.watchers else None:
        epoch.iterator, drawn_before = ref(iterator), data_loader.indices_drawn(iterator)
        epoch.tell("before_index", iterator)
    if is_first:
        events.SHUFFLE.emit(iterator)
        is_in_order = data_loader.gives_indices_in_order(iterator)
        drawn = iterator.__dict__[_DRAWN] = _Drawn(None, deque(maxlen=_MOST_PREFETCHED), is_in_order)
    drawn.sampler = data_loader.sampler_iterator(iterator)  # A watcher may have replaced it.
    indices = call()
    if epoch:
        replacement = epoch.tell("after_index", iterator, indices, drawn_before)
    # A sampler may fill one list again and again.
    if type(indices) is list:
        drawn.indices.append(tuple(indices) if len(indices) <= _MOST_INDICES else _first_of(indices))
    else:
        drawn.indices.append(indices)
    return indices if replacement is None else replacement


def _first_of(indices: list[Any]) -> FirstIndices:
    (first := FirstIndices(indices[:_MOST_INDICES])).full_length = len(indices)
    return first


def _indices_given(iterator: Any) -> Any:
    drawn = iterator.__dict__.get(_DRAWN)
    indices = drawn.indices.popleft() if drawn and drawn.indices else None
    return indices if drawn and drawn.is_in_order else None


def plain_next(call: Call) -> Any:
    """Guards `__next__` of torch's loader iterators, and emits the events unless an outer loader does."""
    rank, thread, iterator = state.current, threading.get_ident(), call.args[0]
    if thread in (fetching := rank.fetching):
        batch = call()
        if (outer := fetching.get(thread)) and outer.is_prepared:
            outer.taken.append(_indices_given(iterator))
            if outer.watchers and _epoch_read_by(iterator):
                outer.tell("after_fetch", iterator, batch)
        return batch
    epoch: Epoch | None = iterator.__dict__.get(_EPOCH)
    if epoch and (skip := epoch.skip) and (epoch.given >= skip.until or rank.training_calls != skip.training_calls):
        epoch.end_skip()
    dataset = data_loader.dataset_of(iterator)
    if emits := not (epoch and epoch.skip):
        events.FETCH.emit(dataset, False)
    try:
        fetching[thread] = epoch
        if epoch and epoch.watchers:
            epoch.tell("before_batch")
        batch = call()
    except StopIteration:
        if epoch and not epoch.is_over:
            epoch.is_exhausted = True
            _end_epoch(epoch, is_complete=True)
        events.FETCH.emit(dataset, True)
        raise
    finally:
        fetching.pop(thread, None)
        indices = _indices_given(iterator)  # a batch that has raised is used up too
    if epoch:
        epoch.given, epoch.calls_at_last_batch = epoch.given + 1, rank.backwards + rank.steps
        if epoch.watchers:
            epoch.tell("after_fetch", iterator, batch)
            epoch.tell("after_batch")
    if emits:
        number, begins_a_skip = data_loader.batches_given(iterator) - 1, bool(epoch and epoch.skip)
        events.FETCHED.emit(Batch(dataset, iterator, number, indices, batch, begins_a_skip))
    return batch


def worker_loop(call: Call) -> Any:
    """Guards the main loop of a loader's worker process, and emits WORKER in that process."""
    events.WORKER.emit()
    return call()
