"""One Trainer job under seeded faults, as a share of its uninterrupted run, for each way to keep it going."""

import importlib.util
import json
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import HERE, launch, progress, with_interval

PLAN = {"steps": 120, "save_steps": 40, "step_seconds": 0.15, "timeout": 10}
FAULTS = ("preemption", "kill", "hang")
LONGEST_RUN = 150  # seconds
RANKS, RESTARTS = ["--nproc-per-node=2"], ["--max-restarts=5"]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
# By arm: its name, and the package that it needs.
ARMS = {
    "upstream": ("torchrun --max-restarts", "torch"),
    "jit": ("enable_jit_checkpoint", "transformers"),
    "ravex": ("ravex", "ravex"),
    "nvrx": ("ft_launcher", "nvidia_resiliency_ext"),
    "ours": ("safe-accelerate supervise", "safe_accelerate"),
}


def launcher(arm):
    python, torchrun = [sys.executable, "-m"], ["torch.distributed.run", *LOOPBACK, *RANKS]
    if arm == "ours":
        return [*python, "safe_accelerate", "supervise", "--", *python, *torchrun]
    if arm == "nvrx":
        options = ["--standalone", "--local-addr=127.0.0.1", "--ft-enable-nic-monitor=False", "--monitor-interval=0.1"]
        return [*python, "nvidia_resiliency_ext.fault_tolerance.launcher", *options, *RANKS, *RESTARTS]
    # With its default store, torchrun's restarted ranks read the last attempt's addresses and often fail to connect.
    return ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", *python, *torchrun, *RESTARTS]


def seeded_faults(seed):
    """One of each kind, on either rank, at any moment of any step of its third of the job."""
    draw, third = random.Random(seed), PLAN["steps"] // 3
    kinds = enumerate(draw.sample(FAULTS, 3))
    return [[third * at + draw.randrange(3, third - 3), draw.random(), kind, draw.randrange(2)] for at, kind in kinds]


def attempt(arm, plan, folder, seconds=LONGEST_RUN):
    """Runs the arm's command once. Returns each step that it has finished, and when."""
    job = launch([[*launcher(arm), HERE / "jobs/goodput.py", arm, json.dumps(plan)]], folder)
    (folder / "command.pid").write_text(str(job.pids[0]))
    found = re.findall(r"finished step (\d+) at ([\d.]+)", job.finish(seconds).output)
    return [(int(step), float(at)) for step, at in found]


def run(arm, plan):
    """Runs the command again whenever it ends early, as a scheduler would. Returns the start, and the steps."""
    steps, began = [], time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        while (left := began + LONGEST_RUN - time.monotonic()) > 0 and not (steps and steps[-1][0] >= plan["steps"]):
            steps += attempt(arm, plan, folder, left)
            if not steps:
                raise RuntimeError(
                    f"{arm} took no step\n" + "".join(it.read_text() for it in Path(scratch).glob("*.log"))
                )
        killed_at = [float(each.read_text()) for each in folder.glob("fault-kill")]
    return began, steps, killed_at


def measure(arm, plan):
    """Returns the steps a second, those taken twice, and the time from the kill to a new step over the start's."""
    began, steps, killed_at = run(arm, plan)
    furthest = max(step for step, _ in steps)
    seconds = steps[-1][1] - began if furthest >= plan["steps"] else LONGEST_RUN
    restart = None
    for moment in killed_at:
        before = max(step for step, at in steps if at <= moment)
        if back_at := next((at for step, at in steps if step > before and at > moment + 1), None):
            restart = (back_at - moment) / (steps[0][1] - began)
    return furthest / seconds, len(steps) - len({step for step, _ in steps}), restart


def goodput(runs=5, arms=tuple(ARMS)):
    measured = {arm: [] for arm in arms if importlib.util.find_spec(ARMS[arm][1])}
    for seed in range(runs):
        uninterrupted = measure("upstream", PLAN | {"faults": []})[0]
        for arm in random.Random(seed).sample(list(measured), len(measured)):
            speed, repeated, restart = measure(arm, PLAN | {"faults": seeded_faults(seed)})
            measured[arm].append((speed / uninterrupted, repeated, restart))
            progress(f"run {seed}, {ARMS[arm][0]}: {measured[arm][-1]}")
    results = {}
    for arm, found in measured.items():
        shares, repeated, restarts = zip(*found, strict=True)
        details = {"low": min(shares), "high": max(shares), "steps_taken_twice": statistics.median(repeated)}
        details |= {"kill_to_new_step_over_start": statistics.median([it for it in restarts if it] or [0])}
        results[ARMS[arm][0]] = {"value": statistics.median(shares), "unit": "of an uninterrupted run"} | details
    return results


def seconds_per_step(arm, steps):
    """The mean after the first step, so it holds the checks of the early steps and the watchdog's work."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        ended = attempt(arm, PLAN | {"steps": steps, "save_steps": steps, "faults": []}, folder)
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
