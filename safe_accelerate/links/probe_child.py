"""The probe's child process: a script that sends known values over the link and checks what arrives.

It runs in a process of its own, because NCCL reads its settings only once and a hung communicator cannot safely be
ended. The parent enforces the time limits, and kills this process. This script imports nothing from safe_accelerate, so
nothing in it is patched.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any


def send(kind: str, text: str) -> None:
    """Sends one message to the parent, over the descriptor that the first command-line argument names."""
    os.write(int(sys.argv[1]), json.dumps([kind, text]).encode() + b"\n")


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]  # Use the job's path, so that this imports the same torch as the job.
    sys.excepthook = lambda _, error, __: send("inconclusive", f"the probe could not run: {error!r:.300}")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

SIZES = {"4 B": 4, "64 KiB": 2**16, "16 MiB": 2**24}  # NCCL picks its protocol and its route by size
_NO_LIMIT = timedelta(days=1)
# These are primes so that a shifted block is noticed, and small so that float32 sums stay exact.
_PERIOD, _RANK_PERIOD = 251, 61
# Errors with these words are not the link's fault. The probe needs memory that the job may not need, and may have
# guessed the rank's GPU wrongly.
_NOT_THE_LINK = (
    "out of memory", "failed to cuda", "duplicate gpu", "invalid usage", "busy or unavailable", "no gpus",
    "one cuda device",
)  # fmt: skip


class Exercises:
    """The collectives to run. Each takes a number of elements, and returns whether the right values arrived."""

    def __init__(self, rank: int, size: int, device: Any) -> None:
        self.rank, self.size = rank, size
        self.positions = (torch.arange(max(SIZES.values()) // 4, dtype=torch.int32, device=device) % _PERIOD).float()
        self.pattern(1, 0).mul(1).zero_().equal(self.pattern(1, 0))  # loads the kernels before the clock starts

    def pattern(self, count: int, rank: int) -> Any:
        """Returns the `count` known values that `rank` sends."""
        return self.positions[:count] + (1 + rank % _RANK_PERIOD)

    def __iter__(self) -> Iterator[tuple[str, Callable[[int], bool], int]]:
        for label, size in SIZES.items():
            for exercise in (self.all_gather, self.all_reduce, self.broadcast):
                yield f"{exercise.__name__} of {label}", exercise, size // 4

    def all_gather(self, count: int) -> bool:
        share = max(count // self.size, 1)
        received = [self.positions.new_zeros(share) for _ in range(self.size)]
        dist.all_gather(received, self.pattern(share, self.rank))
        return all(part.equal(self.pattern(share, rank)) for rank, part in enumerate(received))

    def all_reduce(self, count: int) -> bool:
        dist.all_reduce(total := self.pattern(count, self.rank))
        offsets = sum(1 + rank % _RANK_PERIOD for rank in range(self.size))
        return bool(total.equal(self.positions[:count] * self.size + offsets))

    def broadcast(self, count: int) -> bool:
        intact = True
        for root in (0, self.size - 1):  # from both ends, as a link may work one way only
            values = self.pattern(count, root) if self.rank == root else self.positions.new_zeros(count)
            dist.broadcast(values, root)
            intact &= values.equal(self.pattern(count, root))
        return intact


def take_device(named: str, local_rank: int) -> Any:
    """Selects the GPU as accelerate does, unless the job has named one."""
    device = torch.device(named or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count() if device.index is None else device.index)
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # newer torch binds the group to this device
    return device


def run(job: dict[str, Any], wait_for_parent: Callable[[], object]) -> None:
    """Prepares the GPU, waits for the parent's signal to start, runs every collective, and sends the outcome.

    Raises if the probe cannot run for a reason other than the link.
    """
    rank, size, backend = job["rank"], job["size"], job["backend"]
    if backend == "nccl" and not dist.is_nccl_available():
        raise RuntimeError("this build of torch has no NCCL")
    device = take_device(job["device"], job["local_rank"])
    exercises = Exercises(rank, size, device)
    host, port = job["address"]
    store = dist.PrefixStore(job["prefix"], dist.TCPStore(host, port, timeout=_NO_LIMIT))
    send("ready", str(device))
    wait_for_parent()
    step = "connecting"
    try:
        # gloo connects here, and so may NCCL, so this is part of the test.
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_NO_LIMIT)
        if backend == "nccl" and device.type == "cuda":
            # This returns once NCCL has connected. The next step waits for the all-reduce itself.
            dist.all_reduce(exercises.pattern(1, rank))
        for step, exercise, count in exercises:
            send("step", step)
            if not exercise(count):
                # Continue after wrong values, or the peers would be left waiting.
                send("corrupt", f"{step} delivered wrong values")
    except RuntimeError as error:
        if isinstance(error, NotImplementedError):
            raise
        if "NCCL" in str(error) and "Last error:" not in str(error) and (reason := nccls_last_error()):
            error = RuntimeError(f"{error}\nLast error:\n{reason}")
        if any(words in str(error).lower() for words in _NOT_THE_LINK):
            raise error
        send("error", f"{step} failed: {reason_of(error)}")
    else:
        send("passed", "passed")


def nccls_last_error() -> str:
    """Returns NCCL's own last error message, or "".

    That message tells a lack of memory apart from a broken link, and nccl2 leaves it out when a start fails.
    """
    for scope in (None, torch._C.__file__):  # in the order in which the loader resolves torch's own calls
        if function := getattr(ctypes.CDLL(scope), "ncclGetLastError", None):
            function.restype = ctypes.c_char_p
            return str((function(None) or b"").decode(errors="replace").strip())
    return ""


def reason_of(error: Exception) -> str:
    """Returns the line of an error's message that gives the reason: the last for NCCL, and otherwise the first."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return (lines[-1] if "Last error:" in lines[:-1] else lines[0])[:300]


def main() -> None:
    with open(int(sys.argv[1]), "rb") as from_parent:
        job = json.loads(from_parent.readline())
        try:
            run(job, from_parent.readline)
        except Exception as error:
            send("inconclusive", f"the probe could not run: {reason_of(error)}")
        from_parent.read()  # leaving now would break the link under peers that have not finished
    os._exit(0)


if __name__ == "__main__":
    main()
