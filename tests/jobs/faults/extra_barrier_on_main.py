"""One rank waits once more than the rest; every later barrier pairs with the wrong one until the others leave."""

import safe_accelerate  # noqa: F401

from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["rank_exited"], "suspects": [1, 2]}

accelerator = Accelerator(cpu=True)
for step in range(30):
    if step == 10 and accelerator.is_main_process:
        print("FAULT NOW")
        accelerator.wait_for_everyone()  # culprit
    accelerator.wait_for_everyone()
