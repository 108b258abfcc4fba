"""A logging branch gathers on the main rank only; nobody reaches a barrier."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["collective_mismatch"], "suspects": [0]}

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 4))
for step in range(20):
    loss = model(torch.randn(8, 4)).sum()
    accelerator.backward(loss)  # culprit
    if step == 9 and accelerator.is_main_process:
        print("FAULT NOW")
        accelerator.gather(loss.detach())  # culprit
