"""Runs seeded random jobs, healthy and faulty, on real processes while every core is loaded."""

import argparse
import collections
import contextlib
import functools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Forker
from harness.failures import ALERT, alerts
from harness.gpus import GpuForker, nccl_backends, selecting
from sweeps import kill_points

JOB = Path(__file__).with_name("soak_job.py")
TIMEOUT = 8
OPERATIONS = ["barrier", "gather", "reduce", "train", "loader", "async", "pair", "send"]
FAULTS = {
    "extra": "collective_mismatch",
    "shape": "collective_mismatch",
    "exit": "rank_exited",
    "raise": "rank_exited",
    "kill": "rank_exited",
    "gpu memory": "rank_exited",
    "ecc": "rank_exited",
    "crash": "rank_exited",
    "abrupt exit": "rank_exited",
    "worker raises": "rank_exited",
    "worker killed": "rank_exited",
    "all raise": "rank_exited",
    "all killed": "rank_exited",
    "freeze": "rank_frozen",
    "idle": "rank_late",
}
WORTH_A_RETRY = {"kill", "ecc", "abrupt exit", "worker killed", "all killed", "freeze", "idle", "hung kernel"}
SORTS = ["healthy", "faulty", "save"]  # of the last, a fifth as many
GPU_FAULTS = {"hung kernel": "rank_late"}


def make_plan(seed, faulty, backend):
    on_gpus = backend != "gloo"
    draw = random.Random(f"{seed} {faulty}")
    ranks, operations = draw.choice([2, 2, 3, 3, 4]), draw.choices(OPERATIONS, k=draw.randint(3, 12))
    store = draw.choices(["launcher", "torchrun", "rank 0", "lost"], [4, 6, 8, 2])[0]
    events = [
        [draw.randrange(len(operations)), draw.randrange(ranks), event, round(draw.uniform(0.1, 3), 1)]
        for event in draw.choices(
            ["sleep", "gil", "pause", *["kernel", "sync"] * on_gpus], k=draw.randint(0, 2 + on_gpus)
        )
    ]
    if (
        not faulty
        and store != "lost"
        and draw.random() < 0.03 + 0.05 * on_gpus
        and (on_gpus or "send" not in operations)
    ):
        work = draw.choice(["work", "gpu work"]) if on_gpus else "work"
        events.append([draw.randrange(len(operations)), draw.randrange(ranks), work, TIMEOUT + 3])
    plan = {"backend": backend, "ranks": ranks, "store": store, "operations": operations, "events": events}
    if faulty:
        fault = draw.choice([*FAULTS, *list(GPU_FAULTS) * on_gpus])
        step, rank = draw.randrange(len(operations)), draw.randrange(ranks)
        operations[step] = "gather" if fault == "shape" else draw.choice(["barrier", "reduce", "train", "async"])
        events += [[step, each, fault, 0] for each in (range(ranks) if fault.startswith("all ") else [rank])]
        plan["fault"] = [fault, rank]
    if draw.random() < 0.08:  # enough steps for the watchdog to skip ticks, just before any fault
        events[:0] = [[step if faulty else 0, each, "steps", 3] for each in range(ranks)]
    return plan


def complaint(plan, outcome):
    """What is wrong with how the job ended, if anything."""
    if outcome.hung:
        return "surviving hang"
    if outcome.leftovers:
        return "leftover process"
    if "fault" not in plan:
        return (
            "false stop"
            if any(outcome.codes)
            else "not quiet"
            if "safe_accelerate" in outcome.output or alerts(outcome)
            else None
        )
    fault, rank = plan["fault"]
    if not any(outcome.codes):
        return "unnoticed"
    # With no store the ranks cannot compare notes, so the job must end, and blame nobody else.
    if plan["store"] == "lost" or (plan["store"] == "rank 0" and (fault, rank) == ("freeze", 0)):
        is_wrong = any(report["suspects"] not in ([], [rank]) for report in outcome.reports)
        return "wrong suspect" if is_wrong and not fault.startswith("all ") else None
    if len(outcome.reports) != 1:
        return f"{len(outcome.reports)} reports"
    if len(alerts(outcome)) != 1:
        return f"{len(alerts(outcome))} alerts"
    if (callbacks := outcome.output.count("called once")) != (fault != "all killed"):
        # A rank that lags may outlive the others' kill.
        return None if fault == "all killed" and callbacks == 1 else f"{callbacks} callbacks"
    if outcome.report["retryable"] != (fault in WORTH_A_RETRY):
        return "wrong retry"
    if fault.startswith("all "):
        return None
    kind = (FAULTS | GPU_FAULTS)[fault]
    tie = plan["ranks"] == 2 and kind == "collective_mismatch"
    # A verdict does not wait for a delayed rank, so those that have come may be tied.
    may_tie = kind == "collective_mismatch" and len(plan["events"]) > 1
    if outcome.report["suspects"] not in ([[]] if tie else [[rank], []] if may_tie else [[rank]]):
        return "wrong suspect"
    return "wrong kind" if outcome.report["kind"] != kind else None


