"""Useful steps over wall time, for one Trainer job that is started again after each seeded fault."""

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

from common import HERE, free_port, launch, progress

PLAN = {"steps": 500, "save_steps": 100, "step_seconds": 0.1, "timeout": 10}
FAULTS = ("preemption", "kill", "hang")
NAMES = {"upstream": "upstream", "jit": "enable_jit_checkpoint", "ravex": "ravex", "ours": "rescue"}


def seeded_faults():
    """Two of each kind, on either rank. They lie far enough apart for one to be over before the next."""
    draw = random.Random(0)
    kinds = draw.sample(FAULTS * 2, 6)
    return [[20 + 75 * at + draw.randrange(40), kind, draw.randrange(2)] for at, kind in enumerate(kinds)]


def run(arm, plan):
    """The seconds to the last step, and by fault the finished steps that had to be taken again."""
    lost, fault, finished, began = collections.defaultdict(list), None, 0, time.monotonic()
    script = ["-m", "safe_accelerate.run"] * (arm == "ours") + [HERE / "jobs/goodput.py", arm, json.dumps(plan)]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        for _ in range(2 * len(plan["faults"]) + 1):
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
            job = launch([[*torchrun, "--nproc-per-node=2", *script]], folder, {"SAFE_ACCELERATE_RESCUE": "1"})
            output = (outcome := job.finish(seconds=120)).output
            if not (steps := list(map(int, re.findall(r"finished step (\d+)", output)))) or None in outcome.codes:
                raise RuntimeError(f"{arm} took no step, or did not end\n{output}")
            if fault:
                lost[fault].append(max(finished + 1 - steps[0], 0))
            # The last one ended this attempt. ravex trains on after SIGTERM, and so meets the next fault too.
            fault, finished = [None, *re.findall(r"^fault (\w+)", output, re.MULTILINE)][-1], steps[-1]
            if finished >= plan["steps"]:
                return time.monotonic() - began, dict(lost)
    raise RuntimeError(f"{arm} did not finish")


def goodput():
    results, plan = {}, PLAN | {"faults": seeded_faults()}
    for arm in (each for each in NAMES if each != "ravex" or importlib.util.find_spec("ravex")):
        progress(f"goodput, {NAMES[arm]}")
        seconds, lost = run(arm, plan)
        progress(f"{seconds:.0f} s, steps lost: {lost}")
        upstream = results.get("goodput, upstream", {}).get("seconds", seconds)
        steps_lost = {fault: statistics.mean(lost[fault]) for fault in FAULTS if fault in lost}
        details = {"seconds": seconds, "steps_a_second": plan["steps"] / seconds, "steps_lost": steps_lost}
        results[f"goodput, {NAMES[arm]}"] = {"value": upstream / seconds, "unit": "x"} | details
    return results
