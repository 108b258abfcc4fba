"""What a rank tells the others about itself, and the picture of the job that all those snapshots make."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...report.schema import Place, Row
from ...runtime.records import Pace, Raised, Wait

NOT_A_BARRIER = "not a barrier"  # all that is known of most operations when the flight recorder is off
# The others can end on one rank before a peer has begun them, if NCCL has room to buffer the data.
NEEDS_EVERY_MEMBER = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")
NEVER = 1e9  # seconds ago; JSON has no infinity


class Collective(NamedTuple):
    """One operation on a channel. None stands for "unknown, or free to differ"."""

    number: int
    op: str | None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    whole_shape_counts: bool = False  # otherwise only the number of elements does
    root: int | None = None

    @classmethod
    def decode(cls, raw: list[Any]) -> "Collective":
        return cls(*raw)._replace(shape=None if raw[3] is None else tuple(raw[3]))

    @property
    def elements(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)


class BarrierSite(NamedTuple):
    """A line from which a rank has called barriers."""

    places: tuple[Place, ...]  # the call, then its callers
    calls: int
    first: int  # how many barriers came before its first use
    last: int


class Issued(NamedTuple):
    """One of a rank's latest collectives, and the line that began it."""

    number: int
    site: str  # equal on ranks that began it from the same lines
    op: str
    cause: str
    branches: list[str]
    place: Place | None


class LoaderWorker(NamedTuple):
    """The worker that owes a rank its next batch."""

    number: int
    pid: int
    place: Place | None
    stack: list[str]


class LocalCall(NamedTuple):
    """A call that needs no peer, so it should simply return."""

    name: str
    seconds: float
    limit: float | None
    place: Place | None


@dataclass
class Snapshot:
    """What one rank is doing."""

    rank: int
    host: str = ""
    device: str = ""
    machine: str = ""  # equal where process ids mean the same
    pid: int = 0
    request: int = 0  # the snapshot request that this answers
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
    issued: list[Issued] = field(default_factory=list)  # on request
    step: int = 0
    phase: str = ""
    worker: LoaderWorker | None = None
    stalled_for: float = 0.0  # seconds for which it has seemed stalled outside any collective
    stall_limit: float | None = None
    swallowed: Raised | None = None
    errors_swallowed: int = 0
    resumed: dict[str, str] = field(default_factory=dict)
    signal: str | None = None  # by which it has been told to end
    has_callbacks: bool = False
    local_size: int = 1  # the ranks that its launcher has started
    settings: dict[str, str] = field(default_factory=dict)  # on rank 0
    row: Row | None = None  # for a rank that has failed, which reads no more than a few of these fields
    waiting_share: float = 0.0  # of the watchdog's latest samples
    pace: Pace | None = None
    seconds_since_step: float = NEVER
    process_states: dict[str, str] = field(default_factory=dict)  # silent ranks on its machine: "gone" or "traced"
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
        snapshot.collectives = {name: list(map(Collective.decode, each)) for name, each in raw.collectives.items()}
        snapshot.call = raw.call and LocalCall(raw.call[0], raw.call[1], raw.call[2], _place(raw.call[3]))
        snapshot.raised, snapshot.swallowed = (
            e and Raised(e[0], _place(e[1]), *e[2:]) for e in (raw.raised, raw.swallowed)
        )
        snapshot.worker = raw.worker and LoaderWorker(*raw.worker)._replace(place=_place(raw.worker[2]))
        snapshot.issued = [Issued(*each)._replace(place=_place(each[-1])) for each in raw.issued]
        snapshot.pace = raw.pace and Pace(*raw.pace)
        snapshot.place = _place(raw.place)
        snapshot.barriers = [BarrierSite(tuple(map(Place._make, places)), *counts) for places, *counts in raw.barriers]
        return snapshot


def _known(cls: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The fields that this version has, since the `status` command may be older than the job."""
    return {name: values[name] for name in cls.__dataclass_fields__.keys() & values.keys()}


def _place(raw: Any) -> Place | None:
    return Place(*raw) if raw else None


@dataclass
class JobSnapshot:
    """The job as the leader sees it. A rank in neither `live` nor `silent` has never been heard from."""

    world_size: int
    live: dict[int, Snapshot]  # fresh answers, and the exit snapshots of ranks that left
    silent: dict[int, float] = field(default_factory=dict)  # seconds without an answer
    last_seen: dict[int, Snapshot] = field(default_factory=dict)  # of the silent ranks
    dead: set[int] = field(default_factory=set)  # silent ranks whose process is gone
    traced: set[int] = field(default_factory=set)  # silent ranks held by a debugger
    querying: set[int] = field(default_factory=set)  # silent ranks whose watchdog is blocked in CUDA
    terminated: set[int] = field(default_factory=set)  # dead ranks that a SIGTERM or a SIGHUP has ended
    store_node: Snapshot | None = None  # once the store is lost: rank 0's, if that is under another launcher
    formed: bool = True  # every rank has joined the process group, whether or not it imported us
    store_lost: bool = False  # so silence says nothing about a rank

    def known(self, rank: int) -> Snapshot | None:
        return self.live.get(rank) or self.last_seen.get(rank)

    def is_gone(self, rank: int) -> bool:
        return rank in self.dead or (rank in self.live and (self.live[rank].left or self.live[rank].crashed))

    def is_unheard(self, rank: int) -> bool:
        return rank not in self.live and rank not in self.silent
