"""Records each epoch of each loader, so that a checkpoint can describe how to return to the same batch.

An epoch costs two RNG snapshots. The RNG is also read around a loader's first fetches, and around later fetches only if
the first ones drew random numbers.

A "fetch" is one batch from torch's loader, and a "batch" is what the script receives. They differ for a dispatching
loader, whose main rank makes one fetch per rank. Both are numbered from the epoch's start, including skipped ones.
"""

import threading
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from ..compat import data_loader, huggingface
from ..report.text import digest
from ..runtime import state
from ..runtime.epochs import Epoch, EpochWatcher
from ..tensors import nested, rng
from . import loaders, workers
from .record import SavedLoader, Snapshot

FIRST_VALUES = -1  # the key in `digests` for the first fetch's tensors, used if the loader does not shuffle
_FETCHES_PROBED = 32  # per loader, to detect whether fetching draws random numbers
_WORKER_FETCHES_PROBED = 2
_LONGEST_LEAD = 256  # batches
_FETCHES_KEPT = 256  # A rescue saves the start of a step, and the step may have made this many fetches since.
_VALUES_DIGESTED = 256  # of each tensor
_LOADERS_KEPT, _EPOCHS_KEPT = 16, 3


@dataclass
class History:
    """What is known about one loader across its epochs. Copies from `skip_first_batches` share the loader's history."""

    loader: "ref[Any]"
    begins_in_train_mode: bool
    epochs: list["Recorder"] = field(default_factory=list)
    count: int = 0  # of its epochs
    lead: int = 0  # batches taken before an epoch's first backward pass; 0 until known
    is_trained_on: bool = False
    probes: int = 0
    fetches_draw: bool = False
    workers_draw: bool = False
    sampler_draws: bool = False
    has_idle_epochs: bool = False
    epoch_of_workers: int = 0  # the epoch in which the loader's latest workers started
    had_live_workers: bool = False  # in the job that was interrupted
    first_seeds: dict[str, int | None] | None = None
    entry: SavedLoader | None = None  # the checkpoint's entry matched to this loader, if the loader is not prepared

    def add(self, recorder: "Recorder") -> None:
        """Adds an epoch. If the list is full, drops another, preferably one that ended without being trained on."""
        epochs = list(self.epochs)
        if len(epochs) >= _EPOCHS_KEPT:
            epochs.remove(
                min(epochs, key=lambda each: (each.epoch.is_live and each.epoch.given > 1, each.is_trained_on))
            )
        self.epochs = [*epochs, recorder]

    def note_new_epoch(self) -> None:
        """Counts a new epoch, and notes whether the script trained on the previous one.

        Training on a single batch per epoch, as with `next(iter(loader))`, also counts.
        """
        self.count += 1
        if self.epochs and (latest := self.epochs[-1]):
            has_trained_since = state.current.training_calls != latest.epoch.calls_at_start
            is_by_single_batches = latest.may_train and latest.epoch.given == 1 and has_trained_since and self.count > 2
            self.is_trained_on |= latest.is_trained_on or is_by_single_batches
            is_idle = latest.may_train and latest.epoch.is_exhausted and not latest.is_trained_on
            self.has_idle_epochs |= is_idle and not latest.is_after_a_load

    def inherit(self, saved: SavedLoader) -> None:
        """Copies what the interrupted job had recorded about this loader."""
        self.lead, self.count = saved.lead, max(self.count, 1 + saved.is_long_lived)
        self.fetches_draw |= saved.fetches_draw
        self.sampler_draws |= saved.sampler_draws
        self.has_idle_epochs |= saved.has_idle_epochs
        self.workers_draw |= saved.workers_draw
        self.first_seeds, self.had_live_workers = saved.first_seeds, saved.has_live_workers


class Histories(dict[int, History]):
    """Maps the id of each recently used loader to its history, in the order of their first epochs."""

    def of(self, loader: Any) -> History | None:
        return history if (history := self.get(id(loader))) and history.loader() is loader else None

    def add(self, loader: Any, is_in_train_mode: bool) -> History:
        for key, each in list(self.items()):
            if key == id(loader) or not (each.loader() is not None or any(it.epoch.is_live for it in each.epochs)):
                del self[key]
        if len(self) >= _LOADERS_KEPT:
            del self[min(self, key=lambda key: self[key].is_trained_on)]
        return self.setdefault(id(loader), History(ref(loader), is_in_train_mode))


