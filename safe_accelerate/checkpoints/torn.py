"""Tells a torn checkpoint from a complete one, by its files' names and headers. Nothing is unpickled."""

import json
import os
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ..compat import checkpoint_files
from ..runtime import state
from ..system import signals
from . import listing, record

_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_LARGEST_POINTER = 4096


class Damage(NamedTuple):
    """What is wrong with a checkpoint."""

    flaws: list[str]  # in words
    is_loadable: bool = False  # upstream would resume from it, without some RNG state or a file of the script's own
    may_be_a_model: bool = False  # a script that saved only its weights there would have left the same files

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


def damage_without_journal(folder: Path) -> Damage | None:
    """Judges a numbered folder of which nothing is known, by what the one before it holds.

    A folder with no marker counts as torn only where the script's saves are seen to have one.
    """
    if not folder.is_dir() or folder.is_symlink():
        return None
    before = next((each for each in listing.older_than(folder) if each.is_dir() and not _is_empty(each)), None)
    if not before or not has_marker(before) or record.is_finished(folder):
        return damage_of(folder)
    files, earlier = listing.of(folder).files, listing.of(before).files
    damage = damage_of(folder, *_expected_like(earlier, files))
    has_weights, had_weights = (any(map(checkpoint_files.may_hold_weights, each)) for each in (files, earlier))
    if had_weights and not has_weights:
        return Damage([*(damage.flaws if damage else ()), "it has no weights"])
    has_training_state = any(map(_is_training_state, files)) and not has_marker(folder)
    is_certain = not has_weights or has_training_state or any(is_cut_short(folder / name) for name in files)
    return damage and damage._replace(may_be_a_model=not is_certain)


def _expected_like(earlier: Collection[str], files: Collection[str]) -> tuple[list[str], list[str]]:
    """The essential files and the RNG files of a checkpoint, given those of the one before it."""
    names = [
        name for name in earlier if checkpoint_files.is_state(name) and not checkpoint_files.may_hold_weights(name)
    ]
    if checkpoint_files.TRAINER_STATE not in names:
        return names, sorted(state.current[Markers].intersection(earlier))
    is_only_model = not any(map(checkpoint_files.is_rng_state, files))  # as with `save_only_model`
    return [checkpoint_files.TRAINER_STATE] if is_only_model else names, []


def _is_empty(folder: Path) -> bool:
    return not listing.names_in(folder)


def _is_training_state(name: str) -> bool:
    return checkpoint_files.is_upstreams(name) and not checkpoint_files.may_hold_weights(name)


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
