"""The guards on accelerate's calls. They count this rank's progress, and emit the events that features subscribe to."""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from .. import settings
from ..compat import checkpoint_files, huggingface, patch_targets
from ..patching.call import Call
from ..runtime import events, stacks, state
from ..runtime.between_features import RescueStatus
from ..runtime.state import RunningCall
from ..shutdown import explained, policy
from ..system import signals
from ..system.clock import TimeBudget
from ..watchdog import backend_errors, timeouts, watchdog_thread
from . import lifecycle


def timed(call: Call, name: str, limit: float | None, collectives_before: int = 0, use_alarm: bool = True) -> Any:
    """Runs the call under the watchdog's supervision, and returns its result.

    The watchdog stops the job if the call makes no progress for `limit` seconds. With None it only prints notices.
    `use_alarm` also arms a kernel timer, for a call that hangs while holding the GIL. A nested call is not timed again.
    """
    rank, thread = state.current, threading.get_ident()
    if thread in rank.running:
        return call()
    lifecycle.start_thread()
    try:
        rank.running[thread] = RunningCall(name, limit, collectives_before)
        if use_alarm and limit and policy.may_act() and not rank.patience:
            signals.arm_alarm(limit)
        return call()
    except RuntimeError as error:
        backend_errors.raise_if_peer_lost(error)
        note_error(error)
        raise
    finally:
        rank.running.pop(thread, None)
        if limit:
            signals.disarm_alarm()


def note_error(error: BaseException) -> None:
    """Records an error in a training step. If the rank is still running later, the script has swallowed the error."""
    if (raised := stacks.describe_error(error)) and raised != state.current.swallowed:  # two guards may see one error
        state.current.swallowed = raised
        state.current.errors_swallowed += 1


def set_device(call: Call) -> Any:
    """Guards `PartialState.set_device`, which ends PartialState's first construction, and emits LAUNCH.

    It also picks up the timeout that Trainer passes to that constructor.
    """
    result = call()
    if job := lifecycle.current_job():
        timeouts.lengthen(job.groups, huggingface.timeout_given_to(call.caller()))
    lifecycle.launch()
    events.LAUNCH.emit(call.args[0], job)
    return result


def accelerator_init(call: Call) -> Any:
    """Guards `Accelerator.__init__`: applies the timeout in its kwargs handler, and emits ACCELERATOR."""
    result = call()
    if job := lifecycle.current_job():
        timeouts.lengthen(job.groups, getattr(call.args[0].init_handler, "timeout", None))
    events.ACCELERATOR.emit(call.args[0])
    return result


def prepare(call: Call) -> Any:
    """Guards `Accelerator.prepare`, and emits PREPARE before it and PREPARED after it."""
    if job := lifecycle.current_job():
        events.PREPARE.emit(job)
    result = call()
    _count_anew_for_a_new_model(call.args[0], call.args[1:])
    steps = state.current[_Steps]
    steps.prepared_at = steps.next_sampled = state.current.steps
    events.PREPARED.emit(call.args[0])
    return result


def backward(call: Call) -> Any:
    """Guards `Accelerator.backward`: counts and times the pass, and emits the events before and after it.

    It raises if the job is being stopped. During a CUDA graph capture it only makes the call.
    """
    rank, now = state.current, settings.current
    if rank.is_capturing:
        return call()
    events.BEFORE_BACKWARD.emit(call.args[0], call.argument("loss"))
    if rank.stop.report is not None:
        policy.raise_if_stopped()
    if rank.explained:
        explained.warn_of_caught()
    rank.backwards += 1
    # A group that was made before the import is there by the first pass, and our guard sees any later one.
    job = rank.job or (lifecycle.current_job() if rank.backwards == 1 else None)
    before = job.groups.training_count() if job else 0
    try:
        rank.is_in_backward = True
        result = call() if "hangs" in now.disable else timed(call, "backward", now.timeout, before)
    finally:
        rank.is_in_backward = False
    if not rank.steps:
        rank.share_step()
    if job:
        events.BACKWARD.emit(job, job.groups.training_count() > before)
    events.AFTER_BACKWARD.emit(call.args[0])
    return result


