"""Tells from /proc whether a process is getting on with a save. It imports only the standard library.

Run as a script, it is the child process of `gil_guard.py`.
"""

import contextlib
import glob
import math
import os
import select
import signal
import sys
import time
from pathlib import Path

_LEAST_BYTES = 2**18  # A log or a heartbeat stays below this.
_LEAST_MEMORY = 2**24
_CACHED_READ_WEIGHT = 1 / 32
_SAMPLE_SECONDS = 0.5
_LONGEST_DISK_WAIT = 120.0  # A disk that has not answered by then is taken to hang.


class Activity:
    """Counts the signs that a process is saving: it moves bytes, it fills memory, or it waits for a disk."""

    def __init__(self, pid: int, longest_disk_wait: float = _LONGEST_DISK_WAIT) -> None:
        self._folder, self._signs, self._longest_disk_wait = f"/proc/{pid}", 0, longest_disk_wait
        self._stuck: set[str] | None = None  # the threads that have waited since the first look, as on a dead mount
        self._bytes, self._memory = 0.0, 0
        self._sampled_at, self._moved_at = -math.inf, time.monotonic()

    def signs(self, is_flushing: bool = False) -> int:
        """Returns a number that grows while the process is active. The caller may know of a flush that /proc hides."""
        if (now := time.monotonic()) - self._sampled_at < _SAMPLE_SECONDS:
            return self._signs
        self._sampled_at, (moved, memory, is_on_a_disk) = now, self._sample()
        if abs(moved - self._bytes) >= _LEAST_BYTES or memory - self._memory >= _LEAST_MEMORY:
            self._bytes, self._memory, self._moved_at = moved, max(memory, self._memory), now
        is_waiting = (is_flushing or is_on_a_disk) and now - self._moved_at < self._longest_disk_wait
        self._signs += is_waiting or self._moved_at == now
        return self._signs

    def _sample(self) -> tuple[float, int, bool]:
        moved, waiting = _bytes_moved(self._folder), set()
        for thread in glob.glob(f"{self._folder}/task/*"):
            name = _read(thread, "stat").partition(b"(")[2]
            if name.startswith(b"pt_tcpstore"):  # The store's server answers the ranks that wait for the save.
                moved -= _bytes_moved(thread)
            if waits_for_a_disk(thread):
                waiting.add(thread)
            moved += sum(_bytes_moved(f"/proc/{int(child)}") for child in _read(thread, "children").split())
        pages = _read(self._folder, "statm").split()[1:2]
        self._stuck = waiting if self._stuck is None else self._stuck & waiting
        return moved, sum(map(int, pages)) * os.sysconf("SC_PAGE_SIZE"), bool(waiting - self._stuck)


def waits_for_a_disk(folder: str) -> bool:
    """Returns whether the thread with this folder in /proc waits for a file system.

    A network file system sends most of a file as that is closed, and no counter moves meanwhile.
    """
    return _read(folder, "stat").rpartition(b") ")[2][:1] == b"D" or _read(folder, "wchan") == b"request_wait_answer"


def _read(folder: str, name: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(folder, name).read_bytes()
    return b""


def _bytes_moved(folder: str) -> float:
    """A counter that is missing counts as 0, since gVisor has had other names for some."""
    fields = _read(folder, "io").split()
    counters = dict(zip(fields[::2], map(int, fields[1::2]), strict=False))
    moved = sum(counters.get(name, 0) for name in (b"wchar:", b"write_bytes:", b"read_bytes:"))
    return moved + counters.get(b"rchar:", 0) * _CACHED_READ_WEIGHT


def _kill_once_frozen(pid: int, seconds: float) -> None:
    """Kills the parent after that many seconds with no heartbeat on standard input and no activity."""
    signs, silence = (activity := Activity(pid)).signs(), 0.0
    while os.getppid() == pid:
        if select.select([0], [], [], _SAMPLE_SECONDS)[0]:
            if not os.read(0, 4096):
                return
            silence = 0.0
            continue
        signs, before = activity.signs(), signs
        silence = silence + _SAMPLE_SECONDS if signs == before else 0.0  # Time in which we were suspended is left out.
        if silence >= seconds:
            with contextlib.suppress(OSError):
                if select.select([], [2], [], 0)[1]:
                    os.write(2, f"\nsafe_accelerate: {sys.argv[3]}\n".encode())
            os.kill(pid, signal.SIGKILL)
            return


if __name__ == "__main__":
    _kill_once_frozen(int(sys.argv[1]), float(sys.argv[2]))
