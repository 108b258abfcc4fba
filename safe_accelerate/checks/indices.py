"""The check on what ranks really take: the indices of an epoch's first batches. It draws nothing and loads nothing."""

import math
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.distributed as dist

from ..compat import data_loader, huggingface, torch_internals
from ..report.schema import Report, Row
from ..report.text import digest, name_ranks
from ..runtime import compare, fingerprints, nested, stacks, state
from ..runtime.compare import About, Comparison
from ..runtime.job import Job
from ..runtime.records import Batch
from ..runtime.user_code import Line

_MOST_RANKS = 16  # these faults are the same on all ranks, so the first few tell
_EPOCHS = 2  # of each line
_EARLY_BATCHES = 4
_MOST_BACKWARDS = 4  # for one batch; after more, the loader is one that is looked at now and then
_LEAST_TAKEN, _MOST_TAKEN = 256, 16_384
_HASHED_VALUES = 4096
_ADVICE = {
    "never": "Every rank computes the same gradients, so the job learns no more than one rank would.\n"
    "Pass this loader through accelerator.prepare(), or give it a DistributedSampler.",
    "whole": "An epoch takes each sample once on every rank, so it is that many times longer than it should be.\n"
    "Pass this loader through accelerator.prepare(), or give it a DistributedSampler.",
    "shuffle": "Each rank takes its share of an order of its own, so an epoch repeats some samples and misses others.\n"
    "Seed the sampler alike on every rank. accelerate does that only for one that draws from its `generator`.",
    "twice": fingerprints.SHARDED_TWICE,
}


class Taken(NamedTuple):
    """What one rank has taken."""

    rank: int
    batches: list[list[int]]
    contents: str  # a digest of the first batches' values; empty if they hold no tensor
    dataset: str  # a digest of what it holds in memory; empty if it holds nothing that we can read
    length: int | None
    is_prepared: bool
    knows_rank: bool  # its sampler does
    draws_again: bool  # it samples with replacement
    is_whole_epoch: bool
    peers: list[int]  # the ranks that it averages gradients with


@dataclass
class _Epoch:
    """One pass over a loader, while it is followed."""

    topic: str
    site: tuple[Line, ...]
    known: Taken
    backwards: int  # at its latest fetch
    wanted: int  # indices
    batches: list[list[int]] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    count: int = 0
    size: int = 0  # of its first batch
    trained_on: int = 0  # batches that a backward pass has followed
    is_compared_early: bool = False


@dataclass
class _Followed:
    """The epochs that are followed, by their dataset's id."""

    epochs: dict[int, _Epoch] = field(default_factory=dict)
    accelerator: "ref[Any] | None" = None


def on_before_backward(accelerator: Any, loss: Any) -> None:
    """A script may shard each batch itself after the fetch, which shows in the shapes that led to its loss."""
    if not (followed := state.current[_Followed]).epochs or not (job := state.current.job):
        return
    followed.accelerator = ref(accelerator)
    for key, epoch in list(followed.epochs.items()):
        if not epoch.known.is_prepared and len(epoch.batches) == 1 and epoch.size > 1:
            sizes, share = torch_internals.leading_sizes(loss), epoch.size // job.world_size
            if epoch.size not in sizes and sizes & {share, share + 1}:
                del followed.epochs[key]


def _data_parallel_ranks(job: Job) -> list[int]:
    """Empty unless all that is known says that they should have different batches."""
    accelerator = (reference := state.current[_Followed].accelerator) and reference()
    if not accelerator or huggingface.shares_batches(accelerator):
        return []
    if groups := [dist.get_process_group_ranks(model.process_group) for model in _ddp_models_of(job)]:
        return min(groups, key=len)
    return list(range(job.world_size)) if accelerator.distributed_type in ("FSDP", "DEEPSPEED") else []


def _ddp_models_of(job: Job) -> list[Any]:
    return [model for model in list(state.current.ddp_models) if job.groups.of(model.process_group)]


