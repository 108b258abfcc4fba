"""One stalled rank at a time collects everyone's snapshots and judges them. Another takes over if it falls silent."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from ..diagnosis.rules import Finding, diagnose
from ..diagnosis.snapshot import Scene, Snapshot
from . import neighbours
from .board import Board

SILENT_AFTER = 2.5
_LEASE_SECONDS = 4.0
_EAGER_SECONDS = 5.0  # a proof comes early or not at all, so a long wait is looked at less often
_SLOW_ROUND = 1.0
_SECONDS_PER_RANK = 0.0005  # keeps the store's load flat on very large jobs
_WAIT_FOR_ANSWERS = 0.6
_WAIT_FOR_ORIGINS = 8.0
_VACANT = "vacant"


@dataclass
class _Suspicion:
    key: tuple[object, ...]
    bell: int
    since: float
    dead: set[int]
    origins: dict[str, int] | None = None  # the collectives whose lines the report needs
    origins_bell: int = 0  # the first that asked for them


class Reader:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lease: str | None = None  # as this rank last wrote it
        self._seen_lease: tuple[str | None, float] = (None, 0.0)
        self._term = 0
        self._start_over(0.0)

    def _start_over(self, now: float) -> None:
        self._began = now
        self._next_round = now
        self._first_bell = self._bell = 0
        self._heard: dict[int, tuple[int, float]] = {}  # each rank's latest answer, and when it came
        self._suspicion: _Suspicion | None = None

    def is_due(self, board: Board, now: float, urgent: bool) -> bool:
        """True if this rank holds the lease and should read now."""
        if self._lease and now < self._next_round and not urgent:
            return False
        held = self._lease
        if held is None:
            held = board.get("reader")
            if held != self._seen_lease[0]:
                self._seen_lease = held, now
            if held not in (None, _VACANT) and now - self._seen_lease[1] < _LEASE_SECONDS:
                return False
            self._start_over(now)
        self._term += 1
        renewed = f"{self._rank} {self._term}"
        self._lease = renewed if board.swap("reader", held, renewed) == renewed else None
        return self._lease is not None

    def resign(self, board: Board) -> None:
        if self._lease and board.swap("reader", self._lease, _VACANT) == _VACANT:
            board.set("inquiry", "")
        self._lease = None

    def read(self, board: Board, own: Callable[[int], Snapshot], now: float, formed: bool) -> Scene | None:
        """Collect the answers to the last bell and ring again. None on the first round."""
        scene = self._collect(board, own(self._bell), now, formed) if self._first_bell else None
        silent = {rank: (seen.machine, seen.pid) for rank, seen in scene.last_seen.items()} if scene else {}
        overdue = {rank: who for rank, who in silent.items() if scene and scene.silent[rank] >= 1}
        origins = self._suspicion.origins if self._suspicion else None
        board.set("inquiry", json.dumps({"silent": overdue, "origins": origins}))
        self._bell = board.ring()
        self._first_bell = self._first_bell or self._bell
        eager = now - self._began < _EAGER_SECONDS or self._suspicion
        self._next_round = now + max(0 if eager else _SLOW_ROUND, board.world_size * _SECONDS_PER_RANK)
        return scene

    def _collect(self, board: Board, own: Snapshot, now: float, formed: bool) -> Scene:
        scene = Scene(board.world_size, {}, formed=formed)
        round_seconds = board.world_size * _SECONDS_PER_RANK
        for rank, snapshot in (board.snapshots() | {own.rank: own}).items():
            if snapshot.bell >= self._first_bell and snapshot.bell > self._heard.get(rank, (0, 0.0))[0]:
                self._heard[rank] = snapshot.bell, now
            silence = now - self._heard.get(rank, (0, self._began))[1]
            if snapshot.left or (rank in self._heard and silence < SILENT_AFTER + 2 * round_seconds):
                scene.live[rank] = snapshot
            else:
                scene.silent[rank], scene.last_seen[rank] = silence, snapshot
        querying = board.get_many([f"querying/{rank}" for rank in scene.silent]) if scene.silent else []
        scene.querying = {rank for rank, flag in zip(scene.silent, querying, strict=True) if flag}
        self._learn_fates(scene, own)
        return scene

    def _learn_fates(self, scene: Scene, own: Snapshot) -> None:
        failed = any(wait.error for snapshot in scene.live.values() for wait in snapshot.waits)
        doubtful = scene.last_seen | {rank: seen for rank, seen in scene.live.items() if failed and not seen.left}
        fates = neighbours.fates({str(rank): (seen.machine, seen.pid) for rank, seen in doubtful.items()})
        for snapshot in scene.live.values():
            fates |= {rank: fate for rank, fate in snapshot.neighbours.items() if int(rank) in scene.silent}
        scene.traced = {int(rank) for rank, fate in fates.items() if fate == "traced"}
        scene.dead = {int(rank) for rank, fate in fates.items() if fate == "gone"}
        if self._suspicion and self._suspicion.dead:
            scene.dead = self._suspicion.dead  # the launcher kills the rest after the first, and they are not to blame
        for rank in scene.dead & scene.live.keys():
            scene.silent[rank], scene.last_seen[rank] = 0.0, scene.live.pop(rank)

    def judge(self, board: Board, scene: Scene, now: float) -> Finding | None:
        """Snapshots are taken at different moments, so a finding counts once a later round shows the same."""
        finding, before = diagnose(scene), self._suspicion
        if finding is None:
            self._suspicion = None
            return None
        if before is None or (before.key != finding.key and not finding.settled):
            before = self._suspicion = _Suspicion(finding.key, self._bell, now, scene.dead)
        if (origins := _origins_needed(scene, finding)) not in (None, before.origins):
            board.set("inquiry", json.dumps({"origins": origins}))
            self._bell = board.ring()
            before.origins, before.origins_bell = origins, self._bell
        answered = {rank for rank, seen in scene.live.items() if seen.left or seen.bell >= before.bell}
        if not finding.settled and not answered >= finding.witnesses & scene.live.keys():
            return None
        missing = scene.world_size - len(scene.live) - len(scene.dead)
        if now - before.since < (_WAIT_FOR_ANSWERS if missing else 0) or (now == before.since and not finding.settled):
            return None
        stalled = [seen for rank, seen in scene.live.items() if seen.waits and rank in finding.witnesses]
        lack_origins = any(seen.bell < before.origins_bell for seen in stalled)
        return None if lack_origins and now - before.since < _WAIT_FOR_ORIGINS else finding


def _origins_needed(scene: Scene, finding: Finding) -> dict[str, int] | None:
    """None if every wait already stands at the line that the report should name."""
    channel = finding.stalls[0].wait.channel if finding.stalls else None
    numbers = {str(channel): each.number for each in finding.versions.values()}
    waits = [wait for rank in finding.witnesses & scene.live.keys() for wait in scene.live[rank].waits]
    is_unsure = any(wait.origin_unsure or wait.number != numbers.get(wait.channel, wait.number) for wait in waits)
    return numbers if is_unsure else None
