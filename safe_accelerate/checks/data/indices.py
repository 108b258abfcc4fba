"""Checks the indices of the first batches that each rank takes in an epoch. It draws no index and loads no sample.

It finds two faults: samples that no rank takes, and ranks that all do the same work. The handlers run on the thread
that fetches or trains. Comparisons run on the watchdog thread, except that under STRICT a handler blocks for the other
ranks and may raise.
"""

import math
import sys
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler

from ...compat import data_loader, dynamo, huggingface, torch_internals
from ...log import contained
from ...patching.call import Call
from ...report.schema import Report, Row
from ...report.text import digest, name_ranks
from ...runtime import stacks, state
from ...runtime.job import Job
from ...runtime.records import Batch
from ...runtime.user_code import Line
from ...tensors import readback
from ...watchdog import compare
from ...watchdog.compare import About, Comparison
from . import fingerprints
from .fingerprints import Contents

_MOST_RANKS = 16  # These faults affect all ranks alike, so the first few ranks are enough.
_EPOCHS = 2  # how many epochs are checked for each line of the script
_EARLY_BATCHES, _LEAST_BATCHES = 4, 8
# A loader with more backward passes per batch than this is only sampled now and then, and is not trained on.
_MOST_BACKWARDS = 4
_LEAST_TAKEN, _MOST_TAKEN, _LEAST_OF_A_BATCH = 256, 16_384, 16  # indices
_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_ADVICE = {
    "never": "Every rank does the same work, so a step learns from no more samples than it would on one rank.\n"
    "Pass this loader through accelerator.prepare(), or give it a DistributedSampler.",
    "shuffle": "Each rank takes its share of an order of its own, so an epoch repeats some samples and misses others.\n"
    "Seed the sampler alike on every rank. accelerate does that only for one that draws from its `generator`.",
    "twice": fingerprints.SHARDED_TWICE,
}


class Taken(NamedTuple):
    """What one rank has taken from a loader in one epoch."""

    rank: int
    dataset: str  # a digest of the dataset's contents in memory; empty if nothing is readable
    length: int | None
    is_prepared: bool
    knows_rank: bool  # the sampler seems to know its rank
    draws_again: bool  # the sampler draws with replacement
    order: str  # a digest of the sampler's output before accelerate sharded it; empty if unknown
    share: int | None  # the number of samples in this rank's epoch, if that is known
    is_whole_epoch: bool = False
    batches: Any = ()  # each batch's indices, or only its first indices
    peers: Any = ()  # the ranks with which this rank averages gradients
    # The remaining fields are used only for a loader that is not prepared.
    has_dropout: bool = False
    contents: Any = ()  # a digest of each of the first batches; empty for a batch with nothing readable
    inputs: Any = ()  # the same for the model's inputs
    losses: Any = ()


@dataclass
class _Epoch:
    """One pass over a loader, while it is being checked."""

    topic: str
    site: tuple[Line, ...]
    known: Taken
    backwards: int  # the count of backward passes at the latest fetch
    wanted: int  # how many more indices to collect
    is_counted_to_its_end: bool  # Only a full count shows how much of the data a custom sampler covers.
    may_be_the_same: bool  # nothing is known to give the ranks different batches
    batches: list[list[int]] = field(default_factory=list)
    contents: list[Contents] = field(default_factory=list)
    inputs: list[Contents] = field(default_factory=list)
    losses: list[readback.AsyncScalar] = field(default_factory=list)
    count: int = 0  # how many indices have been fetched
    trained_on: int = 0  # how many batches were followed by a backward pass
    is_compared_early: bool = False

    @property
    def has_enough(self) -> bool:
        return self.wanted <= 0 and len(self.batches) >= _LEAST_BATCHES


class _Followed:
    """The state of this check on this rank. `epochs` is keyed by the id of the dataset."""

    accelerator: "ref[Any] | None" = None
    forward_hook: Any = None  # the hook's handle, until the model's next call

    def __init__(self) -> None:
        self.epochs: dict[int, _Epoch] = {}
        # Maps accelerate's batch sampler to a digest of its latest epoch's order.
        self.orders = WeakKeyDictionary[Any, str]()

    def remove_hook(self) -> None:
        handle, self.forward_hook = self.forward_hook, None
        if handle:
            handle.remove()


