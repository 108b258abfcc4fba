"""The first rank to fail collects how the others ended, and makes the job's report. It needs no torch."""

import contextlib
import json
import socket
import time
from collections.abc import Callable
from typing import Any

from .. import settings
from ..report import causes
from ..report.schema import Report, Row, minority
from ..runtime.records import Exit, Membership
from ..shutdown import failure, reporting
from ..shutdown.failure import Failure
from ..store import keys
from ..store.client import Address, StoreLost, TcpStore
from ..store.gather import Gather
from ..store.job_store import JobStore
from ..system.clock import Deadline, wait_until

COLLECT_SECONDS = 0.5
_HEARING_SECONDS = 0.75
_REPORT_SECONDS = 5.0


class Peers:
    """A rank's ways to the others once it has ended: the store if that still answers, and a socket on this host."""

    def __init__(self, member: Membership, store: JobStore | None = None) -> None:
        """`store` is for a job whose store has no address."""
        self.member, self.store = member, None if member.address else store
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        with contextlib.suppress(StoreLost):
            if member.address and member.attempt:
                store = JobStore(TcpStore(Address(*member.address), 1.0), member.attempt, member.world_size)
                self.store = store if store.get(keys.JOINED.format(member.rank)) else None

    def close(self) -> None:
        self._socket.close()
        if self.store and self.member.address:
            self.store.client.close()

    def ask(self, request: Callable[[JobStore], Any], otherwise: Any = None) -> Any:
        with contextlib.suppress(StoreLost):
            if self.store:
                return request(self.store)
        return otherwise

    def publish(self, own: Exit) -> bool:
        """Returns whether a rank on this host is collecting, and has got it."""
        self.ask(lambda store: Gather(store, keys.EXIT).post(own.row.rank, own))
        return reporting.send_to_collector(self.member.launch, own)

    def fail(self, make_report: Callable[[], Report], insists: bool = False) -> Failure | None:
        """Calls `failure.fail`. If this process gets to report, the other ranks on its host send their ends to it."""
        return failure.fail(make_report, self.member, self.store, collector=self._socket, insists=insists)

    def explain_exit(self, own: Exit) -> Report:
        """Makes the report for the way in which this rank has ended, once it has heard how the others are doing."""
        self.publish(own)
        return explain(self.member.world_size, *self.collect(own))

    def collect(self, own: Exit) -> tuple[dict[int, Exit], dict[int, dict[str, Any]]]:
        """The exits, and the snapshots of the other ranks. A launcher ends those at once, and the store with them."""
        ranks, exits, snapshots = range(self.member.world_size), {own.row.rank: own}, dict[int, Any]()
        request, deadline = self.ask(lambda store: store.add(keys.SNAPSHOT_REQUEST), 0), Deadline(COLLECT_SECONDS)
        while len(exits) < len(ranks) and not deadline.is_over():
            time.sleep(0.05)
            with contextlib.suppress(OSError, ValueError, TypeError):
                while True:
                    exits.setdefault((each := Exit.of(json.loads(self._socket.recv(2**16)))).row.rank, each)
            exits |= {rank: Exit.of(each) for rank, each in self._read(keys.EXIT).items()}
            snapshots |= self._read(keys.SNAPSHOT)
            waiting = {rank for rank, each in snapshots.items() if each["request"] >= request and each["waits"]}
            if len(waiting | exits.keys()) == len(ranks):  # a rank that does not wait may be about to fail as well
                break
        for each in (each for each in snapshots.values() if each["request"] < request and not each["left"]):
            each["row"] = Row.decode(each["row"])._replace(state="no answer", place=None, step=None, phase="")
        return exits, snapshots

    def _read(self, key: str) -> dict[int, Any]:
        found: dict[int, Any] = self.ask(lambda store: Gather(store, key).read(), {})
        return found

    def wait_for_report(self) -> Report | None:
        """The one that another rank is making."""
        wait_until(lambda: self.ask(failure.shared, otherwise=True), _REPORT_SECONDS)
        found: Report | None = self.ask(failure.shared)
        return found

    def wait_for_alerts(self, request: int) -> None:
        """Waits until the ranks that have callbacks have heard of the failure, and all alerts are done."""

        def all_have_heard() -> bool:
            snapshots = self._read(keys.SNAPSHOT).values()
            return not any(
                each["has_callbacks"] and each["request"] < request and not each["left"] for each in snapshots
            )

        wait_until(all_have_heard, _HEARING_SECONDS, self.member.world_size**2)
        wait_until(lambda: not self.ask(lambda store: store.count(keys.ALERTS_RUNNING)), settings.CALLBACK_SECONDS)
        self.ask(lambda store: store.add(keys.ALERTS_DONE))

    def wait_until_alerts_are_done(self) -> None:
        """Waits for the reporter's word, which may never come, and so only while there is a sign of an alert."""
        quiet, signs = Deadline(2 * _HEARING_SECONDS), 0

        def is_over() -> bool:
            nonlocal signs
            done, running = self.ask(lambda store: store.get_many([keys.ALERTS_DONE, keys.ALERTS_RUNNING]), (True, 0))
            signs += int(running or 0)
            return bool(done) or quiet.is_over(progress=signs)

        wait_until(is_over, settings.CALLBACK_SECONDS)


def explain(world_size: int, exits: dict[int, Exit], snapshots: dict[int, dict[str, Any]]) -> Report:
    """Blames the first rank to fail, and those that failed in the same way."""
    failed = sorted((each for each in exits.values() if each.cause), key=lambda each: (each.is_secondary, each.time))
    first, cause = failed[0], failed[0].cause
    assert cause
    alike = [each.row for each in failed if each.cause and each.cause[:2] == cause[:2]]
    rows = {rank: Row(rank, "not heard from") for rank in range(world_size)}
    rows |= {rank: Row.decode(each["row"]) for rank, each in snapshots.items()}
    rows |= {rank: each.row for rank, each in exits.items()}
    suspects = [row.rank for row in alike if len(alike) < world_size or world_size == 1]
    if cause.kind == "collective_mismatch":  # a rank that aborts may well be right
        suspects = minority({rank: row.place for rank, row in rows.items() if row.place})
    summary = causes.summary(alike, cause, first.is_line_exact)
    report = Report.of(cause.kind, summary, cause.advice, rows.values(), suspects, cause.retryable, step=first.row.step)
    errors = [each.backend_error for each in exits.values()]
    if error := next(
        filter(None, errors + [wait["error"] for each in snapshots.values() for wait in each["waits"]]), None
    ):
        report["backend_error"] = error
    if len(first.stack) > 1:
        report["stack"] = [f"Rank {first.row.rank}, innermost call last:", *(f"  {line}" for line in first.stack)]
    told = {rank for rank, each in snapshots.items() if each["signal"]}
    told |= {rank for rank, each in exits.items() if each.was_terminated}
    if first.was_terminated and told >= snapshots.keys() | exits.keys():  # the job as a whole was told to end
        report["interrupted"] = "wholly"
    return report