def on_fetched(batch: Batch) -> None:
    if not (job := state.current.job) or not (batch.number == 0 or state.current[_Followed].epochs):
        return
    epochs, key = state.current[_Followed].epochs, id(batch.dataset)
    if batch.number == 0:
        _end(job, key, is_whole=False)
        _begin(job, batch)
    if (epoch := epochs.get(key)) is None:
        return
    backwards, epoch.backwards = state.current.backwards - epoch.backwards, state.current.backwards
    epoch.trained_on += 0 < backwards <= (math.inf if batch.is_prepared else _MOST_BACKWARDS)
    epoch.batches.append(indices := [each for each in data_loader.plain_keys(batch.indices) if type(each) is int])
    epoch.count += len(indices) or epoch.wanted // (2 * _EARLY_BATCHES)
    if len(epoch.hashes) < 2 and not batch.is_prepared:
        tensors = [each for each in nested.leaves(batch.value) if type(each) is torch.Tensor and each.is_cpu][:16]
        epoch.hashes.append(_hash(tensors))
        epoch.size = epoch.size or len(indices) or next((len(each) for each in tensors if each.ndim), 0)
    if batch.is_last or epoch.count >= epoch.wanted:
        # Only the whole epoch shows how much of the data it covers.
        if batch.is_last or not (epoch.known.knows_rank and batch.is_prepared):
            _end(job, key, is_whole=batch.is_last)
        else:
            epoch.batches.pop()
    elif len(epoch.batches) >= _EARLY_BATCHES and not (epoch.is_compared_early or batch.is_prepared):
        epoch.is_compared_early = _compare(job, epoch, "early", is_whole=False)


def on_fetch(dataset: Any, is_exhausted: bool) -> None:
    if is_exhausted and (job := state.current.job):
        _end(job, id(dataset), is_whole=True)


def on_leave(job: Job, error: BaseException | None) -> None:
    for key in list(state.current[_Followed].epochs) if error is None else ():
        _end(job, key, is_whole=False)