def share_out(call: Call) -> Any:
    """Guards `BatchSamplerShard.__iter__`: yields the same batches, and records the sampler's unsharded order."""
    shares = call()
    return _noting_the_order(call.args[0], shares) if state.current.job and isinstance(shares, Generator) else shares


def _noting_the_order(shard: Any, shares: Generator[Any, None, None]) -> Generator[Any, None, None]:
    for first in shares:
        with contained("the check on indices"):
            keys = _first_keys(huggingface.batch_being_shared(shares), _LEAST_TAKEN)
            state.current[_Followed].orders[shard] = digest(keys) if keys else ""
        yield first
        break
    yield from shares


def _first_keys(indices: Any, most: int) -> list[int | str]:
    return data_loader.plain_keys(indices[:most] if _are_several(indices) else indices)


def _are_several(indices: Any) -> bool:
    return isinstance(indices, tuple | list | range) or bool(getattr(indices, "ndim", 0))


def on_before_backward(accelerator: Any, loss: Any) -> None:
    """Handles BEFORE_BACKWARD by recording the loss and arranging to record the model's next inputs.

    Equal batches alone prove nothing, because a script may slice them, use them to look up its own data, or generate
    from them.
    """
    if not (followed := state.current[_Followed]).epochs:
        return
    followed.remove_hook()
    epochs = [each for each in followed.epochs.values() if each.may_be_the_same and len(each.losses) < _LEAST_BATCHES]
    followed.accelerator = ref(accelerator)
    if epochs and (late := readback.async_scalar(loss)):
        for epoch in epochs:
            epoch.losses.append(late)
        if epochs := [each for each in epochs if len(each.inputs) < 2]:
            _note_the_next_inputs(followed, epochs)


