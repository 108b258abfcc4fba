"""One process, and the driver never answers the seeding call."""

import safe_accelerate  # noqa: F401

import threading

import torch
from accelerate.utils import set_seed

EXPECT = {
    "ends": "error",
    "ranks": 1,
    "kind": ["stuck_call"],
    "suspects": [0],
    "says": ["set_seed"],
    "env": {"SAFE_ACCELERATE_TIMEOUT": "5"},
}

torch.manual_seed = lambda seed: threading.Event().wait()  # stands in for the driver
print("FAULT NOW")
set_seed(1337)  # culprit
