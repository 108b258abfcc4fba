"""Times one block of calls whenever the driver asks, over the driver's store."""

import itertools
import os
import time

import torch.distributed as dist
from workloads import WORKLOADS, accelerator

driver = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
for number in itertools.count():
    name, calls = driver.get(f"request {number}").decode().split(":")
    dist.barrier()
    began = time.perf_counter()
    for _ in range(int(calls)):
        WORKLOADS[name]()
    driver.set(f"answer {number} {accelerator.process_index}", str((time.perf_counter() - began) / int(calls)))
