"""Do the ranks hold the same data, in the same order, before accelerate shares it out?"""

from collections import Counter
from typing import Any, NamedTuple

from .report import Report, Row, minority
from .wording import digest

SAMPLE_SIZE = 64


class Items(NamedTuple):
    """A summary of one sequence that decides which sample an index means."""

    name: str
    are_indices: bool  # into other data, as opposed to the data itself
    in_order: str
    in_any_order: str
    lowest: list[int]  # the lowest hashes, which overlap between ranks if the sequences do


class Fingerprint(NamedTuple):
    length: int
    parts: list[Items]


_SAME_SPLIT = (
    "accelerate gives each rank its share by index, so samples are now repeated or dropped, and one rank's "
    "validation data may be another's training data.\n"
)
_ADVICE = {
    "length": _SAME_SPLIT + "Build the same dataset on every rank; unequal lengths also end in a hang. Data that you "
    "shard yourself should not go through prepare().",
    "split": _SAME_SPLIT + "Split with a generator of its own, such as random_split(..., generator=torch.Generator()"
    ".manual_seed(0)), or before any seed that differs by rank.",
    "order": _SAME_SPLIT + "Sort file listings and sets, and shuffle with the same seed on every rank or leave that to "
    "the DataLoader.",
}


def judge(values: dict[int, list[Any]], about: dict[int, dict[str, Any]]) -> Report | None:
    prints = {rank: Fingerprint(length, [Items(*part) for part in parts]) for rank, (length, parts) in values.items()}
    lengths = {rank: each.length for rank, each in prints.items()}
    spread = max(lengths.values()) - min(lengths.values())
    common = set.intersection(*({part.name for part in each.parts} for each in prints.values()))
    names = [part.name for part in next(iter(prints.values())).parts if part.name in common]
    parts = [{rank: next(p for p in each.parts if p.name == name) for rank, each in prints.items()} for name in names]
    if any(_is_sharded_by_hand(part, spread) for part in parts):
        return None
    if spread:
        return _report("length", "differ in length", {r: f"{n:,} samples" for r, n in lengths.items()}, about)
    for part in parts:
        name, are_indices = next(iter(part.values()))[:2]
        same_items = len({items.in_any_order for items in part.values()}) == 1
        # Data that is simply different may be drawn at random on each rank, which is harmless.
        if len({items.in_order for items in part.values()}) > 1 and (same_items or are_indices):
            states = {rank: f"{name} {digest(items.in_order)[:6]}" for rank, items in part.items()}
            return _report(
                *(("order", "differ in order") if same_items else ("split", "are different splits")), states, about
            )
    return None


def _is_sharded_by_hand(part: dict[int, Items], spread: int) -> bool:
    """No two ranks share an item, apart from ranks that hold the very same shard."""
    copies = Counter(items.in_any_order for items in part.values())
    shards = list({items.in_any_order: items for items in part.values()}.values())
    hashes = [value for items in shards for value in items.lowest]
    even = len(set(copies.values())) == 1
    return (
        len(shards) > 1 and even and len(set(hashes)) == len(hashes) and (shards[0].are_indices or spread < len(part))
    )


def _report(aspect: str, words: str, states: dict[int, str], about: dict[int, dict[str, Any]]) -> Report:
    rows = [Row.of_voter(rank, state, about[rank]) for rank, state in states.items()]
    summary = f"the datasets behind a prepared DataLoader {words} between ranks"
    return Report.of("data_mismatch", summary, _ADVICE[aspect], rows, minority(states))
