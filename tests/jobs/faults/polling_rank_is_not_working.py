"""One rank polls for a file that never comes. Its stack moves, yet the user's own timeout must still end the job."""

import safe_accelerate  # noqa: F401

import os
import time
from datetime import timedelta

import torch
from accelerate import Accelerator, InitProcessGroupKwargs

EXPECT = {"ends": "error", "kind": ["rank_late"], "suspects": [1]}

accelerator = Accelerator(
    cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=5))]
)
model = accelerator.prepare(torch.nn.Linear(4, 4))
if accelerator.process_index == 1:
    print("FAULT NOW")
    while not os.path.exists("shard.done"):
        time.sleep(0.1)  # culprit
accelerator.backward(model(torch.randn(8, 4)).sum())  # culprit
