"""What a resume needs to know and upstream does not save. It is an extended attribute of one of its files."""

import json
import os
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files, huggingface
from ..compat.data_loader import shuffling_sampler
from ..runtime import state
from ..system import signals
from .order import Orders

_ATTRIBUTE = "user.safe_accelerate"


def write(folder: Path, accelerator: Any) -> None:
    if accelerator.is_main_process:
        samplers = map(shuffling_sampler, huggingface.prepared(accelerator, "dataloaders"))
        orders = [None if each is None else state.current[Orders].get(each) for each in samplers]
        file = folder / checkpoint_files.RNG_STATE.format(0)
        with signals.suppress(OSError, AttributeError):
            # A rank that saves alone in a rescue counts one process.
            size = member.world_size if (member := state.current.membership) else accelerator.num_processes
            found = {"world_size": size, "orders": orders, "mtime": file.stat().st_mtime_ns}
            os.setxattr(file, _ATTRIBUTE, json.dumps(found).encode())


def read(folder: Path) -> dict[str, Any]:
    """Empty for a checkpoint that was written without us, was copied, or lies on a file system with no attributes."""
    with signals.suppress(OSError, AttributeError, ValueError, KeyError, TypeError):
        found = json.loads(os.getxattr(file := folder / checkpoint_files.RNG_STATE.format(0), _ATTRIBUTE))
        if found["mtime"] == file.stat().st_mtime_ns:  # a save in place keeps the attribute
            return {"world_size": int(found["world_size"]), "orders": list(found["orders"])}
    return {}
