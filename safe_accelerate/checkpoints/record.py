"""Metadata about a finished save. It is stored in extended attributes, so that upstream's files are unchanged."""

import json
import os
from pathlib import Path

from ..compat import checkpoint_files
from ..system import signals
from . import listing

_ATTRIBUTE = "user.safe_accelerate"
_MODEL_ATTRIBUTE = "user.safe_accelerate.model"
_RESCUED_ATTRIBUTE = "user.safe_accelerate.rescued"


def write(folder: Path, world_size: int) -> None:
    """Marks a `save_state` as finished, and records the number of ranks, which a node's own disk does not show."""
    file = folder / checkpoint_files.RNG_STATE.format(0)
    with signals.suppress(OSError, AttributeError):
        os.setxattr(file, _ATTRIBUTE, json.dumps({"world_size": world_size, "mtime": file.stat().st_mtime_ns}).encode())


def world_size_of(folder: Path) -> int | None:
    """Returns what `write` recorded.

    It is None if the checkpoint was written without this library, was copied, or is on a file system without extended
    attributes.
    """
    with signals.suppress(OSError, AttributeError, ValueError, KeyError, TypeError):
        found = json.loads(os.getxattr(file := folder / checkpoint_files.RNG_STATE.format(0), _ATTRIBUTE))
        if found["mtime"] == file.stat().st_mtime_ns:  # The attribute survives an overwrite, so it may be stale.
            return int(found["world_size"])
    return None


def mark_as_model(folder: Path, is_model: bool = True) -> None:
    """Marks the folder as holding only a model, so that it is not taken for a torn checkpoint, or clears the mark."""
    with signals.suppress(OSError, AttributeError):
        os.setxattr(folder, _MODEL_ATTRIBUTE, b"") if is_model else os.removexattr(folder, _MODEL_ATTRIBUTE)


def version_of(path: Path) -> bytes:
    """Returns a stamp that changes when the main rank saves to `path` again, since attributes survive such a save.

    It is empty if there is no such path.
    """
    with signals.suppress(OSError):
        names = [name for name in listing.names_in(path) if checkpoint_files.is_main_file(name)]
        return str(max(each.stat().st_mtime_ns for each in map(path.joinpath, names or ["."]))).encode()
    return b""


def mark_as_rescued(path: Path, version_before: bytes) -> None:
    """Marks `path` as a rescue's, unless it still holds what it did at `version_before`.

    That is so if the save has failed before it wrote, or if this rank has finished before the main rank has begun.
    """
    if (version := version_of(path)) != version_before:
        with signals.suppress(OSError, AttributeError):
            os.setxattr(path, _RESCUED_ATTRIBUTE, version)


def is_rescued(path: Path) -> bool:
    """Returns whether a rescue is known to have written the checkpoint or file at `path`."""
    with signals.suppress(OSError, AttributeError):
        return os.getxattr(path, _RESCUED_ATTRIBUTE) == version_of(path)
    return False


def _has(path: Path, attribute: str) -> bool:
    with signals.suppress(OSError, AttributeError):
        return attribute in os.listxattr(path)
    return False


def is_model(folder: Path) -> bool:
    return _has(folder, _MODEL_ATTRIBUTE)


def is_finished(folder: Path) -> bool:
    """Returns whether a guarded `save_state` to this folder is known to have returned."""
    return _has(folder / checkpoint_files.RNG_STATE.format(0), _ATTRIBUTE)
