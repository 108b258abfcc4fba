"""After a save that was killed or has failed: puts old files back, and sets a torn checkpoint aside.

All ranks do this, each before its script looks at the folder. It needs no torch, since the import may call it.
"""

import contextlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ..compat import checkpoint_files
from ..log import say
from ..runtime import state
from ..system import atomic, signals
from ..system.clock import wait_until
from . import aside, heartbeat, journal, listing, old_staging, record, restore, running, torn
from .backup import Backup
from .journal import Entry
from .torn import Damage


class FoundTorn(set[Path]):
    """The folders that this process has set aside, or has seen another rank set aside."""


class SavedOnEachNode(set[Path]):
    """The checkpoints that the last run of this command was saving to each node's own disk."""


def from_journal(entries: Sequence[Entry]) -> None:
    """Deals with the saves of this script's earlier runs. Only the same command waits for one on another host."""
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
            is_over = {False: True, None: is_silent, True: False}
            state.current[running.NoLongerNeeded].extend(each for each in own if is_over[each.is_alive()])
    journal.remove_expired()


def _is_named_in_arguments(target: Path) -> bool:
    """The user may have come back for the weights in it."""
    return any(Path(os.path.realpath(each.rpartition("=")[2])).is_relative_to(target) for each in sys.argv[1:])


def in_output_folder(folder: Path, is_training: bool = False) -> None:
    """Deals with the checkpoints in a folder that the script has named. It needs no journal, as in a new container."""
    folder = Path(os.path.realpath(folder))
    old_staging.clear(folder)
    for backup in Backup.all_under(folder):
        recover(backup.target)
    for parent in (folder, folder / "checkpoints"):
        for newest in listing.newest_of_each_series(parent):
            for each in (newest, *listing.older_than(newest)):
                recover(each, is_training=is_training)
                if os.path.lexists(each):
                    break


def recover(target: Path, may_wait: bool = False, is_training: bool = False, may_move: bool = True) -> None:
    """Deals with one real path, unless its save may still be under way. A healthy one costs a look at its headers.

    Only `is_training` lets it move a folder that a script could have meant as a model, since no resume can use that.
    """
    entries = journal.about(target)
    try:
        if (backup := Backup.find(target)) and is_over(target, entries, may_wait):
            with signals.suppress(FileNotFoundError):  # Another rank has finished it.
                restore.put_back(backup)
        damage = damage_of(target, entries) if may_move and not Backup.find(target) else None
        is_due = damage and (is_training or not damage.may_be_a_model)
        if damage and is_due and not any(each.is_alive() for each in entries) and is_over(target, entries, may_wait):
            _deal_with(target, damage, entries)
        aside.wait_for_move(target)
    except OSError as error:
        signals.reraise_from_handler(error)
        say(f"a save of {target} was cut off, and its files cannot be moved ({error.strerror or error}).")


def is_over(target: Path, entries: Sequence[Entry], may_wait: bool = False) -> bool:
    """Whether nobody can be writing to it any more: its processes have ended, or nothing has changed for a minute."""
    found = {(each.status, each.is_alive()) for each in entries}
    alive = {is_alive for _, is_alive in found}
    is_broken = bool(found & {(journal.SAVING, False), (journal.FAILED, False), (journal.FAILED, True)})
    if (journal.SAVING, True) in found or (True in alive and not is_broken):
        return False
    if alive == {False} or (is_broken and (journal.SAVING, None) not in found):
        return True
    paths = [target, *([backup.root] if not target.is_dir() and (backup := Backup.find(target)) else [])]
    changed_at = listing.last_change(paths)
    left = min(changed_at + heartbeat.SILENCE_SECONDS - time.time(), heartbeat.SILENCE_SECONDS)
    if left > 0 and may_wait:
        if not os.environ.get("LOCAL_RANK", "").strip("0"):
            say(f"another host was saving {target}. This job waits up to {left:.0f} s to see whether that has ended.")
        return not wait_until(lambda: time.sleep(0.5) or listing.last_change(paths) != changed_at, left)  # type: ignore[func-returns-value]
    return left <= 0


