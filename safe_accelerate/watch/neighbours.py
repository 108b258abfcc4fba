"""What the kernel can tell about a silent rank on the same machine."""

import contextlib
import functools
import os
import socket
from pathlib import Path

import psutil

from ..diagnosis.wording import digest


@functools.cache
def machine() -> str:
    """Equal for two processes only if process ids mean the same to both."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return digest([socket.gethostname(), boot, os.readlink("/proc/self/ns/pid")])
    return ""


def fates(silent: dict[str, tuple[str, int]]) -> dict[str, str]:
    """From each rank's machine and process id to "gone" or "traced", for those of which either is true."""
    found = {rank: _fate(pid) for rank, (where, pid) in silent.items() if where and where == machine()}
    return {rank: fate for rank, fate in found.items() if fate}


def _fate(pid: int) -> str | None:
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return "gone"
    except psutil.AccessDenied:
        return None
    return {psutil.STATUS_ZOMBIE: "gone", psutil.STATUS_DEAD: "gone", psutil.STATUS_TRACING_STOP: "traced"}.get(status)
