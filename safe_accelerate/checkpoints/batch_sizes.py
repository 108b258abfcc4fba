"""Detects a change in Trainer's samples per step across a resume. The number of ranks alone cannot show this."""

import json
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files
from ..system import pickles, signals

_ACCUMULATION = "gradient_accumulation_steps"


def change_under_trainer(trainer: Any, folder: Path, saved_by: int | None) -> tuple[str, str] | None:
    """Returns a summary and advice, or None if the samples per step are the same or Trainer will skip no batches.

    `saved_by` is the number of ranks that saved the checkpoint, if known.
    """
    args = trainer.args
    if saved_by is None or args.ignore_data_skip:
        return None
    with signals.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads((folder / checkpoint_files.TRAINER_STATE).read_bytes())
        batch_before = saved["train_batch_size"]
        batch_now = batch_before if args.auto_find_batch_size else args.train_batch_size
        # With `split_batches`, the ranks share one batch.
        if not getattr(args.accelerator_config, "split_batches", False):
            batch_before, batch_now = batch_before * saved_by, batch_now * args.world_size
        before = batch_before * int(pickles.value_after(folder / checkpoint_files.TRAINER_ARGUMENTS, _ACCUMULATION))
        if (now := batch_now * args.gradient_accumulation_steps) == before:
            return None
        harm = f"{'passes over' if now > before else 'repeats'} {abs(now - before) * saved['global_step']:,} samples"
        summary = f"a step took {before:,} samples when {folder} was saved, and now takes {now:,}, so the job {harm}"
        return summary, f"Trainer counts the batches to skip from the saved step.\n{_remedy(before, batch_now)}"
    return None


def _remedy(samples_per_step: int, samples_per_batch: int) -> str:
    if samples_per_step % samples_per_batch:
        return f"Keep the product of the ranks, the batch size and the gradient accumulation at {samples_per_step:,}."
    return f"Set {_ACCUMULATION}={samples_per_step // samples_per_batch}, which keeps the samples of each step."
