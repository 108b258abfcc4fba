"""One rank raises, and its clean-up waits for peers that are still training."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {
    "ends": "error",
    "ranks": 3,
    "kind": ["collective_mismatch"],
    "suspects": [2],
    "says": ["unreadable image 0412"],
}

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 4))
try:
    for step in range(20):
        if step == 7 and accelerator.process_index == 2:
            print("FAULT NOW")
            raise ValueError(f"unreadable image {412:04}")  # culprit
        accelerator.backward(model(torch.randn(8, 4)).sum())
finally:
    accelerator.wait_for_everyone()
