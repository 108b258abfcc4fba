"""The other ranks exit while the main rank spends 5 s on its upload."""

import safe_accelerate  # noqa: F401

import time

from accelerate import Accelerator

EXPECT = {"ends": "ok", "quiet": True}

accelerator = Accelerator(cpu=True)
accelerator.wait_for_everyone()
if accelerator.is_main_process:
    time.sleep(5)
print("RANK DONE")
