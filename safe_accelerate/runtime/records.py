"""Plain data that ranks send to each other: waits, errors and requests to stop. It needs no torch."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

from .. import settings
from ..report.causes import Cause
from ..report.schema import Place, Report, Row
from ..report.text import digest, runs

JOIN = "join"  # the channel on which ranks wait for each other to start
STEP_BYTES, RNG_BYTES = 8, 2**16  # of the memory that a rank shares with its monitor, in that order
STATE_FILE, STEP_FILE = "safe_accelerate_rank", "safe_accelerate_step"  # the files in memory that the monitor reads
Runs = list[tuple[int, int]]  # of consecutive ranks, first and last


class Blocking(IntEnum):
    """How surely an unfinished operation blocks a thread."""

    NONE = 0  # asynchronous: the thread does something else
    LIKELY = 1
    CERTAIN = 2


class Raised(NamedTuple):
    """An exception, and the user's line that it came from."""

    text: str
    place: Place | None
    step: int = 0


class Membership(NamedTuple):
    """A rank's place in its latest job. It is enough to reach the other ranks after this rank has left or died."""

    rank: int
    world_size: int
    launch: str  # the same on all ranks, and different after a restart
    address: tuple[str, int] | None = None  # of the store
    attempt: str | None = None


class Exit(NamedTuple):
    """How one rank ended."""

    row: Row
    cause: Cause | None  # None if it has not failed
    stack: list[str]
    time: float
    is_line_exact: bool = True
    is_secondary: bool = False  # it may only be a consequence of another rank's failure
    was_terminated: bool = False  # it has been told to end
    backend_error: str | None = None

    @classmethod
    def of(cls, value: list[Any]) -> "Exit":
        """Decodes an Exit from its JSON value."""
        row, cause, *rest = value
        return cls(Row.decode(row), cause and Cause(*cause), *rest)


@dataclass
class Wait:
    """The oldest unfinished operation of one rank on one channel.

    A channel is a sequence of operations that all its members must make in the same order: one backend of one
    process group, or a point at which we make ranks wait.
    """

    channel: str
    number: int  # its position in the channel; 0 where positions cannot be trusted
    op: str
    members: Runs
    seconds: float
    limit: float  # longest wait without progress
    group_timeout: float  # what upstream would allow
    longest: float  # longest wait for a working rank
    blocking: Blocking = Blocking.CERTAIN
    cause: str = ""  # what in the user's terms led to it; one of frames.CAUSES
    phase: str = ""  # one of frames.PHASES
    place: Place | None = None
    branches: list[str] = field(default_factory=list)  # the `if` and `else` lines that enclose the user's line
    origin_unsure: bool = False  # it may have been begun elsewhere than at `place`
    peer: int | None = None  # of a send or a recv
    has_user_timeout: bool = False  # the script gave it a timeout, and may catch that
    may_be_survived: bool = False  # the script handles NCCL's errors itself, and may abort it from any thread
    all_gather: str | None = None  # the topic of a wait of our own, which we can cancel
    error: str | None = None  # the backend gave up on it
    connecting: float = 0.0  # if NCCL is making its communicator: how long that may take once all ranks have come
    issued: int = 0  # when the host began it, on this rank's own clock
    behind: list[str] = field(default_factory=list)  # channels whose waits stand before it on its stream
    holds_stream: bool = False  # no NCCL operation that this rank begins can start before it ends

    @classmethod
    def of(cls, channel: str, number: int, op: str, members: Runs, timeout: float, **rest: Any) -> "Wait":
        """Makes a wait whose limits follow from the group's `timeout` and the settings."""
        limits = settings.current.limit(timeout), timeout, settings.current.longest_wait(timeout)
        return cls(channel, number, op, members, 0.0, *limits, **rest)

    def between(self, rank: int, peer: int | None) -> "Wait":
        """Returns a copy of this wait for a send or a recv, which has a channel of its own."""
        members = self.members if peer is None else runs({rank, peer})
        channel = f"p2p {rank} {self.op} {peer} {self.channel}"
        return replace(self, channel=channel, number=0, members=members, peer=peer)

    @property
    def is_on_gpu(self) -> bool:
        return self.channel.endswith("nccl")

    @property
    def ranks(self) -> list[int]:
        return [rank for first, last in self.members for rank in range(first, last + 1)]


class FirstIndices(tuple[Any, ...]):
    """The start of a list of indices that is too long to copy in full."""

    full_length: int


@dataclass(slots=True)
class Batch:
    """A batch that a loader has returned. Do not keep this object, or its tensors stay in memory."""

    dataset: Any
    source: Any  # accelerate's loader, or else torch's iterator
    number: int  # in its epoch, from 0
    indices: Any  # as the sampler gave them, or `FirstIndices`; None if they are not known
    value: Any
    begins_a_skip: bool = False  # Many batches that emit no events will follow. See `epochs.Skip`.
    is_prepared: bool = False
    is_last: bool = False  # only accelerate's loaders know that


class Pace(NamedTuple):
    """A rank's mean step time, and the fractions of it spent on loading data and on waiting for other ranks."""

    seconds: float
    data: float
    waiting: float

    @property
    def compute(self) -> float:
        return max(1 - self.data - self.waiting, 0.0)

    def __str__(self) -> str:
        step = f"{self.seconds * 1000:.0f} ms" if self.seconds < 1 else f"{self.seconds:.2f} s"
        return f"{step} a step: {self.data:.0%} data, {self.compute:.0%} compute, {self.waiting:.0%} waiting"


class RescueCandidate(NamedTuple):
    """What one rank has that a rescue can use."""

    why_not: str | None  # why this rank cannot save alone; None if it can
    steps: int = 0
    rng: str = ""  # its latest RNG states, encoded
    machine: str = ""  # its pid namespace
    pid: int = 0


class StopRequest(NamedTuple):
    """What one rank sends to stop them all."""

    report: Report
    ranks: int = 1  # how many ranks are able to stop
    savers: Sequence[tuple[int, str, int]] = ()  # for each rank that is saving: its rank, pid namespace and pid
    limit: float = 0.0  # the longest wait without progress
    channels: Sequence[str] = ()  # the channels on which ranks are stuck
    may_be_caught: bool = False  # upstream would raise an error there, and the script may go on after it
    seconds_left: float = math.inf  # until a wait would have failed without us, and the launcher would end the job

    @property
    def save_limit(self) -> float:
        """The seconds for which a save may show no progress before the stop no longer waits for it."""
        return min(max(self.limit, 60), 600)

    @classmethod
    def decode(cls, text: str) -> "StopRequest":
        report, *rest = json.loads(text)
        return cls(Report(report), *rest)


@dataclass
class RescueSave:
    """One call of the script's save by a rescue."""

    doubts: list[str]  # why its state may differ from that of a regular checkpoint
    paths: list[str] = field(default_factory=list)  # to which it has begun to save
    spared: str | None = None  # the checkpoint that it was kept from replacing
    is_spared_ours: bool = False  # whether this process has recently saved `spared`


def launch_from_environment() -> str:
    """Returns an id of this launch that needs no store, from the launcher's variables and Slurm step or pid."""
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID")
    step = os.environ.get("SLURM_STEP_ID") or os.getppid()
    return digest([step, *map(os.environ.get, names)])
