"""Collects how each rank has ended, and makes the job's report from that. It does not import torch."""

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
    """How a failed rank, or its monitor, reaches the other ranks.

    It uses the store if that still answers, and a Unix socket for the ranks on this host. No method raises StoreLost.
    """

    def __init__(self, member: Membership, store: JobStore | None = None) -> None:
        """Opens a new connection to the job's store. `store` is used only if the job's store has no TCP address."""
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
        """Returns `request(store)`, or `otherwise` if there is no store or the store does not answer."""
        with contextlib.suppress(StoreLost):
            if self.store:
                return request(self.store)
        return otherwise

    def publish(self, own: Exit) -> bool:
        """Posts this rank's exit to the store, and sends it to the reporting process on this host.

        Returns whether there is such a process and the message was sent.
        """
        self.ask(lambda store: Gather(store, keys.EXIT).post(own.row.rank, own))
        return reporting.send_to_collector(self.member.launch, own)

    def fail(self, make_report: Callable[[], Report], insists: bool = False) -> Failure | None:
        """Calls `failure.fail`. If this process wins the claim, the ranks on its host can send it their exits."""
        return failure.fail(make_report, self.member, self.store, collector=self._socket, insists=insists)

    def explain_exit(self, own: Exit) -> Report:
        """Publishes this rank's exit, collects the state of the other ranks, and returns the job's report."""
        self.publish(own)
        return explain(self.member.world_size, *self.collect(own))

    def collect(self, own: Exit) -> tuple[dict[int, Exit], dict[int, dict[str, Any]]]:
        """Returns the ranks' exits and their latest snapshots, each by rank.

        It waits for about COLLECT_SECONDS at most, because the launcher is already ending the other ranks, and the
        store may go with them.
        """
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
        """Waits up to 5 s for the report that another process is making. Returns None if none arrives."""
        wait_until(lambda: self.ask(failure.shared, otherwise=True), _REPORT_SECONDS)
        found: Report | None = self.ask(failure.shared)
        return found

    def wait_for_alerts(self, request: int) -> None:
        """Waits until the ranks with callbacks have seen the failure and all alerts have ended, then sets ALERTS_DONE.

        The reporting process calls this, with the `request` that `fail` returned. Both waits have a time limit.
        """

        def all_have_heard() -> bool:
            snapshots = self._read(keys.SNAPSHOT).values()
            return not any(
                each["has_callbacks"] and each["request"] < request and not each["left"] for each in snapshots
            )

        wait_until(all_have_heard, _HEARING_SECONDS, self.member.world_size**2)
        wait_until(lambda: not self.ask(lambda store: store.count(keys.ALERTS_RUNNING)), settings.CALLBACK_SECONDS)
        self.ask(lambda store: store.add(keys.ALERTS_DONE))

    def wait_until_alerts_are_done(self) -> None:
        """Waits for the reporting process to set ALERTS_DONE.

        That process may have died, so the wait also ends once no alert has been running for 1.5 s, or after
        CALLBACK_SECONDS.
        """
        quiet, signs = Deadline(2 * _HEARING_SECONDS), 0

        def is_over() -> bool:
            nonlocal signs
            done, running = self.ask(lambda store: store.get_many([keys.ALERTS_DONE, keys.ALERTS_RUNNING]), (True, 0))
            signs += int(running or 0)
            return bool(done) or quiet.is_over(progress=signs)

        wait_until(is_over, settings.CALLBACK_SECONDS)


def explain(world_size: int, exits: dict[int, Exit], snapshots: dict[int, dict[str, Any]]) -> Report:
    """Returns a report that blames the first rank to fail, and any ranks that failed in the same way.

    At least one of `exits` must have a cause.
    """
    failed = sorted((each for each in exits.values() if each.cause), key=lambda each: (each.is_secondary, each.time))
    first, cause = failed[0], failed[0].cause
    assert cause
    alike = [each.row for each in failed if each.cause and each.cause[:2] == cause[:2]]
    rows = {rank: Row(rank, "not heard from") for rank in range(world_size)}
    rows |= {rank: Row.decode(each["row"]) for rank, each in snapshots.items()}
    rows |= {rank: each.row for rank, each in exits.items()}
    suspects = [row.rank for row in alike if len(alike) < world_size or world_size == 1]
    if cause.kind == "collective_mismatch":  # The rank that aborted may not be the one at fault.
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
