"""Finds a prepared learning rate schedule that ends long before its job does.

accelerate advances a prepared scheduler once for each rank at every call. That is right for a schedule that is sized
from the loader before `prepare`, and too fast for one that is sized in optimizer steps.

It is found early if a progress bar counts optimizer steps up to the schedule's length. Otherwise it is found once
training has gone on well past the schedule's end. No function of the script's is called to find that end. The handlers
run on the training thread, and only at the sampled steps.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch.optim import lr_scheduler

from ...compat import huggingface, torch_internals
from ...hooks import accelerate_guards
from ...patching.call import Call
from ...patching.table import SCHEDULER_HAS_NOT_STEPPED
from ...runtime import events, stacks, state
from ...runtime.job import Job
from ...runtime.user_code import Line
from . import common

_MOST_SCHEDULERS, _MOST_CALLS = 8, 256
_NEARLY_ZERO, _ZERO = 0.01, 1e-9  # as shares of the highest rate
_LEAST_OVERRUN = 0.1  # as a share of the schedule's length
_FIRST_BAR_STEP, _LAST_BAR_STEP = 3, 8
_DECAYING_FUNCTIONS = ("linear_schedule", "cosine_schedule", "cosine_with_hard_restarts", "polynomial_decay")
_ADVICE = (
    "A prepared scheduler advances num_processes times at each call, {ranks:,} times here.\n"
    "Multiply its length and its warm-up by accelerator.num_processes, or pass step_scheduler_with_optimizer=False to "
    "Accelerator, which makes each call advance it once."
)


@dataclass
class _Schedule:
    """What is known of one prepared scheduler. Its position and length are in its own steps."""

    accelerator: "ref[Any]"
    site: tuple[Line, ...] = ()  # where the script steps it
    highest: float = 0.0  # the highest rate that has been seen
    zero_from: int | None = None  # the position since which each rate that has been seen was zero
    first: tuple[int, int] | None = None  # the optimizer step and the position at the first sampled step
    speed: float = 0.0  # positions per optimizer step
    bars: dict[int, int] = field(default_factory=dict)  # by a progress bar's id, its count less the optimizer steps
    is_decided: bool = False


class _Schedules(WeakKeyDictionary[Any, _Schedule]):
    """The prepared schedulers that advance once for each rank."""

    calls = 0  # since the latest `prepare`

    def __init__(self) -> None:
        super().__init__()
        self.due_at_the_end: dict[
            int, Callable[[], None]
        ] = {}  # the reports that `on_leave` makes, by the schedule's id


def on_prepared(accelerator: Any) -> None:
    """Handles PREPARED by starting to follow the new schedulers."""
    schedules = state.current[_Schedules]
    for each in huggingface.prepared(accelerator, "schedulers")[-_MOST_SCHEDULERS:]:
        is_fast = accelerator.num_processes > 1 and huggingface.advances_for_each_rank(each)
        if is_fast and isinstance(each.scheduler, lr_scheduler.LRScheduler) and each not in schedules:
            schedules[each], schedules.calls = _Schedule(ref(accelerator)), 0
            events.switch(SCHEDULER_HAS_NOT_STEPPED, True)


def step(call: Call) -> Any:
    """Guards the first calls of `AcceleratedScheduler.step`, and records the script's line."""
    schedules = state.current[_Schedules]
    schedules.calls += 1
    if (schedule := schedules.get(call.args[0])) and not schedule.site:
        schedule.site = stacks.call_site(1)
    if schedules.calls > _MOST_CALLS or all(each.site for each in schedules.values()):
        events.switch(SCHEDULER_HAS_NOT_STEPPED, False)
    return call()


def on_sampled_step() -> None:
    """Handles SAMPLED_STEP by looking at each schedule that has not been decided on."""
    for prepared, schedule in list(state.current[_Schedules].items()):
        accelerator, scheduler = schedule.accelerator(), prepared.scheduler
        if accelerator and not schedule.is_decided and type(scheduler.last_epoch) is int:
            _look(
                accelerator,
                scheduler,
                schedule,
                max(map(accelerate_guards.steps_taken_by, prepared.optimizers), default=0),
            )


def on_leave(_job: Job, error: BaseException | None) -> None:
    """Handles LEAVE by reporting a cosine whose length has turned out to be the number of the script's calls."""
    due = state.current[_Schedules].due_at_the_end
    while due and error is None:
        due.popitem()[1]()


def _rates(optimizer: Any) -> list[float]:
    """Returns the optimizer's learning rates. One that is a tensor is not read, and counts as infinite."""
    return [rate if isinstance(rate := each.get("lr"), int | float) else math.inf for each in optimizer.param_groups]


