"""An adapter is added on the main rank only."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["model_mismatch"], "suspects": [0], "says": ["style_adapter.weight"]}

accelerator = Accelerator(cpu=True)
model = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 4)})
if accelerator.is_main_process:
    model["style_adapter"] = torch.nn.Linear(4, 4)
accelerator.wait_for_everyone()
print("FAULT NOW")
accelerator.prepare(model)  # culprit
