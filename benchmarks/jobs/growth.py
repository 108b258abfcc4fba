"""Prints one cost at one size."""

import safe_accelerate

import statistics
import sys
import threading
import time

import accelerate.optimizer
import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

(action, what), size = sys.argv[1].split(", "), int(sys.argv[2])
accelerator = Accelerator(cpu=True)
accelerate.optimizer.is_lomo_available = lambda: False  # We spare a step this search, which would hide our own cost.
weight = torch.ones(1, requires_grad=True)


def at_depth(depth, function):
    return at_depth(depth - 1, function) if depth else function()


def seconds(function, calls=1, clock=time.thread_time, then=lambda _: None):
    def once():
        began, result = clock(), function()
        took = clock() - began
        then(result)
        return took

    return statistics.median(once() for _ in range(calls))


def python_threads_time():
    """gloo's own threads poll, and would drown what ours use."""
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in others)


def idle(duration):
    """With a step now and then, since a rank that seems to be stalled is looked at more closely."""
    for _ in range(int(duration * 2)):
        accelerator.backward(weight.sum())
        time.sleep(0.5)


def destroy(group):
    dist.barrier()
    dist.destroy_process_group(group)


def mapped():
    with open("tokens", "ab") as file:
        file.truncate(size * 512)
    return TensorDataset(torch.from_file("tokens", shared=True, size=size * 128, dtype=torch.int32).view(size, -1))


class Rows(torch.utils.data.Dataset):
    def __getitems__(self, _indices):
        return torch.ones(1)


def train(steps=300):
    """The CPU time of a step and the growth of memory, with nothing else in the step that grows with the size."""
    model = torch.nn.ParameterList(torch.zeros(1) for _ in range(size if what == "optimizers" else 1))
    trained = list(model)
    if what == "weights on the CPU":  # It gets no gradient, so only our checks read it.
        model.append(torch.zeros(size))
    for _ in range(size if what == "frozen tensors" else 0):
        model.append(torch.nn.Parameter(torch.zeros(64), requires_grad=False))
    if what == "registered tensors":
        accelerator.register_for_checkpointing(torch.nn.ParameterList(torch.zeros(64) for _ in range(size)))
    parts = [[each] for each in model] if what == "optimizers" else [list(model)[:2]]
    optimizers = [accelerator.prepare(torch.optim.SGD(each)) for each in parts]
    accelerator.prepare_model(model, evaluation_mode=True)
    if "rescue" in action:
        safe_accelerate.on_rescue(lambda: accelerator.save_state("out"))
    indices = size if what == "indices in a batch" else 1
    batches = (list(range(1000, 1000 + indices)) for _ in range(steps))
    began, memory = time.thread_time(), psutil.Process().memory_info().rss
    for batch in DataLoader(Rows(), batch_sampler=batches, collate_fn=torch.clone):
        accelerator.backward((trained[0] * batch).sum())
        for optimizer in optimizers:
            optimizer.step()
    return (time.thread_time() - began) / steps, psutil.Process().memory_info().rss - memory


DATASETS = {
    "dataset of strings": lambda: [f"images/{number}.png" for number in range(size)],
    "dataset of records": lambda: [{"id": number, "text": str(number)} for number in range(size)],
    "mapped dataset": mapped,
}
ACTIONS = {
    "prepare": lambda: 1e3 * seconds(lambda: accelerator.prepare(loader), clock=time.perf_counter),
    "idle rank": lambda: 100 * seconds(lambda: idle(4), clock=python_threads_time) / 4,
    "barrier": lambda: 1e6 * seconds(accelerator.wait_for_everyone, 1000),
    "backward": lambda: 1e6 * seconds(lambda: accelerator.backward(weight.sum()), 2000),
    "new_group": lambda: 1e6 * seconds(dist.new_group, 30, then=destroy),
    "training": lambda: 1e6 * train()[0],
    "training with rescue": lambda: 1e6 * train()[0],
    "memory": lambda: train()[1] / 2**20,
}

accelerator.prepare(DataLoader(range(4)))
loader = DataLoader(DATASETS[what]()) if what in DATASETS else None
if what == "tensors in the model":
    accelerator.prepare(torch.nn.Linear(2, 2))
    loader = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(size // 2)))
for _ in range(size if what == "idle threads" else 0):
    threading.Thread(target=at_depth, args=(40, threading.Event().wait), daemon=True).start()
groups = [dist.new_group() for _ in range(size if what == "groups" else 0)]
for group in [*groups, None]:
    dist.barrier(group)
idle(3.5 if action == "idle rank" else 0)  # the watchdog looks more often while ranks join
others = sys._current_frames().keys() - {threading.get_ident()}
print("costs", at_depth(size if what == "stack depth" else 0, ACTIONS[action]))
accelerator.wait_for_everyone()
accelerator.end_training()
