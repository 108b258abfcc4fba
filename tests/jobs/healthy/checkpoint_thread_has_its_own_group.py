"""Rank 0's background thread waits on one group while rank 1's main thread waits on another. Both finish."""

import safe_accelerate  # noqa: F401

import threading
import time

import torch
import torch.distributed as dist
from accelerate import Accelerator

EXPECT = {"ends": "ok", "quiet": True}

accelerator = Accelerator(cpu=True)
checkpoints = dist.new_group(backend="gloo")


def save_in_background():
    time.sleep(0 if accelerator.is_main_process else 5)
    dist.barrier(group=checkpoints)


saver = threading.Thread(target=save_in_background)
saver.start()
time.sleep(5 if accelerator.is_main_process else 0)
dist.all_reduce(torch.ones(2))
saver.join()
accelerator.end_training()
print("RANK DONE")