class _Steps(WeakKeyDictionary[Any, int]):
    """Counts each optimizer's steps."""

    def __init__(self) -> None:
        super().__init__()
        self.in_this_step: set[int] = set()  # ids of optimizers; several may share one step, as in a GAN
        self.backwards = 0  # at the latest step
        self.prepared_at = self.next_sampled = 0  # the step of the latest `prepare`, and the next one to sample
        self.earlier: tuple[set[int], int] | None = None  # the optimizers and `resumed_at` before a new count began


def _count_anew_for_a_new_model(accelerator: Any, prepared: tuple[Any, ...]) -> None:
    """Restarts the step count when a new optimizer is prepared, as for the next model of a sweep.

    If an earlier optimizer steps again, `step` restores the old count.
    """
    rank, steps, optimizers = state.current, state.current[_Steps], huggingface.prepared(accelerator, "optimizers")
    if rank.steps and optimizers and any(each is optimizers[-1].optimizer for each in prepared):
        steps.earlier, rank.resumed_at = (set(map(id, steps)), rank.resumed_at), -rank.steps
        steps.in_this_step.clear()


def step(call: Call) -> Any:
    """Guards `AcceleratedOptimizer.step`: counts the step, and emits STEP, AFTER_STEP and SAMPLED_STEP.

    Calls during gradient accumulation or a CUDA graph capture are only passed on.
    """
    rank, optimizer = state.current, call.args[0]
    if not optimizer.gradient_state.sync_gradients or rank.is_capturing:
        return call()
    steps, key = rank[_Steps], id(optimizer)
    number = steps[optimizer] = steps.get(optimizer, 0) + 1
    if steps.earlier and number > 1 and key in steps.earlier[0]:
        rank.resumed_at, steps.earlier = steps.earlier[1], None
    is_new_phase = number == 1 and rank.steps > 1 and rank.backwards != steps.backwards
    if key in steps.in_this_step or not steps.in_this_step or is_new_phase:
        steps.in_this_step.clear()
        rank.steps += 1
        rank.share_step()
    steps.in_this_step.add(key)
    steps.backwards = rank.backwards
    if rank.job:
        events.STEP.emit(rank.job, optimizer, number)
    result = call()
    events.AFTER_STEP.emit(optimizer)
    if rank.steps >= steps.next_sampled:
        steps.next_sampled = rank.steps + 1 + (rank.steps - steps.prepared_at) // 32
        events.SAMPLED_STEP.emit()
    return result


def steps_taken_by(optimizer: Any) -> int:
    """Returns how many steps one of accelerate's optimizers has taken in this process."""
    return state.current[_Steps].get(optimizer, 0)


def is_lomo_available(call: Call) -> Any:
    """Returns False without searching if `lomo_optim` is not imported, since no LOMO optimizer can exist then.

    This saves two searches of `sys.path`, through our import hook, in every step.
    """
    return "lomo_optim" in sys.modules and call()


def save_state(call: Call) -> Any:
    """Guards `Accelerator.save_state` as `save` does, but first raises if the save could not finish.

    With automatic naming, the save deletes an older checkpoint and has a barrier, which needs all ranks.
    """
    accelerator = call.args[0]
    if (
        accelerator.project_configuration.automatic_checkpoint_naming
        and not state.current[RescueStatus].is_saving_alone
    ):
        policy.raise_if_peers_are_lost(needs_no_peer=accelerator.num_processes == 1)
    result = save(call)
    if isinstance(result, str | os.PathLike) and os.path.isdir(result):
        events.SAVED.emit(call, Path(result))
    return result