def damage_of(folder: Path, entries: Sequence[Entry] | None = None) -> Damage | None:
    """What is wrong with the checkpoint at that real path, judged by the journal, or else by the one before it."""
    entries = [each for each in (journal.about(folder) if entries is None else entries) if each.is_for_a_checkpoint]
    if not folder.is_dir() or record.is_model(folder):
        return None
    if not entries:
        return torn.damage_without_journal(folder) if listing.is_named_by_step(folder.name) else None
    # Once a save has returned, the script is free to delete files from it.
    unfinished = [each for each in entries if each.status != journal.SAVED]
    counted = [
        each for each in entries if each in unfinished or any((folder / it).exists() for it in each.rng_files[:1])
    ]
    essential = [name for each in unfinished for name in each.essential]
    damage = torn.damage_of(folder, essential, [name for each in counted for name in each.rng_files])
    if not any(each.is_writer for each in entries) and not torn.has_marker(folder):
        return _damage_without_main_rank(folder)
    return damage or next(filter(None, (_mixture_in(folder, each) for each in unfinished)), None)


def _damage_without_main_rank(folder: Path) -> Damage | None:
    """On a disk that is local to another node, no checkpoint has the main rank's files."""
    older = listing.older_than(folder)
    has_only_rng = all(map(checkpoint_files.is_rng_state, listing.names_in(folder)))
    is_unusual = torn.has_marker(older[0]) and listing.is_named_by_step(folder.name) if older else False
    return Damage(["the main rank's files are missing"]) if is_unusual or (has_only_rng and not older) else None


def _mixture_in(folder: Path, entry: Entry) -> Damage | None:
    """Finds a save over a checkpoint that was cut off between two files, where no backup could be kept."""
    files = {name: each for name, each in listing.of(folder).files.items() if checkpoint_files.is_main_file(name)}
    old = [name for name, each in files.items() if each.mtime_ns <= entry.old_mtime_ns]
    stale = [name for name in old if name in entry.essential]
    return (
        Damage([f"{stale[0]} is from the save before"], is_loadable=True) if stale and len(old) < len(files) else None
    )


def better_than(folder: Path, damage: Damage) -> Path | None:
    """The complete checkpoint to use instead. None if this one can be loaded and the script has relied on it."""
    began_ns = min((each.mtime_ns for each in listing.of(folder).files.values()), default=0)
    return None if damage.is_loadable and torn.has_script_relied_on(folder, began_ns) else torn.complete_before(folder)


def _deal_with(folder: Path, damage: Damage, entries: Sequence[Entry]) -> None:
    instead = better_than(folder, damage)
    if instead or not damage.is_loadable:
        holds_more = all(each.has_other_files for each in entries) and not listing.is_named_by_step(folder.name)
        set_aside(folder, f"is torn ({damage})", only_state=holds_more or Path.cwd().is_relative_to(folder))
    elif any(_mixture_in(folder, each) for each in entries) and not os.environ.get("RANK", "").strip("0"):
        say(f"{folder} holds files of two saves ({damage}), and there is no complete checkpoint before it.")


def set_aside(folder: Path, why: str, only_state: bool = False) -> Path | None:
    """Moves it, or with `only_state` the files in it that upstream has written, and says so. Returns where they lie.

    Returns None if another rank has done it. Raises OSError if it cannot be done.
    """
    state.current[FoundTorn].add(folder)
    if place := _move_state_files(folder) if only_state else aside.move_folder(folder):
        instead = torn.complete_before(folder)
        then = f"The newest complete checkpoint is {instead}." if instead else "There is no complete one before it."
        say(f"the checkpoint {folder} {why}, and has been moved to {place}. {then}")
    return place


def _move_state_files(folder: Path) -> Path | None:
    place, has_moved = aside.place_for(folder, listing.last_change([folder]), sys.maxsize), False
    for name in filter(checkpoint_files.is_upstreams, listing.names_in(folder)):
        place.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            atomic.rename(folder / name, place / name)
            has_moved = True
    return place if has_moved else None
