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

from common import HERE, progress, started, with_interval

ARMS = ("upstream", "control", "debug", "ours")
# Calls in one block, and the ratio to reach.
WORKLOADS = {
    "training step": (3, 1.01),
    "barrier": (200, 1.1),
    "small gather": (200, 1.1),
    "step with 1,400 reduce calls": (1, 1.05),
}


def side_by_side(forker, generations, rounds, names=tuple(WORKLOADS)):
    """One job for each arm, taking turns in shuffled order. The others are suspended, our watchdog with them."""
    draw = random.Random(0)
    ratios = {name: {arm: [] for arm in ARMS} for name in names}
    seconds = {name: [] for name in names}
    for generation in range(generations):
        progress(f"side by side, set of jobs {generation + 1} of {generations}")
        with contextlib.ExitStack() as stack:
            jobs = {arm: stack.enter_context(started(forker, "on_request.py", arm)) for arm in ARMS}
            asked = dict.fromkeys(ARMS, 0)
            for name in names:
                calls, _ = WORKLOADS[name]
                for number in range(calls == 1, 1 + rounds):  # round 0 warms up
                    took = {}
                    for arm in draw.sample(ARMS, len(ARMS)):
                        if (
                            arm != "debug" or number == 1 or (number == 0 and calls > 1)
                        ):  # it is slow, and far from any target
                            few = max(calls // 4, 1) if arm == "debug" or not number else calls
                            took[arm] = _time_block(jobs[arm], asked[arm], name, few)
                            asked[arm] += 1
                    for arm in took if number else ():
                        ratios[name][arm].append(took[arm][0] / took["upstream"][0])
                    seconds[name].append(took["upstream"][1])
    return {
        name: with_interval(by_arm["ours"])
        | {"target": WORKLOADS[name][1], "unit": "x", "upstream_seconds": statistics.median(seconds[name])}
        | {"control": with_interval(by_arm["control"]), "debug": with_interval(by_arm["debug"])}
        for name, by_arm in ratios.items()
    }


def _time_block(job, number, name, calls):
    """What the arms are compared by, and the seconds of one call; each the mean of the two ranks'."""
    for pid in job.pids:
        os.kill(pid, signal.SIGCONT)
    job.store.set(f"request {number}", f"{name}:{calls}")
    answers = [map(float, job.store.get(f"answer {number} {rank}").split()) for rank in range(2)]
    took = list(map(statistics.mean, zip(*answers, strict=True)))
    for pid in job.pids:
        os.kill(pid, signal.SIGSTOP)
    return took


def paired_steps(forker):
    """Separate jobs differ by more than 1% by chance, so steps with and without us also take turns in one job."""
    progress("paired steps")
    with started(forker, "paired_steps.py", "ours") as job:
        job.wait_for("DONE", seconds=900)
        result = json.loads(re.search(r"(.*) DONE", job.output)[1])
    short_step = statistics.median(each["plain"][0] for each in result["rounds"]["8"])
    rare = {name: with_interval([100 * it / short_step for it in each]) for name, each in result["rare"].items()}
    others = {arm: share + sum(it["value"] for it in rare.values()) / 100 for arm, share in result["watchdog"].items()}
    others["rescue"] += result["rng_share"]
    steps = {}
    for pixels, rounds in result["rounds"].items():
        for part, how in enumerate(["whole", "outside torch's work"]):
            for arm in ("ours", "rescue"):
                name = f"step on {pixels} x {pixels} images{' with rescue' * (arm == 'rescue')}, {how}"
                control = {"target": 1.01, "unit": "x", "control": _step_ratio(rounds, "again", part)}
                steps[name] = _step_ratio(rounds, arm, part, others[arm]) | control
        spared = [1000 * (each["plain"][1] - each["job.lomo"][1]) for each in rounds]
        steps[f"step on {pixels} x {pixels} images, searches spared"] = with_interval(spared) | {"unit": "ms"}
    return steps | {
        "watchdog": {"value": 100 * result["watchdog"]["ours"], "unit": "% of a core"},
        "watchdog with rescue": {"value": 100 * result["watchdog"]["rescue"], "unit": "% of a core"},
        "training step with detect_anomaly": with_interval(result["anomaly"]) | {"unit": "x"},
        **{name: each | {"target": 0.2, "unit": "% of training"} for name, each in rare.items()},
        "model check, 1,000 tensors": with_interval([1000 * s for s in result["model"]]) | {"target": 50, "unit": "ms"},
    }


def _step_ratio(rounds, arm, part, others=0.0):
    seconds = statistics.median(each["plain"][0] for each in rounds)
    added = [each[arm][part] - each["plain"][part] for each in rounds]
    ratio = with_interval([1 + each / seconds + others for each in added])
    return ratio | {"upstream_seconds": seconds, "added_seconds": statistics.median(added)}


IMPORT = """
import time, accelerate
began = time.perf_counter()
import safe_accelerate
imported = time.perf_counter()
from safe_accelerate.checks import datasets, indices, launch, models, seeds
from safe_accelerate.checks.drift import replicas
from safe_accelerate.checks.nonfinite import check
from safe_accelerate.rescue import guards
from safe_accelerate.timing import meter
from safe_accelerate.hangs import detector, nccl_hooks, shape_check
from safe_accelerate.links import hooks
from safe_accelerate.runtime import c10d_guards
print(imported - began, time.perf_counter() - imported)
"""


def import_time(repeats):
    """With the package's bytecode compiled, as pip leaves it."""
    progress("import")
    subprocess.run([sys.executable, "-m", "compileall", "-q", HERE.parent / "safe_accelerate"], check=True)
    runs = [subprocess.check_output([sys.executable, "-c", IMPORT]).split() for _ in range(repeats)]
    return {
        name: with_interval([1000 * float(run[column]) for run in runs]) | {"target": target, "unit": "ms"}
        for column, (name, target) in enumerate([("import", 100), ("loading the guards at first use", None)])
    }


def memory(forker):
    resident = {}
    for arm in ("upstream", "ours"):
        progress(f"memory, {arm}")
        with started(forker, "memory.py", arm) as job:
            job.wait_for("MiB resident", count=2, seconds=300)
            resident[arm] = list(map(float, re.findall(r"(\S+) MiB resident", job.output)))
    return {
        f"memory added after {steps} steps": {"value": ours - upstream, "target": 20, "unit": "MiB"}
        for steps, upstream, ours in zip(("1,000", "10,000"), resident["upstream"], resident["ours"], strict=True)
    }
