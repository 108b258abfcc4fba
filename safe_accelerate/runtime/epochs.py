"""One pass of the script over a loader, and the callbacks through which a feature can observe that pass."""

from collections import deque
from typing import Any, NamedTuple
from weakref import ref

from ..log import contain


class EpochWatcher:
    """Callbacks for the stages of reading a batch. They run on the thread that reads, and do nothing by default.

    `iterator` is torch's DataLoader iterator. A fetch is one batch from it, and a batch is what the script receives.
    """

    def after_start(self) -> None:
        """Called after a plain loader has made its iterator. accelerate's loaders make theirs at the first batch."""

    def before_batch(self) -> None: ...

    def before_index(self, iterator: Any) -> None:
        """The iterator is about to ask its sampler for the indices of one fetch."""

    def after_index(self, iterator: Any, indices: Any, drawn_before: int) -> Any:
        """Called with the sampler's indices for one fetch. Returns a replacement for them, or None to keep them."""

    def after_fetch(self, iterator: Any, batch: Any) -> None: ...

    def after_batch(self) -> None:
        """Called after `Epoch.given` has counted the batch."""


class Skip(NamedTuple):
    """A long run of batches that the script is expected to pass over, on its way to a checkpoint's position.

    It is over once the epoch has given `until` batches, or as soon as the script trains.
    """

    until: int
    training_calls: int  # as it began
    watchers: tuple[EpochWatcher, ...]  # which are not called meanwhile


class Epoch:
    """One pass over a loader. `hooks/loader_guards.py` keeps it up to date. It keeps no loader or batch alive."""

    def __init__(self, dataset: Any, is_prepared: bool, training_calls: int) -> None:
        self.dataset_id, self.is_prepared = id(dataset), is_prepared
        self.given = 0  # the batches that this pass has yielded to the script
        self.is_exhausted = False  # The loader is known to have no more batches.
        self.is_over = False  # The loop has ended. This flag does not show a `break` from a plain loader.
        self.calls_at_start = self.calls_at_last_batch = self.calls_at_end = training_calls
        # the indices of the last two batches, since accelerate's loader reads one batch ahead of the script
        self.taken: deque[Any] = deque(maxlen=2)
        self.iterator: ref[Any] | None = None  # torch's
        self.watchers: tuple[EpochWatcher, ...] = ()
        self.skip: Skip | None = None

    @property
    def is_live(self) -> bool:
        return not self.is_over and (self.is_prepared or self.iterator is None or self.iterator() is not None)

    def is_trained_on(self, training_calls: int) -> bool:
        """Returns whether there has been a backward pass or an optimizer step during this epoch."""
        latest = training_calls if self.is_live else max(self.calls_at_last_batch, self.calls_at_end)
        return latest != self.calls_at_start

    def unwatch(self, watcher: EpochWatcher) -> None:
        self.watchers = tuple(each for each in self.watchers if each is not watcher)

    def begin_skip(self, until: int, training_calls: int) -> None:
        """Sets the watchers aside until the loader guards find that the `Skip` is over, and call `end_skip`."""
        self.skip, self.watchers = Skip(until, training_calls, self.watchers), ()

    def end_skip(self) -> None:
        if self.skip:
            self.watchers, self.skip = self.skip.watchers, None

    def tell(self, stage: str, *args: Any) -> Any:
        """Calls the method named `stage` on each watcher, and returns the last result that is not None.

        If a watcher raises, the error is logged and the watcher is removed.
        """
        result = None
        for watcher in self.watchers:
            try:
                result = result if (found := getattr(watcher, stage)(*args)) is None else found
            except Exception as error:
                contain(error, f"{type(watcher).__name__}.{stage}")
                self.unwatch(watcher)
        return result
