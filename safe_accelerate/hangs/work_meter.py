"""Measures whether this rank is really working, from its use of CPU, disk, network and GPU."""

import contextlib
import glob
import math
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

from ..compat import torch_internals
from ..runtime import state
from ..system import background, processes, tcp
from ..system.clock import Clock

# The thresholds for work. A sleep-and-retry loop or a logger's heartbeat stays below all three.
CPU_SHARE = 0.05
BYTES_PER_SECOND = 32 * 1024
PAGE_FAULTS_PER_SECOND = 500

_CACHED_READ_WEIGHT = 1 / 32  # polling a status file reads it from the cache over and over
_STARVED_CPU_SHARE, _STARVED_READY_SHARE = 0.01, 0.8
_BUSY_THREAD_SHARE = 0.5  # of the time, spent running or waiting for a core
_TIME_SHARE = 0.002  # Limits sampling in a process with so many threads that a sample is slow.
_SAMPLES_TO_BE_SURE = 3  # a baseline, a sample that finds no work, and one that also compares child processes
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_NVML_SECONDS = 0.3
_PROC_FILE_BYTES = 4096


class Usage(NamedTuple):
    """The CPU seconds, bytes of I/O and page faults of a thread or a process so far."""

    cpu: float = 0.0
    traffic: float = 0.0
    faults: float = 0.0
    queued: float = 0.0  # seconds spent ready to run, waiting for a core


# Takes the native ids of the busy threads, and the seconds since the last sample. If some thread may be busy-waiting,
# it returns the threads that do real work. Otherwise it returns None, and all CPU time counts.
ThreadsAtWork = Callable[[set[int], float], set[int] | None]


class WorkMeter:
    """Notes when this process last worked, by comparing each sample of its resource usage with the one before."""

    def __init__(self, clock: Clock, bytes_per_second: float = BYTES_PER_SECOND) -> None:
        self._clock, self._bytes_per_second = clock, bytes_per_second
        self.worked_at = self.gpu_worked_at = -math.inf
        self.reset()

    def reset(self) -> None:
        self.is_spinning = False
        self._samples, self._sampled_at, self._cost, self._own = 0, 0.0, 0.0, Usage()
        self._threads: dict[int, Usage] = {}
        self._others: dict[object, Usage] | None = None

    @property
    def is_sure(self) -> bool:
        """Returns whether enough samples have been taken to say that the process is idle."""
        return self._samples >= _SAMPLES_TO_BE_SURE

    def is_due(self, limit: float) -> bool:
        """Returns whether to sample now, given that the process may be idle for at most `limit` seconds."""
        pause = min(max(limit / 5, 0.45), max(self._cost / _TIME_SHARE, 5.0))
        return not self._samples or self._clock.now - self._sampled_at >= pause

    def sample(self, threads_at_work: ThreadsAtWork, store_port: int | None) -> None:
        """Takes a sample, and updates `worked_at`, `gpu_worked_at` and `is_spinning`.

        Traffic on `store_port` does not count as work. This may wait up to 0.3 s for NVML.
        """
        began, now = time.thread_time(), self._clock.now
        try:
            self._measure(now, threads_at_work, store_port)
        finally:
            self._samples, self._sampled_at, self._cost = self._samples + 1, now, time.thread_time() - began

    def _measure(self, now: float, threads_at_work: ThreadsAtWork, store_port: int | None) -> None:
        """Decides whether the rank has worked since the last sample.

        A driver that busy-waits uses CPU but touches no new memory, so page faults tell it apart from real work.
        """
        (own, threads), seconds = _own_usage(), now - self._sampled_at
        cpu, traffic, faults, queued = _since(self._own, own)
        by_thread = {thread: _since(self._threads.get(thread, Usage()), usage) for thread, usage in threads.items()}
        busy = {thread for thread, used in by_thread.items() if used.cpu + used.queued >= _BUSY_THREAD_SHARE * seconds}
        at_work = threads_at_work(busy, seconds)
        self.is_spinning = False
        if at_work is not None and faults < PAGE_FAULTS_PER_SECOND * seconds:
            counted = [by_thread[thread] for thread in at_work & by_thread.keys()]
            cpu, queued = sum(each.cpu for each in counted), sum(each.queued for each in counted)
            self.is_spinning = bool(self._samples and busy - at_work)
        if cpu >= _STARVED_CPU_SHARE * seconds and cpu + queued >= _STARVED_READY_SHARE * seconds:
            cpu += queued  # On an overloaded host, a rank that is always runnable may get little CPU time.
        working = bool(self._samples) and self._is_work(cpu, traffic, seconds)
        others = None
        if self._samples and not working:  # Listing child processes is slow, so a busy rank skips it.
            others = _usage_of_others(store_port)
            if self._others is not None:
                for name, usage in others.items():
                    before = self._others.get(name, Usage())
                    cpu += max(usage.cpu - before.cpu, 0)
                    traffic += max(usage.traffic - before.traffic, 0)
                working = self._is_work(cpu, traffic, seconds)
        if self._samples and not working and state.current[GpuMeter].is_working():
            working, self.gpu_worked_at = True, now
        if working:
            self.worked_at, self.is_spinning = now, False
        self._threads, self._own, self._others = threads, own, others

    def _is_work(self, cpu: float, traffic: float, seconds: float) -> bool:
        return cpu >= CPU_SHARE * seconds or traffic >= self._bytes_per_second * seconds


