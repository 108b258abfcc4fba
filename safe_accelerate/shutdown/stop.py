"""Carries out a stop that `policy.py` has decided on.

A launcher kills all ranks as soon as one exits, so the ranks wait for each other and exit together.
"""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NoReturn, Protocol

import torch.distributed as dist

from .. import settings
from ..compat import c10d
from ..log import contained
from ..report.schema import Report
from ..runtime import stacks, state
from ..runtime.groups import Channel
from ..runtime.job import Job
from ..runtime.records import JOIN, StopRequest, Wait
from ..runtime.stacks import ThreadSample
from ..runtime.state import StopStatus
from ..store import keys
from ..system import background, processes, signals
from ..system.clock import Clock, Deadline
from . import alerts, cleanup, reporting, sequence
from .sequence import Phase

CLEANUP_SECONDS = 10.0  # for `finally` blocks, and again for exit handlers
_UNWIND_SECONDS = 1.5  # for an error to reach a `finally` block
_NOTICE_SECONDS = 0.15  # for a guard to notice the stop
_MOST_ERRORS = 5  # After more errors than this, the script is taken to be swallowing them.
_JOIN_RETRIES = 3  # torch tries to reach the store for up to this many times its timeout
_SILENT_PEER_SECONDS = 3.0
_STALLED_SAVE_SECONDS = 2.0  # The work meter takes several samples in this time.
_TEARDOWN_SECONDS, _LONGEST_TEARDOWN = 3.0, 20.0  # excluding and including time spent waiting for a CPU
_POLL = 0.02
STORE_POLL = 0.25  # for a wait that reads a key of every rank


class RankView(Protocol):
    """What a stop has to know of its rank. The watchdog's sampler provides it."""

    job: Job | None
    clock: Clock
    was_saving: bool  # as the other ranks last heard

    @property
    def waits(self) -> dict[str, Wait]: ...
    @property
    def main(self) -> ThreadSample | None: ...
    @property
    def is_saving(self) -> bool: ...
    @property
    def is_debugging(self) -> bool: ...
    @property
    def idle(self) -> float: ...
    @property
    def without_work(self) -> float: ...
    def refresh(self) -> None: ...


def keep_peers_while(
    job: Job | None, condition: Callable[[], bool], pause: float = _POLL, unless: Callable[[], bool] = bool
) -> None:
    """Blocks while `condition()` holds. Unless `unless()` holds too, it tells the other ranks not to exit yet."""
    next_sign = 0.0
    while condition():
        if time.monotonic() >= next_sign and not unless():
            next_sign = time.monotonic() + 0.5
            _add(job, keys.STILL_BUSY)
        _pause(pause)


def wait_for_the_others(job: Job | None, request: StopRequest, key: str, due_at: float = math.inf) -> None:
    """Adds this rank to the store's count `key`, and blocks until `request.ranks` ranks have done so.

    It gives up if the store is lost, or after 3 s without a sign from any rank. While a rank is saving, that limit is
    `request.save_limit` instead, until the monotonic time `due_at`.
    """
    if not job or not (store := job.store):
        return
    with job.tolerating_loss():
        store.add(key)
        last, changed_at = None, 0.0
        while True:
            done, _ = counts = [int(value or 0) for value in store.get_many([key, keys.STILL_BUSY])]
            if counts != last:
                last, changed_at = counts, time.monotonic()
            if done >= request.ranks or (silence := time.monotonic() - changed_at) > request.save_limit:
                return
            # A rank cannot update the store while its save holds the GIL.
            if silence > _SILENT_PEER_SECONDS and (time.monotonic() >= due_at or not _is_any_saving(job, request)):
                return
            _pause(max(_POLL, job.world_size / 4000))


def _is_any_saving(job: Job | None, request: StopRequest) -> bool:
    """Returns whether any rank that was saving when the stop was requested has neither finished nor died."""
    here = processes.pid_namespace()
    ranks = [
        rank for rank, at, pid in request.savers if not (here and at == here and processes.state_of(pid) == "gone")
    ]
    if job and (store := job.store):
        with job.tolerating_loss():
            return any(not any(store.get_many([keys.SAVED.format(rank), keys.EXIT.format(rank)])) for rank in ranks)
    return False


def _add(job: Job | None, key: str, amount: int = 1) -> int:
    """Adds 1 to a count in the store, or only reads it if `amount` is 0. Returns the count, or 0 without a store."""
    if job and (store := job.store):
        with job.tolerating_loss():
            return store.add(key) if amount else store.count(key)
    return 0


def _pause(seconds: float) -> None:
    """Sleeps, after telling the failsafe and the alarm that the watchdog is still alive."""
    state.current.heartbeat()
    signals.postpone_alarm()
    time.sleep(seconds)


def make_final(if_so: object = True) -> bool:
    """Makes the current stop final if `if_so` is true, so that the process ends whatever the script catches.

    Returns whether there is a final stop. Any thread may call this.
    """
    status = state.current.stop
    if if_so and status.report is not None:
        status.is_final = True
    return status.is_final


