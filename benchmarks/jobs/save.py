"""Takes a step and saves each time that its pipes are written to, and prints the seconds of the save."""

import safe_accelerate  # noqa: F401

import logging
import os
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


def seconds():
    Path(f"../turn{accelerator.process_index}").read_bytes()
    if accelerator.is_main_process and where == "new":
        shutil.rmtree("out", ignore_errors=True)
    accelerator.wait_for_everyone()
    accelerator.backward(model(torch.ones(1, width)).sum())
    optimizer.step()
    os.sync()  # Between two real saves the disk has time to catch up.
    if accelerator.is_main_process and what == "large":
        torch.ones(2**29)  # A virtual machine hands free pages back to its host, and their next use is slow.
    accelerator.wait_for_everyone()
    began = time.perf_counter()
    save()
    accelerator.wait_for_everyone()
    took = time.perf_counter() - began
    os.sync()
    return took


if what == "small":
    accelerator.register_save_state_pre_hook(write_small_files)
for _ in range(rounds):
    accelerator.print("seconds", seconds())
accelerator.end_training()
