"""Where in its step this rank is, and what it had at its latest safe point: a batch fetch after an optimizer step.

By then the script has stepped its scheduler, its counter and its EMA. This runs on every step, and never waits.
"""

import contextlib
import math
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from ..compat import c10d, huggingface
from ..runtime import state, weights
from ..runtime.records import Batch
from ..runtime.weights import Sample
from ..system.clock import TimeBudget
from .rng import SLOT_BYTES, States

Position = tuple[int, int]  # optimizer steps, and the safe points since the last of them
RNG_COPY_SHARE = 0.0003  # of the time, at most, for copies that only a dead rank needs
_STEPS_PER_BATCH = 16  # a loop that takes more with no fetch is taken to have no loader
_BATCHES_LOOKED_AT = _STEPS_LOOKED_AT = 8  # for what a script does in every step
_RNG_STATES_KEPT = 32  # a host that runs ahead of its GPU is some steps past the rank that saves


@dataclass
class Point:
    """A safe point, and the state that moves on after it although the weights do not."""

    position: Position
    step: int  # as the user counts
    rng: States
    is_training: bool  # and not an evaluation's fetch, or the end of an epoch
    is_after_forward: bool = False  # in a loop with no loader
    is_between_optimizers: bool = False  # as after the step of a GAN's first one
    counters: dict[str, int] = field(default_factory=dict)
    accumulation_step: int = 0
    loader_states: list[tuple[Any, Any]] = field(default_factory=list)


