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
    """What is known as a checkpoint has been loaded."""

    accelerator: "ref[Any]"
    folder: Path
    record: Record | None
    recorded_step: int | None  # by the lowest rank in the folder, so that it is the same for all who load that folder
    rng: LoadedRng
    is_own: bool  # The record is this very rank's, from a job of this size.
    is_trainers: bool
    accumulation: int
    loaders_prepared: int
    is_same_job: bool  # The script has the seed that it had, and an optimizer. Otherwise nothing is repaired.
    thread: int


@dataclass
class Choice:
    """What is done about one epoch. Without `saved`, the loader is taken to have nothing to do with the checkpoint."""

    entry: SavedLoader | None = None  # as the record has it
    saved: SavedLoader | None = None  # the same, in this job's batches
    replay: Replay | None = None
    samples_per_step: tuple[int, int] | None = None  # at the save and now, if they differ
    is_shuffle_lost: bool = False  # as far as that can be told without a record
    is_judged_elsewhere: bool = False


def is_same_seed(seed: int | None, rank: int, record: Record) -> bool:
    """Returns whether the script has the seed that it had.

    A rank with another rank's record cannot tell if seeds differ by rank, so it waits for that rank's answer.
    """
    is_same, job = seed == record.seed, state.current.job
    if job and (store := job.store_once_joined()) and record.rank < job.world_size:
        key = keys.HAS_SAME_SEED.format(record.step, record.rank)
        with job.tolerating_loss():
            if rank == record.rank:
                store.set(key, str(is_same))
            elif not is_same and PeerWait(_SECONDS_FOR_THE_AUTHOR).until(lambda: store.get(key)):
                return store.get(key) == str(True)
    return is_same


def choose(load: Load, loader: Any, history: History, is_in_train_mode: bool, sets_own_epoch: bool) -> Choice:
    """Decides about the epoch that `loader` is beginning.

    Until the script trains, each epoch may be the one that it goes on with, so each gets the same repair. After that,
    a loader's record is used once.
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
        return Choice()
    if not torch.is_grad_enabled() or (entry.begins_in_train_mode and not is_in_train_mode):
        return Choice()
    # A script that reads whole epochs without training, as for statistics, goes on with such a one.
    if load.rng.has_trained or (entry.has_idle_epochs and not entry.given):
        run.waiting = [each for each in run.waiting if each is not entry]
    # A job that goes back to a checkpoint by itself, as after a spike of its loss, may count on a new shuffle.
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
    # Trainer skips by itself, and a skip that runs past a stream's end is judged as that stream ends.
    return Choice(entry, saved, replay, is_judged_elsewhere=load.is_trainers and loaders.is_stream(loader))


def _entry_for(load: Load, accelerator: Any, loader: Any, history: History, setup: Setup) -> SavedLoader | None:
    original, prepared = loaders.original_of(loader), huggingface.prepared(accelerator, "dataloaders")
    place = next((number for number, each in enumerate(prepared) if each is original), None)
    alike = [each for each in state.current[Runs].of(accelerator).waiting if each.setup.kind == setup.kind]
    if place is not None and place < load.loaders_prepared:
        return next((each for each in alike if each.place == place), None)
    if place is not None:
        # A script that prepares a new loader for each epoch gets a new shuffle from it, as it would have anyway.
        alike = [each for each in alike if each.given or each.is_long_lived or not each.is_trained_on]
        return next((each for each in alike if (each.place or 0) >= load.loaders_prepared), None)
    # Loaders that are not prepared have no place, so those that are alike get their records in the order of their use.
    history.entry = next((it for it in alike if it is history.entry), None) or next(
        (it for it in alike if all(it is not each.entry for each in state.current[Histories].values())), None
    )
    return history.entry


def _has_same_seeds(load: Load, saved: SavedLoader, setup: Setup) -> bool:
    """Returns False if the script has given the loader another seed, or has seeded an RNG anew since the load."""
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
    """Returns the position in this job's batches, without what holds only for the batches of the rank that saved."""
    before, now = saved.setup.samples or 1, setup.samples or 1
    given, reached = saved.given * before // now, saved.reached * before // now
    lead = -(-saved.lead * before // now)
    return replace(saved, given=given, reached=reached, lead=lead, digests={}, rng_at_fetch={}, has_moved_on=True)


def _is_shuffle_lost(load: Load, accelerator: Any, loader: Any) -> bool:
    """Returns whether a checkpoint without a record is sure to be resumed with the shuffle of another epoch."""
    optimizers, original = huggingface.prepared(accelerator, "optimizers"), loaders.original_of(loader)
    if load.is_trainers or not optimizers or not loaders.takes_each_sample_once(loader) or original is loader:
        return False
    if not huggingface.is_prepared_loader(loader):
        return False
    is_past_first_epoch = (huggingface.steps_counted_by(optimizers[0]) or 0) * load.accumulation > len(original)
    if loaders.seedable_sampler(loader):
        return is_past_first_epoch and not loaders.epoch_of(loader)
    if generator := data_loader.shuffling_sampler(loader).generator:
        fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        return is_past_first_epoch and fresh.get_state().equal(generator.get_state())
    return rng.torchs_part(load.rng.states).equal(torch.get_rng_state())
