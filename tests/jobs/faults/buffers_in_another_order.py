"""Counts and shapes agree, but DDP copies by position, so two buffers would swap values."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {
    "ends": "error",
    "ranks": 3,
    "kind": ["model_mismatch"],
    "suspects": [1],
    "says": ["local_freq", "global_freq"],
}

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(4, 4)
names = ["local_freq", "global_freq"]
for name in reversed(names) if accelerator.process_index == 1 else names:
    model.register_buffer(name, torch.full((2,), float(len(name))))
accelerator.wait_for_everyone()
print("FAULT NOW")
accelerator.prepare(model)  # culprit
accelerator.end_training()
