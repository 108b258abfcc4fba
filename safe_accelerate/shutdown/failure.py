"""Reports a job's failure exactly once, whether it is a hang, an error, a rank's death or a preemption.

Several processes may find the same failure at once: watchdogs, a rank that has raised, and a dead rank's monitor. One
of them wins the claim to report it, and the others adopt its report. This module does not import torch, since a monitor
runs without it.
"""

import contextlib
import json
import logging
import socket
from collections.abc import Callable
from typing import NamedTuple

from ..report.schema import Report
from ..runtime.records import Membership, StopRequest
from ..store import keys, once
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system import background
from . import reporting


class Failure(NamedTuple):
    """What `fail` returns to the process that has reported the failure."""

    report: Report
    request: int  # the number of the snapshot request that notifies the other ranks; 0 if none was made


def fail(
    make_report: Callable[[], Report],
    member: Membership,
    store: JobStore | None,
    *,
    stop: StopRequest | None = None,
    collector: socket.socket | None = None,
    insists: bool = False,
    tells_the_others: bool = True,
) -> Failure | None:
    """Claims the job's failure, makes its report, saves and prints that, and tells the other ranks.

    Any thread may call it. It returns None at once if another process has the claim. Otherwise it calls `make_report`,
    which may take its time to collect evidence, or return a report that is announced already.

    Args:
        stop: Asks all ranks to stop. If it is None they only run their alerts, and the launcher ends them.
        collector: An unbound Unix socket. If there is no store, binding it decides the claim on this host. The winner
            receives the exits of the other ranks on this host through it.
        insists: Goes on without the claim, for when the process that had it has not reported in time.
        tells_the_others: False if the caller passes the report on by itself.
    """
    if not (insists or _claim(member, store, collector)):
        return None
    report = make_report()
    if not report.is_announced:
        announce(report, member)
    return Failure(report, share(report, store, stop) if tells_the_others else 0)


def _claim(member: Membership, store: JobStore | None, collector: socket.socket | None) -> bool:
    with contextlib.suppress(StoreLost):
        if store and not once.claim("failure", store):
            return False
    return collector is None or once.claim_on_host(member.launch, collector) or store is not None


def announce(report: Report, member: Membership) -> None:
    """Saves and prints the report, unless the job was only interrupted. Blocks for PRINT_SECONDS at most.

    If the report folder already has a report of this launch, `report` is overwritten with that one. The folder is
    always checked, because a rank that was frozen may wake up after the store has gone.
    """
    report["world_size"] = member.world_size
    if not report.get("interrupted"):
        task = background.Task(lambda: reporting.announce_unless_saved(report, member.launch, logging.ERROR))
        task.wait(reporting.PRINT_SECONDS)


def share(report: Report, store: JobStore | None, stop: StopRequest | None = None) -> int:
    """Puts the report, and the stop request if given, in the store, and notifies all watchdogs.

    Returns the number of the snapshot request that notifies them, or 0 if the store is missing or lost.
    """
    with contextlib.suppress(StoreLost):
        if store:
            if stop:
                store.set(keys.STOP_REQUEST, json.dumps(stop._replace(report=report)))
            store.set(keys.FAILURE, json.dumps(report))
            return store.add(keys.SNAPSHOT_REQUEST)
    return 0


def shared(store: JobStore) -> Report | None:
    """Returns the failure report that is in the store, or None. May raise StoreLost."""
    return Report(json.loads(text)) if (text := store.get(keys.FAILURE)) else None
