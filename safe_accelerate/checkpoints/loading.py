"""After a load, warns of lost state. If a load fails, names a torn checkpoint and sets it aside."""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files, huggingface, patch_targets
from ..patching.call import Call
from ..patching.table import RNG_LOST
from ..patching.temporary import replaced_here
from ..report import causes
from ..report.causes import Cause
from ..report.schema import Row
from ..report.text import shorten
from ..runtime import events, stacks, state
from ..shutdown import explained, policy
from ..system import signals
from ..watchdog import backend_errors
from . import aside, batch_sizes, finite, journal, judging, listing, liveness, record, recovery, resuming, torn
from .backup import Backup
from .torn import Damage

_NO_RNG = "Dropout masks and noise will differ from an uninterrupted run, and may repeat those of its first steps."
_SAVE_ON_ALL = "Call save_state on every rank, not only on the main one: each writes its own file."
_LOAD_ALIKE = "Resume with the versions of NumPy and torch, and the number of visible GPUs, that the save had."
_NO_OPTIMIZER = (
    "Trainer goes on with a new optimizer and a new schedule, from the start of its warm-up.\n"
    "Resume from a checkpoint that has both files. save_only_model=True leaves them out."
)


class _LostRng(list[tuple[str, str, Row]]):
    """Holds a warning (summary, advice, row) about a load until a backward pass shows that the job trains."""


def on_load(call: Call) -> None:
    """Handles LOAD, on the calling thread, by making the `load_state` call and checking what it restored.

    It first undoes an interrupted overwrite, which may block for a minute, and passes over a torn checkpoint if the
    script named none. Upstream's error is explained and re-raised. If there is no such folder, the call is left for the
    event to make.
    """
    accelerator, given = call.args[0], call.argument("input_dir")
    config = accelerator.project_configuration
    numbered = checkpoint_files.numbered_checkpoints(accelerator)
    newest, folder = numbered[max(numbered)] if numbered else None, checkpoint_files.folder_to_load(accelerator, given)
    if folder is None:
        return
    resuming.before_load(folder)
    if (
        given is None
        and policy.may_act()
        and (older := resuming.instead_of(folder, is_training=True) or folder) != folder
    ):
        call.replace_argument("input_dir", older)
        folder = Path(older)
    if not folder.is_dir():
        return
    try:
        with _refusal_of_rng() as refusals:
            call()
    except Exception as error:
        _explain_failed_load(error, folder, _essential_for(accelerator))
        raise
    # Upstream numbers checkpoints from 0 again after a restart. A non-zero number was set or reached by the script, so
    # it is left alone.
    if newest and folder.resolve().parent == newest.resolve().parent and policy.may_act() and not config.iteration:
        config.iteration = max(numbered) + 1
    finite.note_load(accelerator, folder, is_numbered=newest is not None)
    if huggingface.prepared(accelerator, "optimizers"):  # Without an optimizer, the load is for inference.
        own = checkpoint_files.RNG_STATE.format(accelerator.process_index)
        saved_by = _ranks_that_saved(folder, own, record.world_size_of(folder))
        _check_rng(folder, own, accelerator.num_processes, saved_by, "".join(refusals[:1]))


