"""One rank spends 6 s in a native call that keeps the GIL, as a large unpickle does."""

import safe_accelerate  # noqa: F401

import ctypes

from accelerate import Accelerator

EXPECT = {"ends": "ok"}

accelerator = Accelerator(cpu=True)
accelerator.wait_for_everyone()
if accelerator.is_main_process:
    ctypes.PyDLL(None).sleep(6)
accelerator.wait_for_everyone()
print("RANK DONE")
