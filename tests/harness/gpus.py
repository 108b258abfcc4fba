"""Jobs on NCCL. On real GPUs, where there are too few, ranks share one by each posing as a host of its own."""

import os
from pathlib import Path

import torch

from .jobs import Forker

IS_SIMULATED = "SIMULATED_GPU_BUILD" in os.environ
SLEEPING = {"SIMULATED_GPU_BLOCKING_SYNC": "1"}


def nccl_backends():
    """The classes that "nccl" can stand for in this torch."""
    names = ("ProcessGroupNCCL", "ProcessGroupNCCL2")
    classes = {getattr(torch._C._distributed_c10d, name, None) for name in names} - {None}
    return sorted(each.__name__ for each in classes) or [names[0]]


def selecting(backend):
    return {"TORCH_DIST_USE_NCCL2": str(int(backend == "ProcessGroupNCCL2"))}


class GpuForker(Forker):
    def __init__(self, modules=(), env=None):
        # A parent that has asked CUDA anything cannot fork ranks that use it.
        ours = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "NCCL_SOCKET_IFNAME": "lo"}
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        super().__init__(modules, ours | {"PYTHONPATH": path} | (env or {}))

    def place(self, rank, ranks):
        if (count := torch.cuda.device_count()) >= ranks:
            return {"LOCAL_RANK": str(rank)}
        return {"LOCAL_RANK": str(rank % count), "NCCL_HOSTID": f"host{rank}", "NCCL_IB_DISABLE": "1"}
