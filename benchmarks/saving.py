"""The time of a 1 GB `save_state` on two ranks, with both arms flushed to disk, and what the flush itself costs."""

import json
import statistics

from common import progress, started, with_interval


def saving(forker, rounds):
    results = {}
    for name, how in (("save into a new folder", "new"), ("save over a folder", "over")):
        progress(name)
        with started(forker, "save.py", "ours", rounds, how) as job:
            (outcome := job.finish(seconds=1200)).assert_healthy()
        times, added, size = json.loads(outcome.output.partition("result ")[2].splitlines()[0])
        ours, control = (with_interval([each[arm] / each["upstream"] for each in times]) for arm in ("ours", "control"))
        seconds = {
            f"{arm}_seconds": statistics.median(each[arm] for each in times) for arm in ("upstream", "unflushed")
        }
        details = {"target": 1.05, "unit": "x", "control": control, "gb": size / 1e9, "peak_mib_added": added}
        results[name] = ours | details | seconds
    return results
