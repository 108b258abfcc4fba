"""One rank of a random healthy job with unusual habits. Its plan, made by differential.py, is the first argument.

All that it prints and writes follows from the plan, however loaded the machine is.
"""

import safe_accelerate  # noqa: F401

import asyncio
import atexit
import contextlib
import gc
import hashlib
import json
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import set_seed

plan = json.loads(sys.argv[1])
rank, size = int(os.environ.get("RANK", 0)), plan["ranks"]
for descriptor in (1, 2):
    os.dup2(os.open(f"rank {rank} descriptor {descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
environment = dict(os.environ)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def on_a_thread(function):
    # A loader's worker that is forked from a ThreadPoolExecutor's thread exits with 1, and torch sometimes notices.
    results = []
    (thread := threading.Thread(target=lambda: results.append(function()))).start()
    thread.join()
    return results[0]


def digest(*tensors):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()[:12]


def tick_all_the_time():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)


HABITS = {
    "default SIGPIPE": lambda: signal.signal(signal.SIGPIPE, signal.SIG_DFL),
    "timer": tick_all_the_time,
    "debug logging": lambda: logging.basicConfig(level=logging.DEBUG, format="%(name)s %(threadName)s"),
    "no collector": gc.disable,
    "eager collector": lambda: gc.set_threshold(20, 2, 1000),
    "quick switches": lambda: sys.setswitchinterval(1e-5),
    "idle threads": lambda: [threading.Thread(target=time.sleep, args=[999], daemon=True).start() for _ in range(40)],
    "exit handler": lambda: atexit.register(print, "exit handler"),
    "warnings are errors": lambda: warnings.simplefilter("error", ResourceWarning),
    "default device": lambda: torch.set_default_device("cpu"),
}

set_seed(plan["seed"])
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})  # before torch starts threads, which inherit it
for habit in plan["habits"]:
    HABITS[habit]()
accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(4, 4)
loader = torch.utils.data.DataLoader(range(12), shuffle=True, num_workers=plan["workers"])
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), loader)
unflushed = open(f"rank {rank} metrics", "w")  # noqa: SIM115
atexit.register(unflushed.close)


def train():
    loss = model(torch.randn(2, 4) + rank).square().sum()
    try:
        accelerator.backward(loss)
    finally:
        optimizer.step()
        optimizer.zero_grad()


OPERATIONS = {
    "barrier": accelerator.wait_for_everyone,
    "gather": lambda: accelerator.gather(torch.full((step + 1,), rank)).tolist(),
    "reduce": lambda: accelerator.reduce(torch.ones(2)).tolist(),
    "prepare": lambda: digest(*accelerator.prepare(torch.nn.Linear(2, 2)).parameters()),
    "train": train,
    "loader": lambda: [int(each) for each in loader],
    "seed": lambda: set_seed(step),
    "save": lambda: accelerator.save_model(model, f"model {step}"),
}


def signal_during_the_wait(operation, who, name, reaction):
    """The other ranks come only once this one sleeps in the operation and has been sent the signal."""
    number, sent, came = getattr(signal, name), Path(f"sent {step}"), Path(f"came {step}")

    def handler(*_):
        print("handler: the others have come:", came.exists())
        if reaction == "gather":
            print(accelerator.gather(torch.tensor([rank])).tolist())
        elif reaction != "note":
            raise getattr(sys.modules["builtins"], reaction)("Socket Timeout")

    def send():
        asleep = 0
        while asleep < 15:
            time.sleep(0.01)
            asleep += Path("/proc/self/stat").read_text().rpartition(") ")[2][0] == "S"
        os.kill(os.getpid(), number)
        sent.touch()

    before = signal.signal(number, handler)
    if rank == who:
        (sender := threading.Thread(target=send)).start()
        try:
            print(operation())
        except BaseException as error:
            print("caught", repr(error))
        sender.join()
    else:
        wait_until(sent.exists)
        time.sleep(0.2)
        came.touch()
        print(operation())
        if reaction == "gather":
            signal.raise_signal(number)
    signal.signal(number, before)


def take_a_blocked_signal():
    os.kill(os.getpid(), signal.SIGUSR2)
    time.sleep(0.05)
    return signal.sigpending() & {signal.SIGUSR2}, signal.sigwait({signal.SIGUSR2})


def join_all_threads():
    for _ in range(3):
        threading.Thread(target=time.sleep, args=[0.1]).start()
    listed = [each for each in threading.enumerate() if getattr(each, "_args", None) != [999]]
    for thread in set(listed) - {threading.current_thread()}:
        thread.join(5)
    return threading.active_count()


def fork():
    if (pid := os.fork()) == 0:
        set_seed(rank)
        os._exit(len(threading.enumerate()))
    return os.waitpid(pid, 0)[1]


