"""Recovers from a killed or failed save by restoring the old files or setting a torn checkpoint aside.

Every rank does this before its script looks at the folder. This module must not need torch, because it may run at
import.
"""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..compat import checkpoint_files
from ..log import say
from ..runtime import state
from ..system import atomic, heartbeat, signals
from . import aside, journal, judging, listing, liveness, old_staging, restore, running, torn
from .backup import Backup
from .journal import Entry
from .torn import Damage, Doubt


class FoundTorn(set[Path]):
    """The folders that this process has set aside, or has seen another rank set aside."""


class PassedOver(set[Path]):
    """The torn checkpoints that could not be moved when the script looked for its newest."""


class SavedOnEachNode(set[Path]):
    """The checkpoints that the last run of this command was saving to each node's own disk."""


def from_journal(entries: Sequence[Entry]) -> None:
    """Recovers the saves in the journal entries of this script's earlier runs.

    It is called at import. Only a run with the same command line waits for a save that may still be running on another
    host.
    """
    command = state.current[journal.Script].command
    for each in entries:
        if each.is_writer and each.on_each_node and checkpoint_files.TRAINER_STATE not in each.essential:
            state.current[torn.Markers].update(each.rng_files[:1])
    for target in sorted({Path(each.target) for each in entries}, reverse=True):
        own = [each for each in entries if each.target == str(target)]
        is_same_command = any(each.command == command for each in own)
        if is_same_command and any(each.on_each_node for each in own):
            state.current[SavedOnEachNode].add(target)
        if is_same_command or not _is_named_in_arguments(target):
            recover(target, may_wait=is_same_command)
            is_silent = listing.seconds_unchanged([target]) > heartbeat.SILENCE_SECONDS
            ended = [each for each in own if each.is_alive() is False or (is_silent and each.is_alive() is None)]
            state.current[running.NoLongerNeeded].extend(ended)
    journal.remove_expired()


def _is_named_in_arguments(target: Path) -> bool:
    """Returns whether the command line names `target` or a path in it, as when the user wants its weights."""
    return any(Path(os.path.realpath(each.rpartition("=")[2])).is_relative_to(target) for each in sys.argv[1:])


def in_output_folder(folder: Path, is_training: bool = False) -> None:
    """Recovers the checkpoints in an output folder of the script. It works with no journal, as in a new container."""
    folder = Path(os.path.realpath(folder))
    old_staging.clear(folder)
    for backup in Backup.all_under(folder):
        recover(backup.target)
    for parent in (folder, folder / "checkpoints"):
        for newest in listing.newest_of_each_series(parent):
            recover(newest, is_training=is_training)
            for each in listing.older_than(newest) if not newest.exists() else ():
                recover(each, is_training=is_training)
                if each.exists():
                    break


def recover(target: Path, may_wait: bool = False, is_training: bool = False, may_move: bool = True) -> None:
    """Restores the backup of the real path `target`, and sets `target` aside if it is torn and `may_move` is true.

    Does nothing while the save may still be running, and may block for a minute to find out. A folder that could be a
    plain model, or be meant for a later save, is moved only if `is_training`. An OSError is logged and not raised. For
    a healthy checkpoint, this only reads file headers.
    """
    entries = journal.about(target)
    try:
        # Always wait if there is a backup, because a load would otherwise silently mix files of two saves.
        if (backup := Backup.find(target)) and liveness.is_over(target, entries, backup, backup.manifest_path.exists()):
            with signals.suppress(FileNotFoundError):  # Another rank has finished the restore.
                restore.put_back(backup)
        damage = judging.damage_of(target, entries) if may_move and not Backup.find(target) else None
        allowed = (Doubt.NONE, Doubt.MAY_BE_A_MODEL, Doubt.MAY_BE_UNUSED) if is_training else (Doubt.NONE,)
        is_due = damage and damage.doubt in allowed and not any(each.is_alive() for each in entries)
        if damage and is_due and liveness.is_over(target, entries, may_wait=may_wait):
            _deal_with(target, damage, entries)
        aside.finish_move(target)
    except OSError as error:
        signals.reraise_from_handler(error)
        say(f"a save of {target} was cut off, and its files cannot be moved ({error.strerror or error}).")


def _deal_with(folder: Path, damage: Damage, entries: Sequence[Entry]) -> None:
    instead = judging.better_than(folder, damage)
    if instead or not damage.is_loadable:
        holds_more = all(each.has_other_files for each in entries) and not listing.is_named_by_step(folder.name)
        set_aside(folder, f"is torn ({damage})", only_state=holds_more or Path.cwd().is_relative_to(folder))
    elif judging.mixture_in(folder, entries) and not os.environ.get("RANK", "").strip("0"):
        say(f"{folder} holds files of two saves ({damage}), and there is no complete checkpoint before it.")


def set_aside(folder: Path, why: str, only_state: bool = False) -> None:
    """Sets `folder` aside and logs `why`. With `only_state`, moves only the files that upstream wrote.

    Does nothing if another rank has already moved them. Raises OSError if they cannot be moved.
    """
    state.current[FoundTorn].add(folder)
    if place := _move_state_files(folder) if only_state else aside.move_folder(folder):
        instead = torn.complete_before(folder)
        then = f"The newest complete checkpoint is {instead}." if instead else "There is no complete one before it."
        say(f"the checkpoint {folder} {why}, and has been moved to {place}. {then}")


def _move_state_files(folder: Path) -> Path | None:
    place, has_moved = aside.place_for(folder, listing.last_change([folder]), sys.maxsize), False
    for name in filter(checkpoint_files.is_upstreams, listing.names_in(folder)):
        aside.make_home(place)
        place.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            atomic.rename(folder / name, place / name)
            has_moved = True
    return place if has_moved else None
