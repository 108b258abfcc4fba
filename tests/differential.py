"""Runs seeded random healthy jobs with and without the import, and compares exit codes, output and files."""

import argparse
import ast
import collections
import difflib
import json
import os
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Forker

JOB = Path(__file__).with_name("differential_job.py")
TABLES = {
    node.targets[0].id: [key.value for key in node.value.keys]
    for node in ast.parse(JOB.read_text()).body
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)
}
REACTIONS = ["note", "gather", "RuntimeError", "TimeoutError", "KeyboardInterrupt", "SystemExit"]
# After the first of several collectives, a handler that raises or gathers breaks the job upstream too.
REACTIONS_IN = dict.fromkeys(["barrier", "gather", "reduce"], REACTIONS) | {"prepare": ["note"], "train": ["note"]}
REPORTED = ("caught a peer's exit", "error")  # these exits get a report, which is left out of the comparison
UPSTREAM_RUNS = 3


def make_plan(seed):
    draw = random.Random(seed)
    ranks, steps = draw.choice([1, 2, 2, 2, 3]), []
    for name in draw.choices(TABLES["OPERATIONS"], k=draw.randint(3, 9)):
        event = draw.choice([*TABLES["EVENTS"], "thread", "thread", None, *["subgroup timeout"] * (ranks > 1)])
        steps.append([name, event, draw.randrange(ranks)])
        if ranks > 1 and name in REACTIONS_IN and draw.random() < 0.3:
            signal = draw.choice(["SIGUSR1", "SIGTERM", "SIGINT"])
            steps[-1] = [name, "signal", draw.randrange(ranks), signal, draw.choice(REACTIONS_IN[name])]
    habits = draw.sample(TABLES["HABITS"], draw.randint(0, 3))
    return {
        "seed": seed,
        "ranks": ranks,
        # torch prints a warning if a signal interrupts its wait for rank 0's store.
        "store": "launcher" if "timer" in habits else draw.choice(["launcher", "rank 0"]),
        "workers": draw.choice([0, 0, 1]),
        "habits": habits,
        "steps": steps,
        "exit": draw.choice(TABLES["EXITS"]),
    }


def observe(forker, plan, upstream):
    """All that a user could see of one run, as lines."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        job = forker.start(JOB, folder, plan["ranks"], {}, [json.dumps(plan)], upstream, plan["store"])
        outcome = job.finish()
        lines = [f"exit codes {outcome.codes}", f"{len(outcome.leftovers)} processes left", outcome.output]
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            name, text = str(path.relative_to(folder)), path.read_bytes().decode(errors="backslashreplace")
            if plan["exit"] in REPORTED:
                text = re.sub(r"(?sm)(^\n)?safe_accelerate[: ].*?(Full report: \S+|Dummy-\d+)\n", "", text)
            if plan["exit"] not in REPORTED or not name.startswith("safe_accelerate_reports"):
                lines += [f"{name}: {line}" for line in text.replace(scratch, "").split("\n")]
    return lines


def compare(forker, plan):
    """The result, and any difference. A run of ours is never repeated, so a rare difference counts."""
    ours, theirs = observe(forker, plan, upstream=False), None
    for run in range(UPSTREAM_RUNS):
        before, theirs = theirs, observe(forker, plan, upstream=True)
        if "None" in theirs[0] or sum("finished with" in line for line in theirs) < plan["ranks"]:
            return "upstream does not finish", "\n".join(theirs)
        if ours == theirs:
            return ("equal to a later run of upstream" if run else "equal"), diff(before or ours, ours)
    return "different", diff(theirs, ours)


def diff(theirs, ours):
    return "\n".join(difflib.unified_diff(theirs, ours, "upstream", "ours", lineterm="", n=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=6 * os.cpu_count())
    options = parser.parse_args()
    plans = [make_plan(seed) for seed in range(options.first_seed, options.first_seed + options.jobs)]
    forker, tally, began = Forker(), collections.Counter(), time.monotonic()
    with ThreadPoolExecutor(options.parallel) as pool:
        results = pool.map(lambda plan: compare(forker, plan), plans)
        for done, (plan, (result, details)) in enumerate(zip(plans, results, strict=True), 1):
            tally[result] += 1
            if details:
                print(f"\n== {result}\n{plan}\n{details}", flush=True)
            if done % 50 == 0 or done == len(plans):
                print(f"{done}/{len(plans)} after {time.monotonic() - began:.0f} s: {dict(tally)}", flush=True)
    forker.close()
    return int(tally["different"] > 0)


if __name__ == "__main__":
    sys.exit(main())
