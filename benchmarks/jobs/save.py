"""Saves 1 GB of state in one arm after another, in one job, and prints the seconds of each."""

import safe_accelerate

import json
import os
import random
import resource
import shutil
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator

rounds, is_over = int(sys.argv[1]), sys.argv[2] == "over"
accelerator = Accelerator(cpu=True)
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(20)))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
accelerator.backward(model(torch.ones(1, 2048)).sum())
optimizer.step()


def flush(folder):
    for path in (*folder.iterdir(), folder, folder.parent):
        os.fsync(descriptor := os.open(path, os.O_RDONLY))
        os.close(descriptor)


def seconds(arm):
    safe_accelerate.configure(disable=[] if arm == "ours" else ["checkpoints"])
    if accelerator.is_main_process and not is_over:
        shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    accelerator.wait_for_everyone()
    began = time.perf_counter()
    accelerator.save_state(folder)
    if arm in ("upstream", "control") and accelerator.is_main_process:
        flush(folder)
    accelerator.wait_for_everyone()
    return time.perf_counter() - began


folder, arms, draw = Path("out/latest"), ["ours", "upstream", "control", "unflushed"], random.Random(0)
seconds("upstream")
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
times = [{arm: seconds(arm) for arm in draw.sample(arms, len(arms))} for _ in range(rounds)]
added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024
accelerator.print("result", json.dumps([times, added, sum(each.stat().st_size for each in folder.iterdir())]))
accelerator.end_training()
