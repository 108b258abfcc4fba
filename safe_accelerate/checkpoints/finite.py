"""Preserves the last finite checkpoint once the weights have become non-finite."""

import contextlib
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import ref

from ..compat import checkpoint_files, huggingface
from ..runtime import mode, state
from ..runtime.between_features import WeightsStatus
from ..store import keys
from ..store.client import StoreLost
from ..system import disk, signals
from . import aside, listing


@dataclass
class _Known:
    """What this rank knows about the checkpoints that it has saved or loaded."""

    is_safe: bool = True  # The last finite checkpoint is never saved over, and only upstream's rotation deletes it.
    # The ids of the parameters in the last finite checkpoint, by their model or optimizer, whose end frees those ids.
    parameters: list[tuple["ref[Any]", set[int]]] = field(default_factory=list)
    nonfinite: set[Path] = field(default_factory=set)
    copy: Path | None = None  # a copy of the last finite checkpoint, if the script may delete or overwrite it
    linked: set[tuple[int, int]] = field(default_factory=set)  # the device and inode of each file that the copy shares


def are_weights_nonfinite() -> bool:
    """Returns whether the weights are non-finite as of the current save.

    This may read the store, because with sharded weights only another rank may have noticed.
    """
    rank = state.current
    with contextlib.suppress(StoreLost):
        if not rank[WeightsStatus].are_nonfinite and rank.job and (store := rank.job.store):
            return store.get(keys.NONFINITE_SAVE_AT) == str(rank.own_step)
    return rank[WeightsStatus].are_nonfinite


def note_save(accelerator: Any, path: Path, is_numbered: bool) -> None:
    """Records a finished save, either as non-finite or as the last finite checkpoint."""
    known = state.current[_Known]
    if are_weights_nonfinite():
        known.nonfinite.add(path.resolve())
        return
    note_load(accelerator, path, is_numbered)
    if known.copy:  # The script has recovered, and there is a newer finite checkpoint.
        shutil.rmtree(known.copy, ignore_errors=True)
        with signals.suppress(OSError):
            known.copy.parent.rmdir()
        known.copy, known.linked = None, set()


def note_load(accelerator: Any, path: Path, is_numbered: bool) -> None:
    """Records `path` as the last finite checkpoint. `is_numbered` means that upstream names and rotates it."""
    known = state.current[_Known]
    state.current[WeightsStatus].last_finite_checkpoint, known.is_safe = path.resolve(), is_numbered
    models = [huggingface.unwrapped(each)[-1] for each in huggingface.prepared(accelerator, "models")]
    known.parameters = [(ref(each), set(map(id, each.parameters()))) for each in models]
    for each in huggingface.prepared(accelerator, "optimizers"):
        known.parameters.append((ref(each), {id(it) for group in each.param_groups for it in group["params"]}))


def may_be_deleted(checkpoint: Path) -> bool:
    """Returns whether rotation may delete `checkpoint` without losing the last finite weights.

    If the weights are non-finite and no finite checkpoint is known, only checkpoints known to be non-finite may be
    deleted.
    """
    last = state.current[WeightsStatus].last_finite_checkpoint
    return not are_weights_nonfinite() or (
        checkpoint != last if last else checkpoint in state.current[_Known].nonfinite
    )


def holds(file: os.stat_result) -> bool:
    """Returns whether the preserved copy is hard-linked to `file`, which must then not be written in place."""
    return (file.st_dev, file.st_ino) in state.current[_Known].linked


def on_nonfinite_weights(parameter: int | None) -> None:
    """Handles NONFINITE_WEIGHTS by setting aside a copy of the last finite checkpoint, if that is at risk.

    A script that names its own checkpoints may delete or overwrite them. This blocks the training thread while the
    files are linked or copied, and gives up on an OSError.
    """
    rank, known = state.current, state.current[_Known]
    # In a sweep, the last checkpoint may belong to an earlier model.
    if parameter is None or not any(parameter in ids and owner() is not None for owner, ids in known.parameters):
        rank[WeightsStatus].last_finite_checkpoint = None
    if (last := rank[WeightsStatus].last_finite_checkpoint) is None or known.is_safe or not mode.may_act():
        return
    if huggingface.shared_state().get("local_process_index"):
        rank[WeightsStatus].last_finite_checkpoint = None  # Each host's first rank makes and reports the copy.
        return
    with signals.suppress(OSError):
        names = _files_of(last)
        size = sum((last / name).stat().st_size for name in names)
        place = aside.place_for(last, listing.last_change([last]), size)
        can_link = disk.can_rename(last, place.parent.parent) and disk.shows_hard_links(last)
        if not names or not (can_link or disk.has_room(place, 2 * size)):
            return
        aside.make_home(place)
        for name in names:
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            with signals.suppress(FileExistsError, shutil.SameFileError):  # Another host may share the disk.
                is_small = (last / name).stat().st_size <= listing.SMALL_FILE
                (aside.link_or_copy if can_link and not is_small else shutil.copy2)(last / name, place / name)
        rank[WeightsStatus].last_finite_checkpoint, known.is_safe, known.copy = place, True, place
        known.linked |= {
            (about.st_dev, about.st_ino) for each in place.rglob("*") if (about := each.lstat()).st_nlink > 1
        }


def _files_of(checkpoint: Path) -> list[str]:
    """Returns the names of the files to preserve.

    The folder may also hold a dataset or logs, so large files count only if they may hold state, and in a crowded
    subfolder only the main files and the shards count.
    """
    found = listing.of(checkpoint)
    in_crowded = (prefix + name for prefix in found.crowded for name in listing.names_in(checkpoint / prefix))
    is_large = {name for name, each in found.files.items() if each.size > listing.SMALL_FILE}
    names = [name for name in found.files if name not in is_large or listing.may_hold_state(name)]
    return sorted({*names, *filter(checkpoint_files.is_per_rank, in_crowded)})
