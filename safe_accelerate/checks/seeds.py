"""The seed check: `set_seed` must return, and its seed should not differ between ranks by accident."""

import linecache
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import islice, pairwise, takewhile
from typing import Any

from torch.utils.data import get_worker_info

from .. import settings
from ..hooks import accelerate_guards
from ..patching.call import Call
from ..report.schema import Report, Row, minority
from ..report.text import digest
from ..runtime import stacks, state
from ..runtime.job import Job
from ..runtime.user_code import Line
from ..watchdog import compare
from ..watchdog.compare import About, Comparison

DEFAULT_LIMIT = 120.0
_MOST_COMPARISONS = 8  # For each line of the script. A rank that reseeds alone leaves a value in the store each time.
_LARGEST_TYPED_NUMBER = 10_000
_MENTIONS_RANK = re.compile(r"rank|process_index|procid", re.IGNORECASE)
_NAME = re.compile(r"[A-Za-z_][\w.]*")
_OBJECT_OF_A_CALL = re.compile(r"([\w.]+)\.\w+\(")
_DEFINITION = re.compile(r"\s*(?:def (\w+)|([\w., ]+?)\s*(?::[^=]+)?[-+*^%|]?=(?!=))")
_MOST_LINES, _MOST_STATEMENTS = 20_000, 32


class _Uncompared(list[tuple[int, tuple[Line, ...]]]):
    """The latest seed and the line that set it, until they are compared."""


def set_seed(call: Call) -> Any:
    """Guards `set_seed`: runs it under a time limit, records the seed for a later comparison, and returns its result.

    It never waits for other ranks, and does nothing extra in a loader's worker.
    """
    if get_worker_info() is not None:
        return call()
    result, seed = (
        accelerate_guards.timed(call, "set_seed", settings.current.timeout or DEFAULT_LIMIT),
        call.argument("seed"),
    )
    is_meant = call.argument("device_specific") or not hasattr(seed, "__index__")
    state.current[_Uncompared][:] = [] if is_meant else [(operator.index(seed), stacks.call_site(depth=8))]
    state.current.wants_barrier_event = True
    return result


def on_prepare(job: Job) -> None:
    """Handles PREPARE by comparing the latest seed across ranks. Only under STRICT does it block or raise."""
    _compare(job, f"prepare {job.nth('prepare')}")


def on_barrier(job: Job, after: list[Callable[[], None]]) -> None:
    """Handles BARRIER by comparing the latest seed across ranks. Under STRICT, a mismatch raises after the barrier."""
    state.current.wants_barrier_event = False
    _compare(job, f"barrier {job.groups.default[0].number()}", after)


def _compare(job: Job, occasion: str, after: list[Callable[[], None]] | None = None) -> None:
    """Compares seeds that were set on the same line before the same barrier.

    Any other difference is taken as intended.
    """
    if uncompared := state.current[_Uncompared]:
        seed, site = uncompared.pop()
        if (nth := job.nth(f"seed {(line := stacks.site_name(site))}")) <= _MOST_COMPARISONS:
            topic = f"seed {digest([line, occasion, nth])}"
            is_by_rank = any(_depends_on_the_rank(each, site[0].function) for each in site[:2])
            about = stacks.about_this_rank(site, is_by_rank=is_by_rank)
            comparison = Comparison(topic, range(job.world_size), seed, about, explain, "seed")
            compare.warn_if_different(job, comparison, after)


def _depends_on_the_rank(line: Line, caller: str) -> bool:
    """Returns whether `line` mentions the rank, directly or through an assignment or function in the same file.

    `caller` is the function that sets the seed. Its body is not searched as a whole, since it may be the entire script.
    """
    lines = [each.partition("#")[0] for each in linecache.getlines(line.file)[:_MOST_LINES]]
    defined = defaultdict[str, list[int]](list)
    for number, text in enumerate(lines):
        if found := _DEFINITION.match(text[:200]):
            for name in _NAME.findall(found[1] or found[2]):
                defined[name].append(number)
    defined.pop(caller, None)
    numbers = [line.number - 1] if 0 < line.number <= len(lines) else []
    for number in islice(numbers, _MOST_STATEMENTS):
        if _MENTIONS_RANK.search(text := _statement(lines, number)):
            return True
        # A method's result depends on its object, while `args.seed` need not depend on the rest of `args`.
        names = dict.fromkeys(_NAME.findall(text) + _OBJECT_OF_A_CALL.findall(text))
        numbers += [each for name in names for each in defined.get(name, ()) if each not in numbers]
    return False


def _statement(lines: list[str], number: int) -> str:
    """Returns line `number` joined with the lines after it that are indented further."""
    indent = len(lines[number]) - len(lines[number].lstrip()) + 1
    return "".join([lines[number], *takewhile(lambda each: not each[:indent].strip(), lines[number + 1 :])])


def explain(seeds: dict[int, int], about: About) -> Report | None:
    """Returns a report if the seeds differ in a way that looks accidental, or else None."""
    rows = [Row.of(rank, f"seed {seed}", about[rank]) for rank, seed in seeds.items()]
    if is_deliberate([seeds[rank] for rank in sorted(seeds)]):
        return None
    if any(each["is_by_rank"] for each in about.values()) and len(set(Counter(seeds.values()).values())) == 1:
        return None  # A seed hashed from the rank, or spawned for it, is deliberate but has no pattern.
    advice = (
        "Whatever the ranks draw at random now differs between them: a shared split, a shuffle, new weights.\n"
        "Give every rank the same seed, and not one from the clock or the process id. For a seed per rank, use "
        "set_seed(seed, device_specific=True) or seed + rank."
    )
    return Report.of("seed_mismatch", "ranks set different seeds, in no regular pattern", advice, rows, minority(seeds))


def is_deliberate(seeds: list[int]) -> bool:
    """Returns whether the seeds are equal, or change by a constant step from one rank or equal group to the next."""
    counts = Counter(seeds)
    distinct = list(counts)
    if len(set(counts.values())) > 1:
        return False
    if len(distinct) != 2:
        return len({after - before for before, after in pairwise(distinct)}) <= 1
    # Any two numbers are a constant step apart, so two seeds count as accidental only if nobody would have typed them.
    step = abs(distinct[1] - distinct[0])
    is_round = step % 1000 == 0 or step & (step - 1) == 0
    return min(step, *distinct) <= _LARGEST_TYPED_NUMBER or is_round or step == distinct[0]
