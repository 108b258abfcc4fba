"""Samples the memory in use after a step and at a fetch, about once a second, and each time while it keeps rising.

The watchdog's tick only asks for a sample, and the training thread takes it. All samples then come from the same point
of a step, so activations do not look like growth, and the watchdog never waits for the allocator's lock.
"""

import mmap
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from ..compat import autograd_graph, cuda_allocator, huggingface
from ..patching.table import MEMORY_SAMPLE_DUE
from ..runtime import events, state
from ..runtime.records import Batch
from ..system import signals
from .batch_sizes import BatchSizes
from .growth import HOST, History, Sample

_SECONDS_APART = 1.0
_AT_FIRST = 10  # samples in a row, for a new model or dataset; a leak first fills the pools that malloc has


@dataclass(slots=True)
class Sampler:
    """When the next samples are due, and the sizes of the batches."""

    sizes: BatchSizes = field(default_factory=BatchSizes)
    asked_at: float = field(default_factory=time.monotonic)
    steps_due: int = 0
    batches_due: int = 0
    is_epoch_due: bool = False  # The next epoch to begin gets samples too, since an evaluation may be short.
    batches: int = 0
    steps_at_batch: int = 0  # at the latest batch that was sampled


def host_bytes() -> int:
    """Returns this process's resident memory without mapped files, which the kernel can drop, or 0 outside Linux."""
    with signals.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(256).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    return 0


def gpus_in_use() -> list[int]:
    """Returns this rank's GPU. A job's only process may have split its model, so it gets all of them."""
    if not torch.cuda.is_initialized():
        return []
    device = huggingface.shared_state().get("device")
    is_known = state.current.job and device and device.type == "cuda" and device.index is not None
    return [device.index] if device and is_known else list(range(torch.cuda.device_count()))


def _sample(unit: str, at: int) -> bool:
    """Takes a sample on each device, and returns whether memory has risen on any."""
    with signals.suppress(MemoryError):
        used = {f"cuda:{each}": cuda_allocator.allocated_and_reserved(each)[0] for each in gpus_in_use()}
        used[HOST], node, history = host_bytes(), autograd_graph.next_node_number(), state.current[History]
        risen = [history.add(unit, device, Sample(at, size, node)) for device, size in used.items() if size]
        return any(risen)
    return False


def on_prepared(_accelerator: Any) -> None:
    state.current[Sampler].steps_due = _AT_FIRST
    events.switch(MEMORY_SAMPLE_DUE, True)


def on_tick(_job: object) -> None:
    """Asks for a sample at the next step and the next batch. Handles the TICK event, on the watchdog thread."""
    own = state.current[Sampler]
    if (now := time.monotonic()) - own.asked_at >= _SECONDS_APART:
        own.asked_at, own.batches_due, own.is_epoch_due = now, max(own.batches_due, 1), True
        events.switch(MEMORY_SAMPLE_DUE, True)


def on_after_step(_optimizer: Any) -> None:
    """Takes the sample that is due, and unsubscribes unless memory is rising."""
    own, step = state.current[Sampler], state.current.step
    if (earlier := state.current[History].on(HOST)["step"]) and earlier[-1].at == step:
        return  # Several optimizers share this step.
    own.steps_due = max(own.steps_due - 1, _sample("step", step))
    events.switch(MEMORY_SAMPLE_DUE, bool(own.steps_due))


def on_fetched(batch: Batch) -> None:
    """Records the batch's size. Samples at batches show growth where no optimizer steps, as in an evaluation."""
    own = (rank := state.current)[Sampler]
    own.batches += 1
    if own.sizes.note(batch.dataset, batch.value, rank.backwards) or (own.is_epoch_due and batch.number == 0):
        own.batches_due, own.is_epoch_due = _AT_FIRST, False
    if own.batches_due:
        if own.steps_at_batch != rank.steps:
            own.steps_at_batch, rank[History].samples["batch"] = rank.steps, {}
        own.batches_due = max(own.batches_due - 1, _sample("batch", own.batches))
