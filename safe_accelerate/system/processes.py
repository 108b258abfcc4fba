"""What the kernel can tell about other processes on this machine: ranks, and jobs."""

import contextlib
import ctypes
import functools
import glob
import os
import re
import socket
from pathlib import Path
from typing import BinaryIO

import psutil

from . import signals


def boot_id() -> str | None:
    with signals.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return None


@functools.cache
def pid_namespace() -> str:
    """A name that two processes share only if process ids mean the same to both. Empty if unknown."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}" if (boot := boot_id()) else ""
    return ""


def state_of(pid: int) -> str | None:
    """One of "gone", "traced" (held by a debugger) or None."""
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return "gone"
    except psutil.AccessDenied:
        return None
    return {psutil.STATUS_ZOMBIE: "gone", psutil.STATUS_DEAD: "gone", psutil.STATUS_TRACING_STOP: "traced"}.get(status)


def list_job(host: str, port: int) -> BinaryIO | None:
    """Lets `find_jobs` see this job: an in-memory file shows in /proc, only to its user, and goes with the process."""
    with contextlib.suppress(AttributeError, OSError):  # Linux only, and some sandboxes forbid it
        # conda's Python is built without os.memfd_create.
        name = f"safe_accelerate {host} {port}".encode()
        if (descriptor := ctypes.CDLL(None).memfd_create(name, 1)) >= 0:  # closed on exec
            return os.fdopen(descriptor, "rb", buffering=0)
    return None


def find_jobs() -> list[tuple[str, int]]:
    """The stores of this user's jobs on this host."""
    found = set()
    for process in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError):
            for link in os.scandir(f"{process}/fd") if os.stat(process).st_uid == os.getuid() else ():
                with contextlib.suppress(OSError):
                    if match := re.match(r"/memfd:safe_accelerate (\S+) (\d+)", os.readlink(link)):
                        found.add((match[1], int(match[2])))
    return sorted(found)
