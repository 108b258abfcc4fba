"""Tells a torn checkpoint from a complete one, by its files' names and headers. Nothing is unpickled."""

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

    NONE = "It has a file that only a save which was cut off leaves."
    MAY_BE_A_MODEL = "It has weights, and a script may have saved no more than that."
    MAY_BE_UNUSED = "It has next to nothing, and a script may have made it for a save to come."
    MAY_BE_IN_USE = "It has other files, such as logs, which a running job may be writing."


class Damage(NamedTuple):
    """What is wrong with a checkpoint."""

    flaws: list[str]  # in words
    is_loadable: bool = False  # upstream would resume from it, without some RNG state or a file of the script's own
    doubt: Doubt = Doubt.NONE

    def __str__(self) -> str:
        return ", ".join(self.flaws[:3])


def is_cut_short(path: Path) -> bool:
    """False for a format that we do not know. An empty file or bad JSON counts only under a name of upstream's."""
    is_known = checkpoint_files.is_upstreams(path.name) or path.suffix == ".safetensors"
    if checkpoint_files.is_temporary(path.name) or not checkpoint_files.may_hold_state(path.name):
        return False
    try:
        with path.open("rb") as file:
            if not any(start := file.read(8)):  # A lost node may leave zeros.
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
    """The names of the files that show a checkpoint's main part to be written.

    With `save_on_each_node`, the RNG file of a node's first rank is one too.
    """

    def __init__(self) -> None:
        super().__init__(checkpoint_files.MARKERS)


def has_marker(folder: Path) -> bool:
    return any(os.path.exists(folder / each) and not is_cut_short(folder / each) for each in state.current[Markers])


def damage_of(folder: Path, essential: Sequence[str] = (), rng_files: Sequence[str] = ()) -> Damage | None:
    """None if no file is cut short, and none of those that are named is missing."""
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
    """The newest complete checkpoint of the same series that has a lower number."""
    return next(filter(is_complete, listing.older_than(folder)), None)


def has_script_relied_on(folder: Path, since_ns: int) -> bool:
    """Whether the script may have noted that save as its latest, so that an older checkpoint would not fit its notes.

    The evidence is a link or a small file that is newer than the save's start, beside the folder, or newer than the
    save's end, inside it.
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
