"""Checks that the ranks hold the same data, in the same order, before accelerate shards it."""

from collections import Counter
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ...compat import data_loader, huggingface
from ...hooks import lifecycle
from ...patching.call import Call
from ...report.schema import Report, Row, minority
from ...report.text import digest
from ...runtime import stacks
from ...watchdog import compare
from ...watchdog.compare import About, Comparison
from . import fingerprints, streams
from .fingerprints import SHARDED_TWICE, Fingerprint, Items

# For each line of the script. A loader that one rank prepares alone leaves a value in the store each time.
_MOST_COMPARISONS = 8
_SAME_SPLIT = (
    "accelerate gives each rank its share by index, so samples are now repeated or dropped, and one rank's "
    "validation data may be another's training data.\n"
)
_SUMMARIES = {"length": "differ in length", "split": "are different splits", "order": "differ in order"}
_ADVICE = {
    "length": _SAME_SPLIT + "Build the same dataset on every rank; unequal lengths also end in a hang. Data that you "
    "shard yourself should not go through prepare().",
    "split": _SAME_SPLIT + "Split with a generator of its own, such as random_split(..., generator=torch.Generator()"
    ".manual_seed(0)), or before any seed that differs by rank.",
    "order": _SAME_SPLIT + "Sort file listings and sets, and shuffle with the same seed on every rank or leave that to "
    "the DataLoader.",
}


def prepare_data_loader(call: Call) -> Any:
    """Guards `prepare_data_loader`: returns upstream's loader, and compares a fingerprint of its data across ranks.

    The comparison runs on the watchdog thread, except that under STRICT this blocks for the other ranks and may raise.
    """
    loader, job = call.argument("dataloader"), lifecycle.current_job()
    if not job or not isinstance(loader, DataLoader):
        return call()
    if isinstance(loader.dataset, IterableDataset):
        streams.check(job, loader, prepared := call())
        return prepared
    samplers = data_loader.samplers_of(loader)
    distributed = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
    is_readable = isinstance(loader.dataset, Sized) and not fingerprints.knows_its_rank(loader.dataset)
    value: Any = fingerprints.fingerprint(loader) if is_readable else None
    prepared = call()
    if not huggingface.is_sharded_loader(prepared):
        return prepared
    topic, rule = f"data {stacks.site_name(site := stacks.call_site(depth=8))}", explain
    if distributed and type(distributed).__len__ is DistributedSampler.__len__ and is_readable:
        value, rule = [distributed.rank, distributed.num_samples, value.length], explain_distributed_sampler
    elif not is_readable or any(map(fingerprints.knows_its_rank, samplers)):
        return prepared  # `indices.py` checks what such a loader takes.
    if (nth := job.nth(topic)) <= _MOST_COMPARISONS:
        about, ranks = stacks.about_this_rank(site), range(job.world_size)
        finding = f"data {len(loader.dataset)}" if rule is not explain else topic  # type: ignore[arg-type]
        compare.warn_if_different(job, Comparison(f"{topic} {nth}", ranks, value, about, rule, finding))
    return prepared


def explain_distributed_sampler(values: dict[int, list[Any]], about: About) -> Report | None:
    """Returns a report if each rank's DistributedSampler has already sharded the data, or else None."""
    if len({len(each) for each in values.values()}) > 1 or len({each[0] for each in values.values()}) == 1:
        return None
    states = {rank: f"its sampler gives {count:,} of {length:,} samples" for rank, (_, count, length) in values.items()}
    _, count, length = values[0]
    return _sharded_twice(f", so an epoch covers {count / max(length, 1):.0%} of the dataset", states, about)


def _sharded_twice(result: str, states: dict[int, str], about: About) -> Report:
    rows = [Row.of(rank, state, about[rank]) for rank, state in states.items()]
    return Report.of("data_mismatch", f"a prepared DataLoader is sharded twice{result}", SHARDED_TWICE, rows)


def explain(values: dict[int, list[Any]], about: About) -> Report | None:
    """Returns a report if the ranks' fingerprints differ in a way that loses or repeats samples, or else None."""
    prints = {rank: Fingerprint(length, [Items(*part) for part in parts]) for rank, (length, parts) in values.items()}
    lengths = {rank: each.length for rank, each in prints.items()}
    spread = max(lengths.values()) - min(lengths.values())
    common = set.intersection(*({part.name for part in each.parts} for each in prints.values()))
    names = [part.name for part in next(iter(prints.values())).parts if part.name in common]
    parts = [{rank: next(p for p in each.parts if p.name == name) for rank, each in prints.items()} for name in names]
    agreeing = [part[0] for part in parts if len({items.in_order for items in part.values()}) == 1]
    anchors = {column for items in agreeing if items.are_distinct for column in items.columns}
    anchors -= {column for part in parts if part[0] not in agreeing for column in part[0].columns}
    parts = [part for part in parts if _decides_the_sample(part, anchors)]
    if by_hand := [part for part in parts if _is_sharded_by_hand(part, spread)]:
        # Only disjoint indices prove a second sharding. Other disjoint data may be drawn at random on each rank, or be
        # the same files under other paths.
        name = next((part[0].name for part in by_hand if part[0].are_indices), None)
        return _sharded_twice("", dict.fromkeys(prints, f"has its own part in {name}"), about) if name else None
    if spread:
        return _report("length", {r: f"{n:,} samples" for r, n in lengths.items()}, about)
    for part in parts:
        name, are_indices = next(iter(part.values()))[:2]
        same_items = len({items.in_any_order for items in part.values()}) == 1
        # Data that is simply different may be drawn at random on each rank, which is harmless.
        if len({items.in_order for items in part.values()}) > 1 and (same_items or are_indices):
            states = {rank: f"{name} {digest(items.in_order)[:6]}" for rank, items in part.items()}
            return _report("order" if same_items else "split", states, about)
    return None


def _decides_the_sample(part: dict[int, Items], anchors: set[str]) -> bool:
    """Returns False for a sequence that may only pair each sample with another, such as a contrastive negative.

    `anchors` are the columns that agree on all ranks. A dataset with such a column gives each of its samples once,
    whatever its other columns hold.
    """
    holders = {column.rpartition(".")[0] for column in anchors}
    is_beside_an_anchor = any(column.rpartition(".")[0] in holders for column in part[0].columns)
    return not is_beside_an_anchor and not all(items.are_positions for items in part.values())


def _is_sharded_by_hand(part: dict[int, Items], spread: int) -> bool:
    """Returns whether no two ranks share an item, apart from ranks that hold exactly the same shard."""
    copies = Counter(items.in_any_order for items in part.values())
    shards = list({items.in_any_order: items for items in part.values()}.values())
    hashes = [value for items in shards for value in items.lowest]
    even = len(set(copies.values())) == 1
    is_disjoint = len(shards) > 1 and len(set(hashes)) == len(hashes)
    return is_disjoint and even and (shards[0].are_indices or spread < len(part))


def _report(aspect: str, states: dict[int, str], about: About) -> Report:
    rows = [Row.of(rank, state, about[rank]) for rank, state in states.items()]
    summary = f"the datasets behind a prepared DataLoader {_SUMMARIES[aspect]} between ranks"
    return Report.of("data_mismatch", summary, _ADVICE[aspect], rows, minority(states))
