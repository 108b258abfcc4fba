"""Only the main rank starts a prepared, shuffled loader, which broadcasts its RNG state."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["collective_mismatch"], "suspects": [0]}

accelerator = Accelerator(cpu=True)
validation = accelerator.prepare(torch.utils.data.DataLoader(range(12), shuffle=True))
for step in range(20):
    if step == 15 and accelerator.is_main_process:
        print("FAULT NOW")
        next(iter(validation))  # culprit
    accelerator.wait_for_everyone()  # culprit
