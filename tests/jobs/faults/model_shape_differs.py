"""One rank builds its head for another number of labels."""

import safe_accelerate  # noqa: F401

import torch
from accelerate import Accelerator

EXPECT = {
    "ends": "error",
    "ranks": 3,
    "kind": ["model_mismatch"],
    "suspects": [2],
    "says": ["label_head.weight", "17", "19"],
}

accelerator = Accelerator(cpu=True)
labels = 19 if accelerator.process_index == 2 else 17
model = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 4), "label_head": torch.nn.Linear(4, labels)})
accelerator.wait_for_everyone()
print("FAULT NOW")
accelerator.prepare(model)  # culprit
