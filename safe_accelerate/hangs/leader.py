"""Elects one stalled rank to collect and diagnose all snapshots. Another rank takes over if the leader goes silent."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from ..store import keys
from ..store.job_store import JobStore
from ..system import processes
from ..system.clock import Clock
from .diagnosis.rules import Finding, diagnose
from .diagnosis.snapshot import JobSnapshot, Snapshot

SILENT_AFTER = 2.5
_LEASE_SECONDS = 4.0
_EAGER_SECONDS = 5.0  # A deadlock is proven early or not at all, so after this long the rounds slow down.
_SLOW_ROUND = 1.0
_SECONDS_PER_RANK = 0.0005  # keeps the store's load flat on very large jobs
_WAIT_FOR_ANSWERS = 0.6
_WAIT_FOR_ORIGINS = 8.0
_VACANT = "vacant"


@dataclass
class _Suspicion:
    """A finding that a later round has yet to confirm."""

    key: tuple[object, ...]
    request: int
    since: float
    dead: set[int]
    origins: dict[str, int] | None = None  # the collectives whose lines the report needs
    origins_request: int = 0  # the first snapshot request that asked for those lines


def read_snapshots(store: JobStore) -> dict[int, Snapshot]:
    """Returns the latest snapshot of each rank that has published one, however old it is."""
    posted = store.get_many(map(keys.SNAPSHOT.format, range(store.world_size)))
    return {rank: Snapshot.decode(text) for rank, text in enumerate(posted) if text}


def process_states(ranks: dict[str, tuple[str, int]]) -> dict[str, str]:
    """Returns "gone" or "traced" for each of these ranks that runs on this machine and is in such a state.

    `ranks` maps a rank to its pid namespace and pid. "traced" means that a debugger holds the process.
    """
    here = processes.pid_namespace()
    return {rank: it for rank, (at, pid) in ranks.items() if here and at == here and (it := processes.state_of(pid))}


class Leader:
    """Competes for a lease in the store and, while this rank holds the lease, collects all snapshots in rounds."""

    def __init__(self, rank: int, clock: Clock) -> None:
        self._rank, self._clock = rank, clock
        self._lease: str | None = None  # as this rank last wrote it
        self._seen_lease: tuple[str | None, float] = (None, 0.0)
        self._term = 0
        self._start_over()

    def _start_over(self) -> None:
        self._began = self._next_round = self._clock.now
        self._first_request = self._request = 0
        self._heard: dict[int, tuple[int, float]] = {}  # the last request that each rank answered, and when
        self._suspicion: _Suspicion | None = None

    def is_due(self, store: JobStore, urgent: bool = False) -> bool:
        """Takes or renews the lease if possible, and returns whether this rank should run a round now.

        Another rank's lease expires once it has not changed for 4 s. `urgent` skips the pause between rounds.
        """
        now, held = self._clock.now, self._lease
        if held and now < self._next_round and not urgent:
            return False
        if held is None:
            held = store.get(keys.LEADER)
            if held != self._seen_lease[0]:
                self._seen_lease = held, now
            if held not in (None, _VACANT) and now - self._seen_lease[1] < _LEASE_SECONDS:
                return False
            self._start_over()
        self._term += 1
        renewed = f"{self._rank} {self._term}"
        self._lease = renewed if store.swap(keys.LEADER, held, renewed) == renewed else None
        return self._lease is not None

    def resign(self, store: JobStore) -> None:
        """Gives up the lease, if this rank holds it."""
        if self._lease and store.swap(keys.LEADER, self._lease, _VACANT) == _VACANT:
            store.set(keys.QUESTIONS, "")
        self._lease = None

    def collect(self, store: JobStore, own: Callable[[int], Snapshot], formed: bool = True) -> JobSnapshot | None:
        """Reads the answers to the last snapshot request, and posts the next request. It does not wait for answers.

        Returns None on the first round. `own` makes this rank's snapshot, given the number of a request.
        """
        job, now = self._read(store, own(self._request), formed) if self._first_request else None, self._clock.now
        silent = {r: (seen.machine, seen.pid) for r, seen in job.last_seen.items() if job.silent[r] >= 1} if job else {}
        self._ask(store, silent=silent, origins=self._suspicion.origins if self._suspicion else None)
        self._first_request = self._first_request or self._request
        eager = now - self._began < _EAGER_SECONDS or self._suspicion
        self._next_round = now + max(0 if eager else _SLOW_ROUND, store.world_size * _SECONDS_PER_RANK)
        return job

    def _ask(self, store: JobStore, **questions: object) -> None:
        store.set(keys.QUESTIONS, json.dumps(questions))
        self._request = store.add(keys.SNAPSHOT_REQUEST)

    def _read(self, store: JobStore, own: Snapshot, formed: bool) -> JobSnapshot:
        job, now = JobSnapshot(store.world_size, {}, formed=formed), self._clock.now
        round_seconds = store.world_size * _SECONDS_PER_RANK
        for rank, snapshot in (read_snapshots(store) | {own.rank: own}).items():
            if snapshot.request >= self._first_request and snapshot.request > self._heard.get(rank, (0, 0.0))[0]:
                self._heard[rank] = snapshot.request, now
            silence = now - self._heard.get(rank, (0, self._began))[1]
            if snapshot.left or (rank in self._heard and silence < SILENT_AFTER + 2 * round_seconds):
                job.live[rank] = snapshot
            else:
                job.silent[rank], job.last_seen[rank] = silence, snapshot
        querying = store.get_many(map(keys.QUERYING_GPU.format, job.silent))
        job.querying = {rank for rank, flag in zip(job.silent, querying, strict=True) if flag}
        self._read_process_states(job)
        return job

    def _read_process_states(self, job: JobSnapshot) -> None:
        """Fills in `job.dead` and `job.traced`, from this machine's processes and from what live ranks have seen."""
        failed = any(wait.error for snapshot in job.live.values() for wait in snapshot.waits)
        doubtful = job.last_seen | {rank: seen for rank, seen in job.live.items() if failed and not seen.left}
        states = process_states({str(rank): (seen.machine, seen.pid) for rank, seen in doubtful.items()})
        for snapshot in job.live.values():
            states |= {rank: each for rank, each in snapshot.process_states.items() if int(rank) in job.silent}
        job.traced = {int(rank) for rank, each in states.items() if each == "traced"}
        job.dead = {int(rank) for rank, each in states.items() if each == "gone"}
        if self._suspicion and self._suspicion.dead:
            # The launcher kills the other ranks after the first death, and they are not to blame.
            job.dead = self._suspicion.dead
        for rank in job.dead & job.live.keys():
            job.silent[rank], job.last_seen[rank] = 0.0, job.live.pop(rank)

    def confirm(self, store: JobStore, job: JobSnapshot) -> Finding | None:
        """Diagnoses the job, and returns the finding once it is confirmed. Until then it returns None.

        Snapshots are taken at different moments, so a finding counts only when a later round shows the same, unless it
        is final. The leader also waits up to 8 s for the ranks to look up the lines that the report needs.
        """
        finding, before, now = diagnose(job), self._suspicion, self._clock.now
        if finding is None:
            self._suspicion = None
            return None
        if before is None or (before.key != finding.key and not finding.is_final):
            before = self._suspicion = _Suspicion(finding.key, self._request, now, job.dead)
        if (origins := _origins_needed(job, finding)) not in (None, before.origins):
            self._ask(store, origins=origins)
            before.origins, before.origins_request = origins, self._request
        answered = {rank for rank, seen in job.live.items() if seen.left or seen.request >= before.request}
        if not finding.is_final and not answered >= finding.involved_ranks & job.live.keys():
            return None
        missing = job.world_size - len(job.live) - len(job.dead)
        if now - before.since < (_WAIT_FOR_ANSWERS if missing else 0) or (now == before.since and not finding.is_final):
            return None
        stalled = [seen for rank, seen in job.live.items() if seen.waits and rank in finding.involved_ranks]
        lack_origins = any(seen.request < before.origins_request for seen in stalled)
        return None if lack_origins and now - before.since < _WAIT_FOR_ORIGINS else finding


def _origins_needed(job: JobSnapshot, finding: Finding) -> dict[str, int] | None:
    """Returns the collectives whose lines the ranks should look up, as a number for each channel.

    Returns None if there is no mismatch and the line of every wait is known.
    """
    channel = finding.stalls[0].wait.channel if finding.stalls else None
    numbers = {str(channel): each.number for each in finding.versions.values()}
    waits = [wait for rank in finding.involved_ranks & job.live.keys() for wait in job.live[rank].waits]
    is_unsure = any(wait.origin_unsure or wait.number != numbers.get(wait.channel, wait.number) for wait in waits)
    return numbers if is_unsure or numbers else None
