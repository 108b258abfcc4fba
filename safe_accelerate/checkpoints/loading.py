"""Before a load, finishes a killed commit. After it, warns of lost state. If it fails, names a torn checkpoint."""

import os
import traceback
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files, huggingface, patch_targets
from ..patching.call import Call
from ..report import causes
from ..report.causes import Cause
from ..runtime import backend_errors, explained, policy, stacks
from . import debris, finite, order, record, torn

_OTHER_SIZE = (
    "Each step now takes another number of samples, so the skipped batches and the schedule's position mean other data."
    "\nResume on the same number of ranks, or convert the step count and keep the global batch size."
)
_NO_RNG = (
    "Dropout and noise will not go on as they would have, and may repeat those of the first steps.\n"
    "Call save_state on every rank, not only on the main one: each writes its own file."
)
_NO_OPTIMIZER = (
    "Trainer goes on with a new optimizer and a new schedule, from the start of its warm-up.\n"
    "Resume from a checkpoint that has both files. save_only_model=True leaves them out."
)


def _recover(folder: Path) -> None:
    if policy.may_act():
        real = folder.resolve()
        for home in (real, real.parent, *real.parents[1:2]):
            debris.clear(home)


def on_load(call: Call) -> None:
    accelerator, given = call.args[0], call.argument("input_dir")
    config = accelerator.project_configuration
    home = Path(accelerator.project_dir, "checkpoints") if config.automatic_checkpoint_naming else None
    names = os.listdir(home) if home and home.is_dir() else []
    numbered = {number: name for name in names if (number := checkpoint_files.number_in(name)) is not None}
    newest = home / numbered[max(numbered)] if home and numbered else None
    folder = Path(given).expanduser() if isinstance(given, str | os.PathLike) else newest
    if folder is None or not folder.is_dir():
        return
    _recover(folder)
    try:
        call()
    except Exception as error:
        _explain_failed_load(error, folder, _needed_by(accelerator))
        raise
    if newest and folder.resolve().parent == newest.resolve().parent and policy.may_act():
        config.iteration = max(config.iteration, max(numbered) + 1)
    finite.note_load(folder, is_numbered=newest is not None)
    saved = record.read(folder)
    order.note_load(accelerator, folder, saved.get("orders"))
    if huggingface.prepared(accelerator, "optimizers"):  # else it is loaded for inference
        own = checkpoint_files.RNG_STATE.format(accelerator.process_index)
        _check_ranks(folder, own, accelerator.num_processes, saved.get("world_size"))


def load_trainer_weights(call: Call) -> Any:
    _recover(Path(call.argument("resume_from_checkpoint")))
    return call()


def on_trainer_resume(trainer: Any, folder: Path) -> None:
    _recover(folder)
    finite.note_load(folder, is_numbered=True)
    files, size = checkpoint_files, trainer.args.world_size
    missing = [each.replace("*", "") for each in files.TRAINER_OPTIMIZER if not any(folder.glob(each))]
    if missing and not trainer.is_deepspeed_enabled:
        return _warn(f"{folder} has no {' and no '.join(missing)} file", _NO_OPTIMIZER, suspects=[])
    own = files.TRAINER_RNG_STATE.format(f"_{trainer.args.process_index}" if size > 1 else "")
    is_from_one = not (folder / own).exists() and (folder / files.TRAINER_RNG_STATE.format("")).exists()
    return _check_ranks(folder, own, size, 1 if is_from_one else None)


def _check_ranks(folder: Path, own: str, size: int, saved_by: int | None) -> None:
    """With no record, the RNG files tell the world size. A node's own disk holds only those of its ranks."""
    ranks = [
        checkpoint_files.number_in(name) or 0 for name in os.listdir(folder) if checkpoint_files.is_rng_state(name)
    ]
    is_missing = not (folder / own).exists()
    is_larger = max(ranks, default=0) >= size
    is_smaller = is_missing and len(ranks) > 1 and sorted(ranks) == list(range(len(ranks)))
    if (saved_by or size) != size or (saved_by is None and (is_larger or is_smaller)):
        count = saved_by or max(ranks) + 1
        was = f"{count} rank{'s' * (count > 1)}"
        _warn(f"{folder} was saved by a job of {was}, and this one has {size}", _OTHER_SIZE, suspects=[])
    elif is_missing or torn.is_cut_short(folder / own):
        advice = _NO_RNG if is_missing else _NO_RNG.partition("\n")[0]
        _warn(f"{folder / own} is {'missing' if is_missing else 'cut short'}, so the RNG state is lost", advice)


def _warn(summary: str, advice: str, suspects: list[int] | None = None) -> None:
    explained.warn("checkpoint_fault", summary, advice, stacks.own_row("resumes", stacks.here()), suspects)


def _needed_by(accelerator: Any) -> list[str]:
    has_optimizer = huggingface.prepared(accelerator, "optimizers") and accelerator.distributed_type != "DEEPSPEED"
    has_scheduler = has_optimizer and huggingface.prepared(accelerator, "schedulers")
    return [*checkpoint_files.TRAINER_OPTIMIZER[: bool(has_optimizer) + bool(has_scheduler)]]


def on_error(error: Exception) -> None:
    """Trainer loads in several steps, with no one call round them."""
    frames = {frame.f_code.co_name: frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    if "train" in frames and not patch_targets.TRAINER_LOADERS.isdisjoint(frames):
        folder = frames["train"].f_locals.get("resume_from_checkpoint")
        if isinstance(folder, str | os.PathLike) and os.path.isdir(folder):
            _explain_failed_load(error, Path(folder), [checkpoint_files.TRAINER_STATE])


def _explain_failed_load(error: Exception, folder: Path, needed: list[str]) -> None:
    cause = causes.of_error(stacks.text_and_lines(error)[0])
    if cause.what == "failed" and not backend_errors.is_lost_contact(error) and (flaws := torn.flaws(folder, needed)):
        whole = torn.newest_whole(folder, needed)
        instead = f"The newest whole one is {whole}." if whole else "There is no whole one beside it."
        advice = (
            f"Its save was cut off, or it was copied in part. {instead}\nMove the torn folder away, and resume again."
        )
        detail = ", ".join(flaws[:3]) + (f"; the newest whole one is {whole.name}" if whole else "")
        what = f"could not load the torn checkpoint {folder}"
        explained.explain(
            error, Cause(what, cause.state, advice, False, detail, "checkpoint_fault"), warn_if_caught=True
        )
