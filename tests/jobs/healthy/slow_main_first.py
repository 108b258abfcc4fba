"""The main rank prepares data for 6 s, busy and idle in turn, while the others wait."""

import safe_accelerate  # noqa: F401

import time

from accelerate import Accelerator

EXPECT = {"ends": "ok"}

accelerator = Accelerator(cpu=True)
with accelerator.main_process_first():
    if accelerator.is_main_process:
        until = time.monotonic() + 2
        while time.monotonic() < until:
            pass
        time.sleep(4)
accelerator.wait_for_everyone()
print("RANK DONE")
