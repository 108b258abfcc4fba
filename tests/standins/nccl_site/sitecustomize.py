"""With FAKE_FAULT set, give this process and its children a stand-in for NCCL (see ../fake_nccl.py).

Only hardware discovery is faked, so accelerate runs its own multi-GPU code on CPU tensors.

FAKE_PROBE_LOG    a file to which each probe process adds its id.
FAKE_PROBE_START  what the last rank's probe does first: "crash", or sleep this many seconds.
"""

import importlib.abc
import importlib.util
import os
import sys
import time


def _install_backend(c10d):
    import fake_nccl

    fake_nccl.install(c10d)


def _report_a_gpu(state):
    state.PartialState._prepare_backend = lambda *args: ("nccl", state.DistributedType.MULTI_GPU)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # DDP then gets no device_ids


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, hooks):
        self.hooks = hooks

    def find_spec(self, name, path, target=None):
        hook = self.hooks.pop(name, None)
        if hook is None:
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_then_hook(module):
            execute(module)
            hook(module)

        spec.loader.exec_module = execute_then_hook
        return spec


def _disturb_the_probe():
    if log := os.environ.get("FAKE_PROBE_LOG"):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
    if (start := os.environ.get("FAKE_PROBE_START")) and int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"]):
        os.abort() if start == "crash" else time.sleep(float(start))


if "FAKE_FAULT" in os.environ and "LOCAL_RANK" in os.environ:
    hooks = {"torch.distributed.distributed_c10d": _install_backend, "accelerate.state": _report_a_gpu}
    sys.meta_path.insert(0, _AfterImport(hooks))
    if sys.argv[0].endswith("transport/child.py"):
        _disturb_the_probe()
