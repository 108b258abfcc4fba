"""Prints this rank's resident memory after 1,000 and after 10,000 steps."""

import safe_accelerate  # noqa: F401

import psutil
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(8, 8)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
for step, _ in enumerate(accelerator.prepare(torch.utils.data.DataLoader(range(20_000))), 1):
    loss = model(torch.ones(8)).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    accelerator.gather(loss.detach())
    accelerator.wait_for_everyone()
    if step in (1000, 10_000) and accelerator.is_main_process:
        print(psutil.Process().memory_info().rss / 2**20, "MiB resident")
accelerator.end_training()
