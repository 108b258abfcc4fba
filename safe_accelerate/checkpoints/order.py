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
    """Maps each sampler to a digest of the random state with which its latest epoch was shuffled."""


@dataclass
class _Resumed:
    """What is known about a sampler between a load and its next epoch."""

    folder: Path
    is_restored: Callable[[str], bool]
    skips_at: Place | None = None
    skips: int = 0


class _ResumedSamplers(WeakKeyDictionary[Any, _Resumed]):
    """Maps each sampler to its pending check, from a load until the sampler's next epoch."""


class _Resized(NamedTuple):
    """Describes a loader whose samples per step have changed since the save."""

    summary: str
    right_skips: Container[int]  # the batch counts that would skip just the samples already trained on


class _ResizedLoaders(WeakKeyDictionary[Any, _Resized]):
    """Maps each prepared loader to its change in samples per step."""


def _random_state(sampler: Any) -> str:
    return digest((sampler.generator or torch.default_generator).get_state().tolist())


def orders_of(accelerator: Any) -> list[Any]:
    """Returns, for each prepared loader, a digest of its latest shuffle and its samples per step."""
    loaders, orders = huggingface.prepared(accelerator, "dataloaders"), state.current[Orders]
    digests = [None if each is None else orders.get(each) for each in map(shuffling_sampler, loaders)]
    return [[each, batch_sizes.samples_per_step(accelerator, it)] for each, it in zip(digests, loaders, strict=True)]


def shuffle(call: Call) -> Any:
    """Guards a random sampler's `__iter__`: records the shuffle, and warns if a resumed epoch's shuffle differs."""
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
    """Prepares the checks on shuffling and batch size after a load.

    `orders` is what `orders_of` gave at the save. Only the main rank checks, because accelerate gives the other ranks
    its generator.
    """
    loaders = huggingface.prepared(accelerator, "dataloaders") if accelerator.is_main_process else []
    for number, loader in enumerate(loaders):
        entry = orders[number] if orders and number < len(orders) else None
        # Earlier versions of this library saved only the digest.
        saved, before = entry if isinstance(entry, list) else (entry, None)
        state.current[_ResizedLoaders].pop(loader, None)
        if before and (now := batch_sizes.samples_per_step(accelerator, loader)) and now != before:
            summary = batch_sizes.describe(folder, before, now)
            state.current[_ResizedLoaders][loader] = _Resized(summary, _right_skips(accelerator, loader, before))
        # A sampler that draws with replacement makes no promise about which samples an epoch holds.
        if (sampler := shuffling_sampler(loader)) is None or getattr(sampler, "replacement", False):
            continue
        if saved:
            state.current[_ResumedSamplers][sampler] = _Resumed(folder, saved.__eq__)
        elif orders is None and not hasattr(sampler, "epoch") and _steps_taken(accelerator) > len(loader):
            # With no record, the shuffle is wrong if the first epoch is over and the generator has not advanced since
            # the load.
            state.current[_ResumedSamplers][sampler] = _Resumed(folder, _random_state(sampler).__ne__)


def _right_skips(accelerator: Any, loader: Any, samples_per_step: int) -> set[int]:
    """Returns the batch counts that would skip the samples already trained on, in case the script converts its count.

    There are several answers, because an epoch's last step may have been dropped.
    """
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
    """Handles SKIP: warns if a changed batch size makes the count wrong, or else records the skip for `shuffle`."""
    resized = state.current[_ResizedLoaders].pop(loader, None) if isinstance(loader, Hashable) else None
    if resized and batches not in resized.right_skips:
        row = stacks.own_row(f"skips {batches:,} batches", stacks.here())
        return explained.warn("checkpoint_fault", resized.summary, batch_sizes.ADVICE, row, suspects=[])
    sampler = shuffling_sampler(loader)
    if sampler is not None and (resumed := state.current[_ResumedSamplers].get(sampler)):
        resumed.skips, resumed.skips_at = batches, stacks.here()
    return None