def _since(before: Usage, after: Usage) -> Usage:
    return Usage(*(late - early for early, late in zip(before, after, strict=True)))


def _own_usage() -> tuple[Usage, dict[int, Usage]]:
    """Returns the usage of this process, and that of each thread by native id.

    The total includes finished child processes. The calling thread and the store's server threads are left out.
    """
    times = os.times()
    cpu = time.process_time() - time.thread_time() + times.children_user + times.children_system
    _, traffic, faults, _ = _read_usage("/proc/self")
    threads, own, pythons = {}, threading.get_native_id(), {each.native_id for each in threading.enumerate()}
    for task in glob.glob("/proc/self/task/*"):
        with contextlib.suppress(OSError):
            thread = int(os.path.basename(task))
            if thread == own or (thread not in pythons and _read(task, "comm").startswith(b"pt_tcpstore")):
                usage = _read_usage(task)
                cpu -= 0 if thread == own else usage.cpu
                traffic, faults = traffic - usage.traffic, faults - usage.faults
            else:
                threads[thread] = _read_thread(task)
    return Usage(cpu, traffic, faults, sum(each.queued for each in threads.values())), threads


def _read(folder: str, name: str) -> bytes:
    """Reads a file in /proc. With hundreds of threads, pathlib and buffering would be most of a sample's cost."""
    with open(f"{folder}/{name}", "rb", buffering=0) as file:
        return file.read(_PROC_FILE_BYTES)


def _read_thread(folder: str) -> Usage:
    try:
        running, queued = processes.seconds_running_and_queued(folder)
    except FileNotFoundError:  # gVisor, for example, has no scheduler statistics.
        return Usage(_read_usage(folder).cpu)
    return Usage(running, queued=queued)


def _read_usage(folder: str) -> Usage:
    cpu = traffic = faults = 0.0
    with contextlib.suppress(OSError, KeyError):
        fields = _read(folder, "stat").rpartition(b")")[2].split()
        cpu, faults = (int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND, int(fields[7]) + int(fields[9])
        counters = dict(line.split(b": ") for line in _read(folder, "io").splitlines())
        traffic = int(counters[b"wchar"]) + int(counters[b"read_bytes"]) + int(counters[b"rchar"]) * _CACHED_READ_WEIGHT
    return Usage(cpu, traffic, faults)


def _usage_of_others(store_port: int | None) -> dict[object, Usage]:
    """Returns the usage of each child process, and the traffic of each TCP socket except the store's.

    /proc's I/O counters leave out most of that traffic.
    """
    usage: dict[object, Usage] = {}
    for child in (children := processes.descendants()):
        with contextlib.suppress(psutil.Error, OSError):
            usage[child.pid] = Usage(sum(child.cpu_times()[:4]), _read_usage(f"/proc/{child.pid}").traffic)
    for each in [*tcp.own_traffic(), *tcp.traffic_of(child.pid for child in children)]:
        if store_port not in each.ports:
            usage[each.name] = Usage(traffic=each.moved)
    return usage


class GpuMeter:
    """Tells whether this process's GPUs are working.

    It asks NVML, because CUDA may be what is stuck. It asks on another thread, because a bad driver may never answer.
    """

    def __init__(self) -> None:
        self.why_blind: str | None = None  # why the latest query could not tell, or None
        self._lookup: background.Task | None = None
        self._is_working = False

    def is_working(self) -> bool:
        """Returns whether a GPU of this process is working.

        It waits up to 0.3 s for NVML and then returns the previous answer. While an earlier query is still running, it
        returns False.
        """
        if not torch.cuda.is_initialized() or (self._lookup and self._lookup.is_running):
            return False
        self._lookup = background.Task(self._look)
        self._lookup.wait(_NVML_SECONDS)
        return self._is_working

    def _look(self) -> None:
        try:
            devices = [each for each in range(torch.cuda.device_count()) if torch_internals.has_cuda_context(each)]
            answers = [_moves_memory(device) for device in devices]
            self._is_working = any(answers)
            self.why_blind = "another process uses this GPU" if None in answers else None
        except Exception as error:  # the bindings raise more than NVMLError
            self._is_working, self.why_blind = False, f"NVML does not give this GPU's utilization ({error})"


def _moves_memory(device: int) -> bool | None:
    """Returns whether the GPU has memory traffic, which a hung kernel does not cause.

    Returns None if the traffic may belong to another process.
    """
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
