"""Ranks sit in different collectives at once, each on its own group, and one pair uses send and recv."""

import safe_accelerate  # noqa: F401

import time

import torch
import torch.distributed as dist
from accelerate import Accelerator

EXPECT = {"ends": "ok", "ranks": 3, "quiet": True}

accelerator = Accelerator(cpu=True)
rank, value = accelerator.process_index, torch.ones(3)
pair = dist.new_group([0, 1])
if rank == 1:
    time.sleep(5)
if rank in (0, 1):
    dist.all_reduce(value, group=pair)
accelerator.wait_for_everyone()
if rank == 0:
    dist.send(value, 2)
elif rank == 2:
    dist.recv(value, 0)
accelerator.wait_for_everyone()
assert accelerator.gather(value).tolist() == [2.0] * 9
accelerator.end_training()
print("RANK DONE")
