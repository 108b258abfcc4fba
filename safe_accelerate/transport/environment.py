"""This machine's NCCL settings, and the things about a machine that are known to make a start-up hang."""

import importlib.util
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from .. import signals
from ..diagnosis.report import Report
from .driver import FAILING, MISMATCH, SILENT, Driver, read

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


class Cause(NamedTuple):
    name: str
    text: str


def nccl_settings() -> dict[str, str]:
    """NCCL also reads two files. The environment beats both, so setting a variable would override them too."""
    found = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    for file in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with signals.suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines() if os.path.isfile(file) else ():
                name, equals, value = line.partition("=")
                if equals and name.startswith("NCCL_"):
                    found.setdefault(name, value)
    return dict(sorted(found.items()))


def free_shared_memory() -> int | None:
    with signals.suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        return usage.free if usage.total else None  # a tmpfs with no limit reports none at all
    return None


def known_causes(driver: Driver, torch_cuda: str | None) -> list[Cause]:
    causes = []
    if driver.trouble:
        causes.append(Cause(f"driver_{driver.trouble}", _DRIVER_TROUBLE[driver.trouble].format(error=driver.error)))
    if driver.cuda and torch_cuda and driver.cuda // 1000 < int(torch_cuda.partition(".")[0]):
        text = (
            f"torch is built for CUDA {torch_cuda}, and driver {driver.version} supports only CUDA "
            f"{driver.cuda // 1000}. Upgrade the driver, or install a torch that is built for it."
        )
        causes.append(Cause("driver_too_old", text))
    if _has_stray_xla():
        text = (
            "torch-xla is installed, and this machine has no TPU. accelerate then uses XLA, even in set_seed. "
            "Run `pip uninstall torch_xla`, or export USE_TORCH_XLA=0."
        )
        causes.append(Cause("torch_xla", text))
    if (free := free_shared_memory()) is not None and free < _LEAST_SHARED_MEMORY:
        text = (
            f"Only {free // 2**20} MiB of shared memory is free in /dev/shm, and NCCL and data loaders need more. "
            "Start the container with --shm-size=8g or --ipc=host, or clear out /dev/shm."
        )
        causes.append(Cause(SHARED_MEMORY, text))
    return causes


def causes_here() -> list[Cause]:
    """Quick enough for a job that is being stopped."""
    build = getattr(sys.modules.get("torch"), "version", None)
    return known_causes(read(_HASTY_DRIVER_SECONDS), getattr(build, "cuda", None))


def spell(causes: list[Cause]) -> str:
    return "\n".join([f"Known causes that are present on {socket.gethostname()}:", *(f"- {c.text}" for c in causes)])


def with_causes(report: Report) -> Report:
    if causes := causes_here():
        report.update(advice=f"{report.advice}\n{spell(causes)}", environment=[cause.name for cause in causes])
    return report


def _has_stray_xla() -> bool:
    switched_on = os.environ.get("USE_TORCH_XLA", "1").upper() in ("1", "ON", "YES", "TRUE")  # as accelerate reads it
    meant = os.environ.get("PJRT_DEVICE", "").upper() in ("TPU", "NEURON") or any(
        map(_is_installed, ("libtpu", "torch_neuronx"))
    )
    return switched_on and not meant and _is_installed("torch_xla")


def _is_installed(module: str) -> bool:
    """Without importing it, which may be the very thing that hangs."""
    return module in sys.modules or importlib.util.find_spec(module) is not None
