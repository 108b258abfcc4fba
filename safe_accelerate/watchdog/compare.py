"""Compares a value across ranks, either in the background or blocking, where a difference must raise on all ranks."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..report.schema import Report
from ..report.text import runs
from ..runtime import stacks, state
from ..runtime.job import Job
from ..runtime.records import Wait
from ..shutdown import policy
from ..store import once
from ..store.all_gather import AllGather, Cancelled
from ..store.job_store import JobStore
from ..system import signals
from . import watchdog_thread
from .peers import PeerWait

_STRICT_WAIT_SECONDS = 10.0
About = dict[int, dict[str, Any]]  # by rank


class Comparison(NamedTuple):
    """One rank's part in one comparison."""

    topic: str  # the same on all ranks, and used only once
    ranks: Sequence[int]
    value: Any  # a JSON value, or a function that returns None until the value is known
    about: dict[str, Any]  # from `stacks.about_this_rank`; it goes into the report, and is not compared
    # called if the values differ; takes them and `about`, by rank
    explain: Callable[[dict[int, Any], About], Report | None]
    finding: str = ""  # of the reports that share this, only the first is announced

    def read_value(self) -> Any:
        return self.value() if callable(self.value) else self.value


def warn_if_different(job: Job, comparison: Comparison, after: list[Callable[[], None]] | None = None) -> None:
    """Warns in the background if the ranks' values differ. Under STRICT it waits for the others and raises.

    A handler of the BARRIER event passes that event's `after` list. The barrier then does the waiting, and the error is
    raised after it.
    """
    if not policy.raises_on_warnings() or state.current.is_exiting:
        in_background(job, comparison)
    elif after is not None:
        _raise_after_barrier(job, comparison, after)
    elif policy.wait_for_the_gpu(lambda: comparison.read_value() is not None):  # All ranks raise at the same step.
        raise_if_different(job, comparison, "a STRICT check", _STRICT_WAIT_SECONDS, optional=True)


def raise_if_different(
    job: Job, comparison: Comparison, name: str, timeout: float, optional: bool = False, cause: str = ""
) -> None:
    """Blocks until all ranks have posted their values, and raises SafeAccelerateError on each if they differ.

    It runs on the script's thread. `name` and `cause` describe the wait in a hang report. A healthy rank may never
    reach an `optional` comparison, so waiting for one never stops the job. Under OBSERVE it only compares in the
    background.
    """
    if not policy.may_act():
        return in_background(job, comparison)
    if state.current.stop.report is not None:
        return policy.raise_if_stopped()
    wait = Wait.of(f"compare {comparison.topic}", 1, name, runs(comparison.ranks), timeout, place=stacks.here())
    wait.all_gather, wait.has_user_timeout, wait.cause = comparison.topic, optional, cause
    is_bounded = optional or not policy.may_stop_hangs()  # otherwise the watchdog ends the wait
    for_peers = PeerWait(min(timeout, 60) if is_bounded else wait.longest + 60)
    unheard = report = None
    if store := job.store_once_joined():
        with signals.deferred(), job.tolerating_loss(), state.current.waiting(wait):
            gather = AllGather(store, comparison.topic, comparison.ranks)
            unheard = _put_and_post(job, gather, comparison)
            gather.wait(lambda _: for_peers.gives_up())
            report = _result(gather)
    if report and not report.get("warning_only"):
        policy.raise_on_all_ranks(report, len(comparison.ranks))
    if unheard and not unheard.get("warning_only"):
        policy.stop_ranks_that_moved_on(job, unheard)
    return None


def in_background(job: Job, comparison: Comparison) -> None:
    """Queues the comparison for the watchdog thread and returns at once. A difference gives a warning."""

    def put(store: JobStore) -> bool:
        if (value := comparison.read_value()) is not None:
            _put(job, AllGather(store, comparison.topic, comparison.ranks), comparison, value, logging.WARNING)
        return value is not None

    job.pending.append(put)
    watchdog_thread.current().submit(job.run_pending)


def answer_in_background(job: Job, comparison: Comparison) -> None:
    """Takes part, without waiting, in a comparison for which other ranks may be in `raise_if_different`.

    Those raise if the values differ, which ends the job.
    """

    def put(store: JobStore) -> bool:
        _put_and_post(job, AllGather(store, comparison.topic, comparison.ranks), comparison)
        return True

    if not policy.may_act():
        return in_background(job, comparison)
    job.pending.append(put)
    return watchdog_thread.current().submit(job.run_pending)


def withdraw(job: Job, topic: str) -> None:
    """Queues the removal of this rank's value from the store, for a comparison that the other ranks never joined."""

    def delete(store: JobStore) -> bool:
        AllGather(store, topic).withdraw(job.rank)
        return True

    job.pending.append(delete)


def _raise_after_barrier(job: Job, comparison: Comparison, after: list[Callable[[], None]]) -> None:
    def raise_result() -> None:
        report = None
        with job.tolerating_loss():
            report = _result(gather)
        if report:
            policy.raise_on_all_ranks(report, len(comparison.ranks))

    if store := job.store_once_joined():
        gather = AllGather(store, comparison.topic, comparison.ranks)
        with job.tolerating_loss():
            _put_and_post(job, gather, comparison)
        after.append(raise_result)


def _put(job: Job, gather: AllGather, comparison: Comparison, value: Any, level: int) -> tuple[bool, Report | None]:
    """Posts this rank's value.

    Returns whether this rank was the last to arrive and, if so, any report of a difference.
    """
    if (gathered := gather.put(job.rank, value, comparison.about)) is None:
        return False, None
    report = comparison.explain(*gathered) if len(set(map(id, gathered[0].values()))) > 1 else None
    if report and once.claim(comparison.finding or comparison.topic, gather.store):
        policy.announce(report, level)
    return True, report


def _put_and_post(job: Job, gather: AllGather, comparison: Comparison) -> Report | None:
    """Posts this rank's value and, on the last rank, the result.

    Returns the report only if the other ranks had already given up waiting for it.
    """
    is_last, report = _put(job, gather, comparison, comparison.read_value(), logging.ERROR)
    return report if is_last and not gather.post(report) else None


def _result(gather: AllGather) -> Report | None:
    with contextlib.suppress(Cancelled):
        return Report(result) if (result := gather.result()) else None
    return None