class _CheckIns(TimeBudget):
    """Limits the time spent on check-ins.

    A script may call `save` for thousands of small files, and a check-in takes longer than writing one.
    """

    def __init__(self) -> None:
        super().__init__(share=0.02, saved_up=0.02, longest_pause=1.0)


def save(call: Call) -> Any:
    """Guards every function that saves weights, and emits BEFORE_SAVE and SAVE.

    It tells the other ranks of the save beforehand, since the save may hold the GIL from start to end.
    """
    rank, thread, name = state.current, threading.get_ident(), call.hook.original.__name__
    if name != "save" and thread not in rank.saving:  # accelerate's `save` takes any object, not only weights.
        events.BEFORE_SAVE.emit(name not in ("save_model", "save_pretrained"))
    if thread in rank.saving or lifecycle.current_job() is None:
        return events.SAVE.make_call(call)
    checks_in = (began := time.monotonic()) >= rank[_CheckIns].free_at or name != "save"
    rank.saving.add(thread)
    try:
        if checks_in:
            watchdog_thread.current().check_in()
            rank[_CheckIns].charge(now := time.monotonic(), 2 * (now - began))
        return events.SAVE.make_call(call)
    finally:
        rank.saving.discard(thread)
        if checks_in:
            watchdog_thread.current().check_in(wait=0)


def load_state(call: Call) -> Any:
    """Guards `Accelerator.load_state`: emits LOAD and LOADED, and records the folder for reports."""
    result, accelerator = events.LOAD.make_call(call), call.args[0]
    if given := call.argument("input_dir"):
        state.current.resumed["state"] = f"loaded {os.path.basename(os.path.normpath(given))}"
    if folder := checkpoint_files.folder_to_load(accelerator, given):
        events.LOADED.emit(accelerator, folder)
    return result


def torch_save(call: Call) -> Any:
    """Guards `torch.save`, and emits WRITE."""
    return events.WRITE.make_call(call)


def train(call: Call) -> Any:
    """Guards `Trainer.train`: restarts the step count, and emits TRAIN and TRAINED."""
    rank = state.current
    rank.resumed_at = -rank.steps  # Trainer counts from 0 again
    rank[_Steps].in_this_step.clear()
    rank[_Steps].earlier = None
    result = events.TRAIN.make_call(call)
    events.TRAINED.emit()
    return result


def clip_grad_norm(call: Call) -> Any:
    """Guards `Accelerator.clip_grad_norm_`, and emits CLIP with the norm."""
    norm = call()
    if not state.current.is_capturing:
        events.CLIP.emit(norm)
    return norm


def skip_first_batches(call: Call) -> Any:
    """Guards `skip_first_batches`: records the number for reports, and emits SKIP."""
    if batches := call.argument("num_batches"):
        state.current.resumed["batches"] = f"skipped {batches:,} batches"
    copy = call()
    events.SKIP.emit(call.argument("dataloader"), copy)
    return copy


def count_on_from(step: int) -> None:
    """Makes reports count the job's steps from that of the checkpoint that has just been loaded."""
    rank = state.current
    rank.resumed_at = step - rank.own_step
    rank.share_step()


def load_trainer_state(call: Call) -> Any:
    """Guards Trainer's resume: continues the step count from the checkpoint, and emits TRAINER_RESUME."""
    if folder := call.argument(patch_targets.TRAINER_CHECKPOINT):
        rank = state.current
        # After such an error Trainer starts from step 0 too, or fails.
        with signals.suppress(OSError, ValueError, KeyError, TypeError):
            step = int(json.loads(Path(folder, checkpoint_files.TRAINER_STATE).read_bytes())["global_step"])
            rank.resumed["state"] = f"resumed at step {step:,}"
            count_on_from(step)
        events.TRAINER_RESUME.emit(call.args[0], Path(folder))
    return call()


def should_reduce_batch_size(call: Call) -> Any:
    """Records the errors that `auto_find_batch_size` swallows, which are those for which this returns True."""
    if result := call():
        note_error(call.argument("exception"))
    return result
