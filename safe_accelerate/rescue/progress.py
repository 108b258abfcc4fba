"""Tracks where this rank is in its step, and what state it had at its latest safe point.

A safe point is a batch fetch after an optimizer step. By then the script has stepped its scheduler, its counter and its
EMA, so a checkpoint is consistent. The tracking runs in every step, and never waits for the GPU or another rank.
"""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from ..compat import c10d, huggingface
from ..runtime import state
from ..runtime.between_features import MonitorMemory
from ..runtime.epochs import Epoch
from ..runtime.records import Batch
from ..system.clock import TimeBudget
from ..tensors import weights
from ..tensors.readback import AsyncScalar
from ..tensors.rng import SLOT_BYTES, States
from . import script_state, stand_in
from .gpu import Gpu
from .script_state import Training
from .swaps import Swaps

Position = tuple[int, int]  # optimizer steps, and the safe points since the last of them
RNG_COPY_SHARE = 0.0003  # of the time, at most, for copies that only a dead rank needs
VALUES_SHARE = 0.002  # likewise, for reading the values that the script's save reads
_STEPS_PER_BATCH = 16  # a loop that takes more with no fetch is taken to have no loader
_FEW_OPTIMIZERS = 4
_BATCHES_LOOKED_AT = 8  # for what a script does in every step
_RNG_STATES_KEPT = 32  # a host that runs ahead of its GPU is some steps past the rank that saves


@dataclass
class Point:
    """A safe point, with a copy of the state that changes afterwards even while the weights do not."""

    position: Position
    step: int  # as the user counts
    rng: States
    is_training: bool  # False for an evaluation's fetch, and at the end of an epoch
    is_after_forward: bool = False  # in a loop with no loader
    is_between_optimizers: bool = False  # as after the step of a GAN's first one
    values: dict[str, object] | None = None  # that the script's save reads; None if there was no time to read them
    scheduler_steps: list[int] = field(default_factory=list)
    accumulation_step: int = 0
    loader_states: list[tuple[Any, Any]] = field(default_factory=list)
    optimizer_steps: int = 0  # of this process, as the guards count them
    epochs: dict[Epoch, int] = field(default_factory=dict)  # the batches that each had given


