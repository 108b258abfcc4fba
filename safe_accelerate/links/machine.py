"""Reads this machine's driver, GPUs and NCCL settings, and finds faults that are known to hang a start-up.

Nothing here initializes CUDA.
"""

import contextlib
import importlib.util
import os
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..report.schema import Report
from ..system import signals
from ..system.background import within

MISMATCH, SILENT, FAILING = "mismatch", "silent", "failing"

_DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND, _VERSION_MISMATCH = 9, 12, 18  # of nvmlReturn_t
_MOST_NVLINKS = 18
SHARED_MEMORY = "shared_memory"
_LEAST_SHARED_MEMORY = 256 * 2**20  # Docker gives 64 MiB, and NCCL takes several for each connection
_HASTY_DRIVER_SECONDS = 1.5

_DRIVER_TROUBLE = {
    MISMATCH: "The NVIDIA driver and its library are of different versions (a driver/library version mismatch), as "
    "after an upgrade with no reboot. Reboot, or reload the nvidia kernel modules.",
    SILENT: "The NVIDIA driver does not answer ({error}). Look for Xid errors in the kernel log, and reboot.",
    FAILING: "The NVIDIA driver reports an error ({error}). Look for Xid errors in the kernel log, and check that the "
    "container may use the GPUs.",
}


class Gpu(NamedTuple):
    """One GPU. `number` is NVML's index, which may differ from CUDA's."""

    number: int
    name: str
    uuid: str
    memory_mib: int | None
    nvlink: bool


class Driver(NamedTuple):
    """The driver and its GPUs, or else what is wrong with it."""

    version: str | None = None
    cuda: int | None = None  # the newest CUDA version that the driver supports, as 1000 * major + 10 * minor
    gpus: tuple[Gpu, ...] = ()
    trouble: str | None = None  # MISMATCH, SILENT or FAILING; None if the driver is healthy or absent
    error: str = ""

    def visible_gpus(self) -> list[Gpu]:
        """Returns the GPUs that CUDA will use. CUDA reads CUDA_VISIBLE_DEVICES up to its first invalid entry."""
        if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return list(self.gpus)
        visible: list[Gpu] = []
        for entry in map(str.strip, listed.split(",")):
            is_uuid = entry.startswith("GPU-")
            named = [gpu for gpu in self.gpus if (gpu.uuid.startswith(entry) if is_uuid else entry == str(gpu.number))]
            if len(named) != 1 or named[0] in visible:
                break
            visible += named
        return visible


def read_driver(seconds: float) -> Driver:
    """Asks NVML about the driver and its GPUs, and waits at most `seconds`. A failure is described in the result."""
    return within(seconds, _read_driver, Driver(trouble=SILENT, error=f"no answer in {seconds:g} s"))


def _read_driver() -> Driver:
    try:
        import pynvml
    except ImportError:
        return Driver(error="nvidia-ml-py is not installed")
    try:
        pynvml.nvmlInit()
        try:
            gpus = tuple(_describe(pynvml, number) for number in range(pynvml.nvmlDeviceGetCount()))
            cuda = _optional(lambda: int(pynvml.nvmlSystemGetCudaDriverVersion()))
            return Driver(os.fsdecode(pynvml.nvmlSystemGetDriverVersion()), cuda, gpus)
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

    name = _optional(lambda: os.fsdecode(nvml.nvmlDeviceGetName(handle))) or "unknown"
    memory = _optional(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).total // 2**20)
    return Gpu(number, name, os.fsdecode(nvml.nvmlDeviceGetUUID(handle)), memory, any(map(is_up, range(_MOST_NVLINKS))))


def _optional(ask: Callable[[], Any]) -> Any:
    """Returns `ask()`, or None if it raises. Not every GPU, driver or version of pynvml supports every query."""
    with contextlib.suppress(Exception):
        return ask()
    return None


class KnownFault(NamedTuple):
    """A problem on a machine that makes a start-up hang. `name` identifies it in a report's JSON."""

    name: str
    text: str


def nccl_settings() -> dict[str, str]:
    """Returns the NCCL settings from the environment and from NCCL's two configuration files.

    The files matter because a variable that we set would override the user's choice there too.
    """
    found = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    for file in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with signals.suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines() if os.path.isfile(file) else ():
                name, equals, value = line.partition("=")
                if equals and name.startswith("NCCL_"):
                    found.setdefault(name, value)
    return dict(sorted(found.items()))


def free_shared_memory() -> int | None:
    """Returns the free bytes in /dev/shm, or None if that is unknown or unlimited."""
    with signals.suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        return usage.free if usage.total else None  # A tmpfs with no limit reports a size of 0.
    return None


def known_faults(nvidia: Driver, torch_cuda: str | None) -> list[KnownFault]:
    """Returns the known faults that this machine has. `torch_cuda` is the CUDA version that torch was built for."""
    faults = []
    if nvidia.trouble:
        text = _DRIVER_TROUBLE[nvidia.trouble].format(error=nvidia.error)
        faults.append(KnownFault(f"driver_{nvidia.trouble}", text))
    if nvidia.cuda and torch_cuda and nvidia.cuda // 1000 < int(torch_cuda.partition(".")[0]):
        text = (
            f"torch is built for CUDA {torch_cuda}, and driver {nvidia.version} supports only CUDA "
            f"{nvidia.cuda // 1000}. Upgrade the driver, or install a torch that is built for it."
        )
        faults.append(KnownFault("driver_too_old", text))
    if _has_stray_xla():
        text = (
            "torch-xla is installed, and this machine has no TPU. accelerate then uses XLA, even in set_seed. "
            "Run `pip uninstall torch_xla`, or export USE_TORCH_XLA=0."
        )
        faults.append(KnownFault("torch_xla", text))
    if (free := free_shared_memory()) is not None and free < _LEAST_SHARED_MEMORY:
        text = (
            f"Only {free // 2**20} MiB of shared memory is free in /dev/shm, and NCCL and data loaders need more. "
            "Start the container with --shm-size=8g or --ipc=host, or clear out /dev/shm."
        )
        faults.append(KnownFault(SHARED_MEMORY, text))
    return faults


def faults_here() -> list[KnownFault]:
    """Returns this machine's known faults. It waits at most 1.5 s for the driver, so it can run during a stop."""
    build = getattr(sys.modules.get("torch"), "version", None)
    return known_faults(read_driver(_HASTY_DRIVER_SECONDS), getattr(build, "cuda", None))


def format_faults(faults: list[KnownFault]) -> str:
    return "\n".join([f"Known causes that are present on {socket.gethostname()}:", *(f"- {c.text}" for c in faults)])


def with_known_faults(report: Report) -> Report:
    """Adds this machine's known faults to the report, in place, and returns the report."""
    if faults := faults_here():
        report.update(advice=f"{report.advice}\n{format_faults(faults)}", environment=[fault.name for fault in faults])
    return report


def _has_stray_xla() -> bool:
    """Returns whether accelerate would use torch-xla although there is no sign of a TPU or a Neuron device."""
    switched_on = os.environ.get("USE_TORCH_XLA", "1").upper() in ("1", "ON", "YES", "TRUE")  # as accelerate reads it
    meant = os.environ.get("PJRT_DEVICE", "").upper() in ("TPU", "NEURON")
    meant = meant or _is_installed("libtpu") or _is_installed("torch_neuronx")
    return switched_on and not meant and _is_installed("torch_xla")


def _is_installed(module: str) -> bool:
    """Returns whether a package is installed. It is not imported, because the import may be what hangs."""
    return module in sys.modules or importlib.util.find_spec(module) is not None
