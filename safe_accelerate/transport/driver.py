"""What NVML says about the driver and the GPUs. Asking it does not start CUDA."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ..background import within

MISMATCH, SILENT, FAILING = "mismatch", "silent", "failing"

_DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND, _VERSION_MISMATCH = 9, 12, 18  # of nvmlReturn_t
_MOST_NVLINKS = 18


class Gpu(NamedTuple):
    number: int
    name: str
    uuid: str
    memory_mib: int | None
    nvlink: bool


class Driver(NamedTuple):
    version: str | None = None
    cuda: int | None = None  # the newest that it supports, as 1000 * major + 10 * minor
    gpus: tuple[Gpu, ...] = ()
    trouble: str | None = None  # None also where there simply is no driver
    error: str = ""

    def visible_gpus(self) -> list[Gpu]:
        """CUDA reads its list up to the first entry that names no GPU."""
        if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return list(self.gpus)
        visible: list[Gpu] = []
        for entry in map(str.strip, listed.split(",")):
            named = [
                g for g in self.gpus if entry == str(g.number) or (entry[:4] == "GPU-" and g.uuid.startswith(entry))
            ]
            if len(named) != 1 or named[0] in visible:
                break
            visible += named
        return visible


def read(seconds: float) -> Driver:
    return within(seconds, _read, Driver(trouble=SILENT, error=f"no answer in {seconds:g} s"))


def _read() -> Driver:
    try:
        import pynvml
    except ImportError:
        return Driver(error="nvidia-ml-py is not installed")
    try:
        pynvml.nvmlInit()
        try:
            gpus = tuple(_describe(pynvml, number) for number in range(pynvml.nvmlDeviceGetCount()))
            cuda = _optional(lambda: int(pynvml.nvmlSystemGetCudaDriverVersion()))
            return Driver(_text(pynvml.nvmlSystemGetDriverVersion()), cuda, gpus)
        finally:
            _optional(lambda: pynvml.nvmlShutdown())
    except Exception as error:  # the bindings raise more than NVMLError when the library does not suit them
        code = getattr(error, "value", None)
        if code in (_DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND):
            return Driver(error=str(error))
        mismatch = code == _VERSION_MISMATCH or "version mismatch" in str(error).lower()
        return Driver(trouble=MISMATCH if mismatch else FAILING, error=str(error))


def _describe(nvml: Any, number: int) -> Gpu:
    handle = nvml.nvmlDeviceGetHandleByIndex(number)

    def is_up(link: int) -> bool:
        return bool(_optional(lambda: nvml.nvmlDeviceGetNvLinkState(handle, link)))

    name = _optional(lambda: _text(nvml.nvmlDeviceGetName(handle))) or "unknown"
    memory = _optional(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).total // 2**20)
    return Gpu(number, name, _text(nvml.nvmlDeviceGetUUID(handle)), memory, any(map(is_up, range(_MOST_NVLINKS))))


def _optional(ask: Callable[[], Any]) -> Any:
    """Not every GPU, driver or version of the bindings can answer every question."""
    with contextlib.suppress(Exception):
        return ask()
    return None


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
