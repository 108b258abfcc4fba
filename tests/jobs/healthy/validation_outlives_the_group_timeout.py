"""The main rank validates for longer than the group's timeout while its peer waits in the next backward."""

import safe_accelerate  # noqa: F401

import time
from datetime import timedelta

import torch
from accelerate import Accelerator, InitProcessGroupKwargs

EXPECT = {"ends": "ok"}

accelerator = Accelerator(
    cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=5))]
)
model = accelerator.prepare(torch.nn.Linear(256, 256))
for step in range(5):
    accelerator.backward(model(torch.randn(8, 256)).sum())
    until = time.monotonic() + (11 if step == 2 and accelerator.is_main_process else 0)
    with torch.no_grad():
        while time.monotonic() < until:
            accelerator.unwrap_model(model)(torch.randn(512, 256))
            time.sleep(0.003)  # which leaves most of the core to other tests
accelerator.end_training()
print("RANK DONE")
