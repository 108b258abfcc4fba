"""Begins an interrupted epoch again from its record. It skips nothing: the script does that, or does not.

The loader is given the random state that it had at each moment that matters, and the script gets its own state back
before it sees a batch. All of this runs on the thread that reads the loader.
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


@dataclass
class LoadedRng:
    """The RNG states that the load has restored, which the job's first step is to begin with."""

    states: bytes
    calls: int  # the script's backward passes and steps at the load
    device: torch.device | None  # None under Trainer, which loads them only later
    is_back: bool = False  # A replay has come to the batch at which they were saved, and has put them back.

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
    """The repair of one epoch of one loader.

    With `is_own` False the record is another rank's, and only the order is taken from it. With `sets_rng` False the
    loader is read on another thread than the one that trains, so the global generators are not touched.
    """

    recorder: Recorder  # of the same epoch; it is set after `prepare`

    def __init__(self, saved: SavedLoader, loaded: LoadedRng, is_own: bool, sets_rng: bool) -> None:
        self.saved, self.loaded, self.is_own, self.sets_rng = saved, loaded, is_own, sets_rng
        self.has_changed_order = self.has_changed_rng = False  # from what upstream would have done
        self.has_reordered = False
        self.script_draws = False  # between batches that it does not train on
        self._scripts_rng: bytes | None = None  # while the loader has been given another state
        self._rng_at_start = self._rng_at_first_batch = b""
        self._has_shuffled = self._may_repeat_draws = False
        self._lent_to: Any = None  # a sampler that has a generator of ours for its shuffle
        self._unseen_from: int | None = None  # the fetch that is to come next, once the script has begun again
        self._is_last_batch_short = False

    def prepare(self, loader: Any, may_set_epoch: bool) -> None:
        """Puts the loader in the state in which the recorded epoch began. The epoch's recorder is made after this."""
        saved, generators = self.saved, loaders.generators_of(loader)
        self._rng_at_start = rng.take()
        if self.loaded.has_trained:  # By now, another loader may have drawn from a generator that they share.
            generators = {role: each for role, each in generators.items() if not _is_shared(each, loader)}
        per_batch, next_batch = huggingface.fetches_per_batch(loader), saved.given - saved.is_last_untrained
        if per_batch > 1 and data_loader.fetches_skipped(loader) == next_batch > 0:
            # For a dispatching loader, upstream skips that many batches of one rank, and not of all.
            data_loader.set_fetches_skipped(loader, next_batch * per_batch)
            self.has_changed_order = True
        before = loaders.states_of(generators)
        if may_set_epoch and huggingface.is_prepared_loader(loader) and loaders.epoch_of(loader) != saved.epoch:
            self.has_changed_order |= loaders.depends_on_the_epoch(loader)
            loaders.set_epoch(loader, saved.epoch)
        seedable = loaders.seedable_sampler(loader)
        if seedable and saved.sampler_seed is not None and loaders.chosen_seed(saved.sampler_seed) is None:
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
        # A stream or a sampler may take its samples from the RNG, and would repeat them if the script did not skip.
        is_made_up = loaders.is_stream(loader) or self.saved.sampler_draws
        self._may_repeat_draws = is_made_up and not loaders.is_skip_known(loader)
        length = 0 if loaders.is_stream(loader) else data_loader.length_of(loader.dataset) or 0
        self._is_last_batch_short = bool(length % (self.saved.setup.samples or 1))
        self.has_changed_rng = loader.generator is None
        # If upstream gets this epoch right, the script's own draws since the load are part of what it gets right.
        if loader.generator is not None and not self.has_changed_order and self._rng_at_start != start.rng:
            self.loaded.adopt_current()
        if self.sets_rng:
            self.loaded.put(is_final=False)
        if self.is_own and not self._may_repeat_draws:
            self._lend(start.rng)

    def _lend(self, states: bytes) -> None:
        if self.sets_rng:
            self._scripts_rng = self._scripts_rng or rng.take()
            rng.put(states)

    def _take_back(self) -> None:
        if self._scripts_rng:
            rng.put(self._scripts_rng)
            self._scripts_rng = None

    def _catch_up(self) -> None:
        """Gives the job the RNG states of the save, now that the loader has come as far as it had then."""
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
        """Bridges a change between one rank and several. Only on several does accelerate give a sampler a generator."""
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
        """Sets the RNG for a fetch in this process, if it is one that the interrupted job had made ahead or not yet."""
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
        if is_first and number:  # The next resume needs those of the epoch's first fetch.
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
            # A script that draws here is using the batches, and would draw the same again if we reset the RNG.
            self.script_draws = rng.take() != self._rng_at_first_batch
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
        """accelerate's loaders have fetched one batch more than they have given."""
        return (self.saved.given + self.recorder.epoch.is_prepared) * self.recorder.fetches_per_batch

    def _restore_generators(self) -> None:
        """Puts the loader's generators as they were at the save, since an evaluation may have drawn from them too.

        With the same number of workers, the sampler has by now been asked as often as it had been then.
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
        """Undoes the draws of an epoch that the script has only skipped."""
        self._take_back()
        is_between_epochs = not self.saved.given and not self.saved.has_idle_epochs
        if self.sets_rng and is_complete and is_between_epochs and not (self.loaded.has_trained or self.script_draws):
            rng.put(self._rng_at_start)

    def move_unseen_forward(self, reached: int) -> None:
        """Has the epoch go on with batch `reached` of its shuffle, once the batches that are on their way have come."""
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
    """Yields the first `count` items after the others, but before the last `kept_last`.

    accelerate pads a short batch, and `gather_for_metrics` takes the padding from the last one.
    """
    seen = [list(each) if type(each) is list else each for each in itertools.islice(indices, count)]
    held: list[Any] = []
    for each in indices:
        held.append(list(each) if type(each) is list else each)
        if len(held) > kept_last:
            yield held.pop(0)
    yield from seen
    yield from held
