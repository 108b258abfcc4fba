"""What we add at a usual size and at ten times that: of the data, the model, threads, the stack and the groups."""

import re
import statistics

from common import progress, started

# The usual size, and the unit of what the job prints.
COSTS = {
    "prepare, dataset of strings": (100_000, "ms"),
    "prepare, dataset of records": (100_000, "ms"),
    "prepare, mapped dataset": (100_000, "ms"),
    "idle rank, idle threads": (50, "% of a core"),
    "idle rank, stack depth": (50, "% of a core"),
    "idle rank, groups": (10, "% of a core"),
    "barrier, stack depth": (50, "us of CPU"),
    "backward, groups": (10, "us of CPU"),
    "new_group, groups": (10, "us of CPU"),
    "prepare, tensors in the model": (100, "ms"),
    "training, indices in a batch": (20_000, "us of CPU a step"),
    "memory, indices in a batch": (20_000, "MiB"),
    "training, optimizers": (60, "us of CPU a step"),
    "training with rescue, optimizers": (60, "us of CPU a step"),
    "training with rescue, registered tensors": (1000, "us of CPU a step"),
    "training with rescue, frozen tensors": (300, "us of CPU a step"),
    "training, weights on the CPU": (10**7, "us of CPU a step"),
}


def _cost(forker, arm, name, size):
    with started(forker, "growth.py", arm, name, size) as job:
        job.wait_for("costs", count=2, seconds=400)
        return statistics.mean(map(float, re.findall(r"costs (\S+)", job.output)))


def growth(forker, repeats=1):
    results = {}
    for name, (usual, unit) in COSTS.items():
        progress(f"growth: {name}")
        for size in (usual, 10 * usual):
            runs = [[_cost(forker, arm, name, size) for arm in ("upstream", "ours")] for _ in range(repeats)]
            upstream, ours = map(statistics.median, zip(*runs, strict=True))
            results[f"{name} {size:,}"] = {"value": ours - upstream, "unit": f"{unit} added", "upstream": upstream}
    return results
