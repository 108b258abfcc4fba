"""Finds the record for a loader whose epoch begins, and decides whether to repair that epoch or to leave it alone."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import ref

import torch

from ..compat import data_loader, huggingface
from ..runtime import state
from ..store import keys
from ..tensors import rng
from ..watchdog.peers import PeerWait
from . import loaders
from .record import Record, SavedLoader, Setup
from .recorder import Histories, History
from .replay import LoadedRng, Replay
from .saving import Runs

_SECONDS_FOR_THE_AUTHOR = 10.0


@dataclass
class Load:
    """The facts about one load of a checkpoint."""

    accelerator: "ref[Any]"
    folder: Path
    record: Record | None
    recorded_step: int | None  # from the lowest rank's record, so all ranks that load this folder agree
    rng: LoadedRng
    is_own: bool  # This rank wrote the record, in a job with the same number of ranks.
    is_trainers: bool
    accumulation: int
    loaders_prepared: int
    is_same_job: bool  # The script has the same seed as before and an optimizer. Otherwise nothing is replayed.
    thread: int


@dataclass
class Choice:
    """The decision about one epoch. If `saved` is None, the epoch is neither replayed nor compared with the record."""

    entry: SavedLoader | None = None  # the loader's entry, as read from the checkpoint
    saved: SavedLoader | None = None  # the entry, adjusted to this job's batch size and starting point
    replay: Replay | None = None
    samples_per_step: tuple[int, int] | None = None  # at the save and now, if they differ
    is_shuffle_lost: bool = False  # The checkpoint has no record, and the shuffle is known to differ.
    is_judged_elsewhere: bool = False


def is_same_seed(seed: int | None, rank: int, record: Record) -> bool:
    """Returns whether the script has the same seed as when it saved.

    Seeds may differ by rank. So if the record is another rank's and the seeds do not match, this waits up to 10 seconds
    for that rank's own result. Without an answer, it returns False.
    """
    is_same, job = seed == record.seed, state.current.job
    if job and (store := job.store_once_joined()) and record.rank < job.world_size:
        key = keys.HAS_SAME_SEED.format(job.nth("load of a record"), record.rank)
        with job.tolerating_loss():
            if rank == record.rank:
                store.set(key, str(is_same))
            elif not is_same and PeerWait(_SECONDS_FOR_THE_AUTHOR).until(lambda: store.get(key)):
                return store.get(key) == str(True)
    return is_same


def choose(load: Load, loader: Any, history: History, is_in_train_mode: bool, sets_own_epoch: bool) -> Choice:
    """Decides whether to replay the epoch that `loader` is beginning.

    Before the script trains, there is no telling which epoch it will train on, so every epoch is replayed from the same
    entry. Once training has begun, a loader's entry is used only once.
    """
    if (accelerator := load.accelerator()) is None:
        return Choice()
    if load.record is None:
        return Choice(is_shuffle_lost=not history.epochs and _is_shuffle_lost(load, accelerator, loader))
    run, setup = state.current[Runs].of(accelerator), loaders.setup_of(loader)
    if (entry := _entry_for(load, accelerator, loader, history, setup)) is None:
        return Choice()
    if not entry.is_trained_on:
        history.had_live_workers = entry.has_live_workers and load.rng.has_trained
        if load.rng.has_trained and entry.sampler_seed is not None and not sets_own_epoch:
            run.waiting = [each for each in run.waiting if each is not entry]
            loaders.set_epoch(loader, entry.epoch)
        return Choice()
    if not torch.is_grad_enabled() or (entry.begins_in_train_mode and not is_in_train_mode):
        return Choice()
    # If the script reads whole epochs without training, as for statistics, such an epoch also uses the entry up.
    if load.rng.has_trained or (entry.has_idle_epochs and not entry.given):
        run.waiting = [each for each in run.waiting if each is not entry]
    # A running job that reloads a checkpoint, as after a loss spike, may rely on getting a new shuffle.
    is_going_back = history.is_trained_on and not loaders.is_skip_known(loader)
    if is_going_back or not _has_same_seeds(load, entry, setup):
        return Choice(entry)
    saved = _as_script_goes_on(entry, loader)
    if saved.given and sets_own_epoch and loaders.epoch_of(loader) != saved.epoch:
        return Choice(entry)
    before, now = (saved.setup.samples or 0) * load.record.accumulation, (setup.samples or 0) * load.accumulation
    if before != now and before and now:
        return Choice(entry, saved, samples_per_step=(before, now), is_judged_elsewhere=load.is_trainers)
    is_own = load.is_own and saved.setup.samples == setup.samples
    saved = saved if is_own else _as_another_ranks(saved, setup)
    if saved.given and saved.setup.attributes != setup.attributes:  # The script has restored or changed its sampler.
        return Choice(entry, saved)
    history.inherit(saved)
    load.rng.is_back &= not history.epochs or load.rng.has_trained
    replay = Replay(saved, load.rng, is_own, sets_rng=threading.get_ident() == load.thread)
    # Trainer does its own skipping, and `guards.on_epoch_end` checks for a skip past the end of a stream.
    return Choice(entry, saved, replay, is_judged_elsewhere=load.is_trainers and loaders.is_stream(loader))


def _entry_for(load: Load, accelerator: Any, loader: Any, history: History, setup: Setup) -> SavedLoader | None:
    """Returns the checkpoint's unused entry that matches this loader, or None."""
    original, prepared = loaders.original_of(loader), huggingface.prepared(accelerator, "dataloaders")
    place = next((number for number, each in enumerate(prepared) if each is original), None)
    alike = [each for each in state.current[Runs].of(accelerator).waiting if each.setup.kind == setup.kind]
    if place is not None and place < load.loaders_prepared:
        return next((each for each in alike if each.place == place), None)
    if place is not None:
        # A script that prepares a new loader for each epoch needs no replay between epochs, since it reshuffles anyway.
        alike = [each for each in alike if each.given or each.is_long_lived or not each.is_trained_on]
        return next((each for each in alike if (each.place or 0) >= load.loaders_prepared), None)
    # Unprepared loaders have no index, so loaders of the same kind are matched to entries in order of use.
    history.entry = next((it for it in alike if it is history.entry), None) or next(
        (it for it in alike if all(it is not each.entry for each in state.current[Histories].values())), None
    )
    return history.entry


