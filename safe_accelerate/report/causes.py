"""Describes why a rank ended, and says whether a retry may help. A cause is named only if there is evidence for it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .schema import Row
from .text import name_hosts, name_ranks

OUT_OF_GPU_MEMORY, OUT_OF_HOST_MEMORY = "ran out of GPU memory", "ran out of host memory"
SOMETHING_IS_KEPT = (
    "Something that the script keeps is growing, such as a list of outputs, a running total or a cache. "
    "More memory or a smaller batch would only delay the failure."
)
_CHECK_THE_HOST = "Run the job again on other hosts, and look for Xid errors in this one's kernel log (`dmesg`)."
LESS_HOST_MEMORY = "Ask for more memory, or use less: fewer loader workers, a smaller prefetch, no dataset held whole."
_WHO_KILLS = (
    "The kernel does that when memory runs out, and so do schedulers. The host's kernel log (`dmesg`) says which."
)
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")


class Cause(NamedTuple):
    """How a rank ended."""

    what: str  # follows the rank's name in a report's summary
    state: str  # shown in the rank's row
    advice: str
    retryable: bool
    detail: str = ""  # ends the summary
    kind: str = "rank_exited"
    note: str = ""  # shown in the rank's row instead of `state`; ranks that failed in the same way may differ in it


# Each key is a pattern for an error's type and first line, and the first match wins. Each value holds what happened,
# the advice, and whether a retry may help.
_ERRORS = {
    r"DataLoader worker \(pid.*Bus error": (
        "lost a loader worker to a bus error",
        "Workers pass batches through /dev/shm, and a bus error usually means that it is full.\n"
        "Give the container more (--shm-size=8g or --ipc=host), or use fewer workers.",
        False,
    ),
    r"DataLoader worker \(pid.*(signal: (Killed|Terminated)|exited unexpectedly$)": (
        "lost a loader worker",
        f"The worker was ended from outside. {_WHO_KILLS}",
        True,
    ),
    r"DataLoader worker \(pid": (
        "lost a loader worker",
        "The worker crashed or exited. Run with num_workers=0 to see on which sample and line.",
        False,
    ),
    r"DefaultCPUAllocator|^MemoryError|Cannot allocate memory": (OUT_OF_HOST_MEMORY, LESS_HOST_MEMORY, False),
    r"(CUDA|HIP|XPU|MPS)\b.*out of memory|^(\w+\.)*OutOfMemoryError|STATUS_ALLOC_FAILED": (
        OUT_OF_GPU_MEMORY,
        "Use a smaller batch with gradient accumulation, gradient checkpointing, or a sharded model.",
        False,
    ),
    r"\b(CUDA|HIP|NVML|NCCL)\b.*(ECC error|uncorrectable|fallen off the bus|GPU is lost|hardware error|\bXid\b)": (
        "met a GPU hardware error",
        f"The script is not at fault. {_CHECK_THE_HOST}",
        True,
    ),
    r"CUDA.*(busy or unavailable|unknown error|system not yet initialized|driver initialization failed)": (
        "could not use its GPU",
        f"Run `safe-accelerate doctor` on that host. {_CHECK_THE_HOST}",
        True,
    ),
    r"CUDA error: (device-side assert|an illegal|misaligned)": (
        "had a kernel fail",
        "Kernels run after their call has returned, so the line may be a later one. Run with CUDA_LAUNCH_BLOCKING=1.",
        False,
    ),
    r"^OSError: \[Errno \d+\] (Input/output error|Stale file handle|Transport endpoint is not connected)": (
        "met a storage error",
        "The disk or the network file system has failed. A retry may well succeed.",
        True,
    ),
    r"^[\w.]*(HTTP\w*|Connection)Error\b.*\b(429|50[0234])\b"
    r"|^(requests|urllib3|httpx|aiohttp|botocore)\.[\w.]*(Connect|Timeout|MaxRetry|Protocol|ChunkedEncoding)": (
        "could not reach a server",
        "The server or the network has failed, or is turning requests away. A retry may well succeed.",
        True,
    ),
}
_SAY_ENOUGH = (OUT_OF_GPU_MEMORY, OUT_OF_HOST_MEMORY)


def of_error(text: str, was_memory_short: bool = False) -> Cause:
    """Returns the cause for an exception, given its type and first line as `text`.

    `was_memory_short` means that the kernel has just killed a process of this job for lack of memory.
    """
    state = f"raised {text.partition(':')[0].rpartition('.')[2]}"
    what, advice, retryable = next(
        (known for pattern, known in _ERRORS.items() if re.search(pattern, text)), ("failed", "", False)
    )
    if was_memory_short and what == "lost a loader worker":
        return Cause(f"{what} for lack of host memory", state, LESS_HOST_MEMORY, True)
    if what in _SAY_ENOUGH:
        return Cause(what, state, f"{text}\n{advice}", retryable)
    return Cause(what, state, advice or "Its traceback is in the job's log.", retryable, text)


def of_signal(name: str | None, was_memory_short: bool = False, growth: str = "") -> Cause:
    """Returns the cause for a rank that a signal ended. `name` is None if the signal is unknown.

    `growth` says how the rank's memory grew, if it did.
    """
    if name in _CRASHES:
        advice = "Native code has crashed: an extension, a driver or torch itself. Look at the end of its log."
        # SIGBUS can come from a failed disk or failed memory, so a retry may help.
        return Cause(f"crashed with {name}", "crashed", advice, name == "SIGBUS")
    if was_memory_short and name in (None, "SIGKILL"):
        remedy, detail = (SOMETHING_IS_KEPT, f"its memory {growth}") if growth else (LESS_HOST_MEMORY, "")
        advice = f"The kernel's counter for the job's cgroup shows that kill.\n{remedy}"
        return Cause("was killed for lack of host memory", "was killed", advice, True, detail)
    advice = _WHO_KILLS if name in (None, "SIGKILL") else "A scheduler sends that when it preempts or cancels a job."
    return Cause(
        f"was killed by {name}" if name else "was killed", "was killed", f"It was ended from outside. {advice}", True
    )


def of_exit_code(code: int) -> Cause:
    """Returns the cause for a rank that exited with this code and skipped Python's normal shutdown."""
    advice = "It left through os._exit, or through exit() in native code. Look at the end of its log."
    return Cause(f"exited abruptly with code {code}", f"exited with {code}", advice, True)


