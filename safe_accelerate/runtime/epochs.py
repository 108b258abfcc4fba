"""One pass of the script over a loader, and the interface through which a feature can watch it closely."""

from collections import deque
from typing import Any
from weakref import ref

from ..log import contain


class EpochWatcher:
    """Is told of each stage of an epoch's reads, on the thread that reads. Every method does nothing by default.

    `iterator` is torch's. A batch is what the script gets, and a fetch is one batch of that iterator.
    """

    def after_start(self) -> None:
        """A plain loader has made its iterator. accelerate's loaders do that with their first batch."""

    def before_batch(self) -> None: ...

    def before_index(self, iterator: Any) -> None:
        """The iterator is about to ask its sampler for the indices of one fetch."""

    def after_index(self, iterator: Any, indices: Any, drawn_before: int) -> Any:
        """Returns what the iterator is to use in place of `indices`, or None to leave them."""

    def after_fetch(self, iterator: Any, batch: Any) -> None: ...

    def after_batch(self) -> None:
        """Called after `Epoch.given` has counted the batch."""


class Epoch:
    """One pass over a loader. `hooks/loader_guards.py` keeps it up to date. It keeps no loader or batch alive."""

    def __init__(self, dataset: Any, is_prepared: bool, training_calls: int) -> None:
        self.dataset_id, self.is_prepared = id(dataset), is_prepared
        self.given = 0  # batches, by this iterator
        self.is_exhausted = False  # The loader is known to have no more batches.
        self.is_over = False  # The script has left its loop. For a plain loader, that shows only at its last batch.
        self.calls_at_start = self.calls_at_last_batch = self.calls_at_end = training_calls
        # accelerate's loader reads one batch ahead of the script, so it has taken the indices of up to two.
        self.taken: deque[Any] = deque(maxlen=2)
        self.iterator: ref[Any] | None = None  # torch's
        self.watchers: tuple[EpochWatcher, ...] = ()

    @property
    def is_live(self) -> bool:
        return not self.is_over and (self.is_prepared or self.iterator is None or self.iterator() is not None)

    def is_trained_on(self, training_calls: int) -> bool:
        """Returns whether there has been a backward pass or an optimizer step during this epoch."""
        latest = training_calls if self.is_live else max(self.calls_at_last_batch, self.calls_at_end)
        return latest != self.calls_at_start

    def unwatch(self, watcher: EpochWatcher) -> None:
        self.watchers = tuple(each for each in self.watchers if each is not watcher)

    def tell(self, stage: str, *args: Any) -> Any:
        """Calls that method of each watcher, and returns the last result that is not None. A bug is only logged."""
        result = None
        for watcher in self.watchers:
            try:
                result = result if (found := getattr(watcher, stage)(*args)) is None else found
            except Exception as error:
                contain(error, f"{type(watcher).__name__}.{stage}")
                self.unwatch(watcher)
        return result