def use_a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(set_seed, [rank]), pool.map(abs, [-1, -2])


def run_a_command():
    command = "grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd | wc -l; "
    command += "readlink /proc/self/fd/* | tr -d 0-9 | grep -v '^/' | sort | uniq -c"
    return subprocess.check_output(command, shell=True, close_fds=False)


def describe_the_process():
    handlers = {int(number): callable(signal.getsignal(number)) for number in signal.valid_signals()}
    changed = sorted(name for name, value in os.environ.items() - environment.items())
    hooks = sys.excepthook is sys.__excepthook__, threading.excepthook is threading.__excepthook__, sys.gettrace()
    mask = sorted(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    return handlers, changed, hooks, mask, gc.isenabled(), len(logging.root.handlers), random.random()


async def handle_a_signal_in_asyncio():
    received = []
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, received.append, "signal")
    signal.raise_signal(signal.SIGHUP)
    await asyncio.sleep(0.05)
    return received


def fail_in_a_hook():
    def hook(_):
        raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")

    (weight := torch.ones(1, requires_grad=True)).register_hook(hook)
    accelerator.backward(weight.sum())


def time_out_in_a_subgroup():
    group = dist.new_group()
    accelerator.wait_for_everyone()
    if rank == 0:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3), group)
        dist.all_reduce(torch.ones(1), group=group)


# For one rank.
EVENTS = {
    "blocked signal": take_a_blocked_signal,
    "join threads": join_all_threads,
    "fork": fork,
    "pool": use_a_pool,
    "command": run_a_command,
    "describe": describe_the_process,
    # The timer's signal may meet the loop as it closes, which prints an error.
    "asyncio": lambda: "timer" in plan["habits"] or asyncio.run(handle_a_signal_in_asyncio()),
    "sleep": lambda: time.sleep(1.5),
    "error in a hook": fail_in_a_hook,
    "bad seed": lambda: set_seed("five"),
    "bad gather": lambda: accelerator.gather("text"),
    "bad collective": lambda: dist.all_reduce(None),
    "bad backward": lambda: accelerator.backward(torch.ones(2, requires_grad=True)),
    # Each has a name of its own, since a failed save over a file is meant to leave the old copy behind.
    "bad save": lambda: accelerator.save(lambda: None, f"unsaved {rank} {step}"),
}


def attempt(function):
    try:
        print(function())
    except Exception as error:
        print("caught", isinstance(error, RuntimeError), "Timed out" in str(error) or str(error)[:20])


for step, (name, event, who, *details) in enumerate(plan["steps"]):  # noqa: B007
    operation = OPERATIONS[name]
    print(name, event, file=unflushed)
    if event == "signal":
        signal_during_the_wait(operation, who, *details)
        continue
    if event == "subgroup timeout":
        attempt(time_out_in_a_subgroup)
    elif event in EVENTS and rank == who:
        attempt(EVENTS[event])
    print(on_a_thread(operation) if event == "thread" and rank == who else operation())
print("finished with", digest(*model.parameters(), torch.get_rng_state()))
accelerator.wait_for_everyone()


def end():
    accelerator.wait_for_everyone()
    accelerator.end_training()


def end_on_a_thread():
    threading.main_thread().join()
    train()
    end()


def outlast_the_others():
    """The main rank finds that they have left, and finishes alone."""
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            accelerator.gather(torch.ones(1))
            print("gathered")
        time.sleep(1)
    accelerator.end_training()


def start_again():
    end()
    if size > 1:
        dist.init_process_group("gloo", f"file://{Path.cwd().parent}/store", rank=rank, world_size=size)
        dist.barrier()
        dist.destroy_process_group()


def replace_the_process():
    end()
    signal.setitimer(signal.ITIMER_REAL, 0)  # The timer would outlive its handler, and kill the new program.
    os.execvp("echo", ["echo", "replaced"])


def fail():
    end()
    raise ValueError(rank)


EXITS = {
    "return": end,
    "exit code": lambda: end() or sys.exit(rank),
    "exit text": lambda: end() or sys.exit("done"),
    "error": fail,
    "os._exit": lambda: os._exit(0),
    "exec": replace_the_process,
    "SIGTERM": lambda: end() or signal.raise_signal(signal.SIGTERM),
    "exit handler": lambda: atexit.register(end),
    "thread": threading.Thread(target=end_on_a_thread).start,
    "main is last": lambda: time.sleep(rank == 0) or accelerator.end_training(),
    "main is first": lambda: time.sleep(rank != 0) or accelerator.end_training(),
    "caught a peer's exit": outlast_the_others,
    "second group": start_again,
}
EXITS[plan["exit"]]()
