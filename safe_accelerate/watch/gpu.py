"""Is this process's GPU getting work done? NVML says so without touching CUDA, which may be the thing that is stuck."""

import os
import time
from typing import Any

import torch

from .. import background

_SECONDS = 0.3
_has_context: Any = getattr(torch._C, "_cuda_hasPrimaryContext", None)  # CUDA builds have it


class GpuMeter:
    def __init__(self) -> None:
        self.why_blind: str | None = None  # as of the latest look
        self._lookup: background.Task | None = None
        self._is_working = False

    def is_working(self) -> bool:
        """On a thread, since a bad driver may never answer. A slow answer counts at the next look."""
        if not torch.cuda.is_initialized() or (self._lookup and self._lookup.is_running):
            return False
        self._lookup = background.Task(self._look)
        self._lookup.wait(_SECONDS)
        return self._is_working

    def _look(self) -> None:
        try:
            devices = [each for each in range(torch.cuda.device_count()) if _has_context(each)]
            answers = [_moves_memory(device) for device in devices]
            self._is_working = any(answers)
            self.why_blind = "another process uses this GPU" if None in answers else None
        except Exception as error:  # the bindings raise more than NVMLError
            self._is_working, self.why_blind = False, f"NVML does not give this GPU's utilization ({error})"


def _moves_memory(device: int) -> bool | None:
    """A hung kernel keeps a GPU at 100%, but moves no memory. None if the traffic may be another process's."""
    import pynvml

    pynvml.nvmlInit()
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        if not pynvml.nvmlDeviceGetUtilizationRates(handle).memory:
            return False
        if len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) <= 1:
            return True
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - 2) * 1e6))
        except pynvml.NVMLError:
            return None
        # Inside a container NVML gives the host's process ids, so none may be ours.
        return any(each.pid == os.getpid() and each.memUtil for each in samples) or None
    finally:
        pynvml.nvmlShutdown()


meter = GpuMeter()