class Progress:
    """One rank's. The training thread writes it."""

    def __init__(self) -> None:
        self.steps = 0
        self.position: Position = (0, 0)  # of the earliest safe point at which this rank can still stop
        self.point: Point | None = None  # the latest, if there has been one since the last step
        self.stepping: set[int] = set()  # the ids of optimizers whose step has begun and not ended
        self.optimizers: WeakKeyDictionary[Any, None] = WeakKeyDictionary()  # in the order of their first steps
        self.backwards = 0  # since the last step
        self.is_captured = False  # a CUDA graph has a step, and its replays cannot be seen
        self.rng_states: deque[States] = deque(maxlen=_RNG_STATES_KEPT)
        self.device = torch.device("cpu")
        self._thread = threading.get_ident()
        self._accelerator: ref[Any] | None = None
        self._last_optimizer: ref[Any] | None = None
        self._ended_steps = self._steps_on_device = self._resumed_at = self._looks = 0
        self._events: list[Any] = []  # on the GPU: the end of the step, and the safe point
        self._after_step: Sample | None = None
        self._at_backward: Sample | None = None  # of the next step
        self._samples_before: tuple[Sample, Sample] | None = None  # the same two, a step earlier
        self._fetched_at: int | None = None  # the steps at the latest fetch
        self._budget = TimeBudget(share=RNG_COPY_SHARE, saved_up=0.02, longest_pause=10)
        self._looked_at: Point | None = None  # the start of an epoch, which draws a seed
        self.loader_draws = False  # random numbers, as it makes a batch
        self.is_epoch_over = False
        self._fetched: list[int] = []  # the ids of datasets since the last step
        self._fetched_before: list[int] = []
        self._training_data: set[int] = set()

    @property
    def accelerator(self) -> Any:
        return self._accelerator and self._accelerator()

    def begin_step(self, optimizer: Any = None) -> None:
        self.point, self._thread = None, threading.get_ident()
        self.steps += 1
        if self._after_step and self._at_backward:
            self._samples_before, self._at_backward = (self._after_step, self._at_backward), None
        self.position, self.backwards = (self.steps, 0), 0
        self._fetched, self._fetched_before = [], self._fetched or self._fetched_before
        self.is_captured |= state.current.is_capturing
        if optimizer is not None:
            if not self.optimizers:  # a loop that has resumed has its step nowhere else that we know of
                states = getattr(optimizer, "state", {}).values()
                self._resumed_at = next((int(each.get("step", 0)) for each in states), 0)
            self.optimizers.setdefault(optimizer)
            self._last_optimizer = ref(optimizer)

    def end_step(self) -> None:
        """Marks the end of the step on the GPU's stream, and keeps a few weights by which to tell a later change."""
        if self._ended_steps == self.steps or state.current.is_capturing:
            return
        optimizer = self._last_optimizer and self._last_optimizer()
        if optimizer:
            self._after_step = weights.after_step(optimizer, is_new=True)
            if self._after_step.values is not None:
                self.device = self._after_step.values.device
            elif self.steps == 1:
                self.device = next((each.device for each in weights.parameters_of(optimizer)), self.device)
        self._record_event(0)
        # With a loader these states serve only if this rank dies before its next fetch.
        if not self._fetched_before or time.monotonic() >= self._budget.free_at:
            began = time.thread_time()
            self._take_rng(0)
            self._budget.charge(time.monotonic(), time.thread_time() - began)
        self._ended_steps = self.steps

    def fetch(self, dataset: Any, is_exhausted: bool) -> Point | None:
        if self._thread != threading.get_ident():
            return None  # a thread that prefetches says nothing about the loop
        self._fetched_at = self.steps
        if self.is_captured and not is_exhausted:
            self.begin_step()
        if not is_exhausted and id(dataset) not in self._fetched[-1:]:
            self._fetched = [*self._fetched[-7:], id(dataset)]
        if is_exhausted and not self.backwards and self.point:
            self.position = self.steps, self.point.position[1] + 1
        return self.reach(is_training=not is_exhausted and (id(dataset) in self._training_data or not self.steps))

    def note_fetched(self, batch: Batch) -> None:
        """An evaluation is not run again after a resume, so the seed that its loader has drawn stays drawn."""
        if not (point := self.point) or self._thread != threading.get_ident() or self.backwards:
            return
        if not point.is_training:
            point.rng = self._take_rng(point.rng.points)
            return
        if batch.number and self._looks < _BATCHES_LOOKED_AT and point is not self._looked_at:
            self._looks += 1
            self.loader_draws |= States.take(0, 0, self.device).data != point.rng.data
        self._looked_at = point if batch.number == 0 else self._looked_at
        self.is_epoch_over = batch.is_last

    def begin_backward(self, accelerator: Any, is_urgent: bool) -> Point | None:
        """In a loop with no loader, the safe point is the first backward pass after the last optimizer's step."""
        self._thread, point = threading.get_ident(), None
        self._accelerator = ref(accelerator)
        if not self.backwards:
            self._training_data = {
                *self._fetched[-1:],
                *(each for each in self._fetched if each in self._fetched_before),
            }
            self._note_if_finished()
            if self._after_step and self.steps <= _STEPS_LOOKED_AT:
                self._at_backward = Sample(self._after_step.sampler)
        steps_without_fetch = math.inf if self._fetched_at is None else self.steps - self._fetched_at
        if self.point and self._fetched:
            self.point.is_training = True
        elif steps_without_fetch > _STEPS_PER_BATCH * (not is_urgent) and self._has_stepped_all():
            point = self.reach(is_training=True, is_after_forward=True)
        self.backwards += 1
        if point is None:
            self.position = self.steps + 1, 0
        return point

    def _has_stepped_all(self) -> bool:
        last = self._last_optimizer and self._last_optimizer()
        return last is None or len(self.optimizers) == 1 or last is list(self.optimizers)[-1]

    def reach(self, is_training: bool, is_after_forward: bool = False) -> Point | None:
        """None if this is no safe point, since the next step is under way."""
        if self.position[0] != self.steps or self.stepping or state.current.is_capturing:
            return None
        self.end_step()
        self._record_event(1)
        is_fresh = not (is_after_forward and self.rng_states and self.rng_states[-1].steps == self.steps)
        rng = self._take_rng(self.position[1] + 1) if is_fresh else self.rng_states[-1]
        self.point = self.point_with(rng, is_training, is_after_forward)
        return self.point

    def point_with(self, rng: States, is_training: bool, is_after_forward: bool = False) -> Point:
        point = Point(
            self.position,
            self._resumed_at + state.current.step,
            rng,
            is_training,
            is_after_forward,
            not self._has_stepped_all(),
            counters(),
        )
        if accelerator := self.accelerator:
            loaders = huggingface.prepared(accelerator, "dataloaders")
            point.loader_states = [(it, it.state_dict()) for it in loaders if huggingface.is_stateful(it)]
            # `accumulate` has counted the batch whose forward pass has run.
            point.accumulation_step = max(accelerator.step - is_after_forward, 0)
        return point

    def leave(self, point: Point) -> None:
        self.position = (self.steps + 1, 0) if point.is_training else (self.steps, point.position[1] + 1)

    def rng_of_this_step(self) -> States:
        """The latest, or else the present ones."""
        is_known = self.rng_states and self.rng_states[-1].steps == self.steps
        return self.rng_states[-1] if is_known else self._take_rng(0)

    def _take_rng(self, points: int) -> States:
        rng = States.take(self.steps, points, self.device)
        if points and self.rng_states and self.rng_states[-1][:2] > (self.steps, 0):
            self.rng_states.pop()  # a long evaluation would push out all others
        self.rng_states.append(rng)
        if shared := state.current.shared_rng:
            start, slot = (self.steps % 2 * 2 + bool(points)) * SLOT_BYTES, rng.as_slot()
            shared[start : start + len(slot)] = slot
        return rng

    def _record_event(self, which: int) -> None:
        if self.device.type == "cuda":
            self._events = self._events or [torch.cuda.Event(), torch.cuda.Event()]
            self._events[which].record(torch.cuda.current_stream(self.device))

    def _note_if_finished(self) -> None:
        """After an error NCCL may abort, which lets the stream go on with gradients that never came."""
        if self._events and self._ended_steps == self.steps and self._events[0].query() and not _has_nccl_failed():
            self._steps_on_device = self.steps

    def has_step_finished(self) -> bool:
        """On the device too. Asking CUDA may block."""
        self._note_if_finished()
        return self._ended_steps == self.steps and (not self._events or self._steps_on_device == self.steps)

    def has_device_reached_point(self) -> bool:
        return not self._events or bool(self._events[1].query())

    def have_weights_changed(self, point: Point) -> bool:
        """Whether they are not those that training goes on with, as when an EMA is swapped in. It waits."""
        if not (self._after_step and self._after_step.has_changed()):
            return False
        if self._at_backward:
            return self._at_backward.has_changed()
        before = self._samples_before  # a script may clip or normalise its weights after every step
        return not (point.is_training and before and before[0].differs_from(before[1]))

    def steps_draw_on_cpu(self) -> bool:
        return len({each.torchs_on_cpu for each in list(self.rng_states)[-4:]}) > 1


def counters() -> dict[str, int]:
    """The integers that the script's save functions read, by name."""
    found: dict[str, Any] = {}
    for save in state.current.savers.values():
        if isinstance(save, FunctionType):
            found |= {name: save.__globals__.get(name) for name in save.__code__.co_names}
            for name, cell in zip(save.__code__.co_freevars, save.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # it has no value yet
                    found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if type(value) is int}


def _has_nccl_failed() -> bool:
    channels = job.groups.channels.values() if (job := state.current.job) else ()
    return any(c10d.nccl_error(each.backend) for each in channels if each.kind == "nccl")
