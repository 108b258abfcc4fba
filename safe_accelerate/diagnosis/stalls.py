"""Who waits for whom."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from .snapshot import JOIN, NOT_A_BARRIER, Collective, Hold, Scene, Wait

_PARTNER_OP = {"send": "recv", "recv": "send"}


@dataclass(eq=False)
class Stall:
    """The ranks that wait in one operation."""

    waits: dict[int, Wait]
    awaited: list[int] = field(default_factory=list)  # members that are not among them
    absent: list[int] = field(default_factory=list)  # those of them that certainly have not begun it

    @property
    def wait(self) -> Wait:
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
    def scripts_own(self) -> bool:
        return any(wait.scripts_own for wait in self.waits.values())

    def holds(self, firmly: Hold) -> bool:
        return any(wait.hold >= firmly for wait in self.waits.values())


def find_stalls(scene: Scene) -> list[Stall]:
    """Oldest first on each channel."""
    stalls: dict[tuple[str, int], Stall] = {}
    for rank, snapshot in sorted(scene.live.items()):
        for wait in snapshot.waits:
            if not snapshot.left:
                stalls.setdefault((wait.channel, wait.number), Stall({})).waits[rank] = wait
    for stall in stalls.values():
        wait = stall.wait
        stall.awaited = [rank for rank in wait.ranks if rank not in stall.waits]
        if wait.channel == JOIN:
            stall.awaited = [rank for rank in stall.awaited if rank not in scene.live]
        stall.absent = [rank for rank in stall.awaited if _has_not_begun(scene, rank, stall)]
    return [stalls[key] for key in sorted(stalls)]


def _has_not_begun(scene: Scene, rank: int, stall: Stall) -> bool:
    snapshot, wait = scene.live.get(rank), stall.wait
    if snapshot is None:
        return False
    if wait.op in _PARTNER_OP:
        answers = (other.op == _PARTNER_OP[wait.op] and other.peer in (None, *stall.waits) for other in snapshot.waits)
        return wait.peer == rank and snapshot.count("async p2p") == 0 and not snapshot.left and not any(answers)
    count = snapshot.count(wait.channel)
    return count is not None and count < wait.number


def by_rank(stalls: Iterable[Stall]) -> dict[int, list[Stall]]:
    waiting: dict[int, list[Stall]] = {}
    for stall in stalls:
        for rank in stall.waits:
            waiting.setdefault(rank, []).append(stall)
    return waiting


def chain(stall: Stall, waiting: dict[int, list[Stall]]) -> list[Stall]:
    """This stall, the stalls of the ranks that it awaits, theirs, and so on."""
    found = {stall: None}
    queue = [stall]
    while queue:
        for rank in queue.pop().awaited:
            fresh = [other for other in waiting.get(rank, []) if other not in found]
            found.update(dict.fromkeys(fresh))
            queue += fresh
    return list(found)


def deadlocked(scene: Scene, stalls: list[Stall]) -> list[Stall]:
    """The stalls that can never end, since each needs a rank whose every thread is held in one of them."""
    held = by_rank(stalls)
    stuck = {rank for rank in held if scene.live[rank].all_blocked}
    while True:
        endless = {s for s in stalls if not s.scripts_own and not s.wait.ballot and not stuck.isdisjoint(s.absent)}
        still_stuck = {
            rank
            for rank in stuck
            if (firm := [s for s in held[rank] if s.waits[rank].hold == Hold.CERTAIN]) and endless.issuperset(firm)
        }
        if still_stuck == stuck:
            return [stall for stall in stalls if stall in endless and not stuck.isdisjoint(stall.waits)]
        stuck = still_stuck


def first_disagreement(scene: Scene, stall: Stall) -> dict[int, Collective]:
    """The ranks' versions of the first operation, from this one on, in which they differ. Empty if none."""
    channel, number = stall.key
    versions: dict[int, dict[int, Collective]] = {}
    for rank in stall.wait.ranks if number else ():
        for collective in scene.live[rank].collectives.get(channel, []) if rank in scene.live else ():
            if collective.number >= number:
                versions.setdefault(collective.number, {})[rank] = collective
    return next((versions[at] for at in sorted(versions) if what_differs(versions[at].values())), {})


def what_differs(collectives: Iterable[Collective]) -> str | None:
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
