"""Manages this process's life as a rank: starting the watchdog thread, joining and leaving a job, and exiting."""

import os
import sys
import threading
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import settings
from ..compat import flight_recorder
from ..errors import SafeAccelerateError
from ..log import contained
from ..patching.table import SEVERAL_RANKS
from ..runtime import events, state
from ..runtime.between_features import RescueStatus
from ..runtime.job import Job
from ..runtime.records import Membership
from ..shutdown import alerts, cleanup, explained, policy, stop
from ..store import rendezvous
from ..store.rendezvous import Rendezvous
from ..system import signals
from ..system.clock import wait_until
from ..system.interpreter import ExitHook, listed_threads
from ..watchdog import backend_errors, timeouts
from ..watchdog.watchdog_thread import WatchdogThread


@dataclass
class _Lifecycle:
    """The set-up that this process does only once."""

    lock: Any = field(default_factory=threading.RLock)
    exit_hook: ExitHook | None = None
    may_adopt: bool = field(default_factory=lambda: not state.current.inherited_a_group)


def watch_exit() -> None:
    """Installs the exit hook, unless it is installed already."""
    own = state.current[_Lifecycle]
    own.exit_hook = own.exit_hook or ExitHook(_at_exit, _on_error, _is_child_stopping, events.SHUT_DOWN.emit)
    own.exit_hook.cover_child()


def start_thread() -> WatchdogThread:
    """Returns the watchdog thread, after starting it if necessary. Any thread may call this."""
    if not (thread := state.current[WatchdogThread]).is_started:
        with state.current[_Lifecycle].lock:
            if not thread.is_started:
                thread.start()
                watch_exit()
    return thread


def launch() -> None:
    """Starts watching this process as a rank, even if it is the job's only process."""
    state.current.has_been_a_rank = True
    state.current.last_membership = state.current.last_membership or Membership(0, 1, os.urandom(6).hex())
    start_thread()
    watch_exit()


def join(rendezvous: Rendezvous | None) -> Job | None:
    """Makes the Job for this rendezvous the current one, and returns it. The watchdog connects to the store later.

    Returns None if the rendezvous is unknown or has only one rank.
    """
    state.current[_Lifecycle].may_adopt = rendezvous is None
    if rendezvous is None or rendezvous.world_size < 2:
        return None
    state.current.joined_on = listed_threads.get(threading.get_ident())
    state.current.job = job = Job(rendezvous)
    state.current.has_been_a_rank = True
    events.switch(SEVERAL_RANKS, True)
    start_thread().wake()
    watch_exit()
    return job


def finish_joining(job: Job) -> None:
    """Waits up to 0.5 s for the store handshake after gloo's start-up, when all ranks are known to be there.

    Afterwards the script may hold the GIL, and the watchdog could not finish the handshake.
    """
    job.started = time.monotonic()
    start_thread().wake()
    if any(channel.kind == "gloo" for channel in job.groups.default):
        wait_until(lambda: job.joined.is_set() and not job.expecting_ranks, 0.5)


def current_job() -> Job | None:
    """Returns the current job, or None. A process group that was made before our import is adopted here.

    It returns None on a thread that saves a rescue alone.
    """
    rank = state.current
    if rank[RescueStatus].is_saving_alone:
        return None
    if rank.job is None and rank[_Lifecycle].may_adopt and dist.is_available() and dist.is_initialized():
        job = join(rendezvous.of_default_group())
        rank[_Lifecycle].may_adopt = False
        if job:
            refresh_groups(job)
    return rank.job


def refresh_groups(job: Job, given_timeout: timedelta | None = None, made: Any = None) -> None:
    """Updates the job's groups from torch's list, emits GROUPS_CHANGED, and extends the new groups' timeouts."""
    new, gone = job.groups.refresh(given_timeout, made)
    events.GROUPS_CHANGED.emit(job, gone)
    timeouts.update(job.groups, new)


def _clear_groups(job: Job) -> None:
    """Drops the groups on this thread, so that a backend's destructor runs where it would without us."""
    if gone := timeouts.restore_for_good(job.groups):
        events.GROUPS_CHANGED.emit(job, gone)