def run_plan(forker, plan):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        store = "launcher" if plan["store"] == "lost" else plan["store"]
        env = {"SAFE_ACCELERATE_TIMEOUT": TIMEOUT} | ALERT
        if plan["backend"] != "gloo":
            env |= selecting(plan["backend"]) | {"SAFE_ACCELERATE_TRANSPORT": "native"}
        job = forker.start(JOB, folder, plan["ranks"], env, [json.dumps(plan)], store=store)
        try:
            if plan["store"] == "lost":
                with contextlib.suppress(AssertionError):  # it has ended already
                    job.wait_for("running", plan["ranks"])
                job.store = None
            fault, rank = plan.get("fault", (None, None))
            out_of_reach = fault == "freeze" or (fault in ("idle", "hung kernel") and plan["store"] == "lost")
            outcome = job.finish(ignoring=[rank] if out_of_reach else [])
        except AssertionError as error:
            return "internal error", str(error)
        finally:
            job.kill()
        without_cpp_frames = re.sub(r"(?m)^frame #.*\n", "", outcome.output)
        return complaint(plan, outcome), f"{outcome.codes}\n{without_cpp_frames}"


@functools.cache
def sweep_of(forker, style, backend, ranks):
    return kill_points.Sweep(forker, style, backend=backend, ranks=ranks)


def kill_in_a_save(forker, seed, backend):
    """A random rank dies at a random file event, while others may be late. The restart must give the same bits."""
    draw = random.Random(f"{seed} save")
    style, ranks = draw.choice(["numbered", "latest"]), draw.choice([2, 2, 3, 4])
    try:
        sweep = sweep_of(forker, style, backend, ranks)
        plan = {
            "store": draw.choice(["launcher", "torchrun", "rank 0"]),
            "delays": {draw.randrange(ranks): draw.random()},
        }
        result, output = sweep.kill_at(point := draw.choice(sweep.points), **plan)
    except AssertionError as error:
        return "internal error", str(error)
    return None if result in ("ok", "not reached") else result, f"{style} {ranks} {point} {plan}\n{output}"


def run_case(forker, seed, sort, backend):
    if sort == "save":
        return kill_in_a_save(forker, seed, backend)
    problem, output = run_plan(forker, plan := make_plan(seed, sort == "faulty", backend))
    return problem, f"{plan}\n{output}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="of each sort, on each backend")
    parser.add_argument("--sorts", nargs="+", choices=SORTS, default=SORTS)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=6 * os.cpu_count())
    parser.add_argument("--nccl", nargs="*", choices=nccl_backends(), help="in place of gloo; by default, each in turn")
    options = parser.parse_args()
    backends = ["gloo"] if options.nccl is None else options.nccl or nccl_backends()
    cases = [
        (seed, sort, backend)
        for backend in backends
        for seed in range(options.first_seed, options.first_seed + options.jobs)
        for sort in options.sorts
        if sort != "save" or seed % 5 == 0
    ]
    # The jobs themselves keep the cores busy; these take up whatever they leave.
    burners = [
        subprocess.Popen(["nice", "-n19", sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())
    ]
    forker = (Forker if options.nccl is None else GpuForker)(["safe_accelerate"])
    tally, began = collections.Counter(), time.monotonic()
    try:
        with ThreadPoolExecutor(options.parallel) as pool:
            results = pool.map(lambda case: run_case(forker, *case), cases)
            for done, (case, (problem, output)) in enumerate(zip(cases, results, strict=True), 1):
                tally[problem or "ok"] += 1
                if problem:
                    print(f"\n== seed {case[0]}: {problem}\n{output}", flush=True)
                if done % 50 == 0 or done == len(cases):
                    print(f"{done}/{len(cases)} after {time.monotonic() - began:.0f} s: {dict(tally)}", flush=True)
    finally:
        for burner in burners:
            burner.kill()
    return int(tally["ok"] != len(cases))


if __name__ == "__main__":
    sys.exit(main())
