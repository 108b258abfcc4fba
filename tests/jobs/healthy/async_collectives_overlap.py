"""Each rank has a collective in flight that the other has not begun. It looks like a ring, but nobody is blocked."""

import safe_accelerate  # noqa: F401

import time

import torch
import torch.distributed as dist
from accelerate import Accelerator

EXPECT = {"ends": "ok", "quiet": True}

accelerator = Accelerator(cpu=True)
groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
first, second = groups if accelerator.is_main_process else groups[::-1]
pending = dist.all_reduce(torch.ones(2), group=first, async_op=True)
time.sleep(5)
dist.all_reduce(torch.ones(2), group=second)
pending.wait()
accelerator.end_training()
print("RANK DONE")
