"""One rank never creates its Accelerator."""

import safe_accelerate  # noqa: F401

import os
import time

from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["rank_late"], "suspects": [2], "env": {"SAFE_ACCELERATE_TIMEOUT": "8"}}

if os.environ["RANK"] == "2":
    print("FAULT NOW")
    time.sleep(3600)
Accelerator(cpu=True)  # culprit
