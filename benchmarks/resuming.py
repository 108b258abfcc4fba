"""The time of a resume at batch 100,000, as a ratio to upstream's from the same checkpoint."""

import random
import re
import statistics
import tempfile
from pathlib import Path

from common import HERE, with_interval

SCRIPTS = {
    "skip_first_batches": ("skip", "prepared"),
    "continue": ("continue", "prepared"),
    "continue, not prepared": ("continue", "plain"),
}


def resuming(forker, rounds=9):
    results, draw = {}, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()

        def seconds(how, loader, arm):
            job = forker.start(HERE / "jobs/resume.py", folder, 1, args=[how, loader], upstream=arm != "ours")
            (outcome := job.finish()).assert_finished()
            return float(re.search(r"seconds (\S+)", outcome.output)[1])

        for name, (how, loader) in SCRIPTS.items():
            seconds("save", loader, "ours")
            orders = [draw.sample(["ours", "upstream"], 2) for _ in range(rounds)]
            took = [{arm: seconds(how, loader, arm) for arm in order} for order in orders]
            ratio = with_interval([each["ours"] / each["upstream"] for each in took])
            upstream = statistics.median(each["upstream"] for each in took)
            results[f"resume by {name}"] = ratio | {"target": 1.0, "upstream_seconds": upstream}
    return results
