"""One rank finishes its script while the others still need it."""

import safe_accelerate  # noqa: F401

import sys

from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["rank_exited"], "suspects": [2]}

accelerator = Accelerator(cpu=True)
accelerator.wait_for_everyone()
if accelerator.process_index == 2:
    print("FAULT NOW")
    sys.exit(0)
accelerator.wait_for_everyone()  # culprit
