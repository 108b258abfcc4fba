"""Works out which ranks wait for which, and finds deadlocks and mismatched collectives among those waits."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ...runtime.records import JOIN, Blocking, Wait
from .snapshot import NOT_A_BARRIER, Collective, JobSnapshot

_PARTNER_OP = {"send": "recv", "recv": "send"}


@dataclass(eq=False)
class Stall:
    """The ranks that wait in one operation."""

    waits: dict[int, Wait]
    awaited: list[int] = field(default_factory=list)  # members of the group that do not wait in this operation
    absent: list[int] = field(default_factory=list)  # awaited ranks that certainly have not begun the operation

    @property
    def wait(self) -> Wait:
        """Returns the first rank's wait, for the fields that all the waits share."""
        return next(iter(self.waits.values()))

    @property
    def key(self) -> tuple[str, int]:
        return self.wait.channel, self.wait.number

    @property
    def seconds(self) -> float:
        return max(wait.seconds for wait in self.waits.values())

    @property
    def since_last_arrival(self) -> float:
        return min(wait.seconds for wait in self.waits.values())

    @property
    def error(self) -> str | None:
        return next((wait.error for wait in self.waits.values() if wait.error), None)

    @property
    def has_user_timeout(self) -> bool:
        return any(wait.has_user_timeout for wait in self.waits.values())

    def blocks(self, firmly: Blocking) -> bool:
        """Returns whether the operation blocks some rank's thread at least as surely as `firmly`."""
        return any(wait.blocking >= firmly for wait in self.waits.values())


def find_stalls(job: JobSnapshot) -> list[Stall]:
    """Groups the live ranks' waits by operation, and returns the stalls, oldest first on each channel."""
    stalls: dict[tuple[str, int], Stall] = {}
    for rank, snapshot in sorted(job.live.items()):
        for wait in snapshot.waits:
            if not snapshot.left:
                stalls.setdefault((wait.channel, wait.number), Stall({})).waits[rank] = wait
    for stall in stalls.values():
        wait = stall.wait
        stall.awaited = [rank for rank in wait.ranks if rank not in stall.waits]
        if wait.channel == JOIN:
            stall.awaited = [rank for rank in stall.awaited if rank not in job.live]
        stall.awaited = [rank for rank in stall.awaited if not _answers(job, rank, stall)]
        stall.absent = [rank for rank in stall.awaited if _has_not_begun(job, rank, stall)]
    return [stalls[key] for key in sorted(stalls)]


def _answers(job: JobSnapshot, rank: int, stall: Stall) -> bool:
    """Returns whether `rank` waits in the recv that matches the stall's send, or in the send for its recv."""
    partner, waits = _PARTNER_OP.get(stall.wait.op), job.live[rank].waits if rank in job.live else []
    return partner is not None and any(other.op == partner and other.peer in (None, *stall.waits) for other in waits)


def _has_not_begun(job: JobSnapshot, rank: int, stall: Stall) -> bool:
    snapshot, wait = job.live.get(rank), stall.wait
    if snapshot is None:
        return False
    if wait.op in _PARTNER_OP:  # On NCCL the matching call may have ended already, with its data in a buffer.
        return wait.peer == rank and snapshot.count("async p2p") == 0 and not snapshot.left and not wait.is_on_gpu
    count = snapshot.count(wait.channel)
    return count is not None and count < wait.number


def by_rank(stalls: Iterable[Stall]) -> dict[int, list[Stall]]:
    """Returns the stalls in which each rank waits."""
    waiting: dict[int, list[Stall]] = {}
    for stall in stalls:
        for rank in stall.waits:
            waiting.setdefault(rank, []).append(stall)
    return waiting


def chain(stall: Stall, waiting: dict[int, list[Stall]]) -> list[Stall]:
    """Returns this stall, followed by every stall that holds it up, directly or through other stalls."""
    found = {stall: None}
    queue = [stall]
    while queue:
        fresh = [other for other in _in_the_way(queue.pop(), waiting) if other not in found]
        queue += dict.fromkeys(fresh)
        found.update(dict.fromkeys(fresh))
    return list(found)


