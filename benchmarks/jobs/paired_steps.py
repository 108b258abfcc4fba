"""Within one job, times each of our costs against the step that it is added to."""

import json
import random
import time

import torch
from workloads import accelerator, images, model, optimizer, step, times

from safe_accelerate.guards import drift
from safe_accelerate.watch import rank, watchdog


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def unguarded_step():
    accelerator.backward.__wrapped__(accelerator, model(images, times).sample.square().mean())
    optimizer.step.__wrapped__(optimizer)
    optimizer.zero_grad()


def step_and_tick():
    rank.watchdog().submit(rank.watchdog()._tick)
    step()


def step_and_drift_check():
    drift._steps[optimizer] = drift.EVERY - 1
    step()


def prepare_seconds():
    """With 1,000 tensors, up to the moment at which DDP's own check would begin."""
    from torch.nn.parallel import distributed

    guarded, marks = distributed._verify_param_shape_across_processes, []
    hook = next(cell.cell_contents for cell in guarded.__closure__ if hasattr(cell.cell_contents, "wrapper"))
    original, wrapper = hook.original, hook.wrapper
    hook.wrapper = lambda call: (accelerator.wait_for_everyone(), marks.append(time.perf_counter()), wrapper(call))
    hook.original = lambda *arguments: (marks.append(time.perf_counter()), original(*arguments))
    distributed.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(500))))
    hook.original, hook.wrapper = original, wrapper
    return marks[1] - marks[0]


arms = {
    "plain": unguarded_step,
    "again": unguarded_step,
    "tick": step_and_tick,
    "drift": step_and_drift_check,
    "guarded": step,
}
draw, rounds = random.Random(0), []
for _ in range(250):
    rounds.append({name: timed(arms[name]) for name in draw.sample(list(arms), len(arms))})
result = {
    "rounds": rounds[10:],
    "tick": watchdog.TICK,
    "every": drift.EVERY,
    "model": [prepare_seconds() for _ in range(9)],
}
if accelerator.is_main_process:
    print(json.dumps(result))
accelerator.end_training()
