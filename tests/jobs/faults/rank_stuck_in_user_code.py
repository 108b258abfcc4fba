"""One rank blocks for ever in its own code while the others wait."""

import safe_accelerate  # noqa: F401

import queue

from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["rank_late"], "suspects": [1], "env": {"SAFE_ACCELERATE_TIMEOUT": "5"}}

accelerator = Accelerator(cpu=True)
accelerator.wait_for_everyone()
if accelerator.process_index == 1:
    print("FAULT NOW")
    queue.Queue().get()  # culprit
accelerator.wait_for_everyone()  # culprit
