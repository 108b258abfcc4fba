"""What this rank does after a verdict. A launcher kills the other ranks when the first exits, so all go together."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from .. import background, settings
from ..diagnosis.report import Report
from ..diagnosis.snapshot import JOIN, Hold
from ..messages import contained
from . import alarm, cleanup, gloo, threads
from .activity import activity
from .channel import Channel
from .job import Job
from .observer import Observer

CLEANUP_SECONDS = 10.0  # for `finally` blocks, and again for exit handlers
_UNWIND_SECONDS = 1.5  # for an error to get that far
_NOTICE_SECONDS = 0.15  # for a guard to notice the verdict
_STEP_SECONDS = 5.0  # for an optimizer step to end before the callbacks
_MOST_ERRORS = 5  # more, and the script is swallowing them
_JOIN_RETRIES = 3  # torch tries to reach the store for up to this many times its timeout
_SILENT_PEER_SECONDS = 3.0
_LOOK_SECONDS = 0.25
_POLL = 0.02


class Verdict(NamedTuple):
    report: Report
    ranks: int = 1  # that are able to stop
    savers: int = 0  # of them
    limit: float = 0.0  # the longest wait without progress
    channels: Sequence[str] = ()  # on which ranks wait in vain
    may_be_caught: bool = False  # upstream would raise an error there, and the script may go on after it

    @property
    def save_patience(self) -> float:
        """How long a save may show no sign of work."""
        return min(max(self.limit, 60), 600)

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "Verdict":
        report, *rest = json.loads(text)
        return cls(Report(report), *rest)


def stay_while(job: Job | None, condition: Callable[[], bool]) -> None:
    """Keep the other ranks from going."""
    next_pulse = 0.0
    while condition():
        if time.monotonic() >= next_pulse:
            next_pulse = time.monotonic() + 0.5
            _add(job, "pulse")
        _pause(_POLL)


def wait_for_the_others(job: Job | None, verdict: Verdict, meeting: str = "stopped") -> None:
    if not job or not (board := job.board):
        return
    with job.tolerating_loss():
        board.add(meeting)
        last, changed_at = None, 0.0
        while True:
            done, saved, _ = state = [int(value or 0) for value in board.get_many([meeting, "saved", "pulse"])]
            if state != last:
                last, changed_at = state, time.monotonic()
            # A save that holds the GIL sends no pulse.
            patience = verdict.save_patience if saved < verdict.savers else _SILENT_PEER_SECONDS
            if done >= verdict.ranks or time.monotonic() - changed_at > patience:
                return
            _pause(max(_POLL, job.world_size / 4000))


def _add(job: Job | None, key: str, amount: int = 1) -> int:
    if job and (board := job.board):
        with job.tolerating_loss():
            return board.add(key) if amount else board.count(key)
    return 0


def _pause(seconds: float) -> None:
    activity.heartbeats += 1
    alarm.wind_back()
    time.sleep(seconds)


class Stop:
    """Runs the callbacks and makes the waits raise. Then it ends the rank, unless the script catches the error."""

    def __init__(self, observer: Observer, verdict: Verdict, was_saver: bool) -> None:
        self._observer, self._job, self._verdict = observer, observer.job, verdict
        self._began, self._began_at = time.monotonic(), observer.now
        self._excused_at = self._began
        self._is_saver = was_saver
        self._is_over = self._was_waiting = False
        self._count = 0  # of collectives on the broken groups, once their waits were ended
        # A `finally` block may destroy the group, and rank 0's store with it, before the others have heard.
        self._store = dist.distributed_c10d._get_default_store() if dist.is_initialized() else None

    def begin(self) -> None:
        activity.stopping |= not self._verdict.may_be_caught
        activity.verdict = self._verdict.report
        activity.verdict_given.set()
        with contained("the stop"):
            background.Task(lambda: cleanup.tell_launcher(self._verdict.report)).wait(1.0)
            self._is_saver |= self._observer.is_saving()
            self._was_waiting = bool(self._waits() or activity.unguarded_failure)
            if activity.callbacks:
                cleanup.hold_optimizers()
                stay_while(self._job, self._is_in_a_step)
                stay_while(self._job, cleanup.start_callbacks(self._verdict.report))
            self._release(self._verdict.channels)
            self._count = self._count_on_broken_groups()
            _add(self._job, "heard")
        activity.callbacks_done.set()
        if activity.stopping:
            self._end()

    def tick(self) -> None:
        """While the script may still catch the error."""
        if self._is_over:
            return
        self._observer.expect_questions()
        if self._observer.is_saving():
            _add(self._job, "pulse")
        else:
            self._note_saved()
        has_called_again = self._was_waiting and self._count_on_broken_groups() > self._count
        is_used_again = has_called_again or activity.errors > 1
        if activity.stopping or is_used_again or threads.fatal_error(self._observer.main) or self._has_idled():
            self._end()
        self.release_the_store()

    def release_the_store(self) -> None:
        """Once the script has destroyed the group and left the error behind, it may want the port again."""
        if dist.is_initialized() or activity.exiting or threads.error_being_handled(activity.main_thread):
            return
        if _add(self._job, "heard", 0) >= self._verdict.ranks and _add(self._job, "saved", 0) >= self._verdict.savers:
            self._store = None

    def call_off(self) -> None:
        """The script has ended well, or is making a new process group."""
        self._is_over, self._store = True, None
        self._note_saved()
        _add(self._job, "stopped")

    def _has_idled(self) -> bool:
        observer, limit = self._observer, self._verdict.limit
        has_met_it = self._was_waiting or activity.errors
        if _add(self._job, "stopping", 0):
            limit = min(limit, CLEANUP_SECONDS) if has_met_it else 0
        elif observer.survey and any(wait.scripts_own and wait.hold for wait in observer.survey.waits.values()):
            self._excused_at = time.monotonic()  # it has gone on with a group that has a timeout of its own
        elif JOIN in self._waits():
            limit *= _JOIN_RETRIES
        elif not has_met_it and not self._waits():  # upstream would leave this rank alone
            limit = settings.current.timeout or settings.current.longest_wait(limit)
        since = time.monotonic() - max(self._excused_at, activity.error_at)
        return min(observer.idle, observer.now - self._began_at, since) >= limit and not observer.is_debugging

    def _waits(self) -> list[str]:
        waits = self._observer.survey.waits if self._observer.survey else {}
        return [name for name, wait in waits.items() if wait.hold > Hold.NONE]

    def _gloo_channels(self, names: Iterable[str]) -> list[Channel]:
        channels = self._job.groups.channels if self._job else {}
        found = {channels.get(name.rpartition(" ")[2]) for name in names}  # a send's name ends in its group's
        return [channel for channel in found if channel and channel.recorder == "gloo"]

    def _count_on_broken_groups(self) -> int:
        return sum(channel.count() for channel in self._gloo_channels(self._verdict.channels))

    def _release(self, names: Iterable[str]) -> None:
        channels = self._gloo_channels(names)
        if set(channels).intersection(self._gloo_channels(self._waits())):
            activity.error_at = time.monotonic()
        for channel in channels:
            background.Task(partial(gloo.close, channel)).wait(1.0)

    def _look(self) -> None:
        now = self._began_at + time.monotonic() - self._began
        if now - self._observer.now >= _LOOK_SECONDS:
            self._observer.expect_questions()
            self._observer.look(now)

    def _is_in_a_step(self) -> bool:
        stack = threads.stack_of(activity.main_thread)
        is_inside = any(line.function == "wrapper" and line.file.endswith("optim/optimizer.py") for line in stack)
        is_held = any(line.function == "wait_for_callbacks" for line in stack)
        return is_inside and not is_held and time.monotonic() - self._began < _STEP_SECONDS

    def _is_saving(self) -> bool:
        self._look()
        waited = time.monotonic() - self._began
        is_hung = min(self._observer.idle, waited) > self._verdict.save_patience
        return self._observer.is_saving() and not is_hung and waited < settings.current.longest_wait(0)

    def _note_saved(self) -> None:
        if self._is_saver:
            self._is_saver = False
            _add(self._job, "saved")

    def _is_unwinding(self, began: float) -> bool:
        since_error = time.monotonic() - activity.error_at
        if activity.exiting or activity.errors > _MOST_ERRORS:
            return False
        if time.monotonic() - began < _NOTICE_SECONDS or since_error < _UNWIND_SECONDS:
            return True
        if _is_in_exit_handlers():
            return time.monotonic() - began < CLEANUP_SECONDS
        return since_error < CLEANUP_SECONDS and threads.error_being_handled(activity.main_thread) is not None

    def _end(self) -> NoReturn:
        activity.stopping, began = True, time.monotonic()
        with contained("the stop"):
            _add(self._job, "stopping")
            self._release(self._waits())
            stay_while(self._job, lambda: self._is_saving() or self._is_unwinding(began))
            self._note_saved()
        with contained("the stop"):
            if not activity.exiting and not _is_in_exit_handlers():
                stay_while(self._job, cleanup.start_exit_handlers(CLEANUP_SECONDS))
            wait_for_the_others(self._job, self._verdict)
        cleanup.end_process(self._verdict.report)


def _is_in_exit_handlers() -> bool:
    """The interpreter marks the main thread as ended, then joins the other threads, and then runs them."""
    main = threading.main_thread()
    return not main.is_alive() and not threads.is_joining_threads(threads.stack_of(main.ident or 0))
