"""Words a difference between replicas, and its cause where that is known."""

from typing import Any

from ...report.schema import Report, Row, minority
from ...report.text import name_ranks, sentence
from ...runtime.compare import About

_CAUSES = {
    "no_sync": "{ranks} stepped the optimizer on gradients from inside no_sync(), which were never averaged.\n"
    "Run the last forward and backward pass before each step outside no_sync(), or use accelerator.accumulate().",
    "bypassed": "{ranks} called the unwrapped model, so DDP never averaged the gradients and each rank trains its own "
    "copy.\nCall the model that prepare() returned, and not model.module, unwrap_model(model) or a method of theirs.",
}
_CHANGED = (
    "The gradients are averaged, so something else changes this parameter on some ranks: an edit or a load under "
    "`if is_main_process`, a file that some ranks do not see, a skipped step, or gradients changed after backward.\n"
    "Make each such change on every rank, with the same values."
)
_ON_PURPOSE = "If the main rank has changed it after the last step, to export it, there is no harm."
_OR_IGNORE = "or set SAFE_ACCELERATE_DISABLE=drift if differences in the last bits do not matter."


def explain(fingerprints: dict[int, list[list[Any]]], about: About) -> Report | None:
    if any(each["joined"] for each in about.values()) and len({each["collectives"] for each in about.values()}) > 1:
        return None  # after uneven inputs, the same step count is another moment on each rank
    sums = {rank: dict(fingerprint) for rank, fingerprint in fingerprints.items() if not about[rank].get("has_edited")}
    if len({len(each) for each in sums.values()}) == 1 and len({frozenset(each) for each in sums.values()}) > 1:
        names = next(iter(sums.values()))  # the ranks name them differently, and DDP pairs them by position
        sums = {rank: dict(zip(names, each.values(), strict=True)) for rank, each in sums.items()}
    if len(sums) < 2:
        return None
    shared = [name for name in next(iter(sums.values())) if all(name in each for each in sums.values())]
    differing = [name for name in shared if len({each[name] for each in sums.values()}) > 1]
    if not differing:
        return None
    first = differing[0]
    copies = {value: number for number, value in enumerate(dict.fromkeys(each[first] for each in sums.values()), 1)}
    alone = len(copies) == len(sums)
    states = {rank: "its own values" if alone else f"version {copies[each[first]]}" for rank, each in sums.items()}
    rows = [Row.of(rank, text, about[rank]) for rank, text in states.items()]
    summary = f"replicas differ {next(iter(about.values()))['when']}: {first}"
    summary += f" and {len(differing) - 1:,} more of {len(shared):,} parameters" if len(differing) > 1 else ""
    suspects = minority({rank: each[first] for rank, each in sums.items()})
    mistake, rounding = _mistake(about), _rounding(about)
    report = Report.of("replica_drift", summary, mistake or rounding or _CHANGED, rows, suspects, tensor=first)
    rest = [each for rank, each in sums.items() if not about[rank].get("may_edit")]
    if len(rest) < len(sums) and all(each == rest[0] for each in rest) and not mistake:
        return Report(report, advice=f"{report.advice}\n{_ON_PURPOSE}", warning_only=True)
    return Report(report, warning_only=True) if rounding and not mistake else report


def _rounding(about: About) -> str | None:
    """A harmless reason for the difference, if any: the comparison is bit for bit."""
    if len(gpus := sorted({each.get("gpu", "") for each in about.values()})) > 1:
        cause = f"The ranks run on different GPU models ({', '.join(gpus)}), which may round differently."
        return f"{cause}\nUse one model of GPU to keep the replicas equal, {_OR_IGNORE}"
    if any(each.get("rounds_at_random") for each in about.values()):
        cause = "The optimizer rounds stochastically, so ranks with different seeds round differently."
        return f"{cause}\nGive its rounding the same seed on every rank, {_OR_IGNORE}"
    return None


def _mistake(about: About) -> str | None:
    for cause, advice in _CAUSES.items():
        if ranks := [rank for rank, each in about.items() if each["cause"] == cause]:
            return sentence(advice.format(ranks=name_ranks(ranks)))
    rates = {tuple(each["rates"]) for each in about.values()}
    if len(rates) > 1:
        listed = " and ".join(", ".join(f"{rate:g}" for rate in each) for each in sorted(rates)[:2])
        return (
            f"The ranks step with different learning rates ({listed}).\n"
            "Build the optimizer alike on every rank, and step the scheduler on all of them with the same values."
        )
    return None
