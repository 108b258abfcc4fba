"""Have the replicas of a DDP model parted ways, and why?"""

from typing import Any

from .report import Report, Row, minority
from .wording import name_ranks, sentence

_CAUSES = {
    "no_sync": "{ranks} stepped the optimizer on gradients from inside no_sync(), which were never averaged.\n"
    "Run the last forward and backward pass before each step outside no_sync(), or use accelerator.accumulate().",
    "bypassed": "{ranks} called the unwrapped model, so DDP never averaged the gradients and each rank trains its own "
    "copy.\nCall the model that prepare() returned, and not model.module, unwrap_model(model) or a method of theirs.",
}
_CHANGED = (
    "The gradients are averaged, so something else changes this parameter on some ranks: an edit or a load under "
    "`if is_main_process`, a skipped step, or gradients changed after backward.\n"
    "Make each such change on every rank, with the same values."
)


def judge(fingerprints: dict[int, list[list[Any]]], about: dict[int, dict[str, Any]]) -> Report | None:
    if any(each["joined"] for each in about.values()) and len({each["collectives"] for each in about.values()}) > 1:
        return None  # after uneven inputs, the same step count is another moment on each rank
    sums = {rank: dict(fingerprint) for rank, fingerprint in fingerprints.items()}
    shared = [name for name in next(iter(sums.values())) if all(name in each for each in sums.values())]
    differing = [name for name in shared if len({each[name] for each in sums.values()}) > 1]
    if not differing:
        return None
    first = differing[0]
    copies = {value: number for number, value in enumerate(dict.fromkeys(each[first] for each in sums.values()), 1)}
    alone = len(copies) == len(sums)
    rows = [
        Row.of_voter(rank, "its own values" if alone else f"version {copies[each[first]]}", about[rank])
        for rank, each in sums.items()
    ]
    step = next(iter(about.values()))["step"]
    summary = f"replicas differ before optimizer step {step:,}: {first}"
    summary += f" and {len(differing) - 1:,} more of {len(shared):,} parameters" if len(differing) > 1 else ""
    suspects = minority({rank: each[first] for rank, each in sums.items()})
    return Report.of("replica_drift", summary, _advice(about), rows, suspects, tensor=first)


def _advice(about: dict[int, dict[str, Any]]) -> str:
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
    return _CHANGED
