"""The time of a `save_state` on two ranks, as a ratio to plain upstream, which does not flush."""

import contextlib
import os
import random
import re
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


_WARM_UP = 2


def _take_turns(forker, rounds, what, where):
    """Each arm is a job of its own, and saves while the others wait. Returns each round's seconds, by arm."""
    with contextlib.ExitStack() as stack:
        jobs, draw, count = {}, random.Random(0), rounds + _WARM_UP
        for arm in ("ours", "upstream", "control"):
            jobs[arm] = job = stack.enter_context(started(forker, "save.py", arm, count, what, where))
            for rank in range(2):
                os.mkfifo(job.folder.parent / f"turn{rank}")
        for done in range(count):
            for job in draw.sample(list(jobs.values()), len(jobs)):
                for rank in range(2):
                    (job.folder.parent / f"turn{rank}").write_bytes(b"")
                job.wait_for("seconds", done + 1, seconds=300)
        for job in jobs.values():
            job.finish().assert_healthy()
        times = {arm: re.findall(r"seconds (\S+)", job.output)[_WARM_UP:] for arm, job in jobs.items()}
    return [{arm: float(times[arm][number]) for arm in times} for number in range(rounds)]


def saving(forker):
    results = {}
    for name, (what, where, target) in SAVES.items():
        progress(name)
        times = _take_turns(forker, 21 if (what, where) == ("large", "new") else 7, what, where)
        ours, control = (with_interval([each[arm] / each["upstream"] for each in times]) for arm in ("ours", "control"))
        seconds = statistics.median(each["upstream"] for each in times)
        results[name] = ours | {"target": target, "unit": "x", "control": control, "upstream_seconds": seconds}
    return results
