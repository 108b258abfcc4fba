"""Notes what may explain a later mismatch: errors that this rank has caught, and where it has resumed."""

import json
import os
from pathlib import Path
from typing import Any

from ..compat import patch_targets
from ..patching.call import Call
from ..runtime import accelerate_guards, state
from ..system import signals


class Resumed(dict[str, str]):
    """In words, by the call that tells of it."""


def should_reduce_batch_size(call: Call) -> Any:
    """`auto_find_batch_size` asks this of each error, and swallows those for which it is true."""
    if result := call():
        accelerate_guards.note_error(call.argument("exception"))
    return result


def load_state(call: Call) -> Any:
    result = call()
    if folder := call.argument("input_dir"):
        state.current[Resumed]["state"] = f"loaded {os.path.basename(os.path.normpath(folder))}"
    return result


def skip_first_batches(call: Call) -> Any:
    if batches := call.argument("num_batches"):
        state.current[Resumed]["batches"] = f"skipped {batches:,} batches"
    return call()


def load_trainer_state(call: Call) -> Any:
    if folder := call.argument(patch_targets.TRAINER_CHECKPOINT):
        with signals.suppress(OSError, ValueError, KeyError):  # Trainer then starts from step 0 too, or fails
            step = int(json.loads(Path(folder, "trainer_state.json").read_bytes())["global_step"])
            state.current[Resumed]["state"] = f"resumed at step {step:,}"
            accelerate_guards.note_resume(step)
    return call()
