"""Saves in one arm after another, in one job, and prints the seconds of each. Upstream's arms run uninstalled."""

import safe_accelerate

import json
import logging
import os
import random
import resource
import shutil
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

rounds, what, where = int(sys.argv[1]), *sys.argv[2:]
limit = {"one": 1, "two": 2}.get(where)
logging.getLogger("accelerate").setLevel(logging.ERROR)
accelerator = Accelerator(cpu=True, project_config=ProjectConfiguration("out", None, bool(limit), limit))
width, depth = (2048, 20) if what == "large" else (64, 1)
model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(depth)))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
accelerator.backward(model(torch.ones(1, width)).sum())
optimizer.step()


def write_small_files(_models, _weights, folder):
    if accelerator.is_main_process:
        shutil.rmtree(replay := Path(folder, "replay"), ignore_errors=True)
        replay.mkdir()
        for number in range(5000):
            (replay / f"{number}.bin").write_bytes(bytes(100))


def save():
    if what != "calls":
        return accelerator.save_state("out/latest")
    os.makedirs("out", exist_ok=True)
    for number in range(5000):
        accelerator.save(torch.zeros(256), f"out/{number}.pt")
    return None


def seconds(arm):
    safe_accelerate.install() if arm == "ours" else safe_accelerate.uninstall()
    if accelerator.is_main_process and where == "new":
        shutil.rmtree("out", ignore_errors=True)
    os.sync()  # Between two real saves the disk has time to catch up.
    time.sleep(0.5)
    accelerator.wait_for_everyone()
    began = time.perf_counter()
    save()
    accelerator.wait_for_everyone()
    return time.perf_counter() - began


if what == "small":
    accelerator.register_save_state_pre_hook(write_small_files)
arms, draw = ["ours", "upstream", "control"], random.Random(0)
seconds("upstream"), seconds("upstream")
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
times = [{arm: seconds(arm) for arm in draw.sample(arms, len(arms))} for _ in range(rounds)]
added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024
accelerator.print("result", json.dumps([times, added]))
accelerator.end_training()
