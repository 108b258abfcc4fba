"""Do these seeds differ by accident?"""

import re
from collections import Counter
from itertools import pairwise
from typing import Any

from .report import Report, Row, minority

_LARGEST_TYPED_NUMBER = 10_000
_MENTIONS_RANK = re.compile(r"rank|process_index", re.IGNORECASE)


def judge(seeds: dict[int, int], about: dict[int, dict[str, Any]]) -> Report | None:
    rows = [Row.of_voter(rank, f"seed {seed}", about[rank]) for rank, seed in seeds.items()]
    if is_deliberate([seeds[rank] for rank in sorted(seeds)]):
        return None
    if len(seeds) == 2 and any(row.place and _MENTIONS_RANK.search(row.place.source) for row in rows):
        return None  # two seeds show no pattern, so the line decides
    advice = (
        "Whatever the ranks draw at random now differs between them: a shared split, a shuffle, new weights.\n"
        "Give every rank the same seed, and not one from the clock or the process id. For a seed per rank, use "
        "set_seed(seed, device_specific=True) or seed + rank."
    )
    return Report.of("seed_mismatch", "ranks set different seeds, in no regular pattern", advice, rows, minority(seeds))


def is_deliberate(seeds: list[int]) -> bool:
    """Equal seeds, or a regular step for each rank or for each equally large group of ranks."""
    counts = Counter(seeds)
    distinct = list(counts)
    if len(set(counts.values())) > 1:
        return False
    if len(distinct) != 2:
        return len({after - before for before, after in pairwise(distinct)}) <= 1
    # Any two numbers are a regular step apart, so only two that nobody would have typed count as an accident.
    step = abs(distinct[1] - distinct[0])
    is_round = step % 1000 == 0 or step & (step - 1) == 0
    return min(step, *distinct) <= _LARGEST_TYPED_NUMBER or is_round or step == distinct[0]
