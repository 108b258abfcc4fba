"""Turns rescue on and off, and follows the training loop while it is on.

The `on_` functions handle the events that `patching/table.py` subscribes them to. They run on the script's thread
unless they say otherwise.
"""

import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import ref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import settings
from ..compat import dynamo
from ..hooks import lifecycle
from ..log import contain
from ..patching.call import Call
from ..patching.table import NO_BACKWARD_YET, RESCUE_ON
from ..report.schema import Report
from ..runtime import events, state
from ..runtime.between_features import RescueStatus
from ..runtime.job import Job
from ..runtime.records import Batch
from ..shutdown import policy, sequence
from ..store.job_store import JobStore
from ..system import signal_log, sigterm, sigterm_in_workers
from ..watchdog import watchdog_thread
from . import alone, own_saves, preemption, stand_in
from .alone import Rescue
from .preemption import Preemption
from .progress import Point, Progress
from .script_state import Training


def turn_on() -> None:
    """Turns rescue on, unless OBSERVE is set: hooks the optimizers, catches SIGTERM and starts the watchdog."""
    if policy.may_act():
        state.current[RescueStatus].is_on = True
        events.switch(RESCUE_ON, True)
        state.current.setdefault(Progress, Progress())  # until a step says otherwise, this thread trains
        _hook_optimizers()
        signal_log.note_handled_signals()
        state.current[Preemption].catch()
        sigterm_in_workers.shield_unforked_workers()
        lifecycle.start_thread()
        watchdog_thread.current().check_in()


def _turn_off() -> None:
    rank = state.current
    rank[RescueStatus].is_on = False
    events.switch(RESCUE_ON, False)
    events.switch(NO_BACKWARD_YET, True)
    rank[Preemption].catcher.release()
    for kind in (Progress, Training, stand_in.Evidence):
        rank.pop(kind, None)


def on_train(call: Call) -> None:
    """Runs `Trainer.train` with rescue on, if RESCUE is set or the script has registered a save.

    If training raises, rescue stays on, because it runs as the process exits.
    """
    rank = state.current
    if not (settings.current.rescue or rank.savers) or not policy.may_act():
        return
    rank.pop(Progress, None)  # an earlier Trainer's steps are not this one's
    rank[Training].reference = ref(call.args[0])
    turn_on()
    call()
    if rank[Preemption].is_pending():
        preemption.stop_at(rank[Progress].reach(is_training=False), is_last=True)
    _turn_off()
    if rank.savers:
        turn_on()


@functools.cache
def _hook_optimizers() -> None:
    """Registers torch's global step hooks, which also see optimizers that accelerate has not prepared.

    The hooks are never removed, because torch may be iterating over them.
    """
    register_optimizer_step_pre_hook(_never_compiled(_before_step))
    register_optimizer_step_post_hook(_never_compiled(_after_step))


def _never_compiled(function: Callable[[Any], None]) -> Callable[..., None]:
    """Returns an optimizer hook that calls `function` outside torch.compile, and contains its bugs.

    `torch.compiler.disable` costs as much as the function itself, so it is used only while dynamo is active.
    """
    disabled = torch.compiler.disable(function)

    def hook(optimizer: Any, *_: object) -> None:
        try:
            (disabled if dynamo.is_active() else function)(optimizer)
        except Exception as error:
            contain(error, "the rescue")

    return hook


def _is_followed() -> bool:
    """Returns whether rescue is on and the caller is not one of the side threads that run during a failure."""
    rank = state.current
    return rank[RescueStatus].is_on and threading.get_ident() not in rank.cleanup_threads


def _is_held() -> bool:
    return sequence.current().holds_training or state.current[Rescue].is_saving


def _wait_while_held() -> None:
    while _is_held():
        time.sleep(0.02)


def _before_step(optimizer: Any) -> None:
    if _is_followed():
        progress = state.current[Progress]
        # The step is marked before the check, so either a starting rescue sees the step or this thread sees the rescue.
        while progress.stepping.add(id(optimizer)) or _is_held():  # type: ignore[func-returns-value]
            progress.stepping.discard(id(optimizer))
            _wait_while_held()
        _begin_step(optimizer)


def _begin_step(optimizer: Any = None) -> None:
    state.current[Progress].begin_step(optimizer)
    if trainer := (training := state.current[Training]).trainer:
        training.global_step = trainer.state.global_step


