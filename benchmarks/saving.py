"""The time of a `save_state` on two ranks, as a ratio to plain upstream, which does not flush."""

import json
import statistics

from common import progress, started, with_interval

# By name: what is saved, where it goes, and the target. One that replaces the only complete copy has none.
SAVES = {
    "1 GB into a new folder": ("large", "new", 1.05),
    "1 GB with total_limit=2": ("large", "two", 1.05),
    "1 GB with total_limit=1": ("large", "one", None),
    "1 GB over a folder": ("large", "over", None),
    "5,000 small files into a new folder": ("small", "new", 1.2),
    "5,000 small files over a folder": ("small", "over", 1.2),
    "5,000 calls of save": ("calls", "new", 1.2),
    "5,000 calls of save, over old files": ("calls", "over", 1.2),
}


def saving(forker, rounds):
    results = {}
    for name, (what, where, target) in SAVES.items():
        progress(name)
        with started(forker, "save.py", "ours", rounds, what, where) as job:
            (outcome := job.finish(seconds=1200)).assert_healthy()
        times, added = json.loads(outcome.output.partition("result ")[2].splitlines()[0])
        ours, control = (with_interval([each[arm] / each["upstream"] for each in times]) for arm in ("ours", "control"))
        seconds = statistics.median(each["upstream"] for each in times)
        details = {"target": target, "unit": "x", "control": control, "upstream_seconds": seconds}
        results[name] = ours | details | {"peak_mib_added": added}
    return results
