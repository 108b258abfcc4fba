"""Decides whether a finding leads to a warning, an exception, a repair or a stop of the job.

Features find faults and write the reports, but only this file begins a stop. If the watchdog itself has failed,
`watchdog/failsafe.py` and the alarm in `system/signals.py` enforce the timeouts instead.
"""

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from .. import settings
from ..compat import c10d
from ..errors import EXIT_WORTH_A_RETRY, SafeAccelerateError, also_a, exit_code
from ..log import say
from ..report.schema import Report
from ..runtime import events, mode, state
from ..runtime.between_features import RescueStatus
from ..runtime.job import Job
from ..runtime.records import Membership, StopRequest, launch_from_environment
from ..store import keys, once
from ..store.job_store import JobStore
from ..system import background, interpreter
from ..system.clock import Deadline, wait_until
from ..tensors import readback
from . import alerts, cleanup, failure, reporting, sequence, stop
from .sequence import Phase
from .stop import RankView, Stop

_HANDLER_SECONDS = 2.0
_LEFT_RUNNING = " (OBSERVE is on, so the job is left running)"

announce = reporting.announce
may_act, raises_on_warnings = mode.may_act, mode.raises_on_warnings
make_stop_final = stop.make_final  # for a script that has no more code that could catch the error


@dataclass
class _Decisions:
    """The errors and stops that this rank has decided on."""

    raised_by: int = 1  # how many ranks raised the last error of ours together
    stop: Stop | None = None
    insists_at: float = 0.0
    requested: StopRequest | None = None


def may_stop_hangs() -> bool:
    return may_act() and "hangs" not in settings.current.disable


# Raising.


def warn_or_raise_alone(report: Report) -> None:
    """Warns of a fault that each rank finds without communicating. Under STRICT it raises instead."""
    if raises_on_warnings():
        raise_alone(report)
    reporting.announce_unless_saved(report, f"alone {launch_from_environment()}", logging.WARNING)


def raise_alone(report: Report) -> NoReturn:
    """Raises SafeAccelerateError for a fault that each rank finds by itself. Only the first one announces it."""
    reporting.announce_unless_saved(report, f"alone {launch_from_environment()}", logging.ERROR)
    raise_on_all_ranks(report, 1)


def raise_in_call(report: Report, is_new: bool) -> None:
    """Raises SafeAccelerateError in a call that cannot give a correct result. Under OBSERVE it returns instead.

    The report is saved and printed only if `is_new`.
    """
    if is_new:
        announce(report, logging.ERROR)
        reporting.start_on_report(report)
    if may_act():
        error = SafeAccelerateError(report)
        error.args = (f"{error} {report.advice}",)
        raise error


def raise_on_all_ranks(report: Report, ranks: int) -> NoReturn:
    """Starts the alerts, less the rescue, waits for them, and raises SafeAccelerateError.

    Each of the `ranks` ranks that know of the fault calls this itself. No rank is left blocked in a collective, so the
    script may catch the error.
    """
    state.current[_Decisions].raised_by = ranks
    job = state.current.job
    stop.keep_peers_while(job, alerts.start(report, job.store if job else None, with_rescue=False))
    raise SafeAccelerateError(report)


def wait_for_ranks_that_raised(report: Report) -> None:
    """Waits at exit for the other ranks, if the script has not caught the error from `raise_on_all_ranks`."""
    reporting.tell_launcher(report)
    stop.wait_for_the_others(state.current.job, StopRequest(report, state.current[_Decisions].raised_by), keys.RAISED)


def raise_if_stopped() -> None:
    """Raises the stop's error if the stop is final, or if a side thread calls this during any stop.

    Guards call this before the original call. During a stop it first blocks until the callbacks have ended.
    """
    if state.current.stop.report is not None:
        alerts.wait_for_callbacks()
        if state.current.stop.is_final or cleanup.is_cleanup_thread():
            raise_stop_error()


def wait_for_the_gpu(has_arrived: Callable[[], bool]) -> bool:
    """Blocks until `has_arrived()` says that a value has been copied from the GPU, for a STRICT check.

    Returns False if a kernel has failed. Raises if the job is being stopped.
    """

    def is_over() -> bool:
        raise_if_stopped()
        return has_arrived() or readback.has_gpu_failed()

    wait_until(is_over)
    return has_arrived()


def raise_if_peers_are_lost(needs_no_peer: bool) -> None:
    """Raises before an operation that must not begin unless it can finish, such as a save with a barrier.

    It raises during a stop, and in a failure callback. With `needs_no_peer`, the script's own threads may go on as long
    as the stop is not final.
    """
    is_callback = cleanup.is_cleanup_thread()
    if is_callback or state.current.stop.is_final or not needs_no_peer:
        raise_stop_error()
    if is_callback and (report := state.current.given_to_callbacks):
        raise SafeAccelerateError(report)


