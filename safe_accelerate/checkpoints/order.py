"""Warns when a resumed epoch is shuffled differently, so that `skip_first_batches` skips the wrong samples."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..compat import huggingface
from ..compat.data_loader import shuffling_sampler
from ..patching.call import Call
from ..report.schema import Place
from ..report.text import digest
from ..runtime import explained, stacks, state

_ADVICE = (
    "The skipped batches are not those that were trained on, so this epoch repeats some samples and misses others.\n"
    "Pass DataLoaderConfiguration(use_seedable_sampler=True) and call loader.set_epoch(epoch) before each epoch."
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


def _random_state(sampler: Any) -> str:
    return digest((sampler.generator or torch.default_generator).get_state().tolist())


def orders_of(accelerator: Any) -> list[str | None]:
    """For each prepared loader, a digest of how its latest epoch was shuffled."""
    samplers = map(shuffling_sampler, huggingface.prepared(accelerator, "dataloaders"))
    return [None if each is None else state.current[Orders].get(each) for each in samplers]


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


def note_load(accelerator: Any, folder: Path, orders: Sequence[str | None] | None) -> None:
    """Only the main rank checks, since accelerate gives the others its generator."""
    loaders = huggingface.prepared(accelerator, "dataloaders") if accelerator.is_main_process else []
    for number, loader in enumerate(loaders):
        if (sampler := shuffling_sampler(loader)) is None:
            continue
        if orders is not None and number < len(orders) and (saved := orders[number]):
            state.current[_ResumedSamplers][sampler] = _Resumed(folder, saved.__eq__)
        elif orders is None and not hasattr(sampler, "epoch") and _steps_taken(accelerator) > len(loader):
            # With no record: the first epoch is over, and nothing has moved the generator on since the load.
            state.current[_ResumedSamplers][sampler] = _Resumed(folder, _random_state(sampler).__ne__)


def _steps_taken(accelerator: Any) -> int:
    states = (each for it in huggingface.prepared(accelerator, "optimizers") for each in it.state.values())
    return next((int(each.get("step", 0)) for each in states), 0)


def on_skip(loader: Any, batches: int) -> None:
    sampler = shuffling_sampler(loader)
    if sampler is not None and (resumed := state.current[_ResumedSamplers].get(sampler)):
        resumed.skips, resumed.skips_at = batches, stacks.here()
