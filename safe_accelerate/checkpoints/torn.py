"""Tells a torn (partly written) checkpoint from a complete one by file names and headers. Nothing is unpickled."""

import enum
import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..compat import checkpoint_files
from ..runtime import state
from ..system import signals
from . import listing

_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_LARGEST_POINTER = 4096


class Doubt(enum.Enum):
    """What else a folder that lacks files could be, where no journal says that a save was writing to it."""

    NONE = "Its files show that a save was interrupted."
    MAY_BE_A_MODEL = "It has weights, and a script may have saved no more than that."
    MAY_BE_UNUSED = "It has next to nothing, and a script may have made it for a save to come."
    MAY_BE_IN_USE = "It has other files, such as logs, which a running job may be writing."


class Damage(NamedTuple):
    """What is wrong with a checkpoint."""

    flaws: list[str]  # in words
    # True if upstream would still resume from it, lacking only RNG state or a file of the script's own.
    is_loadable: bool = False
    doubt: Doubt = Doubt.NONE

    def __str__(self) -> str:
        return ", ".join(self.flaws[:3])


def is_cut_short(path: Path) -> bool:
    """Returns whether the file is truncated, or False if its format is unknown.

    An empty file counts only if it has one of upstream's names or is a safetensors file, and invalid JSON only if it
    has one of upstream's names.
    """
    is_known = checkpoint_files.is_upstreams(path.name) or path.suffix == ".safetensors"
    if checkpoint_files.is_temporary(path.name) or not checkpoint_files.may_hold_state(path.name):
        return False
    try:
        with path.open("rb") as file:
            if not any(start := file.read(8)):  # A node that crashed may leave a file of zeros.
                return is_known
            if path.suffix == ".json":
                json.loads(start + file.read())
            elif path.suffix == ".safetensors":
                header = json.loads(file.read(min(int.from_bytes(start, "little"), _MOST_HEADER_BYTES)))
                ends = (each["data_offsets"][1] for name, each in header.items() if name != "__metadata__")
                return bool(file.tell() + max(ends, default=0) > path.stat().st_size)
            return start.startswith(b"PK\3\4") and not zipfile.is_zipfile(file)
    except ValueError:
        return True
    except (OSError, AttributeError, LookupError, TypeError) as error:
        signals.reraise_from_handler(error)
        return False


class Markers(set[str]):
    """The names of the marker files, whose presence shows that the main rank's part of a checkpoint is written.

    With `save_on_each_node`, the RNG file of a node's first rank is a marker too.
    """

    def __init__(self) -> None:
        super().__init__(checkpoint_files.MARKERS)


def has_marker(folder: Path) -> bool:
    return any(os.path.exists(folder / each) and not is_cut_short(folder / each) for each in state.current[Markers])


def damage_of(folder: Path, essential: Sequence[str] = (), rng_files: Sequence[str] = ()) -> Damage | None:
    """Returns the damage from truncated files and from missing `essential` or `rng_files`, or None if there is none."""
    present = set(listing.names_in(folder))
    cut = [name for name in listing.of(folder).files if is_cut_short(folder / name)]
    missing = [name for name in dict.fromkeys([*essential, *rng_files]) if name not in present]
    if not cut and not missing:
        return None
    flaws = [f"{name} is cut short" for name in cut] + [f"{name} is missing" for name in missing]
    is_fatal = any(name in essential or checkpoint_files.is_state(name) for name in cut + missing)
    return Damage(flaws, is_loadable=not is_fatal and (bool(essential) or has_marker(folder)))


def is_complete(folder: Path) -> bool:
    return has_marker(folder) and not damage_of(folder)


def complete_before(folder: Path) -> Path | None:
    """Returns the newest complete checkpoint of the same series that has a lower number, or None."""
    return next(filter(is_complete, listing.older_than(folder)), None)


def has_script_relied_on(folder: Path, since_ns: int) -> bool:
    """Returns whether the script may have recorded this save as its latest, so that an older checkpoint would not fit.

    The evidence is a symlink or a small file that was written beside the folder after `since_ns`, the save's start, or
    inside the folder after the save's end.
    """
    files = listing.of(folder, with_subfolders=False).files
    ended_ns = max((each.mtime_ns for name, each in files.items() if checkpoint_files.is_upstreams(name)), default=0)
    for parent, moment in ((folder.parent, since_ns), (folder, ended_ns)):
        with signals.suppress(OSError), os.scandir(parent) as entries:
            for each in entries:
                if not each.is_dir(follow_symlinks=False) and not checkpoint_files.is_upstreams(each.name):
                    about = each.stat(follow_symlinks=False)
                    if about.st_size <= _LARGEST_POINTER and about.st_mtime_ns >= moment:
                        return True
    return False