def forget() -> None:
    """Resets this rank to having no stop, after the script has survived one."""
    state.current.stop = StopStatus()
    sequence.start_over()


def end_after_the_script(
    report: Report, start_alerts: Callable[[], sequence.IsRunning], are_others_busy: Callable[[], bool]
) -> NoReturn:
    """Ends a process whose script has ended, after the alerts, the exit handlers and those of the other ranks.

    There is no script left to unwind, and the rank may have left its job. It runs on the watchdog thread.
    """
    status = state.current.stop
    status.is_final, status.report = True, report
    sequence.current().advance(Phase.REPORTED)
    with contained("the stop"):
        background.Task(lambda: reporting.tell_launcher(report)).wait(1.0)
        keep_peers_while(None, start_alerts())
    sequence.current().advance(Phase.UNWINDING)
    with contained("the stop"):
        if not _is_in_exit_handlers():
            keep_peers_while(None, cleanup.start_exit_handlers(CLEANUP_SECONDS))
        deadline = Deadline(settings.CALLBACK_SECONDS + CLEANUP_SECONDS)
        keep_peers_while(None, lambda: are_others_busy() and not deadline.is_over(), STORE_POLL)
    cleanup.end_process(report)


class Stop:
    """One rank's stop. Its methods run on the watchdog thread.

    It runs the alerts and makes the blocked calls raise. Then it ends the process, unless the stop is not final and the
    script catches the error and recovers.
    """

    def __init__(self, rank: RankView, request: StopRequest) -> None:
        self.job, self._rank, self._request, self._status = rank.job, rank, request, state.current.stop
        self._sequence = sequence.current()
        self._began = self._excused_at = time.monotonic()
        self._began_on_clock, self._released_at = rank.clock.now, -math.inf
        self._is_saver = rank.was_saving
        self._due_at = self._began + request.seconds_left
        self._is_over = self._was_waiting = False
        self._count = 0  # of collectives on the broken groups, once their waits were ended
        # A `finally` block may destroy the group, and rank 0's store with it, before the others have heard.
        self._store = c10d.default_store() if dist.is_initialized() else None

    def begin(self) -> None:
        """Runs the alerts, waits for them, and ends the blocked gloo waits. Does not return if the stop is final."""
        request, status = self._request, self._status
        status.is_final |= not request.may_be_caught
        status.report = request.report
        self._sequence.advance(Phase.REPORTED)
        with contained("the stop"):
            background.Task(lambda: reporting.tell_launcher(request.report, self._is_cause())).wait(1.0)
            self._is_saver |= self._rank.is_saving
            self._was_waiting = bool(self._waits() or (self.job and self.job.uncaught_failure))
            keep_peers_while(self.job, alerts.start(request.report, self.job.store if self.job else None))
            self._end_gloo_waits(request.channels)
            self._count = self._count_on_broken_groups()
            _add(self.job, keys.HEARD)
        self._sequence.advance(Phase.UNWINDING)
        if status.is_final:
            self._end()

    def tick(self) -> None:
        """Checks on a script that may still catch the error, and ends the process if the script has not recovered."""
        if self._is_over:
            return
        self._rank.refresh()
        if not self._rank.is_saving:
            self._note_saved()
        elif not self._is_save_overdue():
            _add(self.job, keys.STILL_BUSY)
        is_used_again = self._status.errors > 1 or (self._was_waiting and self._count_on_broken_groups() > self._count)
        if self._status.is_final or is_used_again or stacks.fatal_error(self._rank.main) or self._has_idled():
            self._end()
        self.release_the_store()

    def release_the_store(self) -> None:
        """Drops our reference to torch's store once the script has destroyed the group and carried on.

        The script may want the port again. The store is kept until all ranks have seen the stop and finished saving.
        """
        if dist.is_initialized() or state.current.is_exiting or stacks.error_being_handled():
            return
        if _add(self.job, keys.HEARD, 0) >= self._request.ranks and not _is_any_saving(self.job, self._request):
            self._store = None

    def cancel(self) -> None:
        """Cancels the stop, as the script has ended well or is making a new process group."""
        self._is_over, self._store = True, None
        self._note_saved()
        _add(self.job, keys.STOPPED)

    def _since_error(self) -> float:
        return time.monotonic() - max(self._status.error_at, self._released_at)

    def _has_idled(self) -> bool:
        """Returns whether the rank has made no progress for so long since the stop that it should be ended."""
        rank, limit = self._rank, self._request.limit
        has_met_it = self._was_waiting or self._status.errors
        if _add(self.job, keys.STOPPING, 0):
            limit = min(limit, CLEANUP_SECONDS) if has_met_it else 0
        elif any(wait.has_user_timeout and wait.blocking for wait in rank.waits.values()):
            self._excused_at = time.monotonic()  # it has gone on with a group that has a timeout of its own
        elif JOIN in self._waits():
            limit *= _JOIN_RETRIES
        elif not has_met_it and not self._waits():  # upstream would leave this rank alone
            limit = settings.current.timeout or settings.current.longest_wait(limit)
        since = min(self._since_error(), time.monotonic() - self._excused_at)
        return min(rank.idle, rank.clock.now - self._began_on_clock, since) >= limit and not rank.is_debugging

    def _waits(self) -> list[str]:
        return [name for name, wait in self._rank.waits.items() if wait.blocking]

    def _gloo_channels(self, names: Iterable[str]) -> list[Channel]:
        channels = self.job.groups.channels if self.job else {}
        found = {channels.get(name.rpartition(" ")[2]) for name in names}  # a send's name ends in its group's
        return [channel for channel in found if channel and channel.recorder == "gloo"]

    def _count_on_broken_groups(self) -> int:
        return sum(channel.count() for channel in self._gloo_channels(self._request.channels))

    def _end_gloo_waits(self, names: Iterable[str]) -> None:
        channels = self._gloo_channels(names)
        if set(channels).intersection(self._gloo_channels(self._waits())):
            self._released_at = time.monotonic()
        for channel in channels:
            background.Task(partial(c10d.end_gloo_waits, channel.backend)).wait(1.0)

    def _is_cause(self) -> bool:
        """Returns whether the launcher may name this rank as the root cause.

        Every rank may, unless the failure is another rank's exit. A hung suspect may be unable to write its own error
        file.
        """
        report = self._request.report
        return report.kind != "rank_exited" or not self.job or self.job.rank in (report.suspects or [self.job.rank])

    def _is_saving(self) -> bool:
        self._rank.clock.tick()
        self._rank.refresh()
        waited = time.monotonic() - self._began
        is_hung = min(self._rank.idle, waited) > self._request.save_limit
        return self._rank.is_saving and not is_hung and waited < settings.current.longest_wait(0)

    def _is_save_overdue(self) -> bool:
        """Returns whether this rank's save shows no work, at a time when the job would have ended without us.

        The other ranks then exit. The save may still finish, unless a launcher ends this rank.
        """
        is_stalled = self._rank.without_work >= _STALLED_SAVE_SECONDS  # Ending the gloo waits has reset `idle`.
        return is_stalled and self._rank.is_saving and time.monotonic() >= self._due_at

    def _note_saved(self) -> None:
        if self._is_saver and self.job:
            self._is_saver = False
            _add(self.job, keys.SAVED.format(self.job.rank))

    def _is_unwinding(self, began: float) -> bool:
        """Returns whether to keep waiting for the script's `except` and `finally` blocks, or its exit handlers."""
        if state.current.is_exiting or self._status.errors > _MOST_ERRORS:
            return False
        if time.monotonic() - began < _NOTICE_SECONDS or self._since_error() < _UNWIND_SECONDS:
            return True
        if _is_in_exit_handlers():
            return time.monotonic() - began < CLEANUP_SECONDS
        return self._since_error() < CLEANUP_SECONDS and stacks.error_being_handled() is not None

    def _let_the_cause_exit(self) -> None:
        """Waits for a suspect on this host to finish exiting. If this rank exited first, the launcher would kill it."""
        if self._is_cause() or not _add(self.job, keys.ALERTS_DONE, 0):
            return
        report, host = self._request.report, socket.gethostname()
        pids = [each["pid"] for each in report.ranks if each["rank"] in report.suspects and each["host"] == host]
        began = {pid: _time_less_queueing(pid) for pid in pids}

        def is_exiting(pid: int) -> bool:
            return _time_less_queueing(pid) - began[pid] < _TEARDOWN_SECONDS and processes.state_of(pid) != "gone"

        deadline = time.monotonic() + _LONGEST_TEARDOWN
        while any(map(is_exiting, pids)) and time.monotonic() < deadline:
            _pause(_POLL)

    def _end(self) -> NoReturn:
        """Lets a running save, the script's clean-up and the other ranks finish, and then ends the process."""
        self._status.is_final, began = True, time.monotonic()
        with contained("the stop"):
            _add(self.job, keys.STOPPING)
            self._end_gloo_waits(self._waits())
            keep_peers_while(
                self.job, lambda: self._is_saving() or self._is_unwinding(began), unless=self._is_save_overdue
            )
            self._note_saved()
        with contained("the stop"):
            if not state.current.is_exiting and not _is_in_exit_handlers():
                keep_peers_while(self.job, cleanup.start_exit_handlers(CLEANUP_SECONDS))
            wait_for_the_others(self.job, self._request, keys.STOPPED, self._due_at)
            self._let_the_cause_exit()
        cleanup.end_process(self._request.report)


def _time_less_queueing(pid: int) -> float:
    """Returns a time that does not advance while the process waits for a CPU.

    On a loaded host, that wait is most of a teardown.
    """
    return time.monotonic() - processes.seconds_queued(pid)


def _is_in_exit_handlers() -> bool:
    """Returns whether the exit handlers are running: the main thread is marked as ended, and has joined the others."""
    main = threading.main_thread()
    return not main.is_alive() and not stacks.is_joining_threads(stacks.stack_of(main.ident or 0))
