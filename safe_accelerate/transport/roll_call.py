"""Finds out whether every rank will take part in a probe, and what the job runs on."""

import inspect
import os
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import settings, signals
from ..diagnosis.report import Place, Row
from ..diagnosis.wording import digest
from ..watch import rank, stacks
from ..watch.board import Board
from ..watch.job import Job
from . import driver, environment, ladder, prober
from .council import CalledOff, Council
from .ladder import Site
from .waiting import Countdown, without_harm

# A rank that is late cannot be told from one that runs without us, so the wait for either has to be short.
_LEAST_WAIT, _LONGEST_WAIT = 10.0, 30.0
_SECONDS_TO_ANSWER = 4.0  # for a rank that has joined the job, and may have this feature off
_DRIVER_SECONDS = 10.0
_ENGINES = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}


class Roll(NamedTuple):
    site: Site
    key: str  # equal for jobs that a probe cannot tell apart
    host_key: str  # the same for this host's part in them, whichever the other hosts are
    step_seconds: float
    transports: set[str]  # the settings of all ranks
    rows: list[Row]


def convene(job: Job, group_timeout: float) -> Council:
    """Raises CalledOff, on all ranks alike, unless all of them come in time."""
    limit = settings.current.limit(group_timeout)
    wanted = max(min(limit, _LONGEST_WAIT), _LEAST_WAIT, settings.current.probe_timeout or 0)
    with without_harm(wanted, group_timeout) as seconds:
        return _call_the_roll(job, _board(job, seconds), seconds)


def _call_the_roll(job: Job, board: Board, seconds: float) -> Council:
    council = Council(board, "start-up", job.rank, range(job.world_size))
    unanswered, last = Countdown(_SECONDS_TO_ANSWER), (0, 0)

    def a_rank_has_declined(answers: int) -> bool:
        nonlocal last
        if job.rank == 0:
            _hurry(job)
        seats = board.count("seats")
        if (seats, answers) != last or seats <= answers:
            unanswered.restart()
        last = seats, answers
        return unanswered.is_over()

    council.gather(None, seconds, a_rank_has_declined)
    return council


def _board(job: Job, seconds: float) -> Board:
    countdown, pause = Countdown(seconds), 0.001
    while (board := job.board) is None:
        if countdown.is_over():
            raise CalledOff
        time.sleep(pause := min(pause * 1.2, max(0.02, job.world_size / 4000)))
        _hurry(job)
    return board


def _hurry(job: Job) -> None:
    """Left to the watchdog's own pace, the handshake would take longer than all the rest of a cached start."""
    rank.watchdog().submit(job.connect, wait=0.5)


def take(council: Council, device: str) -> Roll:
    answers = council.gather(_about_this_rank(len(council.members), device), _DRIVER_SECONDS + _LONGEST_WAIT)
    ranks = [answers[member] for member in council.members]
    site = Site(
        given=[each["given"] for each in ranks],
        nvlink=any(each["nvlink"] for each in ranks),
        several_hosts=len({each["machine"] for each in ranks}) > 1 or any(each["has_remote_peers"] for each in ranks),
        engine=max(each["engine"] for each in ranks),
    )
    rows = [
        Row(member, "not probed again", each["place"] and Place(*each["place"]), each["host"], each["device"] or None)
        for member, each in enumerate(ranks)
    ]
    parts = [[each["machine"], each["stack"], each["device"]] for each in ranks]
    own = [part for part in parts if part[0] == answers[council.rank]["machine"]]
    host_key = digest(own if own == parts else [*own, "with other hosts"])
    seconds, transports = max(each["seconds"] for each in ranks), {each["transport"] for each in ranks}
    return Roll(site, digest(parts), host_key, seconds, transports, rows)


def _about_this_rank(world_size: int, device: str) -> dict[str, Any]:
    found, nccl = driver.read(_DRIVER_SECONDS), environment.nccl_settings()
    relevant = {name: value for name, value in nccl.items() if not name.startswith("NCCL_DEBUG")}
    gpus = [[gpu.uuid for gpu in found.gpus], *map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"))]
    # Containers on one host share its boot id, but not these.
    container = [_shared_memory_size(), *map(os.environ.get, ("LD_PRELOAD", "LD_LIBRARY_PATH", "GLOO_SOCKET_IFNAME"))]
    local_size = os.environ.get("LOCAL_WORLD_SIZE", "")
    return {
        "host": socket.gethostname(),
        "machine": digest([socket.gethostname(), _boot_id(), nccl.get("NCCL_HOSTID")]),
        "stack": digest([gpus, found.version, _nccl_version(), str(torch.__version__), relevant, container]),
        "device": device,
        "given": {name: nccl[name] for name in ladder.VARIABLES if name in nccl},
        "nvlink": any(gpu.nvlink for gpu in found.gpus),
        "has_remote_peers": local_size.isdecimal() and int(local_size) < world_size,
        "engine": _engine(),
        "seconds": prober.step_seconds(world_size),
        "transport": settings.current.transport,
        "place": stacks.here(),
    }


def _boot_id() -> str | None:
    with signals.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return None


def _shared_memory_size() -> int | None:
    with signals.suppress(OSError):
        return os.statvfs("/dev/shm").f_blocks
    return None


def _nccl_version() -> object:
    with signals.suppress(AttributeError, RuntimeError):  # a build without NCCL
        return torch.cuda.nccl.version()
    return None


def _engine() -> str:
    """Accelerator sets the variable itself when it is given a plugin, but not for a parallelism config."""
    for variable, name in _ENGINES.items():
        if os.environ.get(variable, "").lower() in ("true", "1"):
            return name
    for frame in stacks.frames(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "accelerate.accelerator" and frame.f_locals.get("parallelism_config"):
            return _ENGINES["ACCELERATE_USE_PARALLELISM_CONFIG"]
    return ""
