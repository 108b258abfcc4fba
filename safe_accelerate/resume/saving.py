"""Adds this rank's record to the RNG file that upstream is about to write."""

from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..compat import checkpoint_files, ddp, huggingface
from ..patching.call import Call
from ..runtime import state
from ..runtime.between_features import RescueStatus
from ..runtime.epochs import Epoch
from . import loaders, record, schedulers
from .record import Record, SavedLoader
from .recorder import Histories, History

SMALLEST_GROUP_WITH_AN_ORDER = 3  # The sum of two gradients is the same in either order.
_MOST_WAITING = 8  # Without a limit, entries of loaders that are never used again would pile up in later records.


@dataclass
class Run:
    """What is known about one accelerator's training, beyond its loaders."""

    seed: int | None
    step_offset: int  # added to this process's steps to give the job's
    # checkpoint entries of loaders not trained on since the load
    waiting: list[SavedLoader] = field(default_factory=list)


class Runs(WeakKeyDictionary[Any, Run]):
    """Maps each accelerator to its run."""

    def of(self, accelerator: Any) -> Run:
        """Returns the accelerator's run. It is created, and the seed is read, at the first `prepare` or load."""
        if accelerator not in self:
            self[accelerator] = Run(loaders.chosen_seed(torch.initial_seed()), -state.current.steps)
        return self[accelerator]


def accumulation_of(accelerator: Any, trainer: Any) -> int:
    return int((trainer.args if trainer else accelerator).gradient_accumulation_steps)


def on_write(call: Call) -> None:
    """Handles WRITE: if the target is an RNG file, replaces the object being saved with a copy that has our record.

    It changes the argument and does not make the call. A rank that does a rescue alone also writes the other ranks' RNG
    files. They get this rank's record, and a resumed rank restores only the order of samples from another rank's
    record.
    """
    if not checkpoint_files.is_rng_file(call.argument("f")) or not isinstance(given := call.argument("obj"), dict):
        return
    accelerator, trainer = huggingface.saver_of_rng(call.caller())
    if accelerator is not None:
        call.replace_argument("obj", given | {record.KEY: record.encode(_record_of(accelerator, trainer))})


def _record_of(accelerator: Any, trainer: Any) -> Record:
    rank, run, member = state.current, state.current[Runs].of(accelerator), state.current.membership
    at_rescue = rank[RescueStatus].epochs_at_save
    prepared = huggingface.prepared(accelerator, "dataloaders")
    saved = run.waiting[-_MOST_WAITING:]
    for history in list(rank[Histories].values()):
        if found := _saved_loader(history, at_rescue):
            loader = history.loader()
            place = next((number for number, each in enumerate(prepared) if each is loader), None)
            if not any((each.setup.kind, each.place) == (found.setup.kind, place) for each in run.waiting):
                saved.append(replace(found, place=place))
    is_accumulating = at_rescue is None and not accelerator.sync_gradients
    return Record(
        member.rank if member else 0,
        member.world_size if member else 1,
        record.command(),
        run.seed,
        step=trainer.state.global_step if trainer else run.step_offset + rank.steps,
        accumulation=accumulation_of(accelerator, trainer),
        lost_backwards=accelerator.step % accelerator.gradient_accumulation_steps if is_accumulating else 0,
        loaders=saved,
        gradient_orders=[_gradient_order(each) for each in huggingface.prepared(accelerator, "models")],
        schedulers=[] if trainer else schedulers.describe_unsaved(accelerator),
    )


def _saved_loader(history: History, at_rescue: dict[Epoch, int] | None) -> SavedLoader | None:
    """Returns a loader's entry for the checkpoint, or None if a resume could not use one.

    The entry describes the epoch that the script is training on, or else the loader's latest epoch.
    """
    if not (epochs := list(history.epochs)):
        return None
    # An epoch missing from `at_rescue` ended before the point being saved, or began after it.
    if at_rescue is not None:
        epochs = [each for each in epochs if each.epoch in at_rescue] or epochs[-1:]
        at_rescue = {each.epoch: 0 if each.epoch.is_live else each.epoch.given for each in epochs} | at_rescue
    if sum(each.epoch.is_live and each.is_trained_on and each.given == epochs[-1].given for each in epochs) > 1:
        return None  # One entry cannot describe two iterators at once, as in `zip(loader, loader)`.
    current = next((each for each in reversed(epochs) if each.is_trained_on), epochs[-1])
    if epochs[-1].epoch.is_live and epochs[-1].may_train:
        current = epochs[-1]  # The script may have yet to train on its first batch.
    if history.loader() is None and not current.epoch.is_live:
        return None
    found = current.as_saved(None if at_rescue is None else at_rescue.get(current.epoch, 0))
    # A loader for evaluation matters by the seed that new workers would draw, and by the epoch with which a seedable
    # sampler seeds a generator that training may share.
    is_seeding = found.sampler_seed is not None and bool(found.generators)
    return found if found.is_trained_on or (not found.given and (found.has_live_workers or is_seeding)) else None


def _gradient_order(model: Any) -> list[int] | None:
    wrapper = ddp.wrapper_of(huggingface.unwrapped(model), state.current.ddp_models)
    is_needed = wrapper is not None and wrapper.process_group.size() >= SMALLEST_GROUP_WITH_AN_ORDER
    return ddp.gradient_order(wrapper) if wrapper is not None and is_needed else None
