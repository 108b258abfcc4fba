"""Detects a change in the samples per step across a resume. The number of ranks alone cannot show this."""

import json
import pickletools
import zipfile
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files
from ..system import signals

ADVICE = (
    "The batches to skip are counted from the saved step, so this epoch now repeats samples or misses them.\n"
    "Keep the product of the ranks, the batch size and the gradient accumulation as it was."
)
_ACCUMULATION = "gradient_accumulation_steps"
_LARGEST_PICKLE = 2**20  # bytes


def describe(folder: Path, before: int, now: int) -> str:
    return f"a step took {before:,} samples when {folder} was saved, and now takes {now:,}"


def samples_per_step(accelerator: Any, loader: Any) -> int | None:
    """Returns the samples per optimizer step of a prepared loader, or None if its batches have no fixed size."""
    with signals.suppress(AttributeError, TypeError):
        return int(loader.total_batch_size * accelerator.gradient_accumulation_steps)
    return None


def change_under_trainer(trainer: Any, folder: Path, saved_by: int | None) -> str | None:
    """Describes the change in samples per step, or returns None if there is none or Trainer will skip no batches.

    `saved_by` is the number of ranks that saved the checkpoint, if known.
    """
    args = trainer.args
    if saved_by is None or args.ignore_data_skip:
        return None
    with signals.suppress(OSError, ValueError, KeyError, TypeError, StopIteration, zipfile.BadZipFile):
        batch = json.loads((folder / checkpoint_files.TRAINER_STATE).read_bytes())["train_batch_size"]
        before = batch * _saved_accumulation(folder)
        now = (batch if args.auto_find_batch_size else args.train_batch_size) * args.gradient_accumulation_steps
        # With `split_batches`, the ranks share one batch.
        if not getattr(args.accelerator_config, "split_batches", False):
            before, now = before * saved_by, now * args.world_size
        return describe(folder, before, now) if before != now else None
    return None


def _saved_accumulation(folder: Path) -> int:
    """Returns the gradient accumulation in Trainer's saved arguments.

    It reads the pickle's opcodes, because unpickling could run arbitrary code.
    """
    with zipfile.ZipFile(folder / checkpoint_files.TRAINER_ARGUMENTS) as archive:
        name = next(each for each in archive.namelist() if each.endswith("/data.pkl"))
        with archive.open(name) as file:
            opcodes = pickletools.genops(file.read(_LARGEST_PICKLE))
    values = (value for opcode, value, _ in opcodes if not opcode.name.endswith(("PUT", "MEMOIZE")))
    next(value for value in values if value == _ACCUMULATION)
    return int(next(values) or "")
