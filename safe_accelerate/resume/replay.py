"""Restores an interrupted epoch from its record. Skipping the batches already trained on is left to the script.

The recorded random state is set before the loader creates its iterator, shuffles, or repeats a fetch. The script's own
RNG states are put back before it receives a batch. All of this runs on the thread that reads the loader.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import RandomSampler

from ..compat import data_loader, huggingface
from ..runtime import state
from ..runtime.epochs import EpochWatcher
from ..tensors import rng
from . import loaders, workers
from .record import SavedLoader, Snapshot
from .recorder import Histories, Recorder

# A script that skips by `continue` reads every batch. Only the first and the last of those need a replay.
_FIRST_BATCHES_WATCHED = 256
_LAST_BATCHES_WATCHED = 1024  # beyond those that the loader's workers fetch ahead


@dataclass
class LoadedRng:
    """The global RNG states from the checkpoint, with which the job's first step must begin."""

    states: bytes
    calls: int  # the count of backward passes and optimizer steps at the load
    device: torch.device | None  # None under Trainer, which loads its RNG states later
    is_back: bool = False  # A replay has reached the saved position and has restored these states.

    @property
    def has_trained(self) -> bool:
        return state.current.training_calls != self.calls

    def adopt_current(self) -> None:
        if self.device and not (self.is_back or self.has_trained):
            self.states = rng.take(self.device)

    def put(self, is_final: bool) -> None:
        if not (self.is_back or self.has_trained):
            rng.put(self.states)
            self.is_back = is_final


