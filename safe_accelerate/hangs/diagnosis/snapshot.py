"""Defines the snapshot in which a rank describes itself to the others, and the view of the job built from them."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...report.schema import Place, Row
from ...runtime.records import Pace, Raised, Wait

NOT_A_BARRIER = "not a barrier"  # all that is known of most operations when the flight recorder is off
# Any other operation can end on one rank before a peer has begun it, if NCCL has room to buffer the data.
NEEDS_EVERY_MEMBER = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")
NEVER = 1e9  # seconds ago; JSON has no infinity


class Collective(NamedTuple):
    """One operation on a channel. A field is None if its value is unknown or may differ between ranks."""

    number: int
    op: str | None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    whole_shape_counts: bool = False  # If False, only the number of elements has to match.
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
    first: int  # how many barriers came before the first one from this line
    # How many barriers came before the latest one from this line.
    last: int


class Issued(NamedTuple):
    """One of a rank's latest collectives, and the line that began it."""

    number: int
    site: str  # equal on ranks that began it from the same lines
    op: str
    cause: str
    branches: list[str]
    place: Place | None


class Gathered(NamedTuple):
    """The modules whose shards FSDP2 has gathered on one process group."""

    total: int  # since the job began
    latest: list[str]  # their names, oldest first

    def by_position(self) -> dict[int, str]:
        return dict(enumerate(self.latest, self.total - len(self.latest)))


class Worker(NamedTuple):
    """A worker process that a rank is waiting for."""

    number: int | None  # in its DataLoader; None for any other worker
    pid: int
    place: Place | None
    stack: list[str]

    @property
    def kind(self) -> str:
        return "forked worker" if self.number is None else "loader worker"


class LocalCall(NamedTuple):
    """A guarded call that is in progress and should return without waiting for a peer."""

    name: str
    seconds: float
    limit: float | None
    place: Place | None


@dataclass
class Snapshot:
    """What one rank is doing at one moment. In the comments below, "it" is that rank."""

    rank: int
    host: str = ""
    device: str = ""
    machine: str = ""  # its pid namespace; pids can be compared only where this is equal
    pid: int = 0
    request: int = 0  # the snapshot request that this answers
    left: bool = False
    crashed: bool = False  # its script has died of `raised`, though another thread keeps the process alive
    waits: list[Wait] = field(default_factory=list)
    entered: dict[str, int | None] | None = None  # operations begun on each channel; None where not known
    collectives: dict[str, list[Collective]] = field(default_factory=dict)  # the latest, and those about to begin
    free: bool = True  # its training thread is not waiting for a peer
    all_blocked: bool = False  # no thread is left that could begin a collective
    all_still: bool = False  # no thread that could begin a collective has moved for a while
    busy: bool = False  # it used the CPU in the last second
    idle: float = 0.0  # seconds without work or progress
    spinning: bool = False  # it busy-waits in one call, as a process does while it waits for its GPU
    gpu_idle: float = NEVER  # seconds since its GPU was seen to work
    patient: float = 0.0  # seconds left of patience()
    saving: bool = False
    debugging: bool = False
    call: LocalCall | None = None
    raised: Raised | None = None  # the exception that it is handling, or left with
    passing_through: str = ""  # a collective that it has entered too recently to count as a wait
    place: Place | None = None
    seconds_in_place: float = 0.0
    stack: list[str] = field(default_factory=list)
    barriers: list[BarrierSite] = field(default_factory=list)
    issued: list[Issued] = field(default_factory=list)  # its latest collectives, if the leader has asked for them
    gathered: dict[str, Gathered] = field(default_factory=dict)  # likewise, by process group
    step: int = 0
    phase: str = ""
    workers: list[Worker] = field(default_factory=list)  # that its training thread waits for
    stalled_for: float = 0.0  # seconds for which it has seemed stalled outside any collective
    stall_limit: float | None = None
    swallowed: Raised | None = None
    errors_swallowed: int = 0
    resumed: dict[str, str] = field(default_factory=dict)
    signal: str | None = None  # the signal that has told it to end
    has_callbacks: bool = False
    local_size: int = 1  # how many ranks its launcher has started
    settings: dict[str, str] = field(default_factory=dict)  # filled in on rank 0 only
    row: Row | None = None  # its report row, ready for a failed rank that does not decode whole snapshots
    waiting_share: float = 0.0  # the share of the watchdog's latest samples in which it was waiting
    pace: Pace | None = None
    seconds_since_step: float = NEVER
    process_states: dict[str, str] = field(default_factory=dict)  # silent ranks on its machine: "gone" or "traced"
    threads: dict[str, list[str]] = field(default_factory=dict)  # all stacks, on request

    def count(self, channel: str) -> int | None:
        """Returns how many operations this rank has begun on the channel, or None if that is unknown."""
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
        snapshot.workers = [Worker(*each)._replace(place=_place(each[2])) for each in raw.workers]
        snapshot.gathered = {group: Gathered(*each) for group, each in raw.gathered.items()}
        snapshot.issued = [Issued(*each)._replace(place=_place(each[-1])) for each in raw.issued]
        snapshot.pace = raw.pace and Pace(*raw.pace)
        snapshot.place = _place(raw.place)
        snapshot.barriers = [BarrierSite(tuple(map(Place._make, places)), *counts) for places, *counts in raw.barriers]
        return snapshot


def _known(cls: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Returns only the fields that this version has, because the `status` command may be older than the job."""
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
    store_node: Snapshot | None = None  # rank 0's snapshot, if the store is lost and rank 0 is under another launcher
    formed: bool = True  # every rank has joined the process group, whether or not it imported us
    store_lost: bool = False  # If True, a rank's silence says nothing about that rank.

    def known(self, rank: int) -> Snapshot | None:
        """Returns the rank's fresh snapshot, or else its last one, or None."""
        return self.live.get(rank) or self.last_seen.get(rank)

    def is_gone(self, rank: int) -> bool:
        """Returns whether the rank has died, has left the job, or has crashed."""
        return rank in self.dead or (rank in self.live and (self.live[rank].left or self.live[rank].crashed))

    def is_unheard(self, rank: int) -> bool:
        return rank not in self.live and rank not in self.silent
