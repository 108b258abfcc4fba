"""Once the weights hold a NaN, keeps the last checkpoint that does not."""

import contextlib
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from ..compat import huggingface
from ..runtime import policy, state
from ..store import keys
from ..store.client import StoreLost
from ..system import signals

_PREFIX = "last-finite-"  # scripts take whatever begins with "checkpoint" for one of theirs


@dataclass
class _Known:
    """What this rank has saved."""

    is_safe: bool = True  # nothing but our own rotation deletes the last finite one, and nothing saves over it
    ruined: set[Path] = field(default_factory=set)


def _are_weights_ruined() -> bool:
    """As of the save that is under way. With sharded weights, another rank may be the one that knows."""
    rank = state.current
    with contextlib.suppress(StoreLost):
        if not rank.are_weights_ruined and rank.job and (store := rank.job.store):
            return store.get(keys.RUINED_AT) == str(rank.step)
    return rank.are_weights_ruined


def note_save(path: Path, is_numbered: bool) -> None:
    if _are_weights_ruined():
        state.current[_Known].ruined.add(path.resolve())
    else:
        note_load(path, is_numbered)


def note_load(path: Path, is_numbered: bool) -> None:
    state.current.last_finite_checkpoint, state.current[_Known].is_safe = path.resolve(), is_numbered


def may_be_deleted(checkpoints: list[Path]) -> list[Path]:
    """If the last finite one is not known, as after a resume from a ruined one, only ruined ones may."""
    if not checkpoints or not _are_weights_ruined():
        return checkpoints
    last, ruined = state.current.last_finite_checkpoint, state.current[_Known].ruined
    return [each for each in checkpoints if (each.resolve() != last if last else each.resolve() in ruined)]


def on_ruined(is_from_the_start: bool) -> None:
    """A script that names its own checkpoints may delete one or save over it, so its files get a second name."""
    rank, known = state.current, state.current[_Known]
    if is_from_the_start:
        rank.last_finite_checkpoint = None
    if (last := rank.last_finite_checkpoint) is None or known.is_safe or not policy.may_act():
        return
    kept = last.with_name(_PREFIX + last.name)
    if huggingface.shared_state().get("local_process_index"):
        rank.last_finite_checkpoint = None  # the first rank of each host does it, and names it
        return
    with signals.suppress(OSError):
        # An earlier job's may be there, and is the user's to delete.
        while kept.exists() and not _is_same(last, kept):
            kept = kept.with_name(_PREFIX + kept.name)
        if not kept.exists():
            shutil.copytree(last, kept, symlinks=True, copy_function=os.link, ignore=_nested_checkpoints)
        rank.last_finite_checkpoint, known.is_safe = kept, True


def _is_same(folder: Path, other: Path) -> bool:
    """Whether another host has just linked it."""
    return any(
        each.is_file() and (other / each.name).exists() and each.samefile(other / each.name)
        for each in folder.iterdir()
    )


def _nested_checkpoints(_folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(("checkpoint", _PREFIX, "."))]
