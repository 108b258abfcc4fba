"""The guards on data loaders. Each batch gives one event, though accelerate's loaders call torch's."""

import threading
from collections.abc import Generator
from typing import Any

from ..compat import data_loader
from ..patching.call import Call
from . import events, state


def prepared_iter(call: Call) -> Any:
    return _batches(call.args[0], call())


def _batches(loader: Any, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
    is_exhausted = False
    try:
        while True:
            fetching, thread = state.current.fetching, threading.get_ident()
            if is_outermost := thread not in fetching:
                events.FETCH.emit(loader.dataset, is_exhausted)
            try:
                fetching.add(thread)
                batch = [next(batches)]
            except StopIteration:
                return
            finally:
                if is_outermost:
                    fetching.discard(thread)
            if is_outermost:
                events.FETCHED.emit()
            is_exhausted = getattr(loader, "end_of_dataloader", False)
            yield batch.pop()  # a name for it here would keep it in memory during the next fetch
    finally:
        batches.close()


def plain_iter(call: Call) -> Any:
    """The start of an epoch counts too, since it draws a seed."""
    if threading.get_ident() not in state.current.fetching:
        events.FETCH.emit(call.args[0].dataset, False)
    return call()


def plain_next(call: Call) -> Any:
    fetching, thread = state.current.fetching, threading.get_ident()
    if thread in fetching:
        return call()
    events.FETCH.emit(dataset := data_loader.dataset_of(call.args[0]), False)
    try:
        fetching.add(thread)
        batch = call()
    except StopIteration:
        events.FETCH.emit(dataset, True)
        raise
    finally:
        fetching.discard(thread)
    events.FETCHED.emit()
    return batch


def worker_loop(call: Call) -> Any:
    events.WORKER.emit()
    return call()
