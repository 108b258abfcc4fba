"""Two ranks disagree while the third writes a checkpoint, which must be finished before the job stops."""

import safe_accelerate  # noqa: F401

import time

import torch
from accelerate import Accelerator

EXPECT = {"ends": "error", "ranks": 3, "kind": ["collective_mismatch"], "suspects": [], "says": ["last shard written"]}


class SlowDisk:
    def __reduce__(self):
        time.sleep(6)
        print("last shard", "written")
        return dict, ()


accelerator = Accelerator(cpu=True)
accelerator.wait_for_everyone()
if accelerator.is_main_process:
    print("FAULT NOW")
    accelerator.save(SlowDisk(), "checkpoint.pt")
elif accelerator.process_index == 1:
    time.sleep(1)
    accelerator.gather(torch.ones(1))  # culprit
accelerator.wait_for_everyone()  # culprit
