"""What the kernel can tell about other processes on this machine: ranks, and jobs."""

import contextlib
import fcntl
import functools
import glob
import os
import re
import socket
import struct
from pathlib import Path

import psutil

from . import signals
from .memory_file import MemoryFile, held_by

_LAUNCHER_COMMAND = re.compile(r"torchrun|torch\.distributed\.|accelerate(\.commands\.| )launch")
_PF_EXITING = 4
_FUTEX = {"x86_64": "202", "aarch64": "98"}  # the number of the system call, whose fourth argument is the timeout
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("=Q52xi")


def boot_id() -> str | None:
    with signals.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return None


@functools.cache
def pid_namespace() -> str:
    """Returns a name that two processes share only if pids mean the same to both. It is empty if unknown."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}" if (boot := boot_id()) else ""
    return ""


def state_of(pid: int) -> str | None:
    """Returns "gone" if the process has ended, "traced" if a debugger has stopped it, and otherwise None."""
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return "gone"
    except psutil.AccessDenied:
        return None
    return {psutil.STATUS_ZOMBIE: "gone", psutil.STATUS_DEAD: "gone", psutil.STATUS_TRACING_STOP: "traced"}.get(status)


def start_time(pid: int) -> int | None:
    """Returns when the process started, in clock ticks since boot. Returns None if it has ended, or outside Linux."""
    with signals.suppress(OSError):
        status, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if status in (b"Z", b"X") else int(fields[18])
    return None


def seconds_running_and_queued(folder: str) -> tuple[float, float]:
    """Returns the seconds that a thread has run, and has waited for a CPU. `folder` is its folder in /proc.

    It avoids pathlib and buffering, which would dominate the cost with hundreds of threads.
    """
    with open(f"{folder}/schedstat", "rb", buffering=0) as file:
        running, queued, _ = map(int, file.read(256).split())
    return running / 1e9, queued / 1e9


def seconds_queued(pid: int) -> float:
    """Returns the total seconds that the process's main thread has waited for a CPU, or 0 if that is unknown."""
    with contextlib.suppress(OSError):
        return seconds_running_and_queued(f"/proc/{pid}")[1]
    return 0.0


def waits_with_no_timeout(thread: int) -> bool:
    """Returns whether the thread with this native id is known to wait for a lock with no timeout."""
    with contextlib.suppress(OSError):
        number, *arguments = Path(f"/proc/{thread}/syscall").read_text().split()
        return number == _FUTEX.get(os.uname().machine) and arguments[3] == "0x0"
    return False


def descendants() -> list[psutil.Process]:
    with contextlib.suppress(OSError):  # the script may have used up its descriptors
        return list(psutil.Process().children(recursive=True))
    return []


def has_ended(process: psutil.Process) -> bool:
    return not process.is_running() or state_of(process.pid) == "gone"


def is_launcher(process: psutil.Process) -> bool:
    return bool(_LAUNCHER_COMMAND.search(" ".join(process.cmdline()[:3])))


def is_exiting(stat: str) -> bool:
    """Returns whether a process is exiting or gone, given its /proc/PID/stat line, which is empty once it is reaped."""
    return not stat or bool(int(stat.rpartition(")")[2].split()[6]) & _PF_EXITING)


def exit_status(stat: str, pidfd: int | None = None) -> int | None:
    """Returns the `wait` status of a process that is not our child, or None if it is unknown.

    The status comes from the process's /proc/PID/stat line. Once the process has been reaped, only `pidfd` has it, and
    only from Linux 6.15.
    """
    fields = stat.rpartition(")")[2].split()
    if len(fields) > 49 and is_exiting(stat) and int(fields[49]):
        return int(fields[49])
    if pidfd is None:  # There is none before Linux 5.3, or with conda's Python.
        return None
    with contextlib.suppress(OSError):
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        return int(_PIDFD_INFO.unpack(info)[1]) if _PIDFD_INFO.unpack(info)[0] & _PIDFD_INFO_EXIT else None
    return None


@functools.cache
def _oom_file() -> Path | None:
    """Returns the cgroup file that counts OOM kills.

    Parents are tried too, as a container mounts its cgroup as root.
    """
    with signals.suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines()
        listed = dict(line.split(":", 2)[1:] for line in lines)
        root, name = ("memory", "memory.oom_control") if "memory" in listed else ("", "memory.events")
        own = Path("/sys/fs/cgroup", root, listed.get(root, "").lstrip("/"))
        return next((folder / name for folder in [own, *own.parents] if (folder / name).exists()), None)
    return None


def oom_kills() -> int | None:
    """Returns how many processes of this cgroup the kernel has killed for lack of memory, or None if unknown."""
    with signals.suppress(OSError):
        if (file := _oom_file()) and (count := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE)):
            return int(count[1])
    return None


def is_read_by_this_job(descriptor: int) -> bool:
    """Returns whether the descriptor is a pipe or a terminal that this process or a descendant reads.

    Such a reader, like `tee`, may wait for every writer to close it, so the monitor must not inherit the descriptor.
    """
    target = os.readlink(f"/proc/self/fd/{descriptor}")
    if not target.startswith(("pipe:", "/dev/pts/")):
        return False
    other_end = target if target.startswith("pipe:") else "/dev/ptmx"
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        for link in glob.glob(f"/proc/{process.pid}/fd/*"):
            with signals.suppress(OSError):
                if os.readlink(link) == other_end and os.lstat(link).st_mode & 0o400:
                    return True
    return False


def list_job(host: str, port: int) -> MemoryFile | None:
    """Makes this job visible to `find_jobs` for as long as the returned file is open."""
    with signals.suppress(OSError):
        return MemoryFile(f"safe_accelerate {host} {port}")
    return None


def of_this_user() -> list[int]:
    found = []
    for process in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError):
            found += [int(os.path.basename(process))] * (os.stat(process).st_uid == os.getuid())
    return found


def find_jobs() -> list[tuple[str, int]]:
    """Returns the store addresses of this user's jobs on this host."""
    names = {name for pid in of_this_user() for _, name in held_by(pid)}
    matches = (re.fullmatch(r"safe_accelerate (\S+) (\d+)", name) for name in names)
    return sorted((match[1], int(match[2])) for match in matches if match)
