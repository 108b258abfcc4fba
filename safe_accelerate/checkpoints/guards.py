"""Works out what each of upstream's ways to save is going to write, and makes the call as a `Save`."""

import os
import stat
import time
from functools import partial
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files, huggingface, patch_targets
from ..patching.call import Call
from ..runtime import events, state
from ..runtime.between_features import RescueStatus
from ..shutdown import policy
from ..system import signals
from ..system.clock import TimeBudget
from . import faults, finite, listing, record, rescued, resuming, room, running
from .plan import Plan
from .resuming import is_path
from .saving import Save


class _SmallFiles(TimeBudget):
    """Limits backups of small files to 2% of the time, because a script may overwrite thousands of them."""

    def __init__(self) -> None:
        super().__init__(share=0.02, saved_up=0.1, longest_pause=5.0)


def on_save(call: Call) -> None:
    """Handles SAVE, on the saving thread, by making upstream's call with the old copy protected.

    The result is left in `call`, and upstream's error is re-raised. If this returns without making the call, as for a
    save nested in another, the event makes it. It may block to flush files and, briefly, to wait for other ranks.
    """
    if (path := _path_of(call)) is None:
        return None
    if (name := call.hook.original.__name__) == "save_state":
        return _save_state(call, Path(path))
    if huggingface.is_trainers_save(call.hook.original):
        return _save_trainer(call, Path(path))
    if running.covering(path):
        return None
    return _save_file(call, path) if name == "save" else _save_model(call, Path(path))


def on_save_in_a_rescue(call: Call) -> None:
    """Handles SAVE while rescue is on. It runs before `on_save`, and also when checkpoints are disabled."""
    if (path := _path_of(call)) is not None:
        rescued.before_save(call, Path(path), lambda: events.SAVE.make_call(call))


def _path_of(call: Call) -> Any:
    """Returns the path that upstream will save to, or None if the destination is not a path, such as a buffer."""
    if huggingface.is_trainers_save(call.hook.original):
        run_dir = getattr(trainer := call.args[0], patch_targets.TRAINER_RUN_DIR)(trial=call.argument("trial"))
        return Path(run_dir, f"checkpoint-{trainer.state.global_step}")
    name = {"save_state": "output_dir", "save": "f"}.get(call.hook.original.__name__, "save_directory")
    if name == "output_dir" and _is_numbered(accelerator := call.args[0]):
        return os.path.join(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
    return given if is_path(given := call.argument(name)) else None


def _is_numbered(accelerator: Any) -> bool:
    return bool(accelerator.project_configuration.automatic_checkpoint_naming) and is_path(accelerator.project_dir)


def _make(call: Call, path: Any, plan: Plan | None) -> Save | None:
    """Makes upstream's call, and returns the `Save` if one was used.

    Without a plan, nothing is backed up and a failure is only explained.
    """
    if save := Save(plan) if plan and policy.may_act() else None:
        save.run(call)
        if save.has_replaced_a_checkpoint:
            rescued.after_save(save.target)
    else:
        try:
            call()
        except Exception as error:
            faults.explain_failed_save(error, Path(path))
            raise
    state.current[running.SavedPaths].append(os.path.abspath(path))
    return save


def _is_writer(on_each_node: bool) -> bool:
    if state.current[RescueStatus].is_saving_alone:
        return True
    return not huggingface.shared_state().get("local_process_index" if on_each_node else "process_index")


def _save_file(call: Call, path: Any) -> None:
    """Guards the save of a single file. A script may save thousands, so this must be cheap if there is no old copy."""
    if not _is_writer(call.argument("save_on_each_node")):
        return
    size = _size_if_regular(path) if os.access(path, os.W_OK) else None
    is_small = size is not None and size <= listing.SMALL_FILE
    if size is None or (is_small and time.monotonic() < state.current[_SmallFiles].free_at):
        _make(call, path, None)
        return
    began = time.monotonic()
    if (save := _make(call, path, Plan(Path(path), is_writer=True, is_file=True))) and is_small:
        state.current[_SmallFiles].charge(now := time.monotonic(), now - began - save.upstream_seconds)


def _size_if_regular(path: Any) -> int | None:
    try:
        return about.st_size if stat.S_ISREG((about := os.stat(path)).st_mode) else None
    except OSError as error:
        signals.reraise_from_handler(error)
        return None


def _save_model(call: Call, path: Path) -> None:
    """Guards the save of a model.

    Other ranks usually write nothing, and back up only the files that they do replace.
    """
    config = getattr(call.args[0], "project_configuration", None)
    is_writer = _is_writer(bool(config and config.save_on_each_node)) and call.argument("is_main_process") is not False
    is_numbered = listing.is_named_by_step(path.name)
    _make(call, path, Plan(path, is_writer) if path.is_dir() or (is_numbered and not path.exists()) else None)
    if policy.may_act() and is_numbered:
        record.mark_as_model(path)


def _save_state(call: Call, path: Path) -> None:
    accelerator = call.args[0]
    config, is_numbered = accelerator.project_configuration, _is_numbered(accelerator)
    resuming.note_node(accelerator)
    plan = Plan(
        path,
        _is_writer(config.save_on_each_node),
        rng_file_of=checkpoint_files.RNG_STATE.format,
        essential=checkpoint_files.essential_for_save_state(accelerator),
        rank=accelerator.process_index,
        all_call=is_numbered or accelerator.distributed_type in ("FSDP", "DEEPSPEED"),
        on_each_node=config.save_on_each_node,
        keeps_one=is_numbered and config.total_limit is not None and config.total_limit <= 1,
        is_numbered=is_numbered,
        least_bytes=partial(room.least_bytes, accelerator),
    )
    _make(call, path, plan if huggingface.saves_before_returning(accelerator) and not path.is_file() else None)
    finite.note_save(accelerator, path, is_numbered)
    if accelerator.is_main_process:
        # While a rank saves alone in a rescue, `accelerator.num_processes` is 1 and not the job's size.
        size = member.world_size if (member := state.current.membership) else accelerator.num_processes
        record.write(path, size)


def _save_trainer(call: Call, path: Path) -> None:
    trainer, args = call.args[0], call.args[0].args
    rng_file_of = partial(checkpoint_files.rng_state_name, ".pth", world_size=args.world_size)
    plan = Plan(
        path,
        args.should_save,
        rng_file_of=None if args.save_only_model or state.current[RescueStatus].is_saving_alone else rng_file_of,
        essential=[checkpoint_files.TRAINER_STATE],
        rank=args.process_index,
        all_call=True,
        on_each_node=args.save_on_each_node,
        keeps_one=args.save_total_limit == 1 or (args.save_total_limit == 2 and args.load_best_model_at_end),
        least_bytes=partial(room.least_bytes, trainer.accelerator, not args.save_only_model),
    )
    _make(call, path, plan if huggingface.saves_before_returning(trainer.accelerator) else None)
    finite.note_save(trainer.accelerator, path, is_numbered=True)
