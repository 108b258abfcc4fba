"""Within one job, times each of our costs against the step that it is added to."""

import json
import random
import time
from unittest import mock

import torch
from torch.nn.parallel import distributed
from workloads import accelerator, optimizer, step

from safe_accelerate.checks.drift import replicas as drift
from safe_accelerate.patching.call import AppliedPatch, stand_in
from safe_accelerate.runtime import accelerate_guards, state, watchdog_thread

TICKS = 10


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def step_and_ticks():
    for _ in range(TICKS):
        watchdog_thread.current().submit(watchdog_thread.current()._tick)
    step()


def step_and_drift_check():
    state.current[accelerate_guards._Steps][optimizer] = drift.EVERY - 1
    step()


def guards_of_one_step():
    """The two guards that a step passes through, round calls that do nothing."""
    guarded = [
        stand_in(AppliedPatch(lambda self: None, guard))
        for guard in (accelerate_guards.backward, accelerate_guards.step)
    ]
    state.current[accelerate_guards._Steps][optimizer] = drift.EVERY
    return timed(lambda: [each(optimizer) for _ in range(400) for each in guarded]) / 400


def model_check():
    """With 1,000 tensors, up to where DDP's own check begins."""
    marks = []
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(500)))
    build = distributed.DistributedDataParallel._build_params_for_reducer

    def build_then_mark(self):
        built = build(self)
        accelerator.wait_for_everyone()
        marks.append(time.perf_counter())
        return built

    with (
        mock.patch.object(distributed.DistributedDataParallel, "_build_params_for_reducer", build_then_mark),
        mock.patch("torch.distributed._verify_params_across_processes", lambda *_: marks.append(time.perf_counter())),
    ):
        distributed.DistributedDataParallel(model)
    return marks[1] - marks[0]


arms = {"plain": step, "again": step, "ticks": step_and_ticks, "drift": step_and_drift_check}
draw = random.Random(0)
rounds = [{name: timed(arms[name]) for name in draw.sample(list(arms), len(arms))} for _ in range(160)]
result = {"rounds": rounds[10:], "ticks": TICKS, "tick": watchdog_thread.TICK_SECONDS, "every": drift.EVERY}
result |= {"guards": guards_of_one_step(), "model": [model_check() for _ in range(9)]}
accelerator.print(json.dumps(result), "DONE")
accelerator.end_training()
