"""Has the ranks compare a value: in the background, or together where a difference must raise on all of them."""

import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from .. import settings, signals
from ..diagnosis.report import Report
from ..diagnosis.wording import runs
from ..watch import ballots, rank, stacks
from ..watch.activity import activity
from ..watch.ballots import Ballot, Outcome
from ..watch.groups import device_name
from ..watch.job import Job
from ..watch.stop import Verdict
from ..watch.waits import new_wait

_STRICT_WAIT_SECONDS = 10.0


def about_this_rank(site: Sequence[stacks.Line], **more: Any) -> dict[str, Any]:
    place = next(map(stacks.as_place, site), None)
    return {"host": socket.gethostname(), "device": device_name(), "place": place, **more}


def is_strict() -> bool:
    return settings.current.strict and not settings.current.observe


def warn_if_different(job: Job, ballot: Ballot) -> None:
    if not is_strict():
        return in_background(job, ballot)
    while (known := ballot.once_known()) is None:  # all ranks raise at the same step, so STRICT waits for the GPU
        activity.raise_if_stopped()
        time.sleep(0.0005)
    return raise_if_different(job, known, "a STRICT check", _STRICT_WAIT_SECONDS, optional=True)


def in_background(job: Job, ballot: Ballot) -> None:
    ballots.queued.append((job, ballot))
    rank.watchdog().submit(lambda: _cast_queued(job))


def _cast_queued(job: Job) -> None:
    with job.tolerating_loss():
        ballots.cast_queued(job)


def raise_if_different(
    job: Job, ballot: Ballot, name: str, timeout: float, optional: bool = False, cause: str = ""
) -> None:
    """Waits for the other voters. A healthy rank may never come to an `optional` ballot, so it ends no job."""
    if activity.verdict is not None:
        return activity.raise_if_stopped()
    wait = new_wait(f"ballot {ballot.topic}", 1, name, runs(ballot.voters), timeout, place=stacks.here(), cause=cause)
    wait.ballot, wait.scripts_own = ballot.topic, optional
    bounded = optional or "hangs" in settings.current.disable  # otherwise the watchdog ends the wait
    deadline = time.monotonic() + (min(timeout, 60) if bounded else wait.longest + 60)

    def keep_waiting() -> bool:
        activity.raise_verdict()
        return time.monotonic() < deadline and activity.job is job and not rank.watchdog().failsafe.is_in_charge

    outcome = Outcome(None)
    if board := job.board_once_joined():
        with signals.deferred(), job.tolerating_loss(), activity.waiting(wait):
            outcome = ballots.cast_and_wait(board, job.rank, ballot, keep_waiting)
    if not outcome.report or outcome.report.get("warning_only"):
        return None
    if outcome.heard_by_all:
        rank.raise_on_all_ranks(outcome.report, len(ballot.voters))
    return _stop_the_others(job, outcome.report)


def _stop_the_others(job: Job, report: Report) -> None:
    """They have moved on, perhaps into a collective, so only the watchdog can reach them."""
    watchdog = rank.watchdog()
    watchdog.submit(lambda: watchdog.speaker.give_verdict(Verdict(report, job.world_size), job.board, announced=True))
    activity.verdict_given.wait(30)
    activity.raise_if_stopped()


def raise_after_barrier(job: Job, ballot: Ballot) -> Callable[[], None]:
    """Votes now, and returns the function that reads the outcome. The barrier between them does the waiting."""
    if board := job.board_once_joined():
        with job.tolerating_loss():
            ballots.cast_and_post(board, job.rank, ballot)

    def read_outcome() -> None:
        report = None
        if board:
            with job.tolerating_loss():
                report = ballots.collect(board, ballot)
        if report:
            rank.raise_on_all_ranks(report, len(ballot.voters))

    return read_outcome
