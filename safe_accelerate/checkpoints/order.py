"""Warns when `skip_first_batches` skips the wrong samples: the epoch is shuffled or cut into batches differently."""

import math
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import IterableDataset

from ..compat import huggingface
from ..compat.data_loader import length_of, shuffling_sampler
from ..patching.call import Call
from ..report.schema import Place
from ..report.text import digest
from ..runtime import stacks, state
from ..shutdown import explained
from . import batch_sizes

_ADVICE = (
    "The skipped batches are not those that were trained on, so this epoch repeats some samples and misses others.\n"
    "From the job's first start, pass DataLoaderConfiguration(use_seedable_sampler=True) and call "
    "loader.set_epoch(epoch) before each epoch."
)


class Orders(WeakKeyDictionary[Any, str]):
    """By sampler, a digest of the random state that its latest epoch was shuffled with."""


@dataclass
class _Resumed:
    """A sampler between a load and its next epoch."""

    folder: Path
    is_restored: Callable[[str], bool]
    skips_at: Place | None = None
    skips: int = 0


class _ResumedSamplers(WeakKeyDictionary[Any, _Resumed]):
    """By sampler."""


class _Resized(NamedTuple):
    """A loader whose steps take another number of samples than they did before the save."""

    summary: str
    right_skips: Container[int]  # the numbers of batches that hold the samples which had been trained on


class _ResizedLoaders(WeakKeyDictionary[Any, _Resized]):
    """By accelerate's loader."""


def _random_state(sampler: Any) -> str:
    return digest((sampler.generator or torch.default_generator).get_state().tolist())


def orders_of(accelerator: Any) -> list[Any]:
    """For each prepared loader, a digest of how its latest epoch was shuffled, and the samples in one step."""
    loaders, orders = huggingface.prepared(accelerator, "dataloaders"), state.current[Orders]
    digests = [None if each is None else orders.get(each) for each in map(shuffling_sampler, loaders)]
    return [[each, batch_sizes.samples_per_step(accelerator, it)] for each, it in zip(digests, loaders, strict=True)]


def shuffle(call: Call) -> Any:
    sampler = call.args[0]
    if isinstance(sampler, Hashable):
        order = state.current[Orders][sampler] = _random_state(sampler)
        resumed = state.current[_ResumedSamplers].pop(sampler, None)
        if resumed and resumed.skips and not resumed.is_restored(order):
            summary = f"the loader is shuffled differently than when {resumed.folder} was saved"
            row = stacks.own_row(f"skips {resumed.skips:,} batches", resumed.skips_at)
            explained.warn("checkpoint_fault", summary, _ADVICE, row, suspects=[])
    return call()


def note_load(accelerator: Any, folder: Path, orders: Sequence[Any] | None) -> None:
    """Only the main rank checks, since accelerate gives the others its generator."""
    loaders = huggingface.prepared(accelerator, "dataloaders") if accelerator.is_main_process else []
    for number, loader in enumerate(loaders):
        entry = orders[number] if orders and number < len(orders) else None
        saved, before = entry if isinstance(entry, list) else (entry, None)  # earlier versions saved the digest alone
        state.current[_ResizedLoaders].pop(loader, None)
        if before and (now := batch_sizes.samples_per_step(accelerator, loader)) and now != before:
            summary = batch_sizes.describe(folder, before, now)
            state.current[_ResizedLoaders][loader] = _Resized(summary, _right_skips(accelerator, loader, before))
        # A sampler that draws with replacement has no samples that are due.
        if (sampler := shuffling_sampler(loader)) is None or getattr(sampler, "replacement", False):
            continue
        if saved:
            state.current[_ResumedSamplers][sampler] = _Resumed(folder, saved.__eq__)
        elif orders is None and not hasattr(sampler, "epoch") and _steps_taken(accelerator) > len(loader):
            # With no record: the first epoch is over, and nothing has moved the generator on since the load.
            state.current[_ResumedSamplers][sampler] = _Resumed(folder, _random_state(sampler).__ne__)


def _right_skips(accelerator: Any, loader: Any, samples_per_step: int) -> set[int]:
    """A script may convert its step count. An epoch's last step may have been dropped, so there are several answers."""
    steps, epoch = _steps_taken(accelerator), math.inf
    if not isinstance(loader.dataset, IterableDataset) and (length := length_of(loader.dataset)):
        epoch = length / samples_per_step
    lengths = {max(math.floor(epoch), 1), math.ceil(epoch)} if math.isfinite(epoch) else {steps + 1}
    batches = [steps % each * samples_per_step / loader.total_batch_size for each in lengths]
    return {rounded(each) for each in batches for rounded in (math.floor, math.ceil)}


def _steps_taken(accelerator: Any) -> int:
    states = (each for it in huggingface.prepared(accelerator, "optimizers") for each in it.state.values())
    return next((int(each.get("step", 0)) for each in states), 0)


def on_skip(loader: Any, batches: int) -> None:
    resized = state.current[_ResizedLoaders].pop(loader, None) if isinstance(loader, Hashable) else None
    if resized and batches not in resized.right_skips:
        row = stacks.own_row(f"skips {batches:,} batches", stacks.here())
        return explained.warn("checkpoint_fault", resized.summary, batch_sizes.ADVICE, row, suspects=[])
    sampler = shuffling_sampler(loader)
    if sampler is not None and (resumed := state.current[_ResumedSamplers].get(sampler)):
        resumed.skips, resumed.skips_at = batches, stacks.here()
    return None