def _look(accelerator: Any, scheduler: Any, schedule: _Schedule, steps: int) -> None:
    """Looks at a schedule whose optimizer has taken this many steps."""
    ranks, position = accelerator.num_processes, scheduler.last_epoch
    first_step, first_position = schedule.first = schedule.first or (steps, position)
    length = _declared_length(scheduler)
    if steps > first_step and position < (length or math.inf):
        schedule.speed = (position - first_position) / (steps - first_step)
    elif isinstance(scheduler, lr_scheduler.OneCycleLR):  # accelerate stops advancing this one at its end.
        position = first_position + round(schedule.speed * (steps - first_step))
    rate = max(_rates(scheduler.optimizer), default=0.0)
    schedule.highest = max(schedule.highest, rate)
    # One of several optimizers may be meant to stop early, so an end that is only observed has to be that of all.
    others = (each for it in huggingface.prepared(accelerator, "optimizers") for each in _rates(it))
    is_zero = 0 < schedule.highest < math.inf and max([rate, *others]) <= _ZERO * schedule.highest
    schedule.zero_from = (schedule.zero_from or position) if is_zero else None
    name = type(scheduler).__name__
    if length and schedule.speed == ranks and _is_sized_like_a_bar(accelerator, schedule, length, steps - first_step):
        schedule.is_decided = True
        summary = f"the learning rate schedule ({name}) will end at step {length // ranks:,} of {length:,}"
        _report(summary, ranks, schedule, length)
    elif (end := length or schedule.zero_from) and position > end + _overrun_allowed(accelerator, end):
        calls = f"{math.ceil(end / ranks):,} calls of scheduler.step(), although its length is {end:,}"
        summary = f"the learning rate schedule ({name}) ended after {calls}, and training went on"
        due = state.current[_Schedules].due_at_the_end
        due.pop(id(schedule), None)
        if not _may_be_cyclic(scheduler):
            schedule.is_decided = True
            if (
                position <= ranks * end
            ):  # Otherwise a resumed job is so far on that it would have ended on one rank too.
                _report(f"{summary} at a learning rate of {rate:.2g}", ranks, schedule, end)
        elif position > (1 + _LEAST_OVERRUN) * ranks * end:
            schedule.is_decided = True
        elif position >= (1 - _LEAST_OVERRUN) * ranks * end - ranks:
            due[id(schedule)] = partial(_report, f"{summary} while the rate rose again", ranks, schedule, end)


def _may_be_cyclic(scheduler: Any) -> bool:
    """Returns whether the schedule ends in torch's cosine, which scripts also use to fall and rise many times."""
    return isinstance(torch_internals.schedulers_in(scheduler)[-1], lr_scheduler.CosineAnnealingLR)


def _declared_length(scheduler: Any) -> int | None:
    """Returns the position at which a well-known schedule has decayed to its end, or None for any other."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        start, last = torch_internals.last_in_sequence(scheduler)
        return start + length if (length := _declared_length(last)) else None
    length = None
    if type(scheduler) is lr_scheduler.LinearLR and scheduler.end_factor <= _NEARLY_ZERO * scheduler.start_factor:
        length = scheduler.total_iters
    elif type(scheduler) is lr_scheduler.LambdaLR and scheduler.lr_lambdas:
        length = _length_given_to(scheduler.lr_lambdas[0])
    elif type(scheduler) in (lr_scheduler.PolynomialLR, lr_scheduler.CosineAnnealingLR, lr_scheduler.OneCycleLR):
        length = next(
            vars(scheduler)[name] for name in ("total_iters", "T_max", "total_steps") if name in vars(scheduler)
        )
    return int(length) if isinstance(length, int | float) and 0 < length < math.inf else None


def _length_given_to(function: Any) -> Any:
    """Returns `num_training_steps` of a decaying schedule from transformers or diffusers, or None."""
    keywords, function = getattr(function, "keywords", {}), getattr(function, "func", function)
    is_theirs = inspect.isfunction(function) and function.__module__ in huggingface.SCHEDULE_MODULES
    if not is_theirs or not any(each in function.__qualname__ for each in _DECAYING_FUNCTIONS):
        return None
    return {**inspect.getclosurevars(function).nonlocals, **keywords}.get("num_training_steps")


def _batches_per_epoch(accelerator: Any) -> list[int | None]:
    """Returns this rank's batches in an epoch of each loader in use that is sharded by index, or None if unknown."""
    in_use = {each.dataset_id for each in state.current.epochs}
    loaders = filter(huggingface.is_sharded_loader, huggingface.prepared(accelerator, "dataloaders"))
    return [huggingface.batches_in(each) for each in loaders if id(each.dataset) in in_use]


def _overrun_allowed(accelerator: Any, length: int) -> float:
    """Returns how far a schedule that is sized from the unsharded loader may run over, since each epoch is padded."""
    ranks, accumulation = accelerator.num_processes, accelerator.gradient_accumulation_steps
    steps = [math.ceil(each / accumulation) for each in _batches_per_epoch(accelerator) if each]
    padding = min((1 / (each - 1) if each > 1 else ranks for each in steps), default=0.0)
    return float(max(length * max(padding, _LEAST_OVERRUN), 2 * ranks))


def _is_whole_epochs_before_sharding(accelerator: Any, length: int, batches: int | None) -> bool:
    """Returns whether `length` may be the optimizer steps of some epochs of the unsharded loader, however rounded."""
    if not batches:
        return True
    ranks, accumulation = accelerator.num_processes, accelerator.gradient_accumulation_steps
    fewest, most = (ranks * (batches - 1) + 1) // accumulation, math.ceil((ranks * (batches + 1) - 1) / accumulation)
    return bool(math.ceil(length / most) * fewest <= length)


def _is_sized_like_a_bar(accelerator: Any, schedule: _Schedule, length: int, steps: int) -> bool:
    """Returns whether a progress bar of the schedule's length has advanced by one at each optimizer step."""
    if not 0 < steps <= _LAST_BAR_STEP:
        return False
    leads = {key: count - steps for key, (count, total) in huggingface.progress_bars().items() if total == length}
    schedule.bars = leads if steps == 1 else dict(leads.items() & schedule.bars.items())
    # A script that counts its steps before `prepare` has a bar that is too long, and a schedule that is right.
    is_right = any(
        _is_whole_epochs_before_sharding(accelerator, length, each) for each in _batches_per_epoch(accelerator)
    )
    return steps >= _FIRST_BAR_STEP and bool(schedule.bars) and not is_right


def _report(summary: str, ranks: int, schedule: _Schedule, length: int) -> None:
    # A script may mean to train on after its schedule, as with a cosine that rises again, so STRICT does not raise.
    advice, site = _ADVICE.format(ranks=ranks), schedule.site or stacks.call_site(1)
    common.report("fast_schedule", summary, advice, "steps the scheduler", site, is_certain=False, length=length)