@contextlib.contextmanager
def _refusal_of_rng() -> Iterator[list[str]]:
    """Collects the error with which upstream fails to restore the RNG states. It only logs that it could not."""
    refusals: list[str] = []

    def info(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if args[:1] == (patch_targets.RNG_REFUSED,) and (error := sys.exc_info()[1]):
            refusals.append(_reason_of(error))
        original(*args, **kwargs)

    with replaced_here(sys.modules["accelerate.checkpointing"].logger, "info", info):
        yield refusals


def _reason_of(error: BaseException) -> str:
    found = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
    return (
        f"it holds a {found[1]}, which torch.load refuses" if found else shorten(stacks.text_and_lines(error)[0], 120)
    )


def on_trainer_resume(trainer: Any, folder: Path) -> None:
    """Handles TRAINER_RESUME by warning of a missing optimizer, a changed batch size or lost RNG state."""
    finite.note_load(trainer.accelerator, folder, is_numbered=True)
    files, size = checkpoint_files, trainer.args.world_size
    missing = [each.replace("*", "") for each in files.TRAINER_OPTIMIZER if not any(folder.glob(each))]
    if missing and not trainer.is_deepspeed_enabled:
        return _warn(f"{folder} has no {' and no '.join(missing)} file", _NO_OPTIMIZER, suspects=[])
    own = files.TRAINER_RNG_STATE.format(f"_{trainer.args.process_index}" if size > 1 else "")
    is_from_one = not (folder / own).exists() and (folder / files.TRAINER_RNG_STATE.format("")).exists()
    saved_by = _ranks_that_saved(folder, own, 1 if is_from_one else None)
    if change := batch_sizes.change_under_trainer(trainer, folder, saved_by):
        return _warn(*change, suspects=[])
    return _check_rng(folder, own, size, saved_by)


def _ranks_that_saved(folder: Path, own: str, recorded: int | None) -> int | None:
    """Returns how many ranks saved the checkpoint, or None if unknown.

    Without a record it counts the RNG files, unless the folder may be on a node's local disk and hold only that node's
    files.
    """
    if recorded:
        return recorded
    names = filter(checkpoint_files.is_rng_state, os.listdir(folder))
    ranks, size = sorted(checkpoint_files.number_in(name) or 0 for name in names), huggingface.world_size()
    may_be_a_part = len(ranks) < size and ((folder / own).exists() or len(ranks) == 1)
    return len(ranks) if ranks and ranks == list(range(len(ranks))) and not may_be_a_part else None


def _check_rng(folder: Path, own: str, size: int, saved_by: int | None, refusal: str = "") -> None:
    """Queues a warning if this rank's RNG file is missing, truncated or refused.

    There is no warning if the number of ranks has changed, because the random numbers then differ anyway.
    """
    state.current[_LostRng].clear()
    if (saved_by or size) != size:
        return
    if not (folder / own).exists():
        why, advice = "is missing", f"{_NO_RNG}\n{_SAVE_ON_ALL}"
    elif torn.is_cut_short(folder / own):
        why, advice = "is cut short", _NO_RNG
    elif refusal:
        why, advice = f"could not be loaded ({refusal})", f"{_NO_RNG}\n{_LOAD_ALIKE}"
    else:
        return
    summary = f"{folder / own} {why}, so the RNG state is lost on that rank"
    state.current[_LostRng].append((summary, advice, stacks.own_row("resumes", stacks.here())))
    events.switch(RNG_LOST, True)


def on_before_backward(_accelerator: Any, _loss: Any) -> None:
    """Handles BEFORE_BACKWARD by issuing the queued RNG warning, since the load was evidently not for an evaluation."""
    events.switch(RNG_LOST, False)
    for warning in state.current.pop(_LostRng, ()):
        explained.warn("checkpoint_fault", *warning)


def _warn(summary: str, advice: str, suspects: list[int] | None = None) -> None:
    explained.warn("checkpoint_fault", summary, advice, stacks.own_row("resumes", stacks.here()), suspects)


def _essential_for(accelerator: Any) -> list[str]:
    """Returns the files that the load needs, or an empty list if the load is for inference."""
    is_training = huggingface.prepared(accelerator, "optimizers")
    return checkpoint_files.essential_for_save_state(accelerator) if is_training else []


def on_error(error: Exception) -> None:
    """Handles ERROR.

    If the script died loading a torn checkpoint, explains the error and may set the checkpoint aside. The next start
    then finds a complete checkpoint.
    """
    frames = {frame.f_code.co_name: frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    if "train" in frames and not patch_targets.TRAINER_LOADERS.isdisjoint(frames):
        folder, essential = frames["train"].f_locals.get("resume_from_checkpoint"), [checkpoint_files.TRAINER_STATE]
    elif (frame := frames.get("load_state")) and frame.f_globals["__name__"] == "accelerate.accelerator":
        folder, essential = frame.f_locals.get("input_dir"), _essential_for(frame.f_locals["self"])
    else:
        return
    if isinstance(folder, str | os.PathLike):
        _explain_failed_load(error, Path(folder), essential, may_move=bool(essential) and policy.may_act())


def _explain_failed_load(error: Exception, folder: Path, essential: list[str], may_move: bool = False) -> None:
    cause, real = causes.of_error(stacks.text_and_lines(error)[0]), Path(os.path.realpath(folder))
    if cause.what != "failed" or backend_errors.is_lost_contact(error):
        return
    damage = judging.damage_of(real) or (None if torn.is_complete(real) else torn.damage_of(real, essential))
    advice, retryable = "", False
    if damage and not damage.is_loadable and real.is_dir():
        advice, retryable = _make_way(real, may_move)
    if aside.was_just_moved(real):  # Another rank may have moved the folder at any point above.
        damage, advice, retryable = (
            damage or Damage(["it is gone"]),
            "It has been set aside. Start the job again.",
            True,
        )
    if not damage or not advice:
        return
    complete = torn.complete_before(real)
    instead = (
        f"The newest complete one is {folder.with_name(complete.name)}."
        if complete
        else "There is no complete one before it."
    )
    advice = f"Its save was cut off, or it was copied in part. {instead}\n{advice}"
    detail = str(damage) + (f"; the newest complete one is {complete.name}" if complete else "")
    what = f"could not load the torn checkpoint {folder}"
    cause = Cause(what, cause.state, advice, retryable, detail, "checkpoint_fault")
    explained.explain(error, cause, warn_if_caught=True)


def _make_way(folder: Path, may_move: bool) -> tuple[str, bool]:
    """Sets a torn checkpoint aside if it is this job's newest.

    Returns the advice to give if the folder stays, and whether a restart can succeed.
    """
    if Backup.find(folder):
        return "Its old files are kept, and go back once that save is over. Start the job again.", True
    by_hand = "Move the torn folder away, and resume again.", False
    outputs = state.current[resuming.Known].output_folders
    is_own = torn.complete_before(folder) or not outputs.isdisjoint(folder.parents[:2])
    is_newest = folder in listing.newest_of_each_series(folder.parent)
    if not (may_move and is_own and is_newest):
        return by_hand
    if not liveness.is_over(folder, journal.about(folder)):
        return "It has changed within the last minute, so its save may still be under way. Start the job again.", True
    with signals.suppress(OSError):
        recovery.set_aside(folder, "is torn")
    return by_hand
