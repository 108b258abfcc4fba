"""What a healthy job pays: time, import time and memory."""

import contextlib
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys

from common import progress, started, with_interval

ARMS = ("upstream", "control", "debug", "ours")
# Calls in one block, and the ratio to reach.
WORKLOADS = {
    "training step": (8, 1.01),
    "barrier": (1000, 1.2),
    "small gather": (700, 1.2),
    "step with 1,400 reduce calls": (1, 1.05),
}


def side_by_side(forker, generations, rounds):
    """One job for each arm, taking turns in shuffled order. The others are suspended, our watchdog with them."""
    draw = random.Random(0)
    ratios = {name: {arm: [] for arm in ARMS} for name in WORKLOADS}
    seconds = {name: [] for name in WORKLOADS}
    for generation in range(generations):
        progress(f"side by side, set of jobs {generation + 1} of {generations}")
        with contextlib.ExitStack() as stack:
            jobs = {arm: stack.enter_context(started(forker, "on_request.py", arm)) for arm in ARMS}
            asked = dict.fromkeys(ARMS, 0)
            for name, (calls, _) in WORKLOADS.items():
                for number in range(1 + rounds):
                    took = {}
                    for arm in draw.sample(ARMS, len(ARMS)):
                        if arm != "debug" or number < 2:  # it is slow, and far from any target
                            few = max(calls // 4, 1) if arm == "debug" or not number else calls
                            took[arm] = _time_block(jobs[arm], asked[arm], name, few)
                            asked[arm] += 1
                    for arm in took if number else ():
                        ratios[name][arm].append(took[arm] / took["upstream"])
                    seconds[name].append(took["upstream"])
    return {
        name: with_interval(by_arm["ours"])
        | {"target": WORKLOADS[name][1], "unit": "x", "upstream_seconds": statistics.median(seconds[name])}
        | {"control": with_interval(by_arm["control"]), "debug": with_interval(by_arm["debug"])}
        for name, by_arm in ratios.items()
    }


def _time_block(job, number, name, calls):
    for pid in job.pids:
        os.kill(pid, signal.SIGCONT)
    job.store.set(f"request {number}", f"{name}:{calls}")
    took = max(float(job.store.get(f"answer {number} {rank}")) for rank in range(2))
    for pid in job.pids:
        os.kill(pid, signal.SIGSTOP)
    return took


def paired_steps(forker):
    """Separate jobs differ by more than 1% by chance. Neighbouring steps of one job do not."""
    progress("paired steps")
    with started(forker, "paired_steps.py", "ours") as job:
        result = json.loads(job.finish(seconds=900).output.splitlines()[-1])
    rounds = result["rounds"]
    ticks_per_step = statistics.median(each["plain"] for each in rounds) / result["tick"]
    step = [(r["guarded"] + (r["tick"] - r["guarded"]) * ticks_per_step) / r["plain"] for r in rounds]
    drift = [100 * (r["drift"] - r["guarded"]) / r["plain"] / result["every"] for r in rounds]
    control = with_interval([each["again"] / each["plain"] for each in rounds])
    return {
        "training step, paired": with_interval(step) | {"target": 1.01, "unit": "x", "control": control},
        "drift check": with_interval(drift) | {"target": 0.2, "unit": "% of training"},
        "model check, 1,000 tensors": with_interval([1000 * s for s in result["model"]]) | {"target": 50, "unit": "ms"},
    }


def import_time(repeats):
    progress("import")
    program = "import time, accelerate; t = time.perf_counter(); import safe_accelerate; print(time.perf_counter() - t)"
    runs = [subprocess.run([sys.executable, "-c", program], capture_output=True, check=True) for _ in range(repeats)]
    return {"import": with_interval([1000 * float(run.stdout) for run in runs]) | {"target": 100, "unit": "ms"}}


def memory(forker):
    resident = {}
    for arm in ("upstream", "ours"):
        progress(f"memory, {arm}")
        with started(forker, "memory.py", arm) as job:
            resident[arm] = list(map(float, re.findall(r"resident (\S+)", job.finish(seconds=600).output)))
    return {
        f"memory added after {steps} steps": {"value": ours - upstream, "target": 20, "unit": "MiB"}
        for steps, upstream, ours in zip(("1,000", "10,000"), resident["upstream"], resident["ours"], strict=True)
    }
