"""What a resume needs to know and upstream does not save. It is an extended attribute of one of its files."""

import json
import os
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files, huggingface
from ..runtime import state
from ..system import signals
from .order import Orders, shuffling_sampler

_ATTRIBUTE = "user.safe_accelerate"


def write(folder: Path, accelerator: Any) -> None:
    if accelerator.is_main_process:
        samplers = map(shuffling_sampler, huggingface.prepared(accelerator, "dataloaders"))
        orders = [None if each is None else state.current[Orders].get(each) for each in samplers]
        text = json.dumps({"world_size": accelerator.num_processes, "orders": orders})
        with signals.suppress(OSError, AttributeError):
            os.setxattr(folder / checkpoint_files.RNG_STATE.format(0), _ATTRIBUTE, text.encode())


def read(folder: Path) -> dict[str, Any]:
    """Empty for a checkpoint that was written without us, was copied, or lies on a file system with no attributes."""
    with signals.suppress(OSError, AttributeError, ValueError, KeyError, TypeError):
        found = json.loads(os.getxattr(folder / checkpoint_files.RNG_STATE.format(0), _ATTRIBUTE))
        return {"world_size": int(found["world_size"]), "orders": list(found["orders"])}
    return {}
