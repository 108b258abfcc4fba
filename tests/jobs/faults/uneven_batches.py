"""One rank has a batch more, so its backward meets the others' barrier."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["collective_mismatch"], "suspects": [1]}

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 4))
for step in range(6 if accelerator.process_index == 1 else 5):
    if step == 5:
        print("FAULT NOW")
    accelerator.backward(model(torch.randn(8, 4)).sum())  # culprit
accelerator.wait_for_everyone()  # culprit
