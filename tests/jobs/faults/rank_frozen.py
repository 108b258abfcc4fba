"""One rank's process stops running altogether."""

import safe_accelerate  # noqa: F401

import os
import signal

import torch
from accelerate import Accelerator

EXPECT = {
    "ends": "error",
    "ranks": 3,
    "kind": ["rank_frozen"],
    "suspects": [1],
    "env": {"SAFE_ACCELERATE_TIMEOUT": "5"},
}

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 4))
for step in range(20):
    if step == 10 and accelerator.process_index == 1:
        print("FAULT NOW")
        os.kill(os.getpid(), signal.SIGSTOP)
    accelerator.backward(model(torch.randn(8, 4)).sum())  # culprit
