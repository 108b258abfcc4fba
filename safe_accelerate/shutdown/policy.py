"""The one place that decides whether a finding is warned of, raised, repaired, or stops the job.

Features find faults and word them. Only this file begins a stop. If the watchdog
itself is out of action, `failsafe.py` and the alarm in `system/signals.py` enforce the timeouts in its place.
"""

import json
import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from .. import settings
from ..compat import c10d
from ..errors import EXIT_WORTH_A_RETRY, SafeAccelerateError, also_a, exit_code
from ..log import say
from ..report.schema import Report
from ..runtime import events, mode, state
from ..runtime.job import Job, launch_from_environment
from ..runtime.records import StopRequest
from ..store import keys
from ..store.job_store import JobStore
from ..system import background, interpreter
from ..system.clock import wait_until
from ..tensors import readback
from . import alerts, cleanup, reporting, stop
from .stop import RankView, Stop

_HANDLER_SECONDS = 2.0

announce = reporting.announce
may_act, raises_on_warnings = mode.may_act, mode.raises_on_warnings
make_stop_final = stop.make_final  # for a script that has no more code that could catch the error


@dataclass
class _Decisions:
    """What this rank has reported, raised and stopped."""

    reported: set[str] = field(default_factory=set)
    raised_by: int = 1  # how many ranks raised the last error of ours together
    stop: Stop | None = None
    announce_anyway_at: float = 0.0
    requested: StopRequest | None = None


def may_stop_hangs() -> bool:
    return may_act() and "hangs" not in settings.current.disable


# Warning.


def claim_report(topic: str, store: JobStore | None) -> bool:
    """True once in this process, and with a store, once in the whole job."""
    if topic in (reported := state.current[_Decisions].reported):
        return False
    reported.add(topic)
    return store is None or store.is_first(topic)


# Raising.


def warn_or_raise_alone(report: Report) -> None:
    """Warns, or under STRICT raises, of a fault that each rank finds by itself."""
    level = logging.ERROR if raises_on_warnings() else logging.WARNING
    reporting.announce_unless_saved(report, f"alone {launch_from_environment()}", level)
    if raises_on_warnings():
        raise_on_all_ranks(report, 1)


def raise_in_call(report: Report, is_new: bool) -> None:
    """Raises in a call that cannot give the right result. Under OBSERVE it only reports, and returns."""
    if is_new:
        announce(report, logging.ERROR)
    if may_act():
        error = SafeAccelerateError(report)
        error.args = (f"{error} {report.advice}",)
        raise error


def raise_on_all_ranks(report: Report, ranks: int) -> NoReturn:
    """Raises a fault that all ranks know of. It leaves nobody blocked, so the script may catch it."""
    state.current[_Decisions].raised_by = ranks
    job = state.current.job
    stop.keep_peers_while(job, alerts.start(report, job.store if job else None, with_rescue=False))
    raise SafeAccelerateError(report)


def wait_for_ranks_that_raised(report: Report) -> None:
    """Waits at the exit for the other ranks, if the script has not caught that error."""
    reporting.tell_launcher(report)
    stop.wait_for_the_others(state.current.job, StopRequest(report, state.current[_Decisions].raised_by), keys.RAISED)


def raise_if_stopped() -> None:
    """Raises at the start of a guarded call if the job is being stopped for good."""
    if state.current.stop.report is not None:
        alerts.wait_for_callbacks()
        if state.current.stop.is_final or cleanup.is_cleanup_thread():
            raise_stop_error()


def wait_for_the_gpu(has_arrived: Callable[[], bool]) -> bool:
    """Waits for a value under STRICT. Returns False if a kernel has failed, and raises if the job is being stopped."""

    def is_over() -> bool:
        raise_if_stopped()
        return has_arrived() or readback.has_gpu_failed()

    wait_until(is_over)
    return has_arrived()


def raise_if_peers_are_lost(needs_no_peer: bool) -> None:
    """Raises before a step that must not begin unless it can finish: during a stop, or in a failure callback."""
    is_callback = cleanup.is_cleanup_thread()
    if is_callback or state.current.stop.is_final or not needs_no_peer:
        raise_stop_error()
    if is_callback and (report := state.current.given_to_callbacks):
        raise SafeAccelerateError(report)


def raise_stop_error(cause: BaseException | None = None) -> None:
    """Raises if the job is being stopped: in a wait of our own, or in place of the backend's error."""
    if (report := (status := state.current.stop).report) is None or state.current.is_saving_alone:
        return
    alerts.wait_for_callbacks()
    if not cleanup.is_cleanup_thread():
        status.errors, status.error_at = status.errors + 1, time.monotonic()
    text = str(cause or "").partition("\n")[0]
    is_timeout = c10d.TIMED_OUT_BY_US in text or (cause is None and report.kind in ("rank_late", "rank_frozen"))
    if is_timeout:  # scripts look for upstream's words
        text, cause = "" if status.is_final else "Timed out waiting for the other ranks", None
    has_raised = any(row["state"].startswith("raised") for row in report.ranks)
    if report.kind == "rank_exited" and (has_raised or report.retryable):  # this rank's stack would only mislead
        interpreter.print_without_traceback(SafeAccelerateError)
    kind: type = type(cause) if cause else RuntimeError
    raise also_a(kind)(report, text) from cause


# Alerting.


def alert(report: Report, store: JobStore | None) -> None:
    """Runs this rank's part of the alert for a failure, and waits for it. Under OBSERVE that is only the command."""
    is_running = alerts.start(report, store, with_callbacks=may_act())
    wait_until(lambda: not is_running())


