"""Within one job, times steps with our patches switched on and off, and our rarer costs."""

import json
import random
import time
from unittest import mock

import torch
from torch.nn.parallel import distributed
from torch.optim import optimizer as optimizers
from workloads import accelerator, batches, step

import safe_accelerate
from safe_accelerate.checks.drift import replicas
from safe_accelerate.checks.drift.checksums import Checksums
from safe_accelerate.checks.nonfinite import history, scan
from safe_accelerate.runtime import state, watchdog_thread

TICKS, ROUNDS = 10, 800
safe_accelerate.on_rescue(print)
HOOKS = [
    (each, dict(each)) for each in (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
]
SAVERS = state.current.savers


def switch(is_on, with_rescue=False):
    for patch in safe_accelerate.api._installer._applied.values():
        patch.active = is_on
    for table, hooks in HOOKS:
        table.update(hooks) if with_rescue else table.clear()
    state.current.is_rescue_on, state.current.savers = with_rescue, SAVERS if with_rescue else {}


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def timed_step(arm):
    switch(arm in ("ours", "rescue"), arm == "rescue")
    source = guarded if arm in ("ours", "rescue") else plain
    with torch.autograd.set_detect_anomaly(arm == "detect_anomaly"):
        began = time.perf_counter()
        for _ in range(TICKS * (arm == "ticks")):
            watchdog_thread.current().submit(watchdog_thread.current()._tick)
        step(source)
        return time.perf_counter() - began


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


guarded = batches()
step(guarded)
switch(False)
step(plain := batches())
arms, draw = ["plain", "again", "ticks", "ours", "rescue"], random.Random(0)
rounds = [{arm: timed_step(arm) for arm in draw.sample(arms, len(arms))} for _ in range(ROUNDS + 10)][10:]
anomaly = [timed_step("detect_anomaly") / timed_step("plain") for _ in range(20)]
switch(True)
weights = dict(enumerate(scan.trained_parameters(accelerator)))
rare = {
    "drift check": [timed(lambda: Checksums(weights)) / replicas.EVERY for _ in range(20)],
    "scan for NaN": [timed(lambda: scan.Scan(list(weights.values()), 0)) / history.SCAN_EVERY for _ in range(20)],
}
result = {"rounds": rounds, "ticks": TICKS, "tick": watchdog_thread.TICK_SECONDS, "rare": rare, "anomaly": anomaly}
accelerator.print(json.dumps(result | {"model": [model_check() for _ in range(9)]}), "DONE")
accelerator.end_training()
