"""Enforces the script's own timeouts whenever the watchdog cannot.

A collective in flight keeps the long timeout that we gave its backend, so restoring the timeouts is not enough. The
failsafe's thread must never block, so it runs every call that might on another thread, and waits only briefly for it.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..compat import c10d, flight_recorder, huggingface
from ..errors import EXIT_WORTH_A_RETRY, exit_code
from ..log import say
from ..runtime import stacks, state
from ..runtime.groups import Channel
from ..runtime.job import Job
from ..runtime.stacks import ThreadSample
from ..shutdown import sequence
from ..shutdown.sequence import Phase
from ..system import background
from ..system.clock import Clock
from . import timeouts

_WHY = "the watchdog has failed or is blocked"
_TICK = 0.5
_BLOCKED_AFTER = 5.0  # longer than any wait that a healthy watchdog makes
_LONGEST_GRACE = 30.0


class Failsafe:
    """A second thread, which takes charge when the watchdog has raised or has sent no heartbeat for 5 s."""

    def __init__(self) -> None:
        self.is_in_charge = False
        self._clock = Clock(2.0, counts_as=0.0)  # in a longer gap no thread could run, the watchdog included
        self._beats, self._beat_at = state.current.heartbeats, 0.0
        self._failed_at: float | None = None
        self._failed_stop: state.StopStatus | None = None  # one that was under way as the watchdog raised
        self._blind_seconds = 0.0  # since the last collective began
        # Each channel's count of operations, and when it last changed. The keys are weak, because a destroyed group's
        # store would otherwise keep its port.
        self._counts: WeakKeyDictionary[Channel, tuple[int, float]] = WeakKeyDictionary()
        self._last_seen: object = None
        self._unanswered: set[str] = set()
        self._ended = threading.Event()
        self._thread = background.Task(self._run, is_loop=True)
        self.is_in_charge |= not self._thread.is_running
        timeouts.suspend(None, _WHY if self.is_in_charge else None)

    def note_error(self) -> None:
        """Records that the watchdog has raised, and so may have missed something.

        The failsafe takes charge until a collective begins more than 5 s later.
        """
        self._failed_at = self._clock.now
        if (status := state.current.stop).report is not None:
            self._failed_stop = status

    def shut_down(self) -> None:
        self._ended.set()
        self._thread.wait(2.0)

    def _run(self) -> None:
        while not self._ended.wait(_TICK):
            seconds, rank = self._clock.tick(), state.current
            # During a graph capture the watchdog may not dump the recorder.
            if rank.heartbeats != self._beats and (rank.stop.report or not rank.is_capturing):
                self._beats, self._beat_at = rank.heartbeats, self._clock.now
            with contextlib.suppress(Exception):  # Logging the error could block this thread.
                self._tick(rank.job, self._clock.now, seconds)

    def _tick(self, job: Job | None, now: float, seconds: float) -> None:
        channels, status = list(job.groups.channels.values()) if job else [], state.current.stop
        progress_at = self._note_progress(channels, now)
        if self._failed_at is not None and progress_at > self._failed_at + _BLOCKED_AFTER:
            self._failed_at = None
        is_blind = now - self._beat_at >= _BLOCKED_AFTER or self._failed_at is not None
        if is_blind:
            self._blind_seconds = max(self._blind_seconds + seconds, now - self._beat_at)
        elif progress_at == now:
            self._blind_seconds = 0.0
        if is_blind != self.is_in_charge:
            self.is_in_charge = is_blind
            self._briefly("timeouts", lambda: timeouts.suspend(job, _WHY if is_blind else None))
        is_blocked = now - self._beat_at >= 2 * _BLOCKED_AFTER
        if status.report is not None and (is_blocked or status is self._failed_stop):
            sequence.current().advance(Phase.UNWINDING)  # Guarded calls wait for this, and the watchdog may not do it.
            if is_blocked and status.is_final and not state.current.saving:
                os._exit(exit_code(status.report))
        if is_blind and (overdue := self._overdue(channels, now, progress_at)):
            self._time_out(overdue)

    def _note_progress(self, channels: list[Channel], now: float) -> float:
        """Updates each channel's count, and returns the time at which the latest operation was seen to begin."""
        counts = {}
        for channel in channels:
            count, before = channel.count() + channel.p2p_calls, self._counts.get(channel)
            counts[channel] = before if before and before[0] == count else (count, now)
        self._counts = WeakKeyDictionary(counts)
        return max((since for _, since in counts.values()), default=now)

    def _overdue(self, channels: list[Channel], now: float, progress_at: float) -> list[Channel]:
        """Returns the channels on which a thread is waiting, and on which torch would have timed out by now."""
        due = [
            channel
            for channel in channels
            if channel.was_extended and now - self._counts[channel][1] >= channel.timeout
            if self._blind_seconds >= min(channel.timeout / 2, _LONGEST_GRACE)
        ]
        if not due:
            return []
        samples: dict[int, ThreadSample] = self._briefly("stacks", _sample_threads) or {}
        groups = {call.group for each in samples.values() if (call := each.operation) and call.timeout is None}
        if entered := [channel for channel in due if channel.group in groups]:
            return entered
        main, last_seen = samples.get(state.current.training_thread), self._last_seen
        self._last_seen = progress_at, main and main.stack
        if self._last_seen != last_seen or now - progress_at < max(channel.timeout for channel in channels):
            return []
        is_pending = self._briefly("recorder", lambda: _any_unfinished(due))
        if is_pending is None:
            is_pending = self._briefly("source", lambda: main and (main.is_in_backward or main.may_wait_for_work))
            is_pending = is_pending or self._briefly("stream", _is_gpu_busy)
        return due if is_pending else []

    def _time_out(self, channels: list[Channel]) -> None:
        """Ends the wait as upstream would: gloo raises, and NCCL ends the process."""
        text = f"a collective has timed out after {channels[0].timeout:g} s. There is no diagnosis, since {_WHY}."
        self._briefly("message", lambda: say(text, logging.ERROR))
        if any(channel.errors_are_fatal for channel in channels):
            os._exit(EXIT_WORTH_A_RETRY)
        for each in channels:
            each.was_extended = False
            background.Task(each.backend.abort if each.kind == "nccl" else partial(c10d.end_gloo_waits, each.backend))

    def _briefly(self, name: str, function: Callable[[], Any]) -> Any:
        """Runs `function` on another thread, and returns its result.

        Returns None if it raises or takes over 0.5 s, or if the previous call with this `name` is still blocked.
        """

        def run() -> Any:
            result = None
            with contextlib.suppress(Exception):
                result = function()
            self._unanswered.discard(name)
            return result

        if name in self._unanswered:
            return None
        self._unanswered.add(name)
        return background.within(_TICK, run, None)


def _sample_threads() -> dict[int, ThreadSample]:
    return {thread: ThreadSample(frame) for thread, frame in stacks.scripts_frames().items()}


def _any_unfinished(channels: list[Channel]) -> bool:
    names = {str(channel.recorder) for channel in channels}
    return any(begun != ended for name in names for begun, ended in flight_recorder.status(name).values())


def _is_gpu_busy() -> bool:
    device = huggingface.shared_state().get("device")
    may_ask = torch.cuda.is_initialized() and not state.current.is_capturing and device and device.type == "cuda"
    return bool(may_ask and not torch.cuda.default_stream(device).query())