def hear_of_failure(report: Report, store: JobStore) -> None:
    """Starts this rank's callbacks for another's failure. It goes on, since it may yet save or finish alone."""
    alerts.start(report, store, with_callbacks=may_act())


def note_hang_so_far(report: Report | None, store: JobStore | None) -> None:
    """Keeps the report that is due if the job is ended from outside before its timeout."""
    if store and bool(report) != bool(state.current.hang_so_far):
        store.set(keys.HAS_STALLED, "1" * bool(report))
    state.current.hang_so_far = report


# Stopping.


def stop_job(request: StopRequest, rank: RankView, topic: str) -> None:
    """Reports a hang and stops all ranks. Under OBSERVE it only reports, once for each `topic`."""
    job, report, own = rank.job, request.report, state.current[_Decisions]
    if current_stop() or ("hangs" in settings.current.disable and report.kind not in ("stuck_call", "preempted")):
        return None
    store = job.store if job else None
    if not may_act():
        return _observe(report, job, store, topic)
    failure = None
    with job.tolerating_loss() if job else nullcontext():
        failure = reporting.shared_failure(store) if store else None
        # The rank that won the right to report may die before it does, so that right runs out.
        own.announce_anyway_at = own.announce_anyway_at or rank.clock.now + 2 * reporting.PRINT_SECONDS
        if store and not failure and not reporting.claim_failure(store) and rank.clock.now < own.announce_anyway_at:
            return None
    if failure is None:
        _announce_hang(report, job, store)
    request = request._replace(report=failure or report)
    if job and store:
        with job.tolerating_loss():
            _send(request, store)
    return stop_this_rank(request, rank)


def request_stop(request: StopRequest) -> None:
    """Asks for a stop, from any thread. If its report is announced already, each rank has to ask."""
    own = state.current[_Decisions]
    own.requested = own.requested or request


def carry_out_request(rank: RankView) -> None:
    """Begins that stop, on the watchdog thread. One that is under way becomes final."""
    if (request := state.current[_Decisions].requested) and not stop.make_final():
        is_announced = "fatal" in request.report
        stop_this_rank(request, rank) if is_announced else stop_job(request, rank, "requested")


def exit_for_stop() -> NoReturn:
    """Leaves the script once the stop has begun. Its `finally` blocks run, and `except Exception` does not catch it."""
    status = state.current.stop
    status.diagnosed.wait(3 * reporting.PRINT_SECONDS)
    stop.make_final()
    alerts.wait_for_callbacks()
    status.errors, status.error_at = status.errors + 1, time.monotonic()
    raise SystemExit(exit_code(status.report) if status.report else EXIT_WORTH_A_RETRY)


def run_beside(function: Callable[[], object], seconds: float = math.inf) -> Callable[[], bool]:
    """Runs the script's code on a side thread while the job fails. Returns a test of whether it still runs."""
    return cleanup.start(function, seconds)


def _observe(report: Report, job: Job | None, store: JobStore | None, topic: str) -> None:
    """Reports a hang and leaves the job running. One that may yet end by itself is not the job's one failure."""
    is_proof = report.kind in ("collective_mismatch", "rank_exited")
    is_new = claim_report(topic, store) and not report.get("interrupted")
    if is_new and (not (store and is_proof) or reporting.claim_failure(store)):
        report["summary"] += " (OBSERVE is on, so the job is left running)"
        _announce_hang(report, job, store)
        if store and is_proof:
            reporting.share_failure(store, report)
        if not store or store.is_first("alert"):
            alerts.start(report, store, with_callbacks=False)
    state.current.stop.diagnosed.set()


def stop_ranks_that_moved_on(job: Job, report: Report) -> NoReturn:
    """Stops the job for a fault that is announced already, and that the others have not waited to hear of."""
    with job.tolerating_loss():
        if store := job.store:
            if store.is_first("stop"):
                reporting.claim_failure(store)
                _send(StopRequest(report, job.world_size), store)
            state.current.stop.diagnosed.wait(30)  # until this rank's watchdog has read it
            raise_stop_error()
    raise_on_all_ranks(report, 1)


def _send(request: StopRequest, store: JobStore) -> None:
    store.set(keys.STOP_REQUEST, json.dumps(request))
    reporting.share_failure(store, request.report)


def _announce_hang(report: Report, job: Job | None, store: JobStore | None) -> None:
    if report.get("interrupted"):
        return say(report.summary) if report["interrupted"] == "in part" else None
    amended = Report(report)  # a handler that is stuck must not change the report later
    background.Task(lambda: events.STOPPING.emit(amended)).wait(_HANDLER_SECONDS)
    report.update(amended, launch=job.launch if job else os.urandom(6).hex(), world_size=job.world_size if job else 1)
    is_one_of_several = store and not may_act()
    # A silent rank may wake to find the store gone, so the folder is always asked.
    save = announce if is_one_of_several else partial(reporting.announce_unless_saved, launch=report["launch"])
    background.Task(lambda: save(report, level=logging.ERROR)).wait(reporting.PRINT_SECONDS)
    return None


def stop_this_rank(request: StopRequest, rank: RankView) -> None:
    """Stops this rank, on the watchdog thread. Returns only if the script may catch the error."""
    if may_act() and not current_stop():
        own = state.current[_Decisions]
        own.stop, own.announce_anyway_at = Stop(rank, request), 0.0
        own.stop.begin()


def current_stop() -> Stop | None:
    """The current job's stop, if any. It stays, cancelled, after the script has survived it."""
    own = state.current[_Decisions]
    if own.stop and own.stop.job is not state.current.job and state.current.stop.report is None:
        own.stop = None
    return own.stop