def _has_same_seeds(load: Load, saved: SavedLoader, setup: Setup) -> bool:
    """Returns False if the script has given the loader another seed, or has reseeded a global RNG since the load."""
    seeds = [
        {role: seed for role, seed in each.items() if seed is not None}
        for each in (setup.seeds, saved.setup.seeds, saved.first_seeds)
    ]
    if seeds[0] not in seeds[1:] and load.record and load.record.rank == _own_rank():
        return False
    if not saved.start or load.is_trainers or load.rng.has_trained:
        return True
    return not rng.is_seeded_anew(load.rng.states, saved.start.rng)


def _own_rank() -> int:
    return member.rank if (member := state.current.membership) else 0


def _as_script_goes_on(saved: SavedLoader, loader: Any) -> SavedLoader:
    """Returns the record, moved to the start of the next epoch if this one is finished and the loader skips nothing."""
    if saved.given and saved.is_finished and not loaders.is_skip_known(loader):
        return replace(saved, given=0, reached=0, epoch=saved.next_epoch, start=None, shuffle=None, digests={})
    return saved


def _as_another_ranks(saved: SavedLoader, setup: Setup) -> SavedLoader:
    """Converts the saved position to this job's batch size, and drops the digests and RNG states of single fetches."""
    before, now = saved.setup.samples or 1, setup.samples or 1
    given, reached = saved.given * before // now, saved.reached * before // now
    lead = -(-saved.lead * before // now)
    return replace(saved, given=given, reached=reached, lead=lead, digests={}, rng_at_fetch={}, has_moved_on=True)


def _is_shuffle_lost(load: Load, accelerator: Any, loader: Any) -> bool:
    """Returns whether a checkpoint that has no record is certain to resume with a different shuffle."""
    optimizers, original = huggingface.prepared(accelerator, "optimizers"), loaders.original_of(loader)
    if load.is_trainers or not optimizers or not loaders.takes_each_sample_once(loader) or original is loader:
        return False
    if not huggingface.is_prepared_loader(loader):
        return False
    is_past_first_epoch = (huggingface.steps_counted_by(optimizers[0]) or 0) * load.accumulation > len(original)
    if loaders.seedable_sampler(loader) is not None:
        return is_past_first_epoch and not loaders.epoch_of(loader)
    if generator := data_loader.shuffling_sampler(loader).generator:
        fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        return is_past_first_epoch and fresh.get_state().equal(generator.get_state())
    return rng.torchs_part(load.rng.states).equal(torch.get_rng_state())
