"""Runs recovery at each point where a script names its output folder or chooses a checkpoint."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files, huggingface
from ..hooks import lifecycle
from ..log import say
from ..patching.call import Call
from ..runtime import state
from ..shutdown import policy
from ..store import once
from ..system import heartbeat
from . import judging, listing, nodes, old_staging, recovery, running, torn


@dataclass
class Known:
    """The output folders and checkpoints that the script has named so far."""

    output_folders: set[Path] = field(default_factory=set)  # real paths
    trained_in: set[Path] = field(default_factory=set)
    last_checkpoints: set[str] = field(default_factory=set)  # as `get_last_checkpoint` has returned them
    have_nodes_agreed: bool = False


def _real(path: Any) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike)) and isinstance(text := os.fspath(value), str) and bool(text)


def _on_output_folder(folder: Any, on_each_node: bool) -> None:
    known, newest = state.current[Known], list(state.current[recovery.SavedOnEachNode])
    if not policy.may_act():
        return
    if is_path(folder) and (real := _real(folder)) not in known.output_folders:
        known.output_folders.add(real)
        recovery.in_output_folder(real)
        newest += [each for parent in (real, real / "checkpoints") for each in listing.newest_of_each_series(parent)]
    is_due = (on_each_node or state.current[recovery.SavedOnEachNode]) and not known.have_nodes_agreed
    if is_due and (job := lifecycle.current_job()):
        known.have_nodes_agreed = True
        newest.sort(key=lambda each: listing.number_of(each.name))
        nodes.agree(job, {(each.parent, listing.series_of(each.name)): each for each in newest}.values())


def note_node(accelerator: Any) -> None:
    """Registers the RNG file of this node's first rank as a marker, if that rank saves under `save_on_each_node`."""
    if accelerator.project_configuration.save_on_each_node:
        first_rank = accelerator.process_index - accelerator.local_process_index
        state.current[torn.Markers].add(checkpoint_files.RNG_STATE.format(first_rank))


def on_accelerator(accelerator: Any) -> None:
    """Handles ACCELERATOR by recovering the project folder. May block for a save elsewhere, or for the other nodes."""
    note_node(accelerator)
    _on_output_folder(accelerator.project_dir, accelerator.project_configuration.save_on_each_node)


def training_arguments(call: Call) -> Any:
    """Guards `TrainingArguments.__post_init__`, and then recovers `output_dir`. May block as `on_accelerator` does."""
    result = call()
    _on_output_folder(call.args[0].output_dir, call.args[0].save_on_each_node)
    return result


def on_prepared(accelerator: Any) -> None:
    """Handles PREPARED by recovering the project folder again once an optimizer shows that this job trains.

    Only then is it safe to move a folder that an evaluation might have read as a plain model.
    """
    known, folder = state.current[Known], accelerator.project_dir
    is_training = is_path(folder) and huggingface.prepared(accelerator, "optimizers")
    if is_training and policy.may_act() and (real := _real(folder)) not in known.trained_in:
        known.trained_in.add(real)
        recovery.in_output_folder(real, is_training=True)


def get_last_checkpoint(call: Call) -> Any:
    """Guards `get_last_checkpoint`: recovers the folder, and passes over a torn checkpoint that remains."""
    if not policy.may_act() or not is_path(folder := call.argument("folder")):
        return call()
    recovery.in_output_folder(_real(folder))
    if (last := call()) and (last := instead_of(last, is_training=call.caller().f_code.co_name == "train")):
        state.current[Known].last_checkpoints.add(last)
    call.result = last
    return last


def on_train(call: Call) -> None:
    """Handles TRAIN by recovering the checkpoint to resume from.

    It does not make the call itself. A torn result of `get_last_checkpoint` is replaced here, because only now is it
    clear that the script wants to resume from it.
    """
    if is_path(given := call.argument("resume_from_checkpoint")):
        before_load(given)
        if os.fspath(given) in state.current[Known].last_checkpoints:
            call.replace_argument("resume_from_checkpoint", instead_of(given, is_training=True) or given)


def before_load(folder: Any) -> None:
    """Restores the old files if a save over `folder` was cut off, which may block for a minute.

    The folder is never set aside, because the script has chosen it.
    """
    if policy.may_act():
        old_staging.clear(real := _real(folder))
        with state.current.patient(heartbeat.SILENCE_SECONDS):
            recovery.recover(real, may_move=False)


def instead_of(newest: Any, is_training: bool) -> Any:
    """Returns the checkpoint to load, which is an older complete one if `newest` is damaged.

    If no older one fits, it returns `newest` if that still loads, and None otherwise. It also keeps `newest` if this
    rank has saved it, or if it may be only a saved model and `is_training` is false.
    """
    real = _real(newest)
    # If this rank has saved the checkpoint itself, the job's other ranks may still be writing their parts.
    if any(_real(each) == real for each in list(state.current[running.SavedPaths])):
        return newest
    damage = judging.damage_of(real)
    if not damage or (damage.doubt is torn.Doubt.MAY_BE_A_MODEL and not is_training):
        return newest
    if not (older := judging.better_than(real, damage)) and damage.is_loadable:
        return newest
    state.current[recovery.PassedOver].add(real)
    if not huggingface.shared_state().get("local_process_index") and once.claim(f"torn {real}"):
        then = f"{older.name} is used instead" if older else "there is no complete one before it"
        say(f"the checkpoint {newest} is not complete ({damage}), and {then}.")
    return older and os.path.join(os.path.dirname(newest), older.name)
