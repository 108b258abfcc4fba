"""A metric is an integer on one rank and a float on the other; the bytes are reinterpreted."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {"ends": "error", "kind": ["collective_mismatch"], "suspects": [], "says": ["int32", "float32"]}

accelerator = Accelerator(cpu=True)
accelerator.wait_for_everyone()
print("FAULT NOW")
accelerator.gather(torch.ones(1, dtype=torch.float32 if accelerator.is_main_process else torch.int32))  # culprit
accelerator.end_training()
