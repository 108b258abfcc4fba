"""A step that its host limits, as a small LoRA job's is. Each alternates with the same step on plain torch."""

import safe_accelerate

import copy
import json
import statistics
import sys
import threading
import time

import accelerate.optimizer
import torch
from accelerate import Accelerator

arm, depth, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
accelerator = Accelerator(cpu=True)
accelerate.optimizer.is_lomo_available = lambda: False  # We spare a step this search, which would hide our own cost.
model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(depth)))
for layer in model:
    torch.nn.init.orthogonal_(layer.weight)  # The gradients would otherwise fade to denormal numbers, which are slow.
twin = copy.deepcopy(model)
optimizer, twin_optimizer = (torch.optim.AdamW(each.parameters(), lr=1e-5) for each in (model, twin))
rows = torch.randn(8 * steps * accelerator.num_processes, 16, generator=torch.Generator().manual_seed(0))
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows, batch_size=8))
if arm == "rescue":
    safe_accelerate.on_rescue(lambda: accelerator.save_state(f"checkpoint-{step}"))


def other_threads_time():
    """gloo's own threads poll, and would drown what ours use. So only those that run Python count."""
    others = sys._current_frames().keys() - {threading.get_ident()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in others)


def plain_step(batch):
    twin(batch).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
    torch.optim.AdamW.step.__wrapped__(twin_optimizer)  # This passes by the hooks that rescue has on every optimizer.
    twin_optimizer.zero_grad()


batches, ours, plain, warm_up = iter(loader), [], [], steps // 3
for step in range(steps):
    if step == warm_up:
        used_before, measured_from = other_threads_time(), time.perf_counter()
    began = time.perf_counter()
    accelerator.backward(model(next(batches)).square().mean())
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    between = time.perf_counter()
    plain_step(rows[8 * step : 8 * step + 8])
    ours.append(between - began)
    plain.append(time.perf_counter() - between)
ours, plain = ours[warm_up:], plain[warm_up:]
result = {
    "median": statistics.median(ours) / statistics.median(plain),
    "mean": sum(ours) / sum(plain),
    "seconds": statistics.median(ours),
    "threads": (other_threads_time() - used_before) / (time.perf_counter() - measured_from),
}
accelerator.print(json.dumps(result), "DONE")
accelerator.wait_for_everyone()
accelerator.end_training()