class Shuffles(WeakKeyDictionary[Any, Snapshot]):
    """Maps each torch iterator to the random state just before it first read its sampler in the current epoch."""


def on_shuffle(iterator: Any) -> None:
    """Handles SHUFFLE. A stateful loader with workers gets here in `prepare`, before its first epoch has begun."""
    state.current[Shuffles][iterator] = loaders.snapshot(loaders.sampler_generators(iterator))


def digest_of_indices(indices: Any) -> str:
    first = indices[:_VALUES_DIGESTED] if isinstance(indices, list | tuple | range) else indices
    return digest(data_loader.plain_keys(first)[:_VALUES_DIGESTED])


def _digest_of_values(batch: Any) -> str | None:
    """Returns a digest of evenly spaced values from a batch's dense CPU tensors, or None if it has no such tensor."""
    tensors = [each for each in nested.tensors_in(batch) if each.is_cpu and each.layout == torch.strided]
    flat = [each.flatten() for each in tensors[:16] if not each.is_nested]
    return digest([each[:: len(each) // _VALUES_DIGESTED | 1].tolist() for each in flat]) if flat else None


class Recorder(EpochWatcher):
    """Records one epoch. It keeps no strong reference to the loader, because that would keep the workers alive."""

    def __init__(self, epoch: Epoch, loader: Any, history: History) -> None:
        self.epoch, self.history, self.thread = epoch, history, threading.get_ident()
        self.setup, self.number = loaders.setup_of(loader), loaders.epoch_of(loader)
        self.is_stream, self.may_train = loaders.is_stream(loader), torch.is_grad_enabled()
        self.generators = loaders.generators_of(loader)
        self.fetches_per_batch = huggingface.fetches_per_batch(loader)
        self.reuses_workers = data_loader.has_live_workers(loader)
        history.epoch_of_workers = history.epoch_of_workers if self.reuses_workers else self.number
        self.depends_on_the_epoch = loaders.depends_on_the_epoch(loader)
        self.is_persistent = bool(loader.persistent_workers)
        self.skipped_fetches = data_loader.fetches_skipped(loader)  # by the sampler
        self.skipped_batches = huggingface.batches_dropped(loader)  # by fetching them, as from a stream
        self.first_fetch = self.skipped_fetches + data_loader.position_to_restore(loader)
        self.length = None if self.is_stream else _length_of(loaders.original_of(loader))
        self.is_shuffled = data_loader.shuffling_sampler(loader) is not None
        self.takes_each_sample_once = loaders.takes_each_sample_once(loader)
        history.first_seeds = self.setup.seeds if history.first_seeds is None else history.first_seeds
        self.start = loaders.snapshot(self.generators)
        self.shuffle: Snapshot | None = None
        self.is_shuffled_by_rng = False
        self.sampler_seed: int | None = getattr(loaders.seedable_sampler(loader), "initial_seed", None)
        self.digests: dict[int, str] = {}
        self.fetched = 0  # only counted until this recorder unsubscribes from the epoch
        self.worker_pids: list[int] = []
        # This worker makes the first fetch. A stateful loader resumes with the worker that was next at the save.
        self.first_worker = self.first_fetch - self.skipped_fetches
        self.restored: dict[int, bytes] = {}  # the states that a replay has given to workers
        self.is_after_a_load = False  # The epoch began between a load and training, so the script may be skipping it.
        self.passed_over = 0  # the batches that a replay has moved to the end of the epoch
        self._rng_at_fetch: deque[tuple[int, bytes]] = deque(maxlen=_FETCHES_KEPT)
        self._rng_before_index = b""
        self._rng_of_ended_workers: dict[int, bytes | None] = {}

    @property
    def first_batch(self) -> int:
        return self.first_fetch // self.fetches_per_batch + self.skipped_batches

    @property
    def given(self) -> int:
        """The batches of this epoch that the script has taken or skipped."""
        return self.first_batch + self.epoch.given

    @property
    def is_trained_on(self) -> bool:
        return self.may_train and self.epoch.is_trained_on(state.current.training_calls)

    def next_fetch(self, iterator: Any) -> int:
        """Returns the number of the fetch for which the iterator is about to draw indices."""
        return self.skipped_fetches + data_loader.indices_drawn(iterator)

    def _reads_rng(self) -> bool:
        history = self.history
        return not self.setup.workers and (history.fetches_draw or history.probes < _FETCHES_PROBED)

    def before_index(self, iterator: Any) -> None:
        if self._reads_rng() and self.shuffle:
            self._rng_before_index = rng.take()

    def after_index(self, iterator: Any, indices: Any, drawn_before: int) -> None:
        number = self.skipped_fetches + drawn_before
        if number == self.first_fetch and not self.is_stream:
            self.digests[number] = digest_of_indices(indices)
        if self.shuffle and self._reads_rng() and self.history.probes < _FETCHES_PROBED and self.fetched < 4:
            self.history.sampler_draws |= rng.take() != self._rng_before_index
        if self.shuffle is None:
            self._rng_before_index = rng.take()  # The shuffle's draws are no part of the fetch.
            self._note_iterator(iterator)
            self.is_shuffled_by_rng = bool(self.shuffle and self.shuffle.rng != self._rng_before_index)
        if self._reads_rng():
            self._rng_at_fetch.append((number, self._rng_before_index))

    def _note_iterator(self, iterator: Any) -> None:
        self.shuffle = self.shuffle or state.current[Shuffles].get(iterator) or self.start
        self.worker_pids = data_loader.worker_pids(iterator)

    def after_fetch(self, iterator: Any, batch: Any) -> None:
        if not self.fetched:
            self._note_iterator(iterator)
            if not (self.is_shuffled or self.first_fetch) and (found := _digest_of_values(batch)):
                self.digests[FIRST_VALUES] = found
        self.fetched += 1
        if self.worker_pids and self.history.probes < _WORKER_FETCHES_PROBED and not self.history.workers_draw:
            self.history.probes += 1  # Probe now, since the workers may have exited by the time of a save.
            self.history.workers_draw = workers.has_drawn(self.worker_pids[self.first_worker % len(self.worker_pids)])
        if self._reads_rng() and not self.history.fetches_draw:
            self.history.probes += 1
            self.history.fetches_draw = rng.take() != self._rng_before_index

    def before_batch(self) -> None:
        history, given = self.history, self.epoch.given
        if given and self.is_trained_on:
            history.is_trained_on, history.lead = True, history.lead or given
        is_lead_settled = history.lead or not self.may_train or given >= _LONGEST_LEAD
        if given and is_lead_settled and not self._reads_rng():
            self.epoch.unwatch(self)

    def keep_rng_of_workers(self) -> None:
        """Copies the workers' RNG states before they exit, since a script may save after breaking out of its loop."""
        self.history.workers_draw |= any(map(workers.has_drawn, self.worker_pids))
        if self.history.workers_draw and self.worker_pids:
            first = (self.given - 1) * self.fetches_per_batch
            numbers = range(first, first + self.fetches_per_batch + len(self.worker_pids))
            self._rng_of_ended_workers = {number: self._rng_in_worker(number) for number in numbers}

    def as_saved(self, given_at_rescue: int | None) -> SavedLoader:
        """Returns the loader's entry for a checkpoint.

        An ordinary save passes None and gets the current position. A rescue passes the number of batches that this
        epoch had yielded at the point being saved. It calls from another thread, and the script may have taken more
        batches since.
        """
        history, epoch = self.history, self.epoch
        history.is_trained_on |= self.is_trained_on
        history.workers_draw |= any(map(workers.has_drawn, self.worker_pids))
        given = epoch.given if given_at_rescue is None else given_at_rescue
        position = self.first_batch + given
        is_last_untrained = given_at_rescue is None and epoch.calls_at_last_batch == state.current.training_calls
        is_last_untrained &= given > 0 and self.may_train and history.is_trained_on
        between = SavedLoader(
            self.setup,
            place=None,
            epoch=self._next_epoch(),
            is_long_lived=history.count > 1,
            is_trained_on=history.is_trained_on,
            begins_in_train_mode=history.begins_in_train_mode,
            lead=history.lead or max(given, 1),
            sampler_seed=self.sampler_seed,
            first_seeds=history.first_seeds or {},
            generators=loaders.states_of(self.generators),
            has_live_workers=self.is_persistent,
            workers_draw=history.workers_draw,
            fetches_draw=history.fetches_draw,
            sampler_draws=history.sampler_draws,
            has_idle_epochs=history.has_idle_epochs,
        )
        if not position and epoch.is_live:
            start, had_workers = self.start.generators, self.reuses_workers or history.had_live_workers
            return replace(between, epoch=self.number, generators=start, has_live_workers=had_workers)
        if not self.is_trained_on and not epoch.is_live:
            return between
        if given == epoch.given and not is_last_untrained:
            if epoch.is_exhausted:
                return between
            if position == self.length:  # A plain loader has yielded its last batch, but not yet raised StopIteration.
                return replace(between, shuffle=self.shuffle, is_sampler_unfinished=not self.setup.workers)
        inside = self._as_saved_inside(between, position, is_last_untrained)
        if given_at_rescue is not None:
            return replace(inside, has_moved_on=True)
        is_next_known = not (self.is_stream or self.passed_over or epoch.is_exhausted) and self.fetches_per_batch == 1
        if is_next_known and epoch.taken and epoch.taken[-1] is not None:
            inside.digests[position] = digest_of_indices(epoch.taken[-1])
        return inside

    def _earlier(self) -> "Recorder | None":
        """Returns the latest epoch before this one that the script has trained on."""
        epochs = list(self.history.epochs)
        return next((each for each in reversed(epochs[: epochs.index(self)]) if each.is_trained_on), None)

    def _epoch_of_the_order(self) -> int:
        """Returns the number to pass to `set_epoch` on a resume to get the current order of samples.

        That is normally `self.number`. But persistent workers have their own copy of a stream, which `set_epoch` may
        not reach. If the stream begins with the same batch as in the previous epoch, the result is the number of the
        epoch in which the workers started.
        """
        earlier = self._earlier()
        is_repeated = (
            self.is_stream and earlier and earlier.digests.get(FIRST_VALUES, "") == self.digests.get(FIRST_VALUES)
        )
        return self.history.epoch_of_workers if is_repeated and self.reuses_workers else self.number

    def _next_epoch(self) -> int:
        """Returns the number of the loader's next epoch. The number advances only if the loader was read to its end."""
        loader, earlier = self.history.loader(), self._earlier()
        advances = self.epoch.is_exhausted and not (earlier and earlier.number == self.number)
        return max(self.number + advances, loaders.epoch_of(loader) if loader is not None else 0)

    def _as_saved_inside(self, saved: SavedLoader, position: int, is_last_untrained: bool) -> SavedLoader:
        """Returns `saved` with the fields for a save in the middle of an epoch filled in."""
        first = (position - is_last_untrained) * self.fetches_per_batch  # the first fetch that will be made again
        states: dict[int, bytes | None] = {}
        if self.history.fetches_draw:
            # accelerate's loaders fetch one batch ahead of the script.
            end = (position + self.epoch.is_prepared) * self.fetches_per_batch
            states = {number: each for number, each in list(self._rng_at_fetch) if first <= number < end}
        elif self.history.workers_draw and not self.is_stream and not self.reuses_workers:
            states = {first + ahead: self._rng_in_worker(first + ahead) for ahead in range(len(self.worker_pids))}
        reached, moved, earlier = (
            position + self.passed_over,
            self.passed_over * self.fetches_per_batch,
            self._earlier(),
        )
        # A script may end each epoch after a fixed number of steps.
        is_left_here_by_habit = bool(earlier and earlier.given == position and not earlier.epoch.is_exhausted)
        is_all_seen = bool(self.passed_over) and reached >= (self.length or reached + 1) - 1
        return replace(
            saved,
            epoch=self._epoch_of_the_order(),
            given=position,
            reached=reached,
            is_last_untrained=is_last_untrained,
            is_finished=is_left_here_by_habit or is_all_seen,
            next_epoch=self.number + is_all_seen,
            start=self.start,
            shuffle=self.shuffle,
            is_shuffled_by_rng=self.is_shuffled_by_rng,
            digests={number: text for number, text in self.digests.items() if number <= 0},
            rng_at_fetch={number + moved: each for number, each in states.items() if each},
            has_lost_draws=None in states.values(),
        )

    def _rng_in_worker(self, number: int) -> bytes | None:
        """Returns a worker's RNG states just before fetch `number`. See `workers.rng_after` for b"" and None."""
        if number in (known := self._rng_of_ended_workers | self.restored):
            return known[number]
        rounds, turn = divmod(number - self.first_fetch, len(self.worker_pids))
        pid = self.worker_pids[(self.first_worker + turn) % len(self.worker_pids)]
        return workers.rng_after(pid, rounds) if rounds > 0 else b""


def _length_of(loader: Any) -> int | None:
    """Returns the loader's length, or None if it has a custom sampler, whose `__len__` may be slow."""
    is_torchs = all(type(each).__module__.startswith(("torch.", "accelerate.")) for each in loaders.samplers_of(loader))
    return data_loader.length_of(loader) if is_torchs else None
