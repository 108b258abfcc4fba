"""One Trainer job: useful steps over wall time if it is started again after each seeded fault, and a healthy step."""

import collections
import importlib.util
import json
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import HERE, free_port, launch, progress, with_interval

PLAN = {"steps": 500, "save_steps": 100, "step_seconds": 0.1, "timeout": 10}
FAULTS = ("preemption", "kill", "hang")
NAMES = {"upstream": "upstream", "jit": "enable_jit_checkpoint", "ravex": "ravex", "ours": "rescue"}


def seeded_faults():
    """Two of each kind, on either rank. They lie far enough apart for one to be over before the next."""
    draw = random.Random(0)
    kinds = draw.sample(FAULTS * 2, 6)
    return [[20 + 75 * at + draw.randrange(40), kind, draw.randrange(2)] for at, kind in enumerate(kinds)]


def attempt(arm, plan, folder):
    """Its output, and when each of its steps finished."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}", "--nproc-per-node=2"]
    script = ["-m", "safe_accelerate.run"] * (arm == "ours") + [HERE / "jobs/goodput.py", arm, json.dumps(plan)]
    outcome = launch([[*torchrun, *script]], folder, {"SAFE_ACCELERATE_RESCUE": "1"}).finish(seconds=120)
    steps = [(int(step), float(at)) for step, at in re.findall(r"finished step (\d+) at ([\d.]+)", outcome.output)]
    if not steps or outcome.hung:
        raise RuntimeError(f"{arm} took no step, or did not end\n{outcome.output}")
    return outcome.output, steps


def run(arm, plan):
    """The seconds to the last step, those of them in start-ups, and by fault the steps that had to be taken again."""
    lost, fault, finished, starting, began = collections.defaultdict(list), None, 0, 0.0, time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        for _ in range(2 * len(plan["faults"]) + 1):
            launched = time.monotonic()
            output, steps = attempt(arm, plan, folder)
            starting += steps[0][1] - launched
            if fault:
                lost[fault].append(max(finished + 1 - steps[0][0], 0))
            # The last one ended this attempt. ravex trains on after SIGTERM, and so meets the next fault too.
            fault, finished = [None, *re.findall(r"^fault (\w+)", output, re.MULTILINE)][-1], steps[-1][0]
            if finished >= plan["steps"]:
                return time.monotonic() - began, starting, dict(lost)
    raise RuntimeError(f"{arm} did not finish")


def goodput():
    results, plan = {}, PLAN | {"faults": seeded_faults()}
    for arm in (each for each in NAMES if each != "ravex" or importlib.util.find_spec("ravex")):
        progress(f"goodput, {NAMES[arm]}")
        seconds, starting, lost = run(arm, plan)
        progress(f"{seconds:.0f} s, {starting:.0f} s of them in start-ups, steps lost: {lost}")
        steps_lost = {fault: statistics.mean(lost[fault]) for fault in FAULTS if fault in lost}
        for name, took in [("goodput", seconds), ("goodput less start-ups", seconds - starting)]:
            upstream = results.get(f"{name}, upstream", {}).get("seconds", took)
            details = {"seconds": took, "steps_a_second": plan["steps"] / took, "steps_lost": steps_lost}
            results[f"{name}, {NAMES[arm]}"] = {"value": upstream / took, "unit": "x"} | details
    return results


def seconds_per_step(arm, steps):
    """The mean after the first step, so it holds the checks of the early steps and the watchdog's work."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        _, ended = attempt(arm, PLAN | {"steps": steps, "save_steps": steps, "faults": []}, folder)
    (first, began), (last, end) = ended[0], ended[-1]
    return (end - began) / (last - first)


def healthy_step(rounds, steps):
    """The same job with no fault. Its step is mostly a sleep, so separate jobs are steady enough to compare."""
    draw, arms, took = random.Random(0), ["upstream", "control", "ours"], []
    for _ in range(rounds):
        took.append({arm: seconds_per_step(arm, steps) for arm in draw.sample(arms, len(arms))})
        progress(f"healthy step, in ms: { {arm: round(1000 * took[-1][arm], 2) for arm in arms} }")
    ours, control = (with_interval([each[arm] / each["upstream"] for each in took]) for arm in ("ours", "control"))
    seconds = statistics.median(each["upstream"] for each in took)
    return {"Trainer step with rescue": ours | {"target": 1.01, "control": control, "upstream_seconds": seconds}}