class Replay(EpochWatcher):
    """Restores one epoch of one loader.

    If `is_own` is False, the record is from another rank, number of ranks or batch size, and only the order of samples
    is restored. If `sets_rng` is False, the loader is read on a thread other than the one that loaded the checkpoint,
    so the global generators are left unchanged.
    """

    recorder: Recorder  # the same epoch's recorder, which `guards.on_epoch` sets after `prepare`

    def __init__(self, saved: SavedLoader, loaded: LoadedRng, is_own: bool, sets_rng: bool) -> None:
        self.saved, self.loaded, self.is_own, self.sets_rng = saved, loaded, is_own, sets_rng
        self.has_changed_order = self.has_changed_rng = False  # compared with a resume without this package
        self.has_reordered = False
        self.script_draws = False  # The script draws random numbers between batches that it does not train on.
        self._scripts_rng: bytes | None = None  # the script's RNG states, kept here while recorded states are set
        self._rng_at_start = self._rng_at_first_batch = b""
        self._has_shuffled = self._may_repeat_draws = False
        self._lent_to: Any = None  # a sampler that was given a temporary generator for its shuffle
        self._unseen_from: int | None = None  # the fetch to jump to, if the script has restarted the epoch
        self._is_last_batch_short = False
        self._fetches_ahead = 0

    def prepare(self, loader: Any, may_set_epoch: bool) -> None:
        """Puts the loader in its state at the start of the recorded epoch. Call this before creating the `Recorder`."""
        saved, generators = self.saved, loaders.generators_of(loader)
        self._rng_at_start, self._fetches_ahead = rng.take(), loader.num_workers * (loader.prefetch_factor or 0)
        if self.loaded.has_trained:  # Leave shared generators alone, since another loader may have drawn from them.
            generators = {role: each for role, each in generators.items() if not _is_shared(each, loader)}
        per_batch, next_batch = huggingface.fetches_per_batch(loader), saved.given - saved.is_last_untrained
        if per_batch > 1 and data_loader.fetches_skipped(loader) == next_batch > 0:
            # accelerate skips one fetch per batch, but a dispatching loader makes one fetch per rank for each batch.
            data_loader.set_fetches_skipped(loader, next_batch * per_batch)
            self.has_changed_order = True
        before = loaders.states_of(generators)
        if may_set_epoch and huggingface.is_prepared_loader(loader) and loaders.epoch_of(loader) != saved.epoch:
            self.has_changed_order |= loaders.depends_on_the_epoch(loader)
            loaders.set_epoch(loader, saved.epoch)
        seedable = loaders.seedable_sampler(loader)
        if seedable is not None and saved.sampler_seed is not None and loaders.chosen_seed(saved.sampler_seed) is None:
            self.has_changed_order |= seedable.initial_seed != saved.sampler_seed
            seedable.initial_seed = saved.sampler_seed
        if saved.is_sampler_unfinished and saved.shuffle and loaders.sampler_generators(loader):
            loaders.set_states(generators, saved.shuffle.generators)
            data_loader.exhaust_sampler(loaders.original_of(loader))
        else:
            loaders.set_states(generators, saved.start.generators if saved.start else saved.generators)
        after = loaders.states_of(generators)
        self.has_changed_order |= any(before[role] != after[role] for role in before if role != "loader")
        if saved.start:
            self._prepare_inside(loader, saved.start)

    def _prepare_inside(self, loader: Any, start: Snapshot) -> None:
        # A stream or sampler that draws its samples from the RNG would repeat them, unless the loader skips batches.
        is_made_up = loaders.is_stream(loader) or self.saved.sampler_draws
        self._may_repeat_draws = is_made_up and not loaders.is_skip_known(loader)
        length = 0 if loaders.is_stream(loader) else data_loader.length_of(loader.dataset) or 0
        self._is_last_batch_short = bool(length % (self.saved.setup.samples or 1))
        self.has_changed_rng = loader.generator is None
        # This epoch's order needed no repair, so keep the effect of the script's own draws since the load.
        history = state.current[Histories].of(loaders.original_of(loader))
        is_as_upstream = (
            loader.generator is not None and not self.has_changed_order and not (history and history.epochs)
        )
        if is_as_upstream and self._rng_at_start != start.rng:
            self.loaded.adopt_current()
        if self.sets_rng:
            self.loaded.put(is_final=False)
        if self.is_own and not self._may_repeat_draws:
            self._lend(start.rng)

    def _lend(self, states: bytes) -> None:
        """Sets the global RNG to `states`, and keeps the script's states for `_take_back` to restore."""
        if self.sets_rng:
            self._scripts_rng = self._scripts_rng or rng.take()
            rng.put(states)

    def _take_back(self) -> None:
        if self._scripts_rng:
            rng.put(self._scripts_rng)
            self._scripts_rng = None

    def _catch_up(self) -> None:
        """Restores the checkpoint's global RNG states. It is called once the loader has reached the saved position."""
        self._take_back()
        if self.sets_rng and not self.script_draws:
            self.loaded.put(is_final=True)

    def after_start(self) -> None:
        self._take_back()

    def before_index(self, iterator: Any) -> None:
        saved, recorder = self.saved, self.recorder
        number = recorder.next_fetch(iterator)
        if not self._has_shuffled:
            self._shuffle(iterator)
        elif self._unseen_from is not None:
            self._put_unseen_first(iterator, number, self._unseen_from)
        elif saved.given and not recorder.setup.workers and not self.loaded.has_trained:
            self._before_fetch(number)

    def _shuffle(self, iterator: Any) -> None:
        saved, recorder = self.saved, self.recorder
        if not (saved.given and saved.shuffle) or self._may_repeat_draws:
            return
        loaders.set_states(generators := loaders.sampler_generators(iterator), saved.shuffle.generators)
        if saved.is_shuffled_by_rng and (self.is_own or recorder.epoch.is_prepared):
            self.has_changed_order |= not saved.start or saved.start.rng != self._rng_at_start
            self._lend(saved.shuffle.rng)
        self._convert_shuffle(iterator, saved.shuffle, generators.get(loaders.SAMPLERS_GENERATOR))
        if saved.rng_at_fetch and recorder.setup.workers and self.is_own:
            recorder.first_worker = data_loader.begin_with_worker(iterator, recorder.first_fetch)

    def _convert_shuffle(self, iterator: Any, shuffle: Snapshot, generator: torch.Generator | None) -> None:
        """Reproduces the shuffle when a job resumes on several ranks after saving on one, or the reverse.

        accelerate gives a `RandomSampler` a generator only on several ranks. On one, the seed comes from the global
        RNG.
        """
        sampler, saved = loaders.samplers_of(iterator)[0], shuffle.generators.get(loaders.SAMPLERS_GENERATOR)
        if type(sampler) is not RandomSampler or (generator is None) == (saved is None):
            return
        self.has_changed_order, source = True, torch.Generator()
        if generator is not None:
            source.set_state(rng.torchs_part(shuffle.rng))
            generator.manual_seed(int(torch.empty((), dtype=torch.int64).random_(generator=source)))
        elif saved is not None:
            source.set_state(rng.as_tensor(saved))
            sampler.generator, self._lent_to = source, sampler

    def _before_fetch(self, number: int) -> None:
        """Sets the global RNG for fetch `number` in a loader without workers.

        A fetch made before the save gets its recorded states, if any. A later fetch gets the checkpoint's states.
        """
        saved = self.saved
        if number >= self._fetches_at_save():
            self._catch_up()
        elif not saved.setup.workers and (states := saved.rng_at_fetch.get(number)):
            self._lend(states)

    def after_index(self, iterator: Any, indices: Any, drawn_before: int) -> Any:
        saved, recorder, is_first = self.saved, self.recorder, not self._has_shuffled
        self._has_shuffled, number = True, recorder.skipped_fetches + drawn_before
        if self._lent_to is not None:
            self._lent_to.generator = self._lent_to = None
        if is_first and not self.is_own:
            self._take_back()
        if is_first and number:  # The first fetch was skipped, so carry its digests over for the next resume.
            recorder.digests |= {key: text for key, text in saved.digests.items() if key <= 0}
        if saved.given and not recorder.setup.workers and is_first and not self.loaded.has_trained:
            self._before_fetch(number)
        if (
            recorder.setup.workers
            and saved.setup.workers
            and (states := saved.rng_at_fetch.get(self._in_shuffle(number)))
        ):
            recorder.restored[number] = states
            return workers.IndicesWithRng(indices, states)
        return None

    def _in_shuffle(self, number: int) -> int:
        return number + self.recorder.passed_over * self.recorder.fetches_per_batch

    def before_batch(self) -> None:
        saved, recorder = self.saved, self.recorder
        if self.loaded.has_trained:
            if recorder.epoch.given and self._is_done():
                recorder.epoch.unwatch(self)
        elif recorder.epoch.given == 1:
            # A script that draws here is using the batches, and resetting the RNG would repeat its draws.
            self.script_draws = rng.take() != self._rng_at_first_batch
        elif recorder.epoch.given == _FIRST_BATCHES_WATCHED:
            until = saved.given - recorder.first_batch - _LAST_BATCHES_WATCHED - self._fetches_ahead
            if until > recorder.epoch.given:
                recorder.epoch.begin_skip(until, self.loaded.calls)
        if saved.given and recorder.epoch.given and recorder.given == saved.given and not self.loaded.has_trained:
            self._catch_up()

    def _is_done(self) -> bool:
        last = max(self.saved.rng_at_fetch, default=0)
        return (
            self._unseen_from is None and self._in_shuffle(self.recorder.given * self.recorder.fetches_per_batch) > last
        )

    def after_fetch(self, iterator: Any, batch: Any) -> None:
        fetched = self.recorder.skipped_fetches + data_loader.batches_given(iterator)
        if fetched == self._fetches_at_save():
            self._restore_generators()

    def _fetches_at_save(self) -> int:
        """Returns the number of fetches made before the save. accelerate's loaders fetch one batch ahead."""
        return (self.saved.given + self.recorder.epoch.is_prepared) * self.recorder.fetches_per_batch

    def _restore_generators(self) -> None:
        """Restores the loader's generators to their states at the save, which include any draws by an evaluation loop.

        This needs the same number of workers, because only then has the sampler been read equally far ahead.
        """
        saved, recorder = self.saved, self.recorder
        is_as_far = not saved.has_moved_on and saved.setup.workers == recorder.setup.workers
        if saved.given and is_as_far and not (self.loaded.has_trained or self._may_repeat_draws):
            loaders.set_states(recorder.generators, saved.generators)

    def after_batch(self) -> None:
        saved, recorder = self.saved, self.recorder
        if recorder.epoch.is_exhausted and recorder.given == saved.given:
            self._restore_generators()
        if (
            saved.given
            and not self.loaded.has_trained
            and recorder.given >= saved.given + (not saved.is_last_untrained)
        ):
            self._catch_up()
        self._take_back()
        if recorder.epoch.given == 1:
            self._rng_at_first_batch = rng.take()

    def on_end(self, is_complete: bool) -> None:
        """Restores the script's RNG states as the epoch ends. If the script only skipped it, undoes its draws."""
        self._take_back()
        is_between_epochs = not self.saved.given and not self.saved.has_idle_epochs
        if self.sets_rng and is_complete and is_between_epochs and not (self.loaded.has_trained or self.script_draws):
            rng.put(self._rng_at_start)

    def move_unseen_forward(self, reached: int) -> None:
        """Makes the epoch jump to batch `reached` of its shuffle, after the batches that are already being prefetched.

        The batches that it jumps over move to the end of the epoch.
        """
        self._unseen_from, self.has_reordered = reached * self.recorder.fetches_per_batch, True

    def _put_unseen_first(self, iterator: Any, number: int, unseen_from: int) -> None:
        self._unseen_from, per_batch = None, self.recorder.fetches_per_batch
        # A dispatching loader may be in the middle of a batch, and whole batches are moved.
        if (count := (unseen_from - number) // per_batch * per_batch) > 0:
            rest = data_loader.sampler_iterator(iterator)
            data_loader.set_sampler_iterator(iterator, _rotated(rest, count, per_batch * self._is_last_batch_short))
            self.recorder.passed_over = count // per_batch


def _is_shared(generator: torch.Generator, loader: Any) -> bool:
    own = state.current[Histories].of(loaders.original_of(loader))
    others = (each for each in state.current[Histories].values() if each is not own)
    return any(generator is it for each in others for epoch in each.epochs for it in epoch.generators.values())


def _rotated(indices: Any, count: int, kept_last: int) -> Any:
    """Yields `indices` with the first `count` items moved to the end, except that the last `kept_last` stay last.

    A short batch must stay last: accelerate pads it, and `gather_for_metrics` removes padding only from the last batch.
    """
    seen = [list(each) if type(each) is list else each for each in itertools.islice(indices, count)]
    held: list[Any] = []
    for each in indices:
        held.append(list(each) if type(each) is list else each)
        if len(held) > kept_last:
            yield held.pop(0)
    yield from seen
    yield from held
