"""Writes advice from what the ranks did before a mismatch. Each public function returns None without evidence."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from ...report.text import name_ranks, sentence
from .snapshot import BarrierSite, Issued, Snapshot

_MOST_EXTRA_CALLS = 8
EQUAL_CALLS = "Every rank must make the same collective calls in the same order."


def hidden_error(involved: list[Snapshot]) -> str | None:
    """Returns advice if only some ranks are handling an error, so that their clean-up waits for the others."""
    raising = [snapshot for snapshot in involved if snapshot.raised]
    if not raising or len(raising) == len(involved) or not (raised := raising[0].raised):
        return None
    where = f" at {raised.place}" if raised.place else ""
    return (
        f"Rank {raising[0].rank} raised {raised.text}{where}, and its clean-up then waited for ranks that are still "
        "running.\nFix that error, and keep barriers and gathers out of `except` and `finally` blocks."
    )


def unequal_barriers(involved: list[Snapshot], before_this_one: bool = False) -> str | None:
    """Returns advice that names the line where the ranks' barriers stopped pairing up, perhaps long before the hang.

    With `before_this_one`, a difference of just the barrier in which the ranks now wait does not count.
    """
    totals = {snapshot.rank: sum(site.calls for site in snapshot.barriers) for snapshot in involved}
    most, fewest = max(totals.values(), default=0), min(totals.values(), default=0)
    if most == fewest:
        return None
    ahead, behind = (next(s for s in involved if totals[s.rank] == total) for total in (most, fewest))
    sites = _surplus(ahead.barriers, behind.barriers) or _repeated(ahead.barriers, behind.barriers)
    if before_this_one and most - fewest == 1:
        sites = [site for site in sites if site.last < most - 1]
    if not sites:
        return None
    ranks = name_ranks(rank for rank, total in totals.items() if total == most)
    return (
        f"{sentence(ranks)} called a barrier that the others did not, at {' or at '.join(map(_site, sites[:3]))}. "
        "From there on each barrier pairs with the wrong call.\n"
        "A barrier must not stand on one branch only: have every rank call it equally often."
    )


def _site(site: BarrierSite) -> str:
    return ", called from ".join(map(str, site.places)) or "an unknown line"


def _surplus(ours: list[BarrierSite], theirs: list[BarrierSite]) -> list[BarrierSite]:
    """Returns the barrier sites that only `ours` has, except those with a counterpart that only `theirs` has.

    A barrier on each branch of an `if` is normal, and shows as two lines with the same number of calls.
    """
    our_places, their_places = ({site.places for site in sites} for sites in (ours, theirs))
    extra = [site for site in ours if site.places not in their_places]
    for mirror in (site for site in theirs if site.places not in our_places):
        if twins := [site for site in extra if abs(site.calls - mirror.calls) <= (mirror.calls > 1)]:
            extra.remove(min(twins, key=lambda site: (abs(site.calls - mirror.calls), abs(site.first - mirror.first))))
    return sorted(extra, key=lambda site: site.first)


def _repeated(ours: list[BarrierSite], theirs: list[BarrierSite]) -> list[BarrierSite]:
    """Returns the barrier sites that both ranks used and `ours` used more often, largest difference first."""
    their_calls = {site.places: site.calls for site in theirs}
    more = [site for site in ours if site.calls > their_calls.get(site.places, site.calls)]
    return sorted(more, key=lambda site: (their_calls[site.places] - site.calls, site.first))


def swallowed_error(involved: list[Snapshot]) -> str | None:
    """Returns advice if only some ranks caught an error, and so left a step half done."""
    least = min((snapshot.errors_swallowed for snapshot in involved), default=0)
    ranks = [each for each in involved if each.errors_swallowed > least and each.swallowed]
    if not ranks or not (error := ranks[0].swallowed):
        return None
    where = f" at {error.place}" if error.place else ""
    return (
        f"{sentence(name_ranks(each.rank for each in ranks))} caught {error.text}{where} in step {error.step:,} and "
        "went on. The others met no such error, so they made collectives that it skipped.\n"
        "A rank cannot skip a batch or shrink its batch size alone, as `except` or auto_find_batch_size would have it. "
        "Remove the cause, or let the error end the job."
    )


def resumed_apart(involved: list[Snapshot]) -> str | None:
    """Returns advice if the ranks did not all resume from the same checkpoint and batch."""
    by_origin: defaultdict[str, list[int]] = defaultdict(list)
    for snapshot in involved:
        by_origin[", ".join(snapshot.resumed.values())].append(snapshot.rank)
    if len(by_origin) < 2:
        return None
    sides = [f"{name_ranks(ranks)} {origin or 'did not resume'}" for origin, ranks in by_origin.items()]
    return (
        f"The ranks did not resume alike: {'; '.join(sides[:4])}.\n"
        "Choose the checkpoint on one rank and broadcast its name, and see that every host can read it."
    )


def other_modules(involved: list[Snapshot]) -> str | None:
    """Returns advice that names the first modules for which FSDP2's all-gathers did not match across the ranks.

    Shards of the same size pair up whichever modules they belong to, so that may be well before the hang.
    """
    for group in sorted({group for snapshot in involved for group in snapshot.gathered}):
        logs = {each.rank: each.gathered[group].by_position() for each in involved if group in each.gathered}
        for position in sorted(set.intersection(*map(set, logs.values()))):
            sides: defaultdict[str, list[int]] = defaultdict(list)
            for rank, log in sorted(logs.items()):
                sides[log[position]].append(rank)
            if len(sides) > 1:
                (name, ranks), *others = sorted(sides.items(), key=lambda side: len(side[1]))
                return (
                    f"{sentence(name_ranks(ranks))} gathered the shards of `{name}` where {name_ranks(others[-1][1])} "
                    f"gathered those of `{others[-1][0]}`, so the ranks ran different modules. Results since then may "
                    "be wrong too.\nEvery rank must run every sharded module, in the same order. Give a rank that "
                    "would skip one a dummy input, and add that output, times 0, to its result."
                )
    return None


def extra_calls(involved: list[Snapshot], suspects: Sequence[int]) -> str | None:
    """Returns advice that names the line where some ranks made extra collectives.

    Collectives of the same type and size pair up whichever lines made them, so that line may come well before the hang.
    """
    sides: defaultdict[tuple[tuple[int, str], ...], list[Snapshot]] = defaultdict(list)
    numbers = set.intersection(*({each.number for each in snapshot.issued} for snapshot in involved))
    for snapshot in involved:
        sides[tuple((each.number, each.site) for each in snapshot.issued if each.number in numbers)].append(snapshot)
    ordered = sorted(sides.values(), key=lambda side: side[0].rank not in suspects)
    for ahead, behind in itertools.permutations(ordered[:3], 2):
        ours, theirs = ([each for each in side[0].issued if each.number in numbers] for side in (ahead, behind))
        if text := _explain_shift(name_ranks(each.rank for each in ahead), ours, theirs):
            return text
    return None


def _explain_shift(ranks: str, ours: list[Issued], theirs: list[Issued]) -> str | None:
    """Returns advice if `ours` equals `theirs` with a few extra calls inserted, or else None."""
    mine, other = ([each.site for each in side] for side in (ours, theirs))
    for at, extra in itertools.product(range(1, len(mine)), range(1, _MOST_EXTRA_CALLS + 1)):
        rest = mine[at + extra :]
        if mine[at] == other[at] or mine[at - 1] != other[at - 1] or rest != other[at : at + len(rest)]:
            continue
        call = ours[at]
        if call.cause in ("backward", "forward", "generate") or call.place is None:
            return None  # An extra step is explained better by the lines at which the ranks now wait.
        if set(mine[at : at + extra]) == {mine[at - 1]} and set(theirs[at].branches) <= set(call.branches):
            name = "gather" if call.cause == "gather" else call.op
            return (
                f"{sentence(ranks)} called {name} at {call.place} more often than the others, who went on to "
                f"{theirs[at].place or theirs[at].cause or 'other work'}.\n"
                "So that loop's length depends on each rank's own data, such as the keys of a dict or the number of "
                "batches. Loop over the same things on every rank, or collect them in one call with gather_object()."
            )
        if len(rest) > 1:
            return (
                f"{sentence(ranks)} made a collective at {call.place} that the others did not. From there on each "
                f"pairs with the wrong call, so results since then are wrong too.\n{EQUAL_CALLS}"
            )
    return None
