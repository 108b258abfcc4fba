"""Runs seeded random healthy jobs with and without the import, and compares exit codes, output, files and owners."""

import argparse
import ast
import collections
import contextlib
import difflib
import hashlib
import json
import os
import random
import re
import stat
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Forker

JOB, SAVES_JOB = (Path(__file__).with_name(f"differential_{name}.py") for name in ("job", "saves_job"))


def tables_in(script):
    """The keys of each dictionary at its top."""
    return {
        node.targets[0].id: [key.value for key in node.value.keys]
        for node in ast.parse(script.read_text()).body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)
    }


TABLES, SAVING_HABITS = tables_in(JOB), tables_in(SAVES_JOB)["HABITS"]
STYLES = ["numbered", "latest", "latest", "rotates first", "rotates afterwards", "model", "Trainer"]
MOUNTS = {
    "tmpfs": "mount -t tmpfs tmpfs mounted",
    "overlay": "mkdir low up work && mount -t overlay -o lowerdir=low,upperdir=up,workdir=work overlay mounted",
    "bindfs": "mkdir source && bindfs source mounted",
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


def make_saving_plan(seed):
    draw = random.Random(f"{seed} saves")
    style, limit, ranks = draw.choice(STYLES), draw.choice([None, 1, 1, 2]), draw.choice([1, 2, 2, 3])
    habits = draw.sample(SAVING_HABITS, draw.randint(1, 5))
    if (style, limit) == ("numbered", 1):  # Upstream has deleted the only checkpoint by then, and we have kept it.
        habits = [each for each in habits if each != "list the parent"]
    main_only = style != "numbered" and draw.random() < 0.3
    plan = {"seed": seed, "ranks": ranks, "store": draw.choice(["launcher", "rank 0"]), "exit": "return"}
    return plan | {"style": style, "limit": limit, "habits": habits, "main only": main_only}


def describe(path):
    """Its kind, owner and mode, and what it holds."""
    about = path.lstat()
    head = f"{stat.filemode(about.st_mode)} {about.st_uid}:{about.st_gid}"
    if path.is_symlink() or path.is_dir():
        return f"{head} {os.readlink(path) if path.is_symlink() else ''}"
    if path.name.startswith(("random_states", "rng_state", "training_args")):  # Their pickles hold addresses or times.
        return head
    data = path.read_bytes()
    text = hashlib.sha256(data).hexdigest() if b"\0" in data else data.decode(errors="backslashreplace")
    return f"{head}\n{text}"


def observe(forker, plan, upstream):
    """All that a user could see of one run, as lines."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        job = forker.start(
            SAVES_JOB if "style" in plan else JOB,
            folder,
            plan["ranks"],
            {},
            [json.dumps(plan)],
            upstream,
            plan["store"],
        )
        outcome = job.finish()
        lines = [f"exit codes {outcome.codes}", f"{len(outcome.leftovers)} processes left", outcome.output]
        for path in sorted(folder.rglob("*")):
            name, text = str(path.relative_to(folder)), describe(path)
            text = re.sub(r"<TemporaryDirectory '.*'>", "<TemporaryDirectory>", text)  # torch 2.5 leaves one behind.
            if plan["exit"] in REPORTED:
                text = re.sub(r"(?m)^safe_accelerate: .* interrupted at step .*\n", "", text)  # the form after SIGINT
                text = re.sub(r"(?sm)(^\n)?safe_accelerate[: ].*?(Full report: \S+|Dummy-\d+)\n", "", text)
            if plan["exit"] not in REPORTED or not name.startswith("safe_accelerate_reports"):
                lines += [f"{name}: {line}" for line in text.replace(scratch, "").split("\n")]
        lines += [f"beside the job: {name}" for name in os.listdir(scratch) if "safe_accelerate" in name]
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


@contextlib.contextmanager
def jobs_on(file_system):
    """Mounts one of that kind, which needs root, and has the jobs run there."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(f"mkdir mounted && {MOUNTS[file_system]}", shell=True, cwd=scratch, check=True)
        try:
            tempfile.tempdir = f"{scratch}/mounted"
            yield
        finally:
            tempfile.tempdir = None
            subprocess.run(["umount", "--lazy", f"{scratch}/mounted"], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=6 * os.cpu_count())
    parser.add_argument("--saves", action="store_true", help="run jobs that save, with hooks and overrides")
    parser.add_argument("--file-system", choices=MOUNTS, help="mount one of this kind for the jobs' folders")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.jobs)
    plans = list(map(make_saving_plan if options.saves else make_plan, seeds))
    forker, tally, began = (
        Forker(["transformers.trainer", "safe_accelerate"] * options.saves),
        collections.Counter(),
        time.monotonic(),
    )
    mount = jobs_on(options.file_system) if options.file_system else contextlib.nullcontext()
    with mount, ThreadPoolExecutor(options.parallel) as pool:
        results = pool.map(lambda plan: compare(forker, plan), plans)
        for done, (plan, (result, details)) in enumerate(zip(plans, results, strict=True), 1):
            tally[result] += 1
            if details:
                print(f"\n== {result}\n{plan}\n{details}", flush=True)
            if done % 50 == 0 or done == len(plans):
                print(f"{done}/{len(plans)} after {time.monotonic() - began:.0f} s: {dict(tally)}", flush=True)
    return int(tally["different"] > 0)


if __name__ == "__main__":
    sys.exit(main())