def _begin(job: Job, batch: Batch) -> None:
    if batch.is_prepared and (batch.indices is None or not huggingface.is_sharded_loader(batch.source)):
        return
    if not torch.is_grad_enabled():
        return
    length = data_loader.length_of(batch.dataset) if batch.indices is not None else None
    topic = f"indices {stacks.site_name(site := stacks.call_site(depth=8))} {batch.is_prepared}"
    if (nth := job.nth(topic)) > _EPOCHS:
        return
    samplers = data_loader.samplers_of(batch.source)
    parts = fingerprints.of_dataset(batch.dataset) if length and job.rank < _MOST_RANKS else []
    held = digest([each.in_order for each in parts]) if parts else ""
    draws_again = any(getattr(each, "__dict__", {}).get("replacement") for each in samplers)
    knows_rank = any(map(fingerprints.knows_its_rank, samplers))
    known = Taken(job.rank, [], "", held, length, batch.is_prepared, knows_rank, draws_again, False, [])
    # So many that unlike shuffles give each rank about 30 indices that another has too.
    wanted = math.isqrt(60 * (length or 0) // min(job.world_size, _MOST_RANKS))
    wanted = min(max(wanted, _LEAST_TAKEN), _MOST_TAKEN)
    epochs = state.current[_Followed].epochs
    epochs[id(batch.dataset)] = _Epoch(f"{topic} {nth}", site, known, state.current.backwards, wanted)
    if len(epochs) > 8:  # loops that were left early
        del epochs[next(iter(epochs))]


def _end(job: Job, key: int, is_whole: bool) -> None:
    if epoch := state.current[_Followed].epochs.pop(key, None):
        _compare(job, epoch, "late", is_whole)


def _compare(job: Job, epoch: _Epoch, when: str, is_whole: bool) -> bool:
    """Only a loader that is trained on. One rank may well evaluate alone, or all on the same data."""
    if epoch.trained_on < (1 if epoch.known.is_prepared else max(len(epoch.batches) * 3 // 4, 2)):
        return False
    contents = digest(epoch.hashes) if len(epoch.hashes) == 2 and all(epoch.hashes) else ""
    peers = [rank for rank in _data_parallel_ranks(job) if rank < _MOST_RANKS]
    taken = epoch.known._replace(batches=list(epoch.batches), contents=contents, is_whole_epoch=is_whole, peers=peers)
    about, finding = stacks.about_this_rank(epoch.site, count=epoch.count), f"data {epoch.known.length}"
    value = taken if job.rank < _MOST_RANKS else []
    ranks = range(job.world_size)
    compare.warn_if_different(job, Comparison(f"{epoch.topic} {when}", ranks, value, about, explain, finding))
    return True


def _hash(tensors: list[torch.Tensor]) -> int:
    """Of values spread over each tensor, or 0 if they are all constant: such a batch says nothing."""
    flat = [
        each.detach().view(-1)
        for each in tensors
        if each.layout is torch.strided and not each.is_nested and each.is_contiguous()
    ]
    values = [each[:: len(each) // _HASHED_VALUES + 1].tolist() for each in flat]
    return zlib.crc32(repr(values).encode()) if any(len(set(each)) > 1 for each in values) else 0


def explain(values: dict[int, list[Any]], about: About) -> Report | None:
    taken = {rank: Taken(*each) for rank, each in values.items() if each}
    first = taken[0]
    if len({(each.length, each.is_prepared) for each in taken.values()}) > 1:
        return None
    is_same_data = len({each.dataset for each in taken.values()}) == 1
    if first.is_prepared:
        covered = sum(each["count"] for each in about.values()) / (first.length or 1)
        if first.knows_rank and all(each.is_whole_epoch for each in taken.values()) and covered <= 0.75:
            return _report("twice", f"an epoch covers {covered:.0%} of the dataset: it is sharded twice", taken, about)
    else:
        taken = {rank: taken[rank] for rank in first.peers if rank in taken}
        if len(taken) < 2:
            return None
        has_same_batches = bool(first.contents) and len({each.contents for each in taken.values()}) == 1
        count = min(len(each.batches) for each in taken.values())
        if len({digest(each.batches[:count]) for each in taken.values()}) == 1:
            is_proved = has_same_batches or (is_same_data and first.dataset and any(first.batches))
            summary = "every rank trains on the same batches: the loader is not sharded"
            return _report("never", summary, taken, about) if is_proved else None
        is_same_data &= bool(first.dataset) or first.knows_rank
    if not is_same_data or not (shared := _shared_indices(taken)):
        return None
    if first.is_prepared or first.knows_rank:
        summary = f"the ranks shuffle the data differently: {shared:,} of an epoch's first samples went to several"
        return _report("shuffle", summary, taken, about)
    report = _report("whole", "every rank goes through the whole dataset: the loader is not sharded", taken, about)
    return Report(report, warning_only=True)


def _shared_indices(taken: dict[int, Taken]) -> int:
    """How many went to several ranks, if that cannot be meant."""
    # Ranks under tensor parallelism take the very same. An epoch's last batch is filled up from its start.
    shards = list(
        {digest(it.batches): it.batches[: -1 if it.is_whole_epoch else None] for it in taken.values()}.values()
    )
    positions = [{index: at for at, batch in enumerate(batches) for index in batch} for batches in shards]
    has_repeats = any(len(it) < sum(map(len, batches)) for it, batches in zip(positions, shards, strict=True))
    if len(shards) < 2 or has_repeats or any(each.draws_again for each in taken.values()):
        return 0
    # Repeated augmentation gives one sample to several ranks in the same step.
    steps = Counter(index for index, _ in {pair for each in positions for pair in each.items()})
    shared = sum(count > 1 for count in steps.values())
    is_whole = all(each.is_whole_epoch for each in taken.values())
    return shared if shared >= (3 if is_whole else 10 * (len(shards) - 1)) else 0


def _report(fault: str, summary: str, taken: dict[int, Taken], about: About) -> Report:
    def state_of(each: Taken) -> str:
        indices = [index for batch in each.batches for index in batch][:4]
        return f"takes {', '.join(map(str, indices))}, ..." if indices else "takes the same batches"

    rows = [Row.of(rank, state_of(each), about[rank]) for rank, each in taken.items()]
    more = f" (seen on {name_ranks(taken)})" if len(about) > len(taken) else ""
    return Report.of("data_mismatch", summary + more, _ADVICE[fault], rows)
