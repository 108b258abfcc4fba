"""This process as a rank: the watchdog's start, joining and leaving a job, and the way out."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from ..diagnosis.report import Report
from ..diagnosis.snapshot import Wait
from ..errors import SafeAccelerateError
from ..messages import contained
from . import alarm, ballots, cleanup, failsafe, failure, meeting, recorder, stacks, stop
from .activity import activity
from .job import Job
from .meeting import Meeting
from .stop import Verdict
from .watchdog import Watchdog

_lock = threading.RLock()
_watchdog: Watchdog | None = None
_may_adopt = True
_exit_hook_set = False
_childs_error: BaseException | None = None
_raised_by: int = 1  # how many ranks raised the last error of ours together


def watchdog() -> Watchdog:
    """Starts it on first use."""
    global _watchdog
    if _watchdog is None:
        with _lock:
            _watchdog = _watchdog or Watchdog()
            _set_exit_hook()
    return _watchdog


def join(place: Meeting | None) -> Job | None:
    global _may_adopt
    _may_adopt = place is None
    if place is None or place.world_size < 2:
        return None
    activity.main_thread = threading.get_ident()
    activity.job = job = Job(place)
    if watchdog().failsafe.is_in_charge:
        job.groups.why_suspended = failsafe.WHY
    watchdog().wake()
    return job


def settle(job: Job) -> None:
    """After gloo's start-up every rank is there. Finish joining now, in case the script then holds the GIL."""
    job.started = time.monotonic()
    watchdog().wake()
    deadline = job.started + (0.5 if any(channel.kind == "gloo" for channel in job.groups.of()) else 0)
    while (job.expecting_ranks or not job.joined.is_set()) and time.monotonic() < deadline:
        time.sleep(0.005)


def current_job() -> Job | None:
    """Also adopts a process group that was made before we were imported."""
    global _may_adopt
    if activity.job is None and _may_adopt and dist.is_available() and dist.is_initialized():
        job = join(meeting.of_default_group())
        _may_adopt = False
        if job:
            job.groups.refresh()
    return activity.job


def explain_backend_error(error: BaseException) -> None:
    """Raise our error from this one if it is a loss of contact with the other ranks; otherwise return."""
    if wait := failure.failed_wait(error):
        _await_diagnosis(wait)
        activity.raise_verdict(error)


def _await_diagnosis(wait: Wait) -> None:
    if activity.verdict is None and not watchdog().failsafe.is_in_charge:
        failure.await_diagnosis(wait, watchdog().wake)


def note_backend_error(error: BaseException | None) -> None:
    """The script may yet recover from it, so it is explained only if the rank leaves without another operation."""
    if (job := activity.job) and (wait := failure.failed_wait(error)):
        activity.raise_verdict(error)
        activity.unguarded_failure = wait, job.groups.total_count()


def check_in(wait: float = 0.5) -> None:
    if _watchdog and activity.verdict is None and (activity.job or activity.running):
        if activity.job:
            activity.job.board_once_joined()
        _watchdog.submit(_watchdog.check_in, wait)


def say_farewell(error: BaseException | None) -> None:
    """Tell the other ranks how far this one came."""
    if (job := activity.job) is None or activity.verdict is not None:
        return
    wait, operations = activity.unguarded_failure or (None, 0)
    if wait := failure.failed_wait(error) or (wait if operations == job.groups.total_count() else None):
        _await_diagnosis(wait)
    activity.fatal = raised = stacks.describe_error(error)
    # The teardown would wait for these too, but with the longest timeout and nobody watching.
    has_waited = False
    while activity.verdict is None and _has_unfinished_collectives(job, error):
        has_waited = True
        time.sleep(0.05)
    if has_waited and (verdict := activity.verdict) and verdict.kind != "rank_exited":
        activity.stopping = True  # a peer hangs, and this script has no more code that could catch the error
    if activity.verdict is None:
        if ballots.queued:
            job.board_once_joined()
        watchdog().submit(lambda: watchdog().say_farewell(raised), wait=3.0)
        job.groups.clear()  # on this thread, so that a backend's destructor runs where it would without us
    activity.fatal = None


def _has_unfinished_collectives(job: Job, error: BaseException | None) -> bool:
    # At exit NCCL may abort what is pending, so a rank that has crashed is not kept for it.
    has_crashed = error is not None and activity.exiting
    channels = [c for c in job.groups.channels.values() if c.extended_to and (c.kind == "gloo" or not has_crashed)]
    answers: list[bool] = []
    if channels:
        watchdog().submit(lambda: answers.append(watchdog().has_unfinished(channels)), wait=3.0)
    return any(answers)