def prepare_to_leave(error: BaseException | None) -> None:
    """Emits LEAVE, before the process group is destroyed or the process exits. Does nothing during a stop.

    It may block while the watchdog diagnoses a lost peer.
    """
    if (job := state.current.job) and state.current.stop.report is None:
        backend_errors.diagnose_before_leaving(job, error)
        events.LEAVE.emit(job, error)
        if state.current.stop.report is None:
            _clear_groups(job)


def leave() -> None:
    """Leaves the current job, and waits up to 3 s for its store connection to close. During a stop the job is kept."""
    rank = state.current
    if rank.stop.is_final or not (job := rank.job):
        return
    _clear_groups(job)
    if rank.stop.report is None:
        rank.last_membership = job.membership
        rank.job, rank[_Lifecycle].may_adopt = None, not dist.is_initialized()
        if rank[_Lifecycle].may_adopt:
            flight_recorder.forget_groups()
        start_thread().submit(job.close, wait=3.0)
    elif running_stop := policy.current_stop():  # the others have yet to hear whether the script catches the error
        start_thread().submit(running_stop.release_the_store, wait=1.0)


def survive_stop() -> None:
    """Cancels a stop that is not final, because the script is ending normally or making a new process group."""
    status = state.current.stop
    if status.report is not None and not status.is_final and (running_stop := policy.current_stop()):
        start_thread().submit(running_stop.cancel, wait=3.0)
        if not status.is_final:
            stop.forget()


def shut_down() -> None:
    """Leaves the job, ends the watchdog thread and emits SHUT_DOWN. Runs at exit and in `uninstall`."""
    explained.warn_of_caught()
    survive_stop()
    for channel in state.current.job.groups.channels.values() if state.current.job else ():
        channel.stop_recording("uninstall() was called")
    leave()
    state.current[_Lifecycle].may_adopt = not state.current.inherited_a_group
    state.current[WatchdogThread].shut_down()
    events.SHUT_DOWN.emit()
    state.current.last_membership = None


def _on_error(error: BaseException, is_last_chance: bool = False) -> None:
    """Emits ERROR for the script's uncaught error, unless the error is ours or a stop is under way.

    It is called before the script's exit handlers, and again after them with `is_last_chance`. A lost peer is emitted
    only the second time, so that the watchdog can first look for the failure behind it.
    """
    is_ours = isinstance(error, SafeAccelerateError) and error.ends_the_job
    is_due = is_last_chance == backend_errors.is_lost_contact(error) and state.current.stop.report is None
    if isinstance(error, Exception) and is_due and not is_ours:
        events.ERROR.emit(error)


def _is_child_stopping(has_raised: bool) -> bool:
    stop.make_final(has_raised)
    return state.current.stop.report is not None


def _at_exit(error: BaseException | None) -> None:
    """Leaves the job at exit, after the script's own exit handlers. During a final stop it does not return."""
    rank = state.current
    rank.is_exiting = True
    error = None if hasattr(sys, "ps1") else error  # a prompt outlives its errors
    channels = rank.job.groups.channels.values() if rank.job and error else ()
    limits = [settings.current.limit(each.timeout) for each in channels if each.extended_to and each.kind == "nccl"]
    with contained("the exit hook"):
        if isinstance(error, SafeAccelerateError) and error.ends_the_job and rank.stop.report is None:
            policy.wait_for_ranks_that_raised(error.report)
            prepare_to_leave(error)
            cleanup.end_process(error.report)
        prepare_to_leave(error)
        if error:
            _on_error(error, is_last_chance=True)
    with contained("the exit hook"):
        alerts.wait_for_callbacks()
        stop.make_final(error)
        survive_stop()
        while (report := rank.stop.report) is not None:  # the watchdog ends the process, with the other ranks
            if not rank[WatchdogThread].is_working:
                cleanup.end_process(report)
            rank[WatchdogThread].wake()
            time.sleep(0.1)
        shut_down()  # a thread inside torch when the interpreter goes would abort it
        if limits:  # torch's teardown may yet wait for a queued collective, which has our long timeout
            signals.arm_alarm(max(limits))
