"""What a rank tells the others about itself, and the scene that all the snapshots make."""

import json
import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from .report import Place

JOIN = "join"  # the channel on which ranks wait for each other to start
NOT_A_BARRIER = "not a barrier"  # all that is known of most operations when the flight recorder is off
# The others can end on one rank before a peer has begun them, if NCCL has room to buffer the data.
NEEDS_EVERY_MEMBER = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")
NEVER = 1e9  # seconds ago; JSON has no infinity


class Hold(IntEnum):
    """How firmly an unfinished operation holds a thread."""

    NONE = 0  # asynchronous: the thread does something else
    LIKELY = 1
    CERTAIN = 2


class Collective(NamedTuple):
    """One operation on a channel. None stands for "unknown, or free to differ"."""

    number: int
    op: str | None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    whole_shape_counts: bool = False  # otherwise only the number of elements does
    root: int | None = None

    @property
    def elements(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)


class BarrierSite(NamedTuple):
    places: tuple[Place, ...]  # the call, then its callers
    calls: int
    first: int  # how many barriers came before its first use
    last: int


class Raised(NamedTuple):
    text: str
    place: Place | None


class LocalCall(NamedTuple):
    """A call that needs no peer, so it should simply return."""

    name: str
    seconds: float
    limit: float | None
    place: Place | None


@dataclass
class Wait:
    """The oldest unfinished operation of one rank on one channel.

    A channel is a sequence of operations that all its members must make in the same order: one backend of one
    process group, or one of our own meeting points.
    """

    channel: str
    number: int  # its position in the channel; 0 where positions cannot be trusted
    op: str
    members: list[tuple[int, int]]  # runs of ranks, first and last
    seconds: float
    limit: float  # longest wait without progress
    group_timeout: float  # what upstream would allow
    longest: float  # longest wait for a working rank
    hold: Hold = Hold.CERTAIN
    cause: str = ""  # what in the user's terms led to it; see causes.py
    place: Place | None = None
    branches: list[str] = field(default_factory=list)  # the conditions that its line stands under
    origin_unsure: bool = False  # it may have been begun elsewhere than at `place`
    peer: int | None = None  # of a send or a recv
    scripts_own: bool = False  # the script gave it a timeout, and may catch that
    ballot: str | None = None  # a wait of our own making, which we can call off
    error: str | None = None  # the backend gave up on it
    connecting: float = 0.0  # if NCCL is making its communicator: how long that may take once all ranks have come
    issued: int = 0  # when the host began it, on this rank's own clock
    behind: list[str] = field(default_factory=list)  # channels whose waits stand before it on its stream
    holds_stream: bool = False  # no NCCL operation that this rank begins can start before it ends

    @property
    def is_on_gpu(self) -> bool:
        return self.channel.endswith("nccl")

    @property
    def ranks(self) -> list[int]:
        return [rank for first, last in self.members for rank in range(first, last + 1)]


@dataclass
class Snapshot:
    rank: int
    host: str = ""
    device: str = ""
    machine: str = ""  # equal where process ids mean the same
    pid: int = 0
    bell: int = 0  # the request that this answers
    left: bool = False
    crashed: bool = False  # its script has died of `raised`, though another thread keeps the process alive
    waits: list[Wait] = field(default_factory=list)
    entered: dict[str, int | None] | None = None  # operations begun on each channel; None where not known
    collectives: dict[str, list[Collective]] = field(default_factory=dict)  # the latest, and those about to begin
    free: bool = True  # its main thread is not waiting on a peer
    all_blocked: bool = False  # no thread is left that could begin a collective
    all_still: bool = False  # none of those that could has moved for a while
    busy: bool = False  # it used the CPU in the last second
    idle: float = 0.0  # seconds without work or progress
    spinning: bool = False  # it burns CPU in one call, as a host does that waits for its GPU
    gpu_idle: float = NEVER  # seconds since its GPU was seen to work
    patient: float = 0.0  # seconds left of patience()
    saving: bool = False
    debugging: bool = False
    call: LocalCall | None = None
    raised: Raised | None = None  # the exception that it is handling, or left with
    passing_through: str = ""  # a collective that it has been in too briefly to call a wait
    place: Place | None = None
    seconds_in_place: float = 0.0
    stack: list[str] = field(default_factory=list)
    barriers: list[BarrierSite] = field(default_factory=list)
    backwards: int = 0
    steps: int = 0
    waiting_share: float = 0.0
    neighbours: dict[str, str] = field(default_factory=dict)  # silent ranks on its machine: "gone" or "traced"
    threads: dict[str, list[str]] = field(default_factory=dict)  # all stacks, on request

    def count(self, channel: str) -> int | None:
        return None if self.entered is None else self.entered.get(channel, 0)

    def encode(self) -> str:
        return json.dumps(vars(self), default=vars, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Snapshot":
        snapshot = cls(**_known(cls, json.loads(text)))
        raw: Any = snapshot
        snapshot.waits = [Wait(**_known(Wait, wait | {"place": _place(wait["place"])})) for wait in raw.waits]
        snapshot.collectives = {
            channel: [
                Collective(number, op, dtype, None if shape is None else tuple(shape), *rest)
                for number, op, dtype, shape, *rest in listed
            ]
            for channel, listed in raw.collectives.items()
        }
        snapshot.call = raw.call and LocalCall(raw.call[0], raw.call[1], raw.call[2], _place(raw.call[3]))
        snapshot.raised = raw.raised and Raised(raw.raised[0], _place(raw.raised[1]))
        snapshot.place = _place(raw.place)
        snapshot.barriers = [
            BarrierSite(tuple(Place(*place) for place in places), *counts) for places, *counts in raw.barriers
        ]
        return snapshot


def _known(cls: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The `status` command may be older than the job that it asks."""
    return {name: values[name] for name in cls.__dataclass_fields__.keys() & values.keys()}


def _place(raw: Any) -> Place | None:
    return Place(*raw) if raw else None


@dataclass
class Scene:
    """The job as one reader sees it. A rank in neither `live` nor `silent` has never been heard from."""

    world_size: int
    live: dict[int, Snapshot]  # fresh answers, and the last words of ranks that left
    silent: dict[int, float] = field(default_factory=dict)  # seconds without an answer
    last_seen: dict[int, Snapshot] = field(default_factory=dict)  # of the silent ranks
    dead: set[int] = field(default_factory=set)  # silent ranks whose process is gone
    traced: set[int] = field(default_factory=set)  # silent ranks held by a debugger
    querying: set[int] = field(default_factory=set)  # silent ranks whose watchdog is blocked in CUDA
    formed: bool = True  # every rank has joined the process group, whether or not it imported us
    store_lost: bool = False  # so silence says nothing about a rank

    def known(self, rank: int) -> Snapshot | None:
        return self.live.get(rank) or self.last_seen.get(rank)

    def is_gone(self, rank: int) -> bool:
        return rank in self.dead or (rank in self.live and (self.live[rank].left or self.live[rank].crashed))

    def is_unheard(self, rank: int) -> bool:
        return rank not in self.live and rank not in self.silent