PREEMPTED = Cause(
    "left after SIGTERM", "left after SIGTERM", "It was told to end, as in a preemption, and the others were not.", True
)
INTERRUPTED = Cause("was interrupted", "interrupted", "", False)
GONE = Cause(
    "ended without reporting an error",
    "process is gone",
    "It was killed, has crashed, or has left through os._exit.\nSee the end of its log, and its host's kernel log.",
    True,
)
NODE_LOST = Cause(
    "stopped answering",
    "no answer",
    "Its host is down or cut off, or its processes were killed together with their launcher.\n"
    "Run the job again without that host.",
    True,
    "the node is lost",
)
LOST_CONTACT = Cause(
    "lost contact with other ranks", "lost contact", "Look at the other ranks' logs and at the network.", True
)
ABORTED_ON_NCCL = Cause(
    "was aborted by a native thread",
    "aborted",
    "torch's NCCL watchdog does that after a timeout or an error of the link. Its reason is at the end of the log.",
    True,
)
UNLIKE_SIZES = Cause(
    "aborted inside a gloo collective",
    "aborted",
    "gloo aborts when a rank receives more than it expects, so the ranks sent tensors of different sizes, or are in "
    "different collectives.\nWith a sharded model, every rank has to run the same modules in the same order: give a "
    "rank that would skip one a dummy input.",
    False,
    "ranks passed it different sizes",
    "collective_mismatch",
)


def summary(rows: Sequence[Row], cause: Cause, with_line: bool = True) -> str:
    """Returns a report's summary, such as "rank 1 (node07) ran out of GPU memory at step 5, train.py:25"."""
    first, hosts = rows[0], name_hosts(row.host for row in rows)
    step = None if first.step is None else f"step {first.step:,}"
    where = ", ".join(str(each) for each in (step, with_line and first.place) if each)
    text = name_ranks(row.rank for row in rows) + (f" ({hosts})" if hosts else "")
    text += " " + (cause.what.replace("was ", "were ", 1) if len(rows) > 1 else cause.what)
    return text + (f" at {where}" if where else "") + (f": {cause.detail}" if cause.detail else "")
