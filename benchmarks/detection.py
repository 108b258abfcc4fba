"""From the last rank reaching a provable fault to its report."""

import re
from datetime import datetime

from common import progress, started

FAULTS = ("one batch more", "unlike shapes", "ring of waits", "rank returns early", "rank is killed", "unlike models")
PATIENCE = 5


def detection(forker, repeats):
    results = {}
    for fault in FAULTS:
        progress(f"detection: {fault}")
        seconds = []
        for _ in range(repeats):
            with started(forker, "fault.py", "ours", fault, ranks=3) as job:
                outcome = job.finish()
            last_arrival = max(map(float, re.findall(r"FAULT NOW (\S+)", outcome.output)))
            seconds.append(datetime.fromisoformat(outcome.report["time"]).timestamp() - last_arrival)
        result = {"value": max(seconds), "low": min(seconds), "high": max(seconds), "target": 3, "unit": "s"}
        for arm in ("upstream", "debug"):
            with started(forker, "fault.py", arm, fault, ranks=3) as job:
                outcome = job.finish(after_fault=PATIENCE)
            result[f"{arm}_ends"] = "hangs" if outcome.hung else "error" if any(outcome.codes) else "unnoticed"
        results[f"report: {fault}"] = result
    return results
