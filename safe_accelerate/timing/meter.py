"""Splits this rank's step time into loading data, waiting for other ranks, and compute.

On a GPU the host's clock shows only launches, so the parts are timed with CUDA events that are read later. On a CPU the
host's clock times the data loading, and the watchdog's stack samples give the waiting. Nothing here waits for the GPU
or for other ranks.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..compat import dynamo, torch_internals
from ..patching.call import Call
from ..runtime import state
from ..runtime.between_features import StepTimes
from ..runtime.job import Job
from ..runtime.records import Batch, Pace
from . import stragglers
from .buckets import BucketHooks

T = TypeVar("T")
Mark = Any  # seconds on the host's clock, or a CUDA event
_DATA, _WAITING = 0, 1
# Timed steps are spaced this far apart for each event that a step uses. That keeps the cost under 0.3%.
_SECONDS_PER_MARK = 0.005
_MOST_MARKS = 4096
_SHOWN_SECONDS = 30


class _Totals(NamedTuple):
    """Running totals since the first step."""

    at: float
    steps: int
    timed: float  # the total seconds of the steps that were timed
    data: float
    waiting: float
    samples: int  # how many stack samples the watchdog has taken
    waiting_samples: int


@dataclass
class _Timed:
    """The marks of one timed step."""

    start: Mark
    end: Mark = None
    parts: list[tuple[int, Mark, Mark]] = field(default_factory=list)


class Meter:
    """Times this rank's steps. The training thread drives it, and autograd's threads may add marks."""

    def __init__(self) -> None:
        self.device: torch.device | None = None  # the GPU, or None on a CPU
        self.current: _Timed | None = None
        self.thread = 0
        self.fetch_began: Mark = None
        self.gradients_done: Mark = None
        self.buckets = BucketHooks(self.mark_on_gpu, partial(self.add, _WAITING))
        self._step, self._next_at = -1, 0.0
        self._unread: deque[_Timed] = deque(maxlen=64)
        self._seconds = [0.0, 0.0]  # by part
        self._timed = 0.0
        self._recent: deque[_Totals] = deque()  # one entry per second
        self._window: _Totals | None = None

    def mark(self) -> Mark:
        if self.device is None:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(self.device))
        return event

    @property
    def is_timing(self) -> bool:
        return self.current is not None and len(self.current.parts) < _MOST_MARKS and not state.current.is_capturing

    def mark_on_gpu(self) -> Mark:
        """Returns a CUDA mark, or None unless this step is timed on a GPU.

        Any thread may call this, as autograd's do.
        """
        return self.mark() if self.device and self.is_timing else None

    def add(self, part: int, start: Mark) -> None:
        """Counts the time from the mark `start` until now towards `part` of the current step."""
        if self.current and start is not None and type(start) is type(self.current.start):
            self.current.parts.append((part, start, self.mark()))

    def end_step(self) -> None:
        """Ends the current step, decides whether to time the next, and reads the steps whose events have completed."""
        rank, now = state.current, time.monotonic()
        if (step := rank.steps or rank.backwards) == self._step:
            return
        self._step, self.thread, ended, self.current = step, threading.get_ident(), self.current, None
        if ended:
            ended.end = self.mark()
            self._unread.append(ended)
        if self.device is None or now >= self._next_at:
            self.current = _Timed(ended.end if ended else self.mark())
            self._next_at = now + _SECONDS_PER_MARK * (2 * len(ended.parts) + 1 if ended else 0)
        rank[StepTimes].wait_timer = time_wait if self.current and self.device else None
        while self._unread and (self.device is None or self._unread[0].end.query()):
            self._read(self._unread.popleft())
        rank[StepTimes].stepped_at = now
        if not self._recent or now - self._recent[-1].at >= 1:
            self._note(
                _Totals(now, step, self._timed, self._seconds[_DATA], self._seconds[_WAITING], *rank[StepTimes].samples)
            )

    def _read(self, step: _Timed) -> None:
        def seconds(start: Mark, end: Mark) -> float:
            return float(end - start if self.device is None else start.elapsed_time(end) / 1000)

        self._timed += seconds(step.start, step.end)
        for part, start, end in step.parts:
            # The events may have been recorded on another stream.
            if self.device is None or (start.query() and end.query()):
                self._seconds[part] += seconds(start, end)

    def _note(self, totals: _Totals) -> None:
        self._recent.append(totals)
        while len(self._recent) > 2 and totals.at - self._recent[1].at >= _SHOWN_SECONDS:
            self._recent.popleft()
        state.current[StepTimes].pace = self._pace(self._recent[0], totals) or state.current[StepTimes].pace
        window = self._window = self._window or totals
        if totals.at - window.at >= stragglers.WINDOW_SECONDS and (pace := self._pace(window, totals)):
            self._window = totals
            stragglers.note_window(pace)

    def _pace(self, start: _Totals, end: _Totals) -> Pace | None:
        seconds, steps, timed, data, waiting, samples, waiting_samples = (
            b - a for a, b in zip(start, end, strict=True)
        )
        if steps <= 0 or timed <= 0:
            return None
        share = waiting / timed if self.device else waiting_samples / max(samples, 1)
        return Pace(seconds / steps, data / timed, min(share, 1 - data / timed))


def _meter() -> Meter | None:
    """Returns the meter if this step is being timed and this is the training thread, or else None."""
    meter = state.current[Meter]
    return meter if meter.is_timing and meter.thread == threading.get_ident() else None


def on_fetch(_dataset: Any, is_exhausted: bool) -> None:
    if meter := _meter():
        meter.fetch_began = None if is_exhausted else meter.fetch_began or meter.mark()


def on_fetched(_batch: Batch) -> None:
    if meter := _meter():
        meter.add(_DATA, meter.fetch_began)
        meter.fetch_began = None


def on_before_backward(accelerator: Any, loss: Any) -> None:
    """Handles BEFORE_BACKWARD by queueing a mark for when this rank's gradients are done.

    DDP and FSDP wait for the other ranks in later callbacks, so the time after the mark is waiting.
    """
    meter = state.current[Meter]
    meter.fetch_began = meter.gradients_done = None
    if not meter.thread and accelerator.device.type == "cuda":
        meter.device = accelerator.device
    if meter.device and meter.is_timing and type(loss) is Tensor and loss.grad_fn and not dynamo.compiles_autograd():
        loss.grad_fn.register_prehook(_queue_mark)
        if job := state.current.job:
            meter.buckets.attach(job)


@dynamo.only_inlined(callees=True)
def _queue_mark(_gradients: object) -> None:
    @dynamo.only_inlined(callees=True)
    def mark() -> None:
        meter.gradients_done = meter.mark()

    if (meter := state.current[Meter]).is_timing:
        torch_internals.after_backward(mark)


def on_backward(_job: Job, _synced: bool) -> None:
    """Handles BACKWARD by counting the time since this rank's gradients were done as waiting."""
    meter = state.current[Meter]
    meter.add(_WAITING, meter.gradients_done)
    meter.buckets.keep_those_that_send()
    if not state.current.steps:  # With no optimizer step seen so far, each backward pass counts as a step.
        meter.end_step()


def on_after_step(_optimizer: Any) -> None:
    if state.current.job:
        state.current[Meter].end_step()


def time_wait(function: Callable[..., T], *args: Any) -> T:
    """Returns `function(*args)`, and counts its time as waiting.

    The guards on collectives call this through `wait_timer`. A collective inside a loader counts as data loading
    instead.
    """
    rank, meter = state.current, _meter()
    start = meter.mark() if meter and threading.get_ident() not in rank.fetching else None
    try:
        rank[StepTimes].wait_timer = None
        result = function(*args)
    finally:
        rank[StepTimes].wait_timer = time_wait if rank[Meter].current else None
    if meter:
        meter.add(_WAITING, start)
    return result


def wait_for_shards(call: Call) -> Any:
    """Guards FSDP2's wait for its all-gather before each module, and counts that time as waiting."""
    start = (meter := state.current[Meter]).mark_on_gpu()
    result = call()
    meter.add(_WAITING, start)
    return result


def on_shut_down() -> None:
    state.current.pop(Meter, Meter()).buckets.remove()
    state.current[StepTimes].wait_timer = None
