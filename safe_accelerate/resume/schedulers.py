"""Detects a learning rate scheduler that is missing from the checkpoint, and so restarts from step 0 after a resume."""

import copy
import math
import time
import warnings
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

from ..compat import huggingface, torch_internals
from ..patching.call import Call
from ..runtime import state
from ..system import signals

ADVICE = (
    "The scheduler is in no checkpoint, so the schedule begins again.\n"
    "Pass it to accelerator.register_for_checkpointing(scheduler) before the first save. For a checkpoint that exists, "
    "call scheduler.step() as often as before, or make the scheduler after the load with last_epoch."
)
_SECONDS_TO_COMPARE = 0.2
_CHANGE_BY_THE_STEP = ("last_epoch", "T_cur", "T_i", "verbose")


class _Schedulers(WeakSet[Any]):
    """All torch learning rate schedulers that this process has created."""


def note_new(call: Call) -> Any:
    """Guards the initial step that a scheduler's constructor takes, and remembers the scheduler."""
    with signals.suppress(TypeError):  # It may be unhashable.
        state.current[_Schedulers].add(call.args[0])
    return call()


def _unsaved(accelerator: Any) -> list[tuple[int, Any]]:
    """Returns each scheduler of a prepared optimizer that `save_state` leaves out, with that optimizer's number."""
    holders = [*huggingface.prepared(accelerator, "schedulers"), *huggingface.custom_objects(accelerator)]
    inside = (it for each in holders for it in torch_internals.schedulers_in(getattr(each, "scheduler", each)))
    held = set(map(id, inside))
    numbers = {
        id(each): number
        for number, optimizer in enumerate(huggingface.prepared(accelerator, "optimizers"))
        for each in (optimizer, optimizer.optimizer)
    }
    found = [(numbers.get(id(each.optimizer)), each) for each in list(state.current[_Schedulers])]
    return [(number, each) for number, each in found if number is not None and id(each) not in held]


def _identity(optimizer_number: int, scheduler: Any) -> dict[str, Any]:
    """Returns the scheduler's fixed settings, which identify it after a resume and tell it from another stage's."""
    settings = {
        name: value
        for name, value in vars(scheduler).items()
        if type(value) in (int, float, str) and not name.startswith("_") and name not in _CHANGE_BY_THE_STEP
    }
    return {"optimizer": optimizer_number, "class": type(scheduler).__name__, "settings": settings}


def describe_unsaved(accelerator: Any) -> list[dict[str, Any]]:
    """Describes, for the record, each scheduler that has advanced and that the checkpoint will not hold."""
    return [
        {"identity": _identity(number, each), "steps": each.last_epoch, "rate": rate}
        for number, each in _unsaved(accelerator)
        if type(each.last_epoch) is int and each.last_epoch > 0
        if isinstance(rate := each.optimizer.param_groups[0]["lr"], float)
    ]


def _alike(accelerator: Any, entry: dict[str, Any]) -> list[Any]:
    return [each for number, each in _unsaved(accelerator) if _identity(number, each) == entry["identity"]]


def has_yet_to_step(accelerator: Any, saved: list[dict[str, Any]]) -> bool:
    """Returns whether the recorded schedulers are all still at step 0, as when the script steps them once per epoch."""
    alike = [each for entry in saved for each in _alike(accelerator, entry)]
    return bool(alike) and not any(each.last_epoch for each in alike)


def begun_again(accelerator: Any, saved: list[dict[str, Any]]) -> str | None:
    """Returns a sentence about a scheduler that has restarted from step 0, or None if no future learning rate changes.

    It is called after the scheduler's first step. A script that fast-forwards the scheduler has done so by then.
    """
    for entry in saved:
        steps, alike = entry["steps"], _alike(accelerator, entry)
        if alike and all(each.last_epoch < steps and each.last_epoch <= 1 for each in alike):
            with signals.suppress(Exception), warnings.catch_warnings():  # It runs the script's own functions.
                warnings.simplefilter("ignore")
                if _is_same_schedule(alike[0], steps, entry["rate"]) and _does_position_matter(alike[0], steps):
                    name = type(alike[0]).__name__
                    return f"{name} was at step {steps:,} and a learning rate of {entry['rate']:.3g}, and is back at 0"
    return None


def _rates_at(scheduler: Any, step: int) -> list[float]:
    """Returns the learning rates at `step`. It uses a copy, since `get_lr` may also set the optimizer's momentum."""
    twin = copy.copy(scheduler)
    twin.optimizer = SimpleNamespace(param_groups=[dict(group) for group in scheduler.optimizer.param_groups])
    twin.last_epoch = step
    if hasattr(twin, "T_cur"):
        twin.T_cur = step % twin.T_0
    return [float(each) for each in twin.get_lr()]


def _is_same_schedule(scheduler: Any, steps: int, rate: float) -> bool:
    """Returns False for a LambdaLR that does not give the saved rate at the saved step.

    A LambdaLR keeps its settings in a function, so `_identity` cannot tell two of them apart.
    """
    return not hasattr(scheduler, "lr_lambdas") or math.isclose(_rates_at(scheduler, steps)[0], rate, abs_tol=1e-12)


def _does_position_matter(scheduler: Any, steps: int) -> bool:
    """Returns whether restarting changes a future rate. For a constant or exponential schedule, it does not."""
    deadline, ahead = time.monotonic() + _SECONDS_TO_COMPARE, 1
    milestones = [each - steps for each in getattr(scheduler, "milestones", ()) if each > steps]
    while time.monotonic() < deadline and ahead <= max(steps, 1000):
        if _rates_at(scheduler, ahead) != _rates_at(scheduler, steps + ahead):
            return True
        ahead += 1
    return bool(milestones)