def _after_step(optimizer: Any) -> None:
    if _is_followed():
        (progress := state.current[Progress]).stepping.discard(id(optimizer))
        if not (progress.stepping or state.current.is_in_backward or progress.has_many_more_to_step()):
            progress.end_step()


def on_after_step(optimizer: Any) -> None:
    """Counts a step that the loss scaler has skipped, since the scale and the script's counters still advance."""
    if _is_followed() and (progress := state.current[Progress]).backwards:
        _wait_while_held()
        _begin_step(optimizer.optimizer)
        progress.end_step()


def on_fetch(dataset: Any, is_exhausted: bool) -> None:
    """Marks a safe point if this fetch is one. It blocks during a rescue, and after SIGTERM it may save and exit."""
    if _is_followed():
        _pass(state.current[Progress].fetch(dataset, is_exhausted))


def on_fetched(batch: Batch) -> None:
    if _is_followed():
        state.current[Progress].note_fetched(batch)


def on_first_backward(_accelerator: Any, _loss: Any) -> None:
    """Turns rescue on if the script registered an `on_rescue` function before a fork, or before `install`."""
    events.switch(NO_BACKWARD_YET, False)
    if state.current.savers and not state.current[RescueStatus].is_on:
        turn_on()


def on_accelerator(_accelerator: Any) -> None:
    if settings.current.rescue and not state.current[RescueStatus].is_on:
        turn_on()


def _learns_from_the_script() -> bool:
    rank = state.current
    return _is_followed() and not (rank.savers or rank[Training].trainer or rank[Preemption].is_saving)


def on_saved(call: Call, folder: Path) -> None:
    if _learns_from_the_script():
        own_saves.note_save(call, folder)


def on_loaded(accelerator: Any, folder: Path) -> None:
    if _learns_from_the_script():
        own_saves.note_load(accelerator, folder)


def on_before_backward(accelerator: Any, _loss: Any) -> None:
    """Records the backward pass, which is the safe point in a loop with no loader. May block or exit, as `on_fetch`."""
    rank = state.current
    if _is_followed():
        own_saves.look_for_additions()
        _pass(rank[Progress].begin_backward(accelerator, rank[Preemption].is_late()))
        steps_inside = accelerator.distributed_type == "DEEPSPEED" or getattr(accelerator, "has_lomo_optimizer", False)
        if steps_inside and accelerator.sync_gradients:
            _begin_step()


def _pass(point: Point | None) -> None:
    """Blocks while a rescue or a callback runs. Then, at a safe point, acts on a pending SIGTERM."""
    own = state.current[Preemption]
    own.catch()
    _wait_while_held()
    if point and not own.is_saving:  # the script's save may fetch batches too
        if own.is_pending():
            preemption.stop_at(point)
        state.current[Progress].leave(point)


def on_worker() -> None:
    """Makes a starting loader worker survive SIGTERM, in the worker's process.

    A worker that started before rescue was turned on can tell only from the settings.
    """
    if sigterm_in_workers.was_parent_catching() or (settings.current.rescue and policy.may_act()):
        sigterm_in_workers.leave_to_parent()
        sigterm.leave_notices_to_parent()


def on_before_save(is_checkpoint: bool) -> None:
    if is_checkpoint and _is_followed() and not state.current[Preemption].is_saving:
        state.current[Progress].note_checkpoint()


def on_tick(job: Job | None) -> None:
    """Compares this rank's state with the main rank's, and follows a pending SIGTERM. Runs on the watchdog thread."""
    if state.current[RescueStatus].is_on and not state.current.is_exiting:
        stand_in.compare(job.store if job and job.rank else None)
        preemption.on_tick()


def on_rescue(report: Report, store: JobStore | None) -> None:
    """Runs the rescue and then, if SIGTERM has arrived, the script's own handler.

    Blocks a side thread of the alerts.
    """
    alone.rescue(report, store)
    is_running = policy.run_in_thread(preemption.run_scripts_handler, settings.CALLBACK_SECONDS)
    while is_running():
        time.sleep(0.01)


def on_shut_down() -> None:
    """Turns rescue off, and runs the script's own SIGTERM handler if the signal has arrived."""
    if state.current[RescueStatus].is_on:
        _turn_off()
        preemption.run_scripts_handler()
