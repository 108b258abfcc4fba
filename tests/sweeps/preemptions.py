"""Interrupts a Trainer job at seeded moments and restarts it; then has torchrun restart a job 30 times."""

import argparse
import collections
import os
import random
import re
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from harness import Forker, free_port, launch
from harness.gpus import SLEEPING, GpuForker, nccl_backends, selecting
from harness.rescues import Rescued, checksums

FAULTS = {"SIGTERM": signal.SIGTERM, "kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
PAUSE = 0.03
RESTARTED = """
import safe_accelerate, os, random, time, torch
from accelerate import Accelerator
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
time.sleep(rank == attempt % 2)  # the other rank looks for its address before it is written
a = Accelerator(cpu=True)
print(f"attempt {attempt} has", int(a.gather(torch.ones(1)).sum()), "ranks", flush=True)
a.wait_for_everyone()
os._exit(attempt < int(os.environ["RESTARTS"]))
"""


def interrupt(forker, backend, fault, seed):
    """What came of it, and the output. The signal goes to one rank or to all, with their workers."""
    draw, on_gpus = random.Random(f"{fault} {seed}"), backend != "gloo"
    env = selecting(backend) | SLEEPING | {"SAFE_ACCELERATE_TRANSPORT": "native"} if on_gpus else {}
    env |= {"SAFE_ACCELERATE_TIMEOUT": 6} if fault == "freeze" else {}
    given = {"accumulation": draw.choice([1, 2, 3]), "workers": draw.choice([0, 1]), "gpu": on_gpus, "steps": 40}
    with tempfile.TemporaryDirectory() as scratch:
        job = Rescued(forker, Path(scratch), env=env, trainer=True, pause=PAUSE, **given)
        (running := job.start()).wait_for("finished step", draw.randrange(1, 22), seconds=120)
        time.sleep(draw.uniform(0, 4 * PAUSE))
        victims = draw.choice([[0], [1], [0, 1]][: 3 if fault == "SIGTERM" else 2])
        for rank in victims:
            os.killpg(running.pids[rank], FAULTS[fault])
        outcome = running.finish(ignoring=victims if fault == "freeze" else ())
        finished = int(re.findall(r"finished step (\d+)", outcome.output)[-1])
        rescue = outcome.reports[0].get("rescue", {}) if len(outcome.reports) == 1 else {}
        if outcome.hung or outcome.leftovers or not rescue.get("saved") or rescue["step"] != job.checkpoints[-1]:
            return "not rescued", outcome.output
        if fault == "SIGTERM" and (outcome.codes != [75, 75] or outcome.report["kind"] != "preempted"):
            return "not preempted", outcome.output
        if finished - rescue["step"] > (fault != "SIGTERM"):
            return "steps lost", outcome.output
        is_same = checksums(resumed := job.resume()) == job.uninterrupted()
        if not is_same and (rescue["exact"] or fault == "SIGTERM"):
            return "other bits", outcome.output + resumed.output
        return "ok, same bits" if is_same else "ok, said to be inexact", ""


def restarts(count, folder, env=None):
    """How many of them came up. The first that does not ends the count."""
    (script := Path(folder, "train.py")).write_text(RESTARTED)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}", "--nproc-per-node=2"]
    job = launch([[*torchrun, f"--max-restarts={count}", script]], folder, {"RESTARTS": str(count)} | (env or {}))
    output = job.finish(seconds=60 + 20 * count).output
    return sum(output.count(f"attempt {attempt} has") == 2 for attempt in range(1, count + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=100, help="for SIGTERM; kills and freezes get a quarter each")
    parser.add_argument("--restarts", type=int, default=30)
    parser.add_argument("--backend", default="gloo", choices=["gloo", *nccl_backends()])
    options = parser.parse_args()
    forker = (Forker if options.backend == "gloo" else GpuForker)(["safe_accelerate", "transformers.trainer"])
    has_failed = False
    for fault in FAULTS:
        seeds, tally = range(options.moments // (1 if fault == "SIGTERM" else 4)), collections.Counter()
        with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
            for seed, (result, output) in enumerate(
                pool.map(partial(interrupt, forker, options.backend, fault), seeds)
            ):
                tally[result] += 1
                if not result.startswith("ok"):
                    has_failed = True
                    print(f"== {fault}, seed {seed}: {result}\n{output}", flush=True)
        print(f"{fault}: {dict(tally)}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        print(f"restarts: {(worked := restarts(options.restarts, folder))} of {options.restarts}")
    return int(has_failed or worked < options.restarts)


if __name__ == "__main__":
    sys.exit(main())
