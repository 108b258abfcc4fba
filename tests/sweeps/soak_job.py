"""One rank of a random job. Its plan, made by soak.py, is the first argument."""

import safe_accelerate

import ctypes
import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from accelerate import Accelerator

plan = json.loads(sys.argv[1])
safe_accelerate.on_failure(lambda: print("called once"), once=True)
accelerator = Accelerator(cpu=plan["backend"] == "gloo")
rank, size = accelerator.process_index, accelerator.num_processes
model = torch.nn.Linear(4, 4)
loader = torch.utils.data.DataLoader(range(16), shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), loader)
pair = dist.new_group([0, size - 1])


def ones(length):
    return torch.ones(length, device=accelerator.device)


def train():
    accelerator.backward(model(torch.randn(2, 4, device=accelerator.device)).sum())
    optimizer.step()


def steps(seconds):
    for _ in range(20 * seconds):
        train()
        time.sleep(0.05)


def work(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sorted(map(str, range(2000)))


def kernel(seconds):
    torch.cuda._sleep(int(seconds * 1e9))


def gpu_work(seconds):
    value = ones(4)
    for _ in range(2 * seconds):
        kernel(0.5)
        value.add_(1)


def fail(error):
    raise error


def kill(_=None):
    os.kill(os.getpid(), signal.SIGKILL)


def in_a_worker(function):
    list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=function))


OPERATIONS = {
    "barrier": accelerator.wait_for_everyone,
    "gather": lambda: accelerator.gather(ones(3)),
    "reduce": lambda: accelerator.reduce(ones(2)),
    "train": train,
    "loader": lambda: list(loader),
    "async": lambda: dist.all_reduce(ones(5), async_op=True).wait(),
    "pair": lambda: rank in (0, size - 1) and dist.all_reduce(ones(1), group=pair),
    "send": lambda: dist.send(ones(1), 1) if rank == 0 else rank == 1 and dist.recv(ones(1), 0),
}
EVENTS = {
    "sleep": time.sleep,
    "work": work,
    "steps": steps,
    "kernel": kernel,
    "gpu work": gpu_work,
    "sync": lambda _: ones(1).item(),
    "hung kernel": lambda _: kernel(3600) or ones(1).item(),
    "gil": lambda seconds: ctypes.PyDLL(None).usleep(int(seconds * 1e6)),
    "pause": lambda seconds: os.system(
        f"trap '' TERM; kill -STOP {os.getpid()}; sleep {seconds}; kill -CONT {os.getpid()}"
    ),
    "extra": lambda _: accelerator.gather(ones(1)),
    "shape": lambda _: accelerator.gather(ones(4)),
    "exit": lambda _: sys.exit(),
    "raise": lambda _: fail(ValueError("planted")),
    "all raise": lambda _: fail(ValueError("planted")),
    "gpu memory": lambda _: fail(torch.OutOfMemoryError("CUDA out of memory")),
    "ecc": lambda _: fail(RuntimeError("CUDA error: uncorrectable ECC error encountered")),
    "kill": kill,
    "all killed": kill,
    "crash": lambda _: ctypes.string_at(0),
    "abrupt exit": lambda _: os._exit(3),
    "worker raises": lambda _: in_a_worker(lambda _: fail(OSError("planted"))),
    "worker killed": lambda _: in_a_worker(kill),
    "freeze": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
    "idle": lambda _: time.sleep(3600),
}

if plan["store"] == "lost":  # NCCL needs the store for the first use of each communicator
    OPERATIONS["pair"]()
    OPERATIONS["send"]()
accelerator.wait_for_everyone()
print("running", flush=True)
for step, operation in enumerate(plan["operations"]):
    for at, who, event, seconds in plan["events"]:
        if (at, who) == (step, rank):
            EVENTS[event](seconds)
    OPERATIONS[operation]()
accelerator.wait_for_everyone()
accelerator.end_training()
