"""Only the main rank validates, through the DDP wrapper, which broadcasts buffers."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["collective_mismatch"], "suspects": [0]}

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))
for step in range(20):
    accelerator.backward(model(torch.randn(8, 4)).sum())
    if step == 19 and accelerator.is_main_process:
        print("FAULT NOW")
        with torch.no_grad():
            model(torch.randn(8, 4))  # culprit
    accelerator.wait_for_everyone()  # culprit