def raise_stop_error(cause: BaseException | None = None) -> None:
    """Raises SafeAccelerateError if the job is being stopped, after waiting for the callbacks. Otherwise returns.

    Our own waits call this, and so do guards that have caught the backend's error, which they pass as `cause`. The new
    error is then also an instance of that error's class. It never raises on the thread that saves a rescue alone.
    """
    if (report := (status := state.current.stop).report) is None or state.current[RescueStatus].is_saving_alone:
        return
    alerts.wait_for_callbacks()
    if not cleanup.is_cleanup_thread():
        status.errors, status.error_at = status.errors + 1, time.monotonic()
    text = str(cause or "").partition("\n")[0]
    is_timeout = c10d.TIMED_OUT_BY_US in text or (cause is None and report.kind in ("rank_late", "rank_frozen"))
    if is_timeout:  # Scripts match on upstream's wording.
        text, cause = "" if status.is_final else "Timed out waiting for the other ranks", None
    has_raised = any(row["state"].startswith("raised") for row in report.ranks)
    if report.kind == "rank_exited" and (has_raised or report.retryable):  # this rank's stack would only mislead
        interpreter.print_without_traceback(SafeAccelerateError)
    kind: type = type(cause) if cause else RuntimeError
    raise also_a(kind)(report, text) from cause


# Alerting.


def alert(report: Report, store: JobStore | None) -> None:
    """Runs this rank's alerts for a failure, and blocks until they end. Under OBSERVE only the command runs."""
    is_running = alerts.start(report, store, with_callbacks=may_act())
    wait_until(lambda: not is_running())


def hear_of_failure(report: Report, store: JobStore) -> None:
    """Starts this rank's alerts for a failure that another process has reported, without waiting for them.

    The rank is not stopped, since it may still save or finish by itself. The watchdog thread and the monitor's listener
    thread call this.
    """
    alerts.start(report, store, with_callbacks=may_act())


def note_hang_so_far(report: Report | None, store: JobStore | None) -> None:
    """Records the report to give if the job is ended from outside before its timeout. None clears it.

    The watchdog thread calls this. It may raise StoreLost.
    """
    if store and bool(report) != bool(state.current.hang_so_far):
        store.set(keys.HAS_STALLED, "1" * bool(report))
    state.current.hang_so_far = report


# Stopping.


def stop_job(request: StopRequest, rank: RankView, topic: str) -> None:
    """Reports a hang or a rank's death, and stops all ranks. Under OBSERVE it only reports, once for each `topic`.

    The watchdog thread calls this. If another process has claimed the failure but not yet shared its report, nothing is
    stopped, and the caller has to try again. If a final stop begins, the call does not return.
    """
    job, report, own = rank.job, request.report, state.current[_Decisions]
    if current_stop() or ("hangs" in settings.current.disable and report.kind not in ("stuck_call", "preempted")):
        return None
    store = job.store if job else None
    if not may_act():
        return _observe(report, job, store, topic)
    known = None
    with job.tolerating_loss() if job else nullcontext():
        known = failure.shared(store) if store else None
    if known:  # Another process has reported it, and has asked nobody to stop.
        failure.share(known, store, request)
        return stop_this_rank(request._replace(report=known), rank)
    # The rank that has won the right to report may die before it does, so after a while this rank reports anyway.
    own.insists_at = own.insists_at or rank.clock.now + 2 * reporting.PRINT_SECONDS
    member, insists = _membership(job), rank.clock.now >= own.insists_at
    if failure.fail(lambda: _completed(report, member), member, store, stop=request, insists=insists):
        stop_this_rank(request, rank)
    return None


def wait_for_stuck_ranks(have_all_come: Callable[[], bool], seconds: float) -> None:
    """Blocks the watchdog thread for up to `seconds`, so that one report can cover all ranks whose exit is stuck."""
    deadline = Deadline(seconds)
    stop.keep_peers_while(None, lambda: not have_all_come() and not deadline.is_over(), stop.STORE_POLL)


def stop_after_the_script(
    report: Report, is_reporter: bool, store: JobStore | None, has_failed: bool, are_others_busy: Callable[[], bool]
) -> None:
    """Reports an exit that is stuck, and ends this rank. Under OBSERVE it only reports, and returns.

    The watchdog thread of each stuck rank calls this. Nothing is rescued, since training is over. If the script
    `has_failed`, the alerts have run for its error, and do not run again.
    """
    if not may_act():
        report["summary"] += _LEFT_RUNNING
    if is_reporter:
        task = background.Task(lambda: reporting.announce_unless_saved(report, report["launch"], logging.ERROR))
        task.wait(reporting.PRINT_SECONDS)

    def start_alerts() -> sequence.IsRunning:
        return bool if has_failed else alerts.start(report, store, with_callbacks=may_act(), with_rescue=False)

    if may_act():
        stop.end_after_the_script(report, start_alerts, are_others_busy)
    start_alerts()


