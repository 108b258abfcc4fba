"""Stands in for nvidia-ml-py. FAKE_NVML is a number of GPUs, "error <code>" or "hang"."""

import os
import time
from types import SimpleNamespace


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(f"NVML error {value}")
        self.value = value


def nvmlInit():
    match os.environ["FAKE_NVML"].split():
        case ["error", code]:
            raise NVMLError(int(code))
        case ["hang"]:
            time.sleep(5)
            raise NVMLError(999)


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return b"535.0"


def nvmlSystemGetCudaDriverVersion():
    return 99020


def nvmlDeviceGetCount():
    return int(os.environ["FAKE_NVML"])


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetName(handle):
    return "Stand-in GPU"


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}abcdef"


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=2**34)


def nvmlDeviceGetNvLinkState(handle, link):
    raise NVMLError(3)
