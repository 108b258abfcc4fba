"""What we note on a finished save. It lies in extended attributes, so that the files stay upstream's."""

import json
import os
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files
from ..system import signals
from . import listing

_ATTRIBUTE = "user.safe_accelerate"
_MODEL_ATTRIBUTE = "user.safe_accelerate.model"
_RESCUED_ATTRIBUTE = "user.safe_accelerate.rescued"


def write(folder: Path, world_size: int, orders: list[str | None]) -> None:
    """Notes what a resume needs to know and upstream does not save."""
    file = folder / checkpoint_files.RNG_STATE.format(0)
    with signals.suppress(OSError, AttributeError):
        found = {"world_size": world_size, "orders": orders, "mtime": file.stat().st_mtime_ns}
        os.setxattr(file, _ATTRIBUTE, json.dumps(found).encode())


def read(folder: Path) -> dict[str, Any]:
    """Empty for a checkpoint that was written without us, was copied, or lies on a file system with no attributes."""
    with signals.suppress(OSError, AttributeError, ValueError, KeyError, TypeError):
        found = json.loads(os.getxattr(file := folder / checkpoint_files.RNG_STATE.format(0), _ATTRIBUTE))
        if found["mtime"] == file.stat().st_mtime_ns:  # a save over the file keeps the attribute
            return {"world_size": int(found["world_size"]), "orders": list(found["orders"])}
    return {}


def mark_as_model(folder: Path, is_model: bool = True) -> None:
    """Notes that the script has saved only a model there, so that the folder is not taken for a torn checkpoint."""
    with signals.suppress(OSError, AttributeError):
        os.setxattr(folder, _MODEL_ATTRIBUTE, b"") if is_model else os.removexattr(folder, _MODEL_ATTRIBUTE)


def _version_of(path: Path) -> bytes:
    """It changes when the main rank saves there again, which keeps the attributes."""
    names = [name for name in listing.names_in(path) if checkpoint_files.is_main_file(name)]
    return str(max((each.stat().st_mtime_ns for each in map(path.joinpath, names or ["."])), default=0)).encode()


def mark_as_rescued(path: Path) -> None:
    with signals.suppress(OSError, AttributeError):
        os.setxattr(path, _RESCUED_ATTRIBUTE, _version_of(path))


def is_rescued(path: Path) -> bool:
    """Whether a rescue is known to have written that checkpoint or file."""
    with signals.suppress(OSError, AttributeError):
        return os.getxattr(path, _RESCUED_ATTRIBUTE) == _version_of(path)
    return False


def _has(path: Path, attribute: str) -> bool:
    with signals.suppress(OSError, AttributeError):
        return attribute in os.listxattr(path)
    return False


def is_model(folder: Path) -> bool:
    return _has(folder, _MODEL_ATTRIBUTE)


def is_finished(folder: Path) -> bool:
    """Whether a `save_state` with the import is known to have returned there."""
    return _has(folder / checkpoint_files.RNG_STATE.format(0), _ATTRIBUTE)
