"""The thread that keeps this rank connected to the store, emits the tick event, and runs what other threads submit."""

import queue
import threading
import time
from collections.abc import Callable

from ..log import contain
from ..runtime import events, state
from ..runtime.events import Event
from ..runtime.job import Job
from ..shutdown import policy
from ..store import keys
from ..system import background, signals
from ..system.clock import Clock
from . import timeouts
from .failsafe import Failsafe

TICK_SECONDS = 0.25
_QUICK_TICK = 0.02  # while ranks are joining, or a guard waits for a diagnosis
_JOINING_SECONDS = 3.0
_STEADY_TICKS = 8


class _Skipper:
    """Skips every other tick while each tick finds a new backward pass.

    Nothing is hanging then, and ticks cost the most when steps are short.
    """

    def __init__(self) -> None:
        self._backwards = self._steady = self._request = 0

    def skips(self, job: Job | None) -> bool:
        rank, before, self._backwards = state.current, self._backwards, state.current.backwards
        self._steady = 0 if self._backwards == before or rank.stop.report or _is_in_a_hurry() else self._steady + 1
        return self._steady > _STEADY_TICKS and self._steady % 2 == 1 and not (job and self._has_news(job))

    def _has_news(self, job: Job) -> bool:
        """Returns whether a new snapshot request may have come. A failed rank waits only briefly for the answers."""
        with job.tolerating_loss():
            if store := job.store:
                before, self._request = self._request, store.count(keys.SNAPSHOT_REQUEST)
                return self._request != before
        return True


class WatchdogThread:
    """The watchdog thread and its queue of tasks. `hooks/lifecycle.py` starts and ends it."""

    def __init__(self) -> None:
        self.clock = Clock(2.5, counts_as=2.5)
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], threading.Event]] = queue.SimpleQueue()
        self._thread: background.Task | None = None
        self._failsafe: Failsafe | None = None
        self._skipper = _Skipper()

    @property
    def is_started(self) -> bool:
        return self._failsafe is not None

    @property
    def is_working(self) -> bool:
        """Whether the thread has been started, and the failsafe has not taken over from it."""
        return self._failsafe is not None and not self._failsafe.is_in_charge

    def start(self) -> None:
        for event in (events.TICK, events.CHECK_IN, events.ASKED, events.STOPPING, events.RESCUE):
            # Import the handlers now, since a fork during another thread's import would hang the child.
            event.handlers()
        self._failsafe = failsafe = Failsafe()
        self._thread = background.Task(lambda: self._run(failsafe), is_loop=True)

    def shut_down(self) -> None:
        seconds, failsafe, self._failsafe = 2.0 if self.is_working else 0.5, self._failsafe, None
        if failsafe and self._thread:
            self.wake()
            self._thread.wait(seconds)
            failsafe.shut_down()

    def submit(self, task: Callable[[], object], wait: float = 0.0) -> None:
        """Queues `task` for the watchdog thread, and blocks for up to `wait` seconds until it has run.

        Any thread may call this. An error in the task does not reach the caller.
        """
        self._tasks.put((task, done := threading.Event()))
        if wait and self.is_working:
            done.wait(wait)

    def wake(self) -> None:
        self.submit(lambda: None)

    def check_in(self, wait: float = 0.5) -> None:
        """Has the watchdog publish what this rank is doing, before a call that may hold the GIL for long.

        It blocks for up to `wait` seconds, and in a job's first 2 s also until the store is connected.
        """
        rank = state.current
        if self.is_started and rank.stop.report is None and (rank.job or rank.running):
            if rank.job:
                rank.job.store_once_joined()
            self.submit(lambda: self._emit(events.CHECK_IN), wait)

    def _run(self, failsafe: Failsafe) -> None:
        def attempt(function: Callable[[], object]) -> None:
            try:
                signals.postpone_alarm(state.current.patience_left())
                function()
            except Exception as error:
                failsafe.note_error()
                contain(error, "the watchdog")

        next_tick, job = time.monotonic(), None
        while self._failsafe is failsafe or (self._failsafe is None and not self._tasks.empty()):
            try:
                task, done = self._tasks.get(timeout=max(next_tick - time.monotonic(), 0))
            except queue.Empty:
                task = None
            self.clock.tick()
            is_due = state.current.job is not job or time.monotonic() >= next_tick or _is_in_a_hurry()
            if is_due and self._failsafe is failsafe:
                job = state.current.job
                attempt(self._tick)
                state.current.heartbeat()
                next_tick = time.monotonic() + (_QUICK_TICK if _is_in_a_hurry() else TICK_SECONDS)
            if task:
                attempt(task)
                done.set()
                del task

    def _emit(self, event: Event[Job | None]) -> None:
        """Calls the event's handlers.

        Unlike `Event.emit` it lets errors through, so that the failsafe learns of them.
        """
        for handler in event.handlers():
            handler(state.current.job)

    def _tick(self) -> None:
        if self._skipper.skips(job := state.current.job):
            return
        if job:
            job.connect()
            timeouts.update_store(job.groups)
        self._emit(events.TICK)
        if stop := policy.current_stop():
            stop.tick()
        elif job and job.store:
            job.joined.set()
            job.run_pending()


def _is_in_a_hurry() -> bool:
    rank = state.current
    joining = rank.job and rank.job.expecting_ranks and time.monotonic() - rank.job.started < _JOINING_SECONDS
    return bool(joining or rank.failed_wait or rank.stop.is_final)


def current() -> WatchdogThread:
    return state.current[WatchdogThread]
