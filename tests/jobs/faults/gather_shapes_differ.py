"""Predictions of different lengths are gathered without padding."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {
    "ends": "error",
    "kind": ["collective_mismatch"],
    "suspects": [],
    "says": ["37", "41", "pad_across_processes"],
}

accelerator = Accelerator(cpu=True)
accelerator.wait_for_everyone()
print("FAULT NOW")
accelerator.gather(torch.ones(2, 41 if accelerator.is_main_process else 37))  # culprit
