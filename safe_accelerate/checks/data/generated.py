"""Finds a prepared dataset that draws its samples at random, and draws the same ones on every rank.

`prepare` shares out indices, which such a dataset ignores. The check digests the first batches that are trained on,
and then retires. Its handlers run on the threads that fetch and train, and wait for no GPU.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from ...compat import data_loader, huggingface
from ...patching.table import CHECKING_SAMPLES
from ...report.schema import Report, Row
from ...runtime import events, stacks, state
from ...runtime.records import Batch
from ...runtime.user_code import Line
from ...tensors import readback
from ...watchdog import compare
from ...watchdog.compare import About, Comparison
from .fingerprints import Contents

_BATCHES, _MOST_PASSES, _MOST_COMPARISONS, _MOST_RANKS = 3, 16, 8, 16
_ADVICE = (
    "The dataset draws its samples at random, and all ranks have the same seed. A step therefore learns from no more "
    "samples than it would on one rank.\nCall set_seed(seed, device_specific=True) once the model and any split are "
    "made, or draw each sample from a generator that is seeded with its index and the epoch."
)


@dataclass
class _First:
    """The first batches of the loader that is being followed."""

    dataset: int = 0  # its id
    site: tuple[Line, ...] = ()
    indices: list[Any] = field(default_factory=list)
    contents: list[Contents] = field(default_factory=list)
    losses: list[readback.AsyncScalar] = field(default_factory=list)
    passes: int = 0


def on_prepared(accelerator: Any) -> None:
    """Handles PREPARED by starting the check, if there are several ranks and a loader."""
    if (job := state.current.job) and huggingface.prepared(accelerator, "dataloaders"):
        state.current[_First] = _First()
        events.switch(CHECKING_SAMPLES, job.nth("first samples") <= _MOST_COMPARISONS)


def on_fetched(batch: Batch) -> None:
    """Handles FETCHED by digesting the batch. A loader that is not trained on gives way to the next one."""
    first, is_shared_out = state.current[_First], batch.is_prepared and batch.indices is not None
    if not is_shared_out or not torch.is_grad_enabled() or not huggingface.is_sharded_loader(batch.source):
        return
    if first.dataset != id(batch.dataset) and not first.losses:
        first = state.current[_First] = _First(id(batch.dataset), stacks.call_site(depth=8), passes=first.passes)
    if first.dataset == id(batch.dataset) and len(first.contents) < _BATCHES and not state.current.is_capturing:
        indices = batch.indices[:4] if isinstance(batch.indices, tuple | list) else batch.indices
        first.indices.append(data_loader.plain_keys(indices)[:4])
        first.contents.append(Contents(batch.value))


def on_before_backward(_accelerator: Any, loss: Any) -> None:
    """Handles BEFORE_BACKWARD by recording the loss, and compares once it has one for each batch."""
    first, job = state.current[_First], state.current.job
    first.passes += 1
    if len(first.losses) < len(first.contents) and (late := readback.async_scalar(loss)):
        first.losses.append(late)
    if len(first.losses) < _BATCHES and first.passes < _MOST_PASSES:
        return
    events.switch(CHECKING_SAMPLES, False)
    state.current[_First] = _First()

    def read() -> Any:
        found: list[Any] = [[each.read() for each in first.contents], [each.read() for each in first.losses]]
        return None if any(None in each for each in found) else [first.indices, *found]

    if job and len(first.losses) == _BATCHES:
        topic = f"samples {stacks.site_name(first.site)}"
        value: Any = read if job.rank < _MOST_RANKS else []
        about, ranks = stacks.about_this_rank(first.site), range(job.world_size)
        compare.warn_if_different(job, Comparison(f"{topic} {job.nth(topic)}", ranks, value, about, explain, topic))


def explain(values: dict[int, list[Any]], about: About) -> Report | None:
    """Returns a report if different indices gave all ranks the same batches and the same losses, or else None.

    Equal batches alone prove nothing, since each rank may generate something else from the same prompts.
    """
    taken = {rank: each for rank, each in values.items() if each}
    indices, contents, losses = taken[0]
    if all(each[0] == indices for each in taken.values()) or any(
        each[1:] != [contents, losses] for each in taken.values()
    ):
        return None
    # Data that is constant, or a loss that does not depend on it, would be equal whatever the seed.
    if "" in contents or len(set(contents)) < len(contents) or len(set(map(str, losses))) == 1:
        return None
    rows = [Row.of(rank, f"takes {', '.join(map(str, each[0][0]))}, ...", about[rank]) for rank, each in taken.items()]
    summary = "every rank trains on the same samples, though each asks the dataset for other indices"
    return Report.of("data_mismatch", summary, _ADVICE, rows)