def leave() -> None:
    global _may_adopt
    if activity.stopping or not (job := activity.job):
        return
    job.groups.clear()
    if activity.verdict is None:  # otherwise the others have yet to hear whether the script catches the error
        activity.job, _may_adopt = None, not dist.is_initialized()
        activity.unguarded_failure = None
        activity.barriers.clear()
        if _may_adopt:
            recorder.forget_groups()
        watchdog().submit(job.close, wait=3.0)
    else:
        watchdog().submit(watchdog().release_the_store, wait=1.0)


def forget_verdict() -> None:
    """The script has caught the error, and now ends well or starts afresh."""
    if activity.verdict is not None and not activity.stopping:
        watchdog().submit(watchdog().call_off_the_stop, wait=3.0)
        if not activity.stopping:
            activity.forget_verdict()


def shut_down() -> None:
    global _watchdog, _may_adopt
    forget_verdict()
    if activity.job:
        activity.job.groups.give_timeouts_back()
    leave()
    _may_adopt = True
    if _watchdog:
        _watchdog.shut_down()
        _watchdog = None


def raise_on_all_ranks(report: Report, ranks: int) -> NoReturn:
    """For a fault that leaves nobody blocked, so the script may catch it."""
    global _raised_by
    _raised_by = ranks
    _set_exit_hook()
    stop.stay_while(activity.job, cleanup.start_callbacks(report))
    raise SafeAccelerateError(report)


def _at_exit(error: BaseException | None) -> None:
    activity.exiting = True
    error = None if hasattr(sys, "ps1") else error  # a prompt outlives its errors
    limit = activity.job.groups.longest_limit_on_nccl() if activity.job and error else None
    with contained("the exit hook"):
        if isinstance(error, SafeAccelerateError) and error.ends_the_job and activity.verdict is None:
            cleanup.tell_launcher(error.report)
            stop.wait_for_the_others(activity.job, Verdict(error.report, _raised_by), "raised")
            say_farewell(error)
            cleanup.end_process(error.report)
        say_farewell(error)
    with contained("the exit hook"):
        activity.wait_for_callbacks()
        activity.stopping |= bool(error and activity.verdict)
        forget_verdict()
        while (verdict := activity.verdict) is not None:  # the watchdog ends the process, with the other ranks
            if watchdog().failsafe.is_in_charge:
                cleanup.end_process(verdict)
            watchdog().wake()
            time.sleep(0.1)
        leave()
        shut_down()  # a thread inside torch when the interpreter goes would abort it
        if limit:  # torch's teardown may yet wait for a queued collective, which has our long timeout
            alarm.arm(limit)


class _AfterOtherExitHandlers:
    """atexit drops its references only once every handler has run, and a handler may still use the process group."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._pid, self._exiting = action, os.getpid(), False

    def __call__(self) -> None:
        self._exiting = self._pid == os.getpid()

    def __del__(self) -> None:
        if self._exiting:
            self._action()


def _at_child_exit() -> None:
    """multiprocessing's children swallow their error. A forked one ends without atexit, and before joining threads."""
    global _childs_error
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):  # as torch's spawn turns an error into one
        error = error.__context__ if error.code else None
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread is not threading.main_thread()]
    if cleanup.has_own_exit_handlers():
        _childs_error = error
        activity.stopping |= bool(error and activity.verdict)
    elif not others or activity.verdict is not None:
        _at_exit(error)


def _set_exit_hook() -> None:
    global _exit_hook_set
    if not _exit_hook_set:
        _exit_hook_set = True
        atexit.register(_AfterOtherExitHandlers(lambda: _at_exit(getattr(sys, "last_value", _childs_error))))
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _at_child_exit, exitpriority=-1000)


_inherited: list[object] = []  # destroying the parent's groups in a child would join threads that it does not have


def _after_fork() -> None:
    global _lock, _watchdog, _may_adopt, _exit_hook_set
    if job := activity.job:
        _inherited.extend([job, _watchdog])
        job.close_files()
    _lock, _watchdog, _exit_hook_set = threading.RLock(), None, False
    _may_adopt = not (dist.is_available() and dist.is_initialized())
    activity.reset()
    ballots.queued.clear()
    alarm.reset_after_fork()


os.register_at_fork(after_in_child=_after_fork)
