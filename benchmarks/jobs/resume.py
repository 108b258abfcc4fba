import safe_accelerate  # noqa: F401

# Times a resume at batch 100,000, from the load to the end of the first step: `resume.py HOW LOADER`.
# HOW is save, skip or continue, and LOADER is prepared or plain.

import sys
import time

import torch
from accelerate import Accelerator

POSITION, how, kind = 100_000, *sys.argv[1:]
a = Accelerator(cpu=True)
torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
rows = torch.utils.data.TensorDataset(torch.randn(1, 16).expand(16 * POSITION, 16))
loader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)
model, optimizer = a.prepare(model, torch.optim.AdamW(model.parameters()))
loader = a.prepare(loader) if kind == "prepared" else loader
began = time.perf_counter()
if how != "save":
    a.load_state("checkpoint")
first = POSITION - (how == "save")
for number, (batch,) in enumerate(loader if how == "continue" else a.skip_first_batches(loader, first)):
    if how != "continue" or number == POSITION:
        a.backward(model(batch).sum())
        optimizer.step()
        print("seconds", time.perf_counter() - began)
        if how == "save":
            a.save_state("checkpoint")
        break
