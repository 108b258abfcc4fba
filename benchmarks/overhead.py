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
    "training step": (3, None),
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


# By name: the model's depth, the number of steps, the number of ranks and the ratio to reach.
STEPS = {
    "1 ms step on one rank": (8, 3000, 1, 1.08),
    "20 ms step on one rank": (200, 400, 1, 1.01),
    "20 ms step on two ranks": (160, 400, 2, 1.01),
}


def _paired_step(forker, arm, depth, steps, ranks):
    """The step's time as a ratio to that of the same step on plain torch, by the median and by the mean."""
    with started(forker, "paired_steps.py", "ours" if arm == "rescue" else arm, arm, depth, steps, ranks=ranks) as job:
        job.wait_for("DONE", seconds=300)
        return json.loads(re.search(r"(.*) DONE", job.output)[1])


def paired_steps(forker, rounds=5):
    """Separate jobs differ by more than 1% by chance, so each job measures its steps against plain ones beside them."""
    results, draw, arms = {}, random.Random(0), ["upstream", "control", "ours", "rescue"]
    for name, (*size, target) in STEPS.items():
        progress(name)
        runs = [{arm: _paired_step(forker, arm, *size) for arm in draw.sample(arms, len(arms))} for _ in range(rounds)]
        seconds = statistics.median(each["upstream"]["seconds"] for each in runs)
        for how in ("median", "mean"):
            ratios = {arm: with_interval([each[arm][how] / each["upstream"][how] for each in runs]) for arm in arms}
            common = {"control": ratios["control"], "upstream_seconds": seconds, "unit": "x"}
            results[f"{name}, {how}"] = ratios["ours"] | common | {"target": target if how == "median" else None}
            results[f"{name} with rescue, {how}"] = ratios["rescue"] | common
        for arm, label in (("ours", name), ("rescue", f"{name} with rescue")):
            shares = [100 * each[arm]["threads"] for each in runs]
            results[f"{label}, our threads"] = with_interval(shares) | {"unit": "% of a core"}
    return results


# The import and a first step. A step before it has made torch and accelerate load all that they need.
IMPORT = """
import sys, time, accelerate, torch
def first_step():
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 2)
    loader = torch.utils.data.DataLoader(torch.ones(2, 2))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    accelerator.backward(model(next(iter(loader))).sum())
    optimizer.step()
first_step()
began = time.perf_counter()
if sys.argv[1] == "ours":
    import safe_accelerate
accelerate.state.AcceleratorState._reset_state(True)
first_step()
print(time.perf_counter() - began)
"""


def import_time(repeats):
    """With the package's bytecode compiled, as pip leaves it."""
    progress("import")
    subprocess.run([sys.executable, "-m", "compileall", "-q", HERE.parent / "safe_accelerate"], check=True)

    def seconds(arm):
        return float(subprocess.check_output([sys.executable, "-c", IMPORT, arm]))

    added = [1000 * (seconds("ours") - seconds("upstream")) for _ in range(repeats)]
    return {"the import and its first use": with_interval(added) | {"unit": "ms"}}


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