def request_stop(request: StopRequest) -> None:
    """Asks this rank's watchdog thread to stop the job. Any thread may call this, and it does not block.

    Only the first request counts. A report that is already announced stops this rank alone, so every rank has to ask.
    """
    own = state.current[_Decisions]
    own.requested = own.requested or request


def carry_out_request(rank: RankView) -> None:
    """Begins the stop that `request_stop` asked for, or makes a running stop final. Runs on the watchdog thread."""
    if (request := state.current[_Decisions].requested) and not stop.make_final():
        if request.report.is_announced:
            stop_this_rank(request, rank)
        else:
            stop_job(request, rank, "requested")


def exit_for_stop() -> NoReturn:
    """Waits for the requested stop to begin and for the callbacks, then raises SystemExit on the script's thread.

    The script's `finally` blocks run, and `except Exception` does not catch the exit.
    """
    status = state.current.stop
    sequence.current().wait_for(Phase.REPORTED, 3 * reporting.PRINT_SECONDS)
    stop.make_final()
    alerts.wait_for_callbacks()
    status.errors, status.error_at = status.errors + 1, time.monotonic()
    raise SystemExit(exit_code(status.report) if status.report else EXIT_WORTH_A_RETRY)


def run_in_thread(function: Callable[[], object], seconds: float = math.inf) -> Callable[[], bool]:
    """Runs the script's code on a side thread during a failure. See `cleanup.start` for what it returns."""
    return cleanup.start(function, seconds)


def _observe(report: Report, job: Job | None, store: JobStore | None, topic: str) -> None:
    """Reports a hang and leaves the job running.

    Only a hang that cannot end by itself is claimed as the job's failure, so that a real failure can still be reported.
    """
    member, is_proof = _membership(job), report.kind in ("collective_mismatch", "rank_exited")

    def announced() -> Report:
        report["summary"] += _LEFT_RUNNING
        if store:  # The job may get several reports, so the folder must not be asked for an earlier one.
            background.Task(partial(announce, _completed(report, member), logging.ERROR)).wait(reporting.PRINT_SECONDS)
        else:
            failure.announce(_completed(report, member), member)
        return report

    if once.claim(topic, store) and not report.get("interrupted"):
        is_ours = failure.fail(announced, member, store) if is_proof else announced()
        if is_ours and (not store or once.claim("alert", store)):
            alerts.start(report, store, with_callbacks=False)
    sequence.current().advance(Phase.REPORTED)


def stop_ranks_that_moved_on(job: Job, report: Report) -> NoReturn:
    """Stops the job for an announced fault whose result the other ranks have stopped waiting for, and raises.

    It runs on the script's thread, and blocks for up to 30 s until this rank's watchdog has begun the stop.
    """
    if store := job.store:
        request = StopRequest(report, job.world_size)
        sent = failure.fail(lambda: report, job.membership, store, stop=request)
        # A rank that has raised, or a monitor, may hold the claim, and neither asks the others to stop.
        is_requested = sent.request if sent else failure.share(report, store, request)
        if is_requested:  # Otherwise the store is lost.
            sequence.current().wait_for(Phase.REPORTED, 30)  # This rank's watchdog has to read the request.
        raise_stop_error()
    raise_on_all_ranks(report, 1)


def _membership(job: Job | None) -> Membership:
    return job.membership if job else Membership(0, 1, os.urandom(6).hex())


def _completed(report: Report, member: Membership) -> Report:
    """Lets the subscribers add to a hang's report, and returns it."""
    if not report.get("interrupted"):
        amended = Report(report)  # A handler that is stuck must not change the report later.
        background.Task(lambda: events.STOPPING.emit(amended)).wait(_HANDLER_SECONDS)
        report.update(amended, launch=member.launch, world_size=member.world_size)
    elif report["interrupted"] == "in part":
        say(report.summary)
    return report


def stop_this_rank(request: StopRequest, rank: RankView) -> None:
    """Begins this rank's stop, unless OBSERVE is on or the job has one already. Runs on the watchdog thread.

    It blocks while the alerts run. A final stop then ends the process, so the call does not return.
    """
    if may_act() and not current_stop():
        own = state.current[_Decisions]
        own.stop, own.insists_at = Stop(rank, request), 0.0
        own.stop.begin()


def current_stop() -> Stop | None:
    """Returns the current job's stop, or None. A stop that the script has survived is still returned, cancelled."""
    own = state.current[_Decisions]
    if own.stop and own.stop.job is not state.current.job and state.current.stop.report is None:
        own.stop = None
    return own.stop