def _in_the_way(stall: Stall, waiting: dict[int, list[Stall]]) -> Iterator[Stall]:
    """Yields the stalls that directly keep this stall from ending."""
    for rank in stall.awaited:
        yield from waiting.get(rank, [])
    # Even if every rank has queued this operation, a GPU may still be in an operation that was queued earlier.
    for rank in stall.wait.ranks if stall.wait.is_on_gpu and not stall.awaited else ():
        issued = stall.waits[rank].issued if rank in stall.waits else math.inf
        yield from (each for each in waiting.get(rank, []) if each.wait.is_on_gpu and each.waits[rank].issued < issued)


def deadlocked(job: JobSnapshot, stalls: list[Stall]) -> list[Stall]:
    """Returns the stalls that can never end, because each needs a rank that is held up by one of these stalls.

    It starts from all candidates, and repeatedly removes those that could still end. A rank is held up if all its
    threads are blocked, or if its CUDA stream is.
    """
    held = by_rank(stalls)
    endless = {stall for stall in stalls if not stall.has_user_timeout and not stall.wait.all_gather}
    while True:
        hosts = {rank for rank in held if job.live[rank].all_blocked and _host_is_held(rank, held[rank], endless)}
        still = (rank for rank in held if job.live[rank].all_still)
        streams = {rank for rank in still if any(s in endless and s.waits[rank].holds_stream for s in held[rank])}
        queued_behind = {
            (rank, stall)
            for stall in endless
            for rank, wait in stall.waits.items()
            if wait.behind and any(other in endless and other.wait.channel in wait.behind for other in held[rank])
        }
        still_endless = {stall for _, stall in queued_behind} | {
            stall
            for stall in endless
            if not hosts.isdisjoint(stall.absent) or (stall.wait.is_on_gpu and not streams.isdisjoint(stall.absent))
        }
        if still_endless == endless:
            stuck = hosts | streams | {rank for rank, _ in queued_behind}
            return [stall for stall in stalls if stall in endless and not stuck.isdisjoint(stall.waits)]
        endless = still_endless


def _host_is_held(rank: int, stalls: list[Stall], endless: set[Stall]) -> bool:
    """Returns whether some stall certainly blocks a thread of the rank, and all such stalls are in `endless`."""
    firm = [stall for stall in stalls if stall.waits[rank].blocking == Blocking.CERTAIN]
    return bool(firm) and endless.issuperset(firm)


def in_another_order(stall: Stall, stalls: list[Stall]) -> list[Stall]:
    """Returns the stalls on the GPU that some ranks began before `stall`, and other ranks after it."""
    return [
        other
        for other in stalls
        if stall.wait.is_on_gpu and other.wait.is_on_gpu
        if len({stall.waits[r].issued < other.waits[r].issued for r in stall.waits.keys() & other.waits.keys()}) > 1
    ]


def first_disagreement(job: JobSnapshot, stall: Stall) -> dict[int, Collective]:
    """Returns each rank's version of the first operation on which the ranks differ, from the stalled one on.

    The result is empty if the ranks agree.
    """
    channel, number = stall.key
    versions: dict[int, dict[int, Collective]] = {}
    for rank in stall.wait.ranks if number else ():
        for collective in job.live[rank].collectives.get(channel, []) if rank in job.live else ():
            if collective.number >= number:
                versions.setdefault(collective.number, {})[rank] = collective
    return next((versions[at] for at in sorted(versions) if what_differs(versions[at].values())), {})


def what_differs(collectives: Iterable[Collective]) -> str | None:
    """Returns the first of "op", "dtype", "elements", "shape" and "root" that is known to differ, or None."""
    distinct = set(collectives)
    ops: set[object] = {each.op for each in distinct}
    aspects: dict[str, set[object]] = {
        "op": ops if "barrier" in ops else ops - {NOT_A_BARRIER},
        "dtype": {each.dtype for each in distinct},
        "elements": {each.elements for each in distinct},
        "shape": {each.shape for each in distinct if each.whole_shape_counts},
        "root": {each.root for each in distinct},
    }
    return next((aspect for aspect, values in aspects.items() if len(values - {None}) > 1), None)
