"""Enforces the script's own timeouts whenever the watchdog cannot.

A collective in flight keeps the long timeout that we gave its backend, so giving the timeouts back is not enough. This
thread does nothing that can block: all that it asks or does runs on a further thread, which it waits for only briefly.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import background
from ..errors import EXIT_WORTH_A_RETRY, exit_code
from ..messages import say
from . import gloo, recorder, threads
from .activity import activity
from .channel import Channel
from .job import Job
from .threads import Sighting

WHY = "the watchdog has failed or is blocked"
_TICK = 0.5
_LONGEST_TICK = 2.0  # a longer gap means that no thread could run, and that time does not count
_BLOCKED_AFTER = 5.0  # longer than any wait that a healthy watchdog makes
_LONGEST_GRACE = 30.0


class Failsafe:
    def __init__(self) -> None:
        self.is_in_charge = False
        self._now = self._beat_at = 0.0
        self._beats = activity.heartbeats
        self._failed_at: float | None = None
        self._blind_seconds = 0.0  # since the last collective began
        # And since when. A destroyed group must not be kept, or its store would still hold the port.
        self._counts: WeakKeyDictionary[Channel, tuple[int, float]] = WeakKeyDictionary()
        self._last_seen: object = None
        self._tasks: dict[str, background.Task] = {}
        self._ended = threading.Event()
        self._thread = background.Task(self._run, is_loop=True)
        self.is_in_charge |= not self._thread.is_running  # then no timeout is ever extended

    def note_error(self) -> None:
        """The watchdog may have missed something for good, so it is trusted again only once the job moves on."""
        self._failed_at = self._now

    def shut_down(self) -> None:
        self._ended.set()
        self._thread.wait(2.0)

    def _run(self) -> None:
        clock = time.monotonic()
        while not self._ended.wait(_TICK):
            previous, clock = clock, time.monotonic()
            seconds = clock - previous if clock - previous < _LONGEST_TICK else 0.0
            self._now += seconds
            # During a graph capture the watchdog may not dump the recorder.
            if activity.heartbeats != self._beats and (activity.verdict or not activity.capturing_graph):
                self._beats, self._beat_at = activity.heartbeats, self._now
            with contextlib.suppress(Exception):  # there is nobody left to tell
                self._tick(activity.job, seconds)

    def _tick(self, job: Job | None, seconds: float) -> None:
        channels = list(job.groups.channels.values()) if job else []
        progress_at = self._note_progress(channels)
        if self._failed_at is not None and progress_at > self._failed_at + _BLOCKED_AFTER:
            self._failed_at = None
        is_blind = self._now - self._beat_at >= _BLOCKED_AFTER or self._failed_at is not None
        if is_blind:
            self._blind_seconds = max(self._blind_seconds + seconds, self._now - self._beat_at)
        elif progress_at == self._now:
            self._blind_seconds = 0.0
        if is_blind != self.is_in_charge:
            self.is_in_charge = is_blind
            if job:
                self._briefly("timeouts", lambda: job.groups.suspend(WHY if is_blind else None))
        if self._now - self._beat_at >= 2 * _BLOCKED_AFTER and (verdict := activity.verdict) is not None:
            activity.callbacks_done.set()
            if activity.stopping and not activity.saving:
                os._exit(exit_code(verdict))
        if is_blind and (overdue := self._overdue(channels, progress_at)):
            self._time_out(overdue)

    def _note_progress(self, channels: list[Channel]) -> float:
        """When the latest collective began."""
        counts = {}
        for channel in channels:
            count, before = channel.count() + channel.p2p_calls, self._counts.get(channel)
            counts[channel] = before if before and before[0] == count else (count, self._now)
        self._counts = WeakKeyDictionary(counts)
        return max((since for _, since in counts.values()), default=self._now)

    def _overdue(self, channels: list[Channel], progress_at: float) -> list[Channel]:
        """Those on which upstream would have given up by now, and a thread is seen to wait."""
        due = [
            channel
            for channel in channels
            if channel.was_extended and self._now - self._counts[channel][1] >= channel.timeout
            if self._blind_seconds >= min(channel.timeout / 2, _LONGEST_GRACE)
        ]
        if not due:
            return []
        sightings: dict[int, Sighting] = self._briefly("stacks", _sight_threads) or {}
        if entered := [channel for channel in due if any(_is_in(channel, seen) for seen in sightings.values())]:
            return entered
        main, last_seen = sightings.get(activity.main_thread), self._last_seen
        self._last_seen = progress_at, main and main.stack
        if self._last_seen != last_seen or self._now - progress_at < max(channel.timeout for channel in channels):
            return []
        is_pending = self._briefly("recorder", lambda: _any_unfinished(due))
        if is_pending is None:
            is_pending = self._briefly("source", lambda: main and (main.is_in_backward or main.may_wait_for_work))
            is_pending = is_pending or self._briefly("stream", _is_gpu_busy)
        return due if is_pending else []

    def _time_out(self, channels: list[Channel]) -> None:
        """gloo would raise, and NCCL would abort the process."""
        text = f"a collective has timed out after {channels[0].timeout:g} s. There is no diagnosis, since {WHY}."
        self._briefly("message", lambda: say(text, logging.ERROR))
        if any(channel.errors_are_fatal for channel in channels):
            os._exit(EXIT_WORTH_A_RETRY)
        for channel in channels:
            channel.was_extended = False
            background.Task(channel.backend.abort if channel.kind == "nccl" else partial(gloo.close, channel))

    def _briefly(self, name: str, function: Callable[[], Any]) -> Any:
        """Its result, or None if it fails or blocks."""
        results = []

        def run() -> None:
            with contextlib.suppress(Exception):
                results.append(function())

        if name not in self._tasks or not self._tasks[name].is_running:
            self._tasks[name] = background.Task(run)
            self._tasks[name].wait(_TICK)
        return results[0] if results else None


def _sight_threads() -> dict[int, Sighting]:
    return {thread: threads.sight(frame) for thread, frame in threads.current_frames().items()}


def _is_in(channel: Channel, seen: Sighting) -> bool:
    return bool(seen.op) and seen.arguments["group"] == channel.group and seen.arguments["timeout"] is None


def _any_unfinished(channels: list[Channel]) -> bool:
    names = {str(channel.recorder) for channel in channels}
    return any(begun != ended for name in names for begun, ended in recorder.status(name).values())


def _is_gpu_busy() -> bool:
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    device = state and state._shared_state.get("device")
    may_ask = torch.cuda.is_initialized() and not activity.capturing_graph and device and device.type == "cuda"
    return bool(may_ask and not torch.cuda.default_stream(device).query())