class Progress:
    """This rank's position in the training loop. The training thread updates it, and a rescue's threads read it."""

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
        self._last_optimizer: ref[Any] | None = None  # that has stepped
        self._newest_optimizer: ref[Any] | None = None  # whose first step came last
        self._ended_steps = self._steps_on_device = self._resumed_at = self._looks = 0
        self.gpu: Gpu | None = None
        self._step_end: AsyncScalar | None = None  # This and the next arrive once the GPU has come that far.
        self._point_reached: AsyncScalar | None = None
        self.swaps = Swaps()
        self.is_preempted = False  # Time no longer matters then, so no sample is left out.
        self.fetches_early = False  # The loop fetches its next batch before it steps its scheduler.
        self._values_budget = TimeBudget(share=VALUES_SHARE, saved_up=0.1, longest_pause=10)
        self._saved_at = -1  # the steps at the latest checkpoint
        self._fetched_at: int | None = None  # the steps at the latest fetch
        self._budget = TimeBudget(share=RNG_COPY_SHARE, saved_up=0.02, longest_pause=10)
        self._looked_at: Point | None = None  # the start of an epoch, which draws a seed
        self.loader_draws = False  # whether the loader draws random numbers as it makes a batch
        self._fetched: list[int] = []  # the ids of datasets since the last step
        self._fetched_before: list[int] = []
        self._training_data: set[int] = set()

    @property
    def accelerator(self) -> Any:
        return self._accelerator and self._accelerator()

    def begin_step(self, optimizer: Any = None) -> None:
        """Counts an optimizer step that is starting, and discards the previous safe point."""
        self.point, self._thread = None, threading.get_ident()
        self.steps += 1
        self.swaps.begin_step()
        self.position, self.backwards = (self.steps, 0), 0
        self._fetched, self._fetched_before = [], self._fetched or self._fetched_before
        self.is_captured |= state.current.is_capturing
        if optimizer is not None:
            if not (self.optimizers or state.current.resumed_at):  # A loop may have resumed without load_state.
                states = getattr(optimizer, "state", {}).values()
                self._resumed_at = next((int(each.get("step", 0)) for each in states), 0)
            self._last_optimizer = ref(optimizer)
            if optimizer not in self.optimizers:
                self.optimizers[optimizer], self._newest_optimizer = None, self._last_optimizer

    def end_step(self) -> None:
        """Marks the end of the step on the GPU's stream, and samples a few weights to detect later changes."""
        if self._ended_steps == self.steps or state.current.is_capturing:
            return
        optimizer = self._last_optimizer and self._last_optimizer()
        if optimizer:
            self.swaps.end_step(optimizer, self.optimizers, self.accelerator, self.is_preempted)
            if self.swaps.after_step and (sample := self.swaps.after_step.values) is not None:
                self.device = sample.device
            elif self.steps == 1:
                self.device = next((each.device for each in weights.parameters_of(optimizer)), self.device)
        if self.device.type == "cuda":
            self.gpu = self.gpu if self.gpu and self.gpu.device == self.device else Gpu(self.device)
            self._step_end = self.gpu.mark()
        # With a loader these states serve only if this rank dies before its next fetch.
        if not self._fetched_before or time.monotonic() >= self._budget.free_at:
            began = time.thread_time()
            self._take_rng(0)
            self._budget.charge(time.monotonic(), time.thread_time() - began)
        self._ended_steps = self.steps

    def fetch(self, dataset: Any, is_exhausted: bool) -> Point | None:
        """Records that a loader is about to fetch a batch. Returns the safe point that this is, or None."""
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
        """Updates the safe point's RNG states after an evaluation's fetch.

        An evaluation is not repeated after a resume, so the checkpoint needs the states from after its loader's draws.
        For the first few training batches, this checks instead whether the loader draws from the RNG.
        """
        if not (point := self.point) or self._thread != threading.get_ident() or self.backwards:
            return
        if not point.is_training:
            point.rng = self._take_rng(point.rng.points)
            return
        if batch.number and self._looks < _BATCHES_LOOKED_AT and point is not self._looked_at:
            self._looks += 1
            self.loader_draws |= States.take(0, 0, self.device).data != point.rng.data
        self._looked_at = point if batch.number == 0 else self._looked_at

    def begin_backward(self, accelerator: Any, is_urgent: bool) -> Point | None:
        """Records a backward pass that is starting. Returns the safe point that this is, or None.

        In a loop with no loader, the safe point is the first backward pass after the last optimizer's step. With
        `is_urgent`, one step without a fetch is enough to treat the loop that way.
        """
        self._thread, point = threading.get_ident(), None
        self._accelerator = ref(accelerator)
        if not self.backwards:
            self._training_data = {
                *self._fetched[-1:],
                *(each for each in self._fetched if each in self._fetched_before),
            }
            self._note_if_finished()
            self.swaps.begin_backward(self.steps)
            if self.steps and (stand_in.is_due(self.steps) or self.has_saved_this_step):
                stand_in.note(f"after step {self._users_step():,}", accelerator, list(self.optimizers))
            if self.point and self.point.is_training and self.steps:
                self.fetches_early = self.point.scheduler_steps != self._scheduler_steps()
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
        newest = self._newest_optimizer and self._newest_optimizer()
        return newest is None or self._last_optimizer is None or self._last_optimizer() in (newest, None)

    def has_many_more_to_step(self) -> bool:
        """Returns whether there are many optimizers, and the last of them has yet to step.

        Some scripts have an optimizer for each parameter. Only the last optimizer's step then counts as the end of the
        step.
        """
        return len(self.optimizers) > _FEW_OPTIMIZERS and not self._has_stepped_all()

    def reach(self, is_training: bool, is_after_forward: bool = False) -> Point | None:
        """Records a safe point here and returns it. Returns None if the next step or a graph capture is under way."""
        if self.position[0] != self.steps or self.stepping or state.current.is_capturing:
            return None
        self.end_step()
        self._point_reached = self.gpu.mark() if self.gpu else None
        is_fresh = not (is_after_forward and self.rng_states and self.rng_states[-1].steps == self.steps)
        rng = self._take_rng(self.position[1] + 1) if is_fresh else self.rng_states[-1]
        before, self.point = self.point, self.point_with(rng, is_training, is_after_forward)
        if before and (before.is_training or not is_training):  # The next step may have begun since that one.
            self.point.values = before.values
        else:
            self._read_scripts_state(self.point)
        return self.point

    def _read_scripts_state(self, point: Point) -> None:
        """Records the values that the script's save reads, at the first fetch after a step and after an evaluation."""
        if (trainer := (training := state.current[Training]).trainer) and not self.steps:
            training.unsaved_at_start = script_state.outside_the_checkpoint(trainer)
        if time.monotonic() >= self._values_budget.free_at:
            began = time.thread_time()
            point.values = script_state.read_by_the_save(self.accelerator).values
            self._values_budget.charge(time.monotonic(), time.thread_time() - began)

    def note_checkpoint(self) -> None:
        """Records that the script is about to save a regular checkpoint at this step."""
        if not self.has_saved_this_step and self._thread == threading.get_ident():
            self._saved_at = self.steps
            stand_in.note(f"at the save of step {self._users_step():,}", self.accelerator, list(self.optimizers))

    @property
    def has_saved_this_step(self) -> bool:
        return self._saved_at == self.steps

    def _users_step(self) -> int:
        return self._resumed_at + state.current.step

    def _scheduler_steps(self) -> list[int]:
        prepared = huggingface.prepared(accelerator, "schedulers") if (accelerator := self.accelerator) else []
        return [getattr(getattr(each, "scheduler", None), "last_epoch", 0) for each in prepared]

    def point_with(self, rng: States, is_training: bool, is_after_forward: bool = False) -> Point:
        """Returns a Point for the current position with these RNG states, without making it the latest safe point."""
        point = Point(
            self.position,
            self._users_step(),
            rng,
            is_training,
            is_after_forward,
            not self._has_stepped_all(),
            scheduler_steps=self._scheduler_steps(),
            optimizer_steps=state.current.steps,
            epochs={each: each.given for each in state.current.epochs},
        )
        if accelerator := self.accelerator:
            loaders = huggingface.prepared(accelerator, "dataloaders")
            point.loader_states = [(it, it.state_dict()) for it in loaders if huggingface.is_stateful(it)]
            # `accumulate` has counted the batch whose forward pass has run.
            point.accumulation_step = max(accelerator.step - is_after_forward, 0)
        return point

    def leave(self, point: Point) -> None:
        """Advances `position` past the point, since this rank can no longer stop there."""
        self.position = (self.steps + 1, 0) if point.is_training else (self.steps, point.position[1] + 1)

    def rng_of_this_step(self) -> States:
        """Returns the latest RNG states recorded for this step, or records and returns the current ones."""
        is_known = self.rng_states and self.rng_states[-1].steps == self.steps
        return self.rng_states[-1] if is_known else self._take_rng(0)

    def _take_rng(self, points: int) -> States:
        rng = States.take(self.steps, points, self.device)
        if points and self.rng_states and self.rng_states[-1][:2] > (self.steps, 0):
            self.rng_states.pop()  # a long evaluation would push out all others
        self.rng_states.append(rng)
        if shared := state.current[MonitorMemory].rng:
            start, slot = (self.steps % 2 * 2 + bool(points)) * SLOT_BYTES, rng.as_slot()
            shared[start : start + len(slot)] = slot
        return rng

    def _note_if_finished(self) -> None:
        """Records that the GPU has finished the step, unless NCCL has failed.

        After an error NCCL may abort, and the stream then runs the step with gradients that were never reduced.
        """
        if self._step_end and self._ended_steps == self.steps and self._step_end.read() and not _has_nccl_failed():
            self._steps_on_device = self.steps

    def has_step_finished(self) -> bool:
        """Returns whether the latest step has ended, on the GPU too. It makes no CUDA call."""
        self._note_if_finished()
        return self._ended_steps == self.steps and (not self._step_end or self._steps_on_device == self.steps)

    def has_device_reached_point(self) -> bool:
        """Returns whether the GPU has run all the work that was queued before the latest safe point."""
        return not self._point_reached or bool(self._point_reached.read())

    def have_weights_changed(self, point: Point) -> bool:
        """Returns whether the weights differ from those that training continues with, as when an EMA is swapped in.

        It blocks on the GPU.
        """
        if self.swaps.have_trained_weights_changed(point.is_training):
            return True
        return self.swaps.have_frozen_weights_changed(list(self.optimizers), self.accelerator)


def _has_nccl_failed() -> bool:
    channels = job.groups.channels.values() if (job := state.current.job) else ()
    return any(c10d.nccl_error(each.backend) for each in channels if each.kind == "nccl")
