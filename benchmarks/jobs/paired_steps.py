"""Within one job, times steps with our patches switched on and off, and our rarer costs."""

import json
import math
import random
import statistics
import sys
import threading
import time
from unittest import mock

import torch
from torch.autograd import Variable
from torch.nn.parallel import distributed
from torch.optim import adam
from torch.optim import optimizer as optimizers
from workloads import accelerator, batches, model, step

import safe_accelerate
from safe_accelerate.checks.drift import replicas
from safe_accelerate.checks.drift.checksums import Checksums
from safe_accelerate.checks.nonfinite import check, history, scan
from safe_accelerate.rescue import progress
from safe_accelerate.runtime import state

ROUNDS = {8: 300, 16: 100}  # by the images' width
safe_accelerate.on_rescue(print)
HOOKS = [
    (each, dict(each)) for each in (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
]
SAVERS = state.current.savers
FINDERS = list(sys.meta_path)  # upstream's step searches for a module, so it must not pay for those that we bring
UPSTREAMS_FINDERS = [each for each in FINDERS if not each.__module__.startswith(("wrapt", "__editable__"))]
# Rescue's budget for RNG copies would also grow while the other arms run. It is added afterwards, at its real rate.
state.current[progress.Progress]._budget.free_at = math.inf


def switch(arm):
    is_on, with_rescue = arm in ("ours", "rescue"), arm == "rescue"
    for row, patch in safe_accelerate.api._installer._applied.items():
        patch.active = is_on or row.guard == arm
    sys.meta_path[:] = FINDERS if is_on else UPSTREAMS_FINDERS
    for table, hooks in HOOKS:
        table.update(hooks) if with_rescue else table.clear()
    state.current.is_rescue_on, state.current.savers = with_rescue, SAVERS if with_rescue else {}


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def counted(function, sign=1):
    def call(*args, **kwargs):
        global in_torch
        began = time.perf_counter()
        result = function(*args, **kwargs)
        in_torch += sign * (time.perf_counter() - began)
        return result

    return call


class Engine:
    """Autograd's, timed."""

    real = Variable._execution_engine
    run_backward = staticmethod(counted(real.run_backward))

    def __getattr__(self, name):
        return getattr(self.real, name)


# Nearly all of a step's noise is in these, and the only code of ours inside them is one hook.
in_torch, Variable._execution_engine, check._on_gradient = 0.0, Engine(), counted(check._on_gradient, sign=-1)
for owner, name in [(model, "forward"), (torch.nn.utils, "clip_grad_norm_"), (adam, "adam")]:
    setattr(owner, name, counted(getattr(owner, name)))


def timed_step(arm, guarded, plain):
    """Its seconds, and those outside torch's own work."""
    switch(arm)
    source = guarded if arm in ("ours", "rescue") else plain
    step(source)  # in a real job, the step before has run the same code
    with torch.autograd.set_detect_anomaly(arm == "detect_anomaly"):
        began, before = time.perf_counter(), in_torch
        step(source)
        return (seconds := time.perf_counter() - began), seconds - (in_torch - before)


def watchdogs_share(arm, source):
    """The CPU time of our threads, as a share of the time that training takes."""
    switch(arm)
    clocks = [time.pthread_getcpuclockid(each) for each in sys._current_frames().keys() - {threading.get_ident()}]
    before = sum(map(time.clock_gettime, clocks))
    seconds = timed(lambda: [step(source) for _ in range(200)])
    return (sum(map(time.clock_gettime, clocks)) - before) / seconds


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


arms, draw, rounds = ["plain", "again", "job.lomo", "ours", "rescue"], random.Random(0), {}
for pixels, count in ROUNDS.items():
    switch("ours")
    step(guarded := batches(pixels))
    switch("plain")
    step(plain := batches(pixels))
    orders = [draw.sample(arms, len(arms)) for _ in range(count + 10)]
    rounds[pixels] = [{arm: timed_step(arm, guarded, plain) for arm in order} for order in orders][10:]
switch("ours")
guarded = batches()
shares = [{arm: watchdogs_share(arm, guarded) for arm in ("ours", "rescue")} for _ in range(3)]
watchdog = {arm: statistics.mean(each[arm] for each in shares) for arm in shares[0]}
switch("plain")
plain = batches()
anomaly = [timed_step("detect_anomaly", None, plain)[0] / timed_step("plain", None, plain)[0] for _ in range(20)]
switch("ours")
weights = dict(enumerate(scan.trained_parameters(accelerator)))
rare = {
    "drift check": [timed(lambda: Checksums(weights)) / replicas.EVERY for _ in range(20)],
    "scan for NaN": [timed(lambda: scan.Scan(list(weights.values()), 0)) / history.SCAN_EVERY for _ in range(20)],
}
result = {"rounds": rounds, "watchdog": watchdog, "rare": rare, "anomaly": anomaly}
result |= {"rng_share": progress.RNG_COPY_SHARE, "model": [model_check() for _ in range(9)]}
accelerator.print(json.dumps(result), "DONE")
accelerator.end_training()
