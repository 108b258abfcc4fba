"""One rank of a job whose watchdog is made to fail. Its plan, made by injection.py, is the first argument."""

import safe_accelerate

import builtins
import gc
import importlib
import json
import os
import sys
import threading
import time
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs

from safe_accelerate.hooks import lifecycle
from safe_accelerate.watchdog import timeouts
from safe_accelerate.watchdog import watchdog_thread

target, how, backend, wait = json.loads(sys.argv[1])
accelerator = Accelerator(
    cpu=backend == "gloo",
    kwargs_handlers=[InitProcessGroupKwargs("gloo" if backend == "gloo" else "nccl", timeout=timedelta(minutes=1))],
)
model = accelerator.prepare(torch.nn.Linear(4, 4))
ones, watchdog = torch.ones(4, device=accelerator.device), []
watchdog_thread.current().submit(lambda: watchdog.append(threading.get_ident()), wait=30)
accelerator.wait_for_everyone()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6))
watchdog_thread.current().submit(lambda: timeouts.update(lifecycle.current_job().groups), wait=30)
assert lifecycle.current_job().groups.of()[0].extended_to > 3600


def failing(original, on_thread):
    said = []

    def fail(*args, **kwargs):
        if not on_thread(threading.get_ident()):
            return original(*args, **kwargs)
        said.append(said or os.write(1, b"injected\n"))
        if how == "block":
            threading.Event().wait()
        raise ValueError("a failure")

    return fail


def our_functions():
    functions = [each for each in gc.get_objects() if type(each) is types.FunctionType and not each.__closure__]
    ours = [each for each in functions if each.__code__.co_filename.startswith(safe_accelerate.__path__[0])]
    return {f"{each.__module__}:{each.__qualname__}": each for each in ours if "<" not in each.__qualname__}


def list_calls(frame, event, _):
    if event == "call" and (name := names.pop(frame.f_code, None)):
        os.write(1, f"\ncalls {name}\n".encode())


if how == "list":
    names = {function.__code__: name for name, function in our_functions().items()}
    watchdog_thread.current().submit(lambda: sys.setprofile(list_calls), wait=30)
elif target.startswith("safe_accelerate."):  # by its code, since modules import these by name
    function = our_functions()[target]
    original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    builtins.injected = failing(original, watchdog.__contains__)
    function.__code__ = (lambda *args, **kwargs: injected(*args, **kwargs)).__code__  # noqa: F821
else:  # something outside, which then fails for all of our threads
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    owner = importlib.import_module(module)
    for parent in parents:
        owner = getattr(owner, parent)
    setattr(owner, name, failing(getattr(owner, name), threading.get_ident().__ne__))

WAITS = {
    "all_reduce": lambda: dist.all_reduce(ones) or ones.sum().item(),
    "async": lambda: dist.all_reduce(ones, async_op=True).wait() and ones.sum().item(),
    "barrier": accelerator.wait_for_everyone,
    "gather": lambda: accelerator.gather(ones).sum().item(),
    "backward": lambda: accelerator.backward(model(ones).sum()) or ones.sum().item(),
    "prepare": lambda: accelerator.prepare(torch.nn.Linear(2, 2)),
}
if wait == "healthy":
    for _ in range(8):
        time.sleep(2 * accelerator.process_index)
        for name in ("all_reduce", "gather", "backward", "barrier"):
            WAITS[name]()
    print(safe_accelerate.status().get("hangs.patience"))
    accelerator.end_training()
else:
    print("FAULT NOW")
    WAITS[wait]() if accelerator.is_main_process else time.sleep(600)
