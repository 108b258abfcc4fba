"""Builds the report on a difference between replicas, with its cause if that is known."""

from itertools import pairwise
from typing import Any

from ...report.schema import Report, Row, minority
from ...report.text import name_ranks, sentence
from ...watchdog.compare import About

AT_THE_END = "at the end of training"
_CAUSES = {
    "no_sync": "{ranks} stepped the optimizer on gradients from inside no_sync(), which were never averaged.\n"
    "Run the last forward and backward pass before each step outside no_sync(), or use accelerator.accumulate().",
    "bypassed": "{ranks} called the unwrapped model, so DDP never averaged the gradients and each rank trains its own "
    "copy.\nCall the model that prepare() returned, and not model.module, unwrap_model(model) or a method of theirs.",
}
_CHANGED = (
    "The gradients are averaged, so something else changes this parameter on some ranks: an edit or a load under "
    "`if is_main_process`, a file that some ranks do not see, a learning rate that has differed, a skipped step, or "
    "gradients changed after backward.\nMake each such change on every rank, with the same values."
)
_ROUNDING = (
    "The optimizer rounds stochastically, so ranks with different seeds round differently, and the differences add up."
    "\nGive its rounding the same seed on every rank."
)


def explain(values: dict[int, dict[str, Any]], about: About) -> Report | None:
    """Returns a report if the replicas differ, or None if they agree or the difference may be intended.

    Each rank gives checksums for up to three moments, and the latest moment that all ranks have is compared.
    """
    if any(each["joined"] for each in about.values()) and len({each["collectives"] for each in about.values()}) > 1:
        return None  # After uneven inputs, the same step count is a different moment on each rank.
    if any(each["may_yet_average"] for each in about.values()) or _have_been_averaged(values):
        return None
    moments = [
        when for when in next(iter(values.values()))["sums"] if all(when in it["sums"] for it in values.values())
    ]
    # A script may end with other weights in its model on purpose, so those count only beside proof of a skipped step.
    if AT_THE_END in moments and not (_have_skipped(about) and _have_run_the_same_loop(about)):
        moments.remove(AT_THE_END)
    if not moments:
        return None
    sums = {rank: dict(each["sums"][moments[-1]]) for rank, each in values.items()}
    if len({len(each) for each in sums.values()}) == 1 and len({frozenset(each) for each in sums.values()}) > 1:
        names = next(iter(sums.values()))  # The ranks' names differ, and DDP pairs parameters by position.
        sums = {rank: dict(zip(names, each.values(), strict=True)) for rank, each in sums.items()}
    shared = [name for name in next(iter(sums.values())) if all(name in each for each in sums.values())]
    differing = [name for name in shared if len({each[name] for each in sums.values()}) > 1]
    if not differing:
        return None
    first = differing[0]
    copies = {value: number for number, value in enumerate(dict.fromkeys(each[first] for each in sums.values()), 1)}
    alone = len(copies) == len(sums)
    states = {rank: "its own values" if alone else f"version {copies[each[first]]}" for rank, each in sums.items()}
    rows = [Row.of(rank, text, about[rank]) for rank, text in states.items()]
    summary = f"replicas differ {moments[-1]}: {first}"
    summary += f" and {len(differing) - 1:,} more of {len(shared):,} parameters" if len(differing) > 1 else ""
    suspects = minority({rank: each[first] for rank, each in sums.items()})
    if not (mistake := _mistake(about)) and len({each["gpu"] for each in about.values()}) > 1:
        return None  # Different GPU models round differently, and a checksum cannot tell that from a fault.
    if not mistake and any(each["rounds_at_random"] for each in about.values()):
        return Report.of("replica_drift", summary, _ROUNDING, rows, suspects, tensor=first, warning_only=True)
    return Report.of("replica_drift", summary, mistake or _CHANGED, rows, suspects, tensor=first)


def _have_been_averaged(values: dict[int, dict[str, Any]]) -> bool:
    """Returns whether replicas that stepped on unaveraged gradients have differed and then become equal again."""
    histories = [each["history"] for each in values.values()]
    are_equal = [all(it == step[0] for it in step) for step in zip(*histories, strict=False)]
    return any(after and not before for before, after in pairwise(are_equal))


def _have_skipped(about: About) -> list[int]:
    """Returns the ranks that have taken fewer steps than another on the same averaged gradients."""
    unused = {rank: each["synced_backwards"] - each["steps"] for rank, each in about.items()}
    return [rank for rank, count in unused.items() if count > min(unused.values())]


def _have_run_the_same_loop(about: About) -> bool:
    """Returns whether all ranks made the same backward passes, so that none has gone on to train alone."""
    are_all_synced = all(each["steps"] <= each["synced_backwards"] for each in about.values())
    return are_all_synced and len({each["backwards"] for each in about.values()}) == 1


def _mistake(about: About) -> str | None:
    for cause, advice in _CAUSES.items():
        if ranks := [rank for rank, each in about.items() if each["cause"] == cause]:
            return sentence(advice.format(ranks=name_ranks(ranks)))
    if fewer := _have_skipped(about):
        return sentence(
            f"{name_ranks(fewer)} took fewer optimizer steps than the others.\n"
            "Skip a step on every rank or on none: decide from a value that has gone through accelerator.reduce()."
        )
    rates = {tuple(each["rates"]) for each in about.values()}
    if len(rates) > 1:
        listed = " and ".join(", ".join(f"{rate:g}" for rate in each) for each in sorted(rates)[:2])
        return (
            f"The ranks step with different learning rates ({listed}).\n"
            "Build the optimizer alike on every rank, and step the scheduler on all of them with the same values."
        )
    return None
