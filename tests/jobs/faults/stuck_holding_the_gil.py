"""As stuck_in_set_seed, but the call keeps the GIL, so no Python thread runs."""

import safe_accelerate  # noqa: F401

import ctypes

import torch
from accelerate.utils import set_seed

EXPECT = {"ends": "error", "ranks": 1, "env": {"SAFE_ACCELERATE_TIMEOUT": "5"}}

torch.manual_seed = lambda seed: ctypes.PyDLL(None).sleep(3600)  # stands in for the driver
print("FAULT NOW")
set_seed(1337)  # culprit
