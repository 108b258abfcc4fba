"""Commits the provable fault named by the first argument."""

import safe_accelerate  # noqa: F401

import os
import sys
import time

import torch
import torch.distributed as dist
from accelerate import Accelerator

if "TORCH_DISTRIBUTED_DEBUG" in os.environ:
    dist.set_debug_level_from_env()
    dist.Logger.set_construction_data_and_log = lambda *_: None  # it segfaults under DETAIL on a CPU build

accelerator = Accelerator(cpu=True)
odd, barrier = accelerator.process_index == 1, accelerator.wait_for_everyone
model = accelerator.prepare(torch.nn.Linear(4, 4))
groups = [dist.new_group(), dist.new_group()]
for _ in range(2100):  # so that the flight recorder is full
    barrier()
FAULTS = {
    "one batch more": lambda: accelerator.backward(model(torch.ones(4)).sum()) if odd else barrier(),
    "unlike shapes": lambda: accelerator.gather(torch.ones(2 + odd)),
    "ring of waits": lambda: dist.barrier(group=groups[odd]),
    "rank returns early": lambda: sys.exit() if odd else barrier(),
    "rank is killed": lambda: os.kill(os.getpid(), 9) if odd else barrier(),
    "unlike models": lambda: accelerator.prepare(torch.nn.Linear(4, 4 + odd)),
}
print("FAULT NOW", time.time())
FAULTS[sys.argv[1]]()
