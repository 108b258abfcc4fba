"""One process, and a backward kernel never returns."""

import safe_accelerate  # noqa: F401

import threading

import torch
from accelerate import Accelerator

EXPECT = {
    "ends": "error",
    "ranks": 1,
    "kind": ["stuck_call"],
    "suspects": [0],
    "says": ["backward"],
    "env": {"SAFE_ACCELERATE_TIMEOUT": "5"},
}

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 4))
model.weight.register_hook(lambda grad: threading.Event().wait())  # stands in for the kernel
print("FAULT NOW")
accelerator.backward(model(torch.randn(8, 4)).sum())  # culprit