def _note_the_next_inputs(followed: _Followed, epochs: list[_Epoch]) -> None:
    """Records the inputs of the next DDP forward pass. It uses a global hook, so that the model is not modified."""
    if not state.current.ddp_models or dynamo.has_compiled_anything():
        return  # A new hook would make compiled code recompile.

    def hook(module: nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling() or not isinstance(module, nn.parallel.DistributedDataParallel):
            return
        if followed.forward_hook and torch.is_grad_enabled() and not state.current.is_capturing:
            with contained("the check on indices"):
                followed.remove_hook()
                contents = Contents((inputs, torch_internals.keywords_of_hooked_call(sys._getframe(1))))
                for epoch in epochs:
                    epoch.inputs.append(contents)

    followed.forward_hook = nn.modules.module.register_module_forward_pre_hook(hook)


def _data_parallel_ranks(job: Job) -> list[int]:
    """Returns the ranks that should have different batches, or an empty list if that is not certain."""
    accelerator = (reference := state.current[_Followed].accelerator) and reference()
    if not accelerator or huggingface.shares_batches(accelerator):
        return []
    if groups := [dist.get_process_group_ranks(model.process_group) for model in _ddp_models_of(job)]:
        return min(groups, key=len)
    return list(range(job.world_size)) if accelerator.distributed_type in ("FSDP", "DEEPSPEED") else []


def _ddp_models_of(job: Job) -> list[Any]:
    return [model for model in list(state.current.ddp_models) if job.groups.of(model.process_group)]


def on_fetched(batch: Batch) -> None:
    """Handles FETCHED by recording the batch's indices, and starts the comparison once it has enough of them."""
    if not (job := state.current.job) or not (batch.number == 0 or state.current[_Followed].epochs):
        return
    epochs, key = state.current[_Followed].epochs, id(batch.dataset)
    if batch.number == 0:
        _end(job, key, is_whole=False)
        _begin(job, batch)
    elif batch.begins_a_skip:  # The count of indices would come out too low.
        _end(job, key, is_whole=False)
    if (epoch := epochs.get(key)) is None:
        return
    epoch.count += getattr(batch.indices, "full_length", len(batch.indices)) if _are_several(batch.indices) else 1
    if not epoch.has_enough:
        _note(epoch, batch)
    if batch.is_last or (epoch.has_enough and not epoch.is_counted_to_its_end):
        _end(job, key, is_whole=batch.is_last)
    elif not epoch.is_compared_early and (
        epoch.has_enough or (epoch.may_be_the_same and len(epoch.batches) >= _EARLY_BATCHES)
    ):
        epoch.is_compared_early = _compare(job, epoch, "early", is_whole=False) or epoch.has_enough


def _note(epoch: _Epoch, batch: Batch) -> None:
    backwards, epoch.backwards = state.current.backwards - epoch.backwards, state.current.backwards
    epoch.trained_on += 0 < backwards <= (math.inf if batch.is_prepared else _MOST_BACKWARDS)
    keys = _first_keys(batch.indices, max(epoch.wanted, _LEAST_OF_A_BATCH))
    epoch.batches.append(indices := [each for each in keys if type(each) is int])
    epoch.wanted -= len(indices) or epoch.wanted
    if epoch.may_be_the_same and len(epoch.contents) < 2 and not state.current.is_capturing:
        epoch.contents.append(Contents(batch.value))


def on_fetch(dataset: Any, is_exhausted: bool) -> None:
    """Handles FETCH by ending the epoch of a loader that has no batches left."""
    if is_exhausted and (job := state.current.job):
        _end(job, id(dataset), is_whole=True)


def on_leave(job: Job, error: BaseException | None) -> None:
    """Handles LEAVE by comparing the epochs that are still open, unless the script has failed."""
    state.current[_Followed].remove_hook()
    for key in list(state.current[_Followed].epochs) if error is None else ():
        _end(job, key, is_whole=False)


def _begin(job: Job, batch: Batch) -> None:
    if batch.is_prepared and (batch.indices is None or not huggingface.is_sharded_loader(batch.source)):
        return
    if not torch.is_grad_enabled():
        return
    topic = f"indices {stacks.site_name(site := stacks.call_site(depth=8))} {batch.is_prepared}"
    if (nth := job.nth(topic)) > _EPOCHS:
        return
    length = data_loader.length_of(batch.dataset) if batch.indices is not None else None
    samplers, followed = data_loader.samplers_of(batch.source), state.current[_Followed]
    parts = fingerprints.of_dataset(batch.dataset) if length and job.rank < _MOST_RANKS else []
    distributed = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
    known = Taken(
        job.rank,
        digest([each.in_order for each in parts]) if parts else "",
        length,
        batch.is_prepared,
        knows_rank=any(map(fingerprints.knows_its_rank, samplers)),
        draws_again=any(getattr(each, "__dict__", {}).get("replacement") for each in samplers),
        order=followed.orders.get(huggingface.shard_of(batch.source), "") if batch.is_prepared else "",
        share=getattr(distributed, "num_samples", None),
    )
    # With this many indices, different shuffles give each rank about 30 that another rank has too.
    wanted = math.isqrt(60 * (length or 0) // min(job.world_size, _MOST_RANKS))
    is_its_own = any(not type(each).__module__.startswith(("torch.", "accelerate.")) for each in samplers)
    followed.epochs[id(batch.dataset)] = _Epoch(
        f"{topic} {nth}",
        site,
        known,
        state.current.backwards,
        min(max(wanted, _LEAST_TAKEN), _MOST_TAKEN),
        is_counted_to_its_end=is_its_own and bool(length),
        may_be_the_same=not batch.is_prepared and getattr(distributed, "num_replicas", 1) == 1,
    )
    if len(followed.epochs) > 8:  # Loops that were left early never end their epochs.
        del followed.epochs[next(iter(followed.epochs))]


def _end(job: Job, key: int, is_whole: bool) -> None:
    if epoch := state.current[_Followed].epochs.pop(key, None):
        state.current[_Followed].remove_hook()
        _compare(job, epoch, "late", is_whole)


def _compare(job: Job, epoch: _Epoch, when: str, is_whole: bool) -> bool:
    """Starts the comparison if the loader is trained on, and returns whether it did.

    Evaluation is exempt, because one rank may evaluate alone, or all ranks on the same data.
    """
    if epoch.trained_on < (1 if epoch.known.is_prepared else max(len(epoch.batches) * 3 // 4, 2)):
        return False
    layers = (layer for model in _ddp_models_of(job) for layer in model.modules()) if epoch.inputs else ()
    taken = epoch.known._replace(
        share=epoch.count if is_whole else epoch.known.share,
        is_whole_epoch=is_whole,
        batches=list(epoch.batches),
        peers=[rank for rank in _data_parallel_ranks(job) if rank < _MOST_RANKS],
        has_dropout=any(isinstance(layer, _DROPOUT) and layer.training and layer.p > 0 for layer in layers),
    )
    late: dict[str, list[Any]] = {name: list(getattr(epoch, name)) for name in ("contents", "inputs", "losses")}

    def read() -> Any:
        found: dict[str, Any] = {name: [each.read() for each in values] for name, values in late.items()}
        return None if any(None in each for each in found.values()) else taken._replace(**found)

    about, finding = stacks.about_this_rank(epoch.site), f"data {epoch.known.length}"
    value: Any = read if job.rank < _MOST_RANKS else []
    ranks = range(job.world_size)
    compare.warn_if_different(job, Comparison(f"{epoch.topic} {when}", ranks, value, about, explain, finding))
    return True


def explain(values: dict[int, list[Any]], about: About) -> Report | None:
    """Returns a report if the loader is not sharded, is sharded twice, or is shuffled differently by rank, or None."""
    taken = {rank: Taken(*each) for rank, each in values.items() if each}
    first = taken[0]
    if len({(each.length, each.is_prepared) for each in taken.values()}) > 1:
        return None
    if not first.is_prepared:
        taken = {rank: taken[rank] for rank in first.peers if rank in taken}
        if len(taken) < 2:
            return None
        if _does_the_same_work(list(taken.values())):
            return _report("never", "every rank trains on the same batches: the loader is not sharded", taken, about)
        # A rank that goes through all of the data in an order of its own misses nothing.
        if not (first.knows_rank and first.share and first.share <= 0.75 * (first.length or 0)):
            return None
    elif first.order and all(each.order == first.order for each in taken.values()):
        return None  # The samplers agree, so each sample that they give goes to some rank.
    elif covered := _covered_if_sharded_twice(taken, len(values)):
        return _report("twice", f"an epoch covers {covered:.0%} of the dataset: it is sharded twice", taken, about)
    if len({each.dataset for each in taken.values()}) > 1 or not (shared := _shared_indices(taken)):
        return None
    summary = f"the ranks shuffle the data differently: {shared:,} of an epoch's first samples went to several ranks"
    return _report("shuffle", summary, taken, about)


def _common(sequences: list[Any]) -> list[Any] | None:
    """Returns the sequences' values up to the length of the shortest, or None if they differ in that range."""
    columns = list(zip(*sequences, strict=False))
    return [each[0] for each in columns] if all(it == each[0] for each in columns for it in each) else None


def _does_the_same_work(taken: list[Taken]) -> bool:
    """Returns whether the ranks' batches and losses agree.

    If dropout may explain different losses, the model's inputs decide instead.
    """
    batches, contents = _common([each.batches for each in taken]), _common([each.contents for each in taken])
    inputs, losses = _common([each.inputs for each in taken]), _common([each.losses for each in taken])
    if batches is None or contents is None or inputs is None:
        return False
    if not (any(contents) or any(inputs) or (taken[0].dataset and len({each.dataset for each in taken}) == 1)):
        return False  # Equal losses alone prove nothing, since they may have been gathered from all ranks.
    # A value that is constant across batches does not depend on the batch, as with a zero-initialized head.
    if losses is not None:
        return len(set(map(tuple, losses))) > 1
    return len(set(inputs)) > 1 and all(each.has_dropout for each in taken)


def _covered_if_sharded_twice(taken: dict[int, Taken], size: int) -> float:
    """Returns the fraction of the data that an epoch covers if the samplers were already sharded, or else 0."""
    first = taken[0]
    if not (first.length and all(each.is_whole_epoch and each.order for each in taken.values())):
        return 0
    # accelerate pads an epoch's last batches with its first samples, or drops them.
    indices = [index for each in taken.values() for batch in each.batches[:-1] for index in batch]
    count, slack = (first.share or 0) * size, size * len(first.batches[0])
    is_one_part = abs(count - first.length / size) <= slack and count <= 0.75 * first.length
    return count / first.length if is_one_part and indices and len(set(indices)) == len(indices) else 0


def _shared_indices(taken: dict[int, Taken]) -> int:
    """Returns how many indices went to several ranks, or 0 if the overlap may be intended."""
    # Ranks under tensor parallelism take identical batches. An epoch's last batch is padded with its first samples.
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
