"""Times one block of calls whenever the driver asks, over the driver's store."""

import itertools
import os
import statistics
import time

import torch.distributed as dist
from workloads import BARE, WORKLOADS, accelerator


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


driver = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
for number in itertools.count():
    name, calls = driver.get(f"request {number}").decode().split(":")
    dist.barrier()
    if name in BARE:  # loopback's speed wanders, so each call is measured against a bare one beside it
        pairs = [(timed(WORKLOADS[name]), timed(BARE[name])) for _ in range(int(calls))]
        own, bare = map(statistics.median, zip(*pairs, strict=True))
    else:
        own, bare = statistics.mean(timed(WORKLOADS[name]) for _ in range(int(calls))), 1
    driver.set(f"answer {number} {accelerator.process_index}", f"{own / bare} {own}")
