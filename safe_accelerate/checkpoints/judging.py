"""Decides whether a folder is a torn checkpoint, by comparing it with the journal or the previous checkpoint."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ..compat import checkpoint_files
from ..runtime import state
from . import journal, listing, record, torn
from .journal import Entry
from .torn import Damage, Doubt


def damage_of(folder: Path, entries: Sequence[Entry] | None = None) -> Damage | None:
    """Returns what is wrong with the checkpoint at a real path, or None if it is complete or is not a checkpoint."""
    entries = journal.about(folder) if entries is None else entries
    if not folder.is_dir() or record.is_model(folder):
        return None
    if of_checkpoints := [each for each in entries if each.is_for_a_checkpoint]:
        return _by_journal(folder, of_checkpoints)
    if not listing.is_named_by_step(folder.name) or folder.is_symlink():
        return None
    has_weights = any(map(checkpoint_files.may_hold_weights, listing.names_in(folder)))
    if not has_weights and any(each.status != journal.SAVED and not each.has_other_files for each in entries):
        return Damage(["it has no weights"])  # The script saves only models, and this save was cut off.
    return _by_the_one_before(folder)


def _by_journal(folder: Path, entries: Sequence[Entry]) -> Damage | None:
    if not any(each.is_writer for each in entries) and not torn.has_marker(folder):
        return _without_main_rank(folder)
    # Once a save has returned, the script is free to delete files from it.
    unfinished = [each for each in entries if each.status != journal.SAVED]
    untouched = [each for each in entries if any((folder / name).exists() for name in each.rng_files[:1])]
    essential = [name for each in unfinished for name in each.essential]
    rng_files = [name for each in unfinished + untouched for name in each.rng_files]
    return torn.damage_of(folder, essential, rng_files) or mixture_in(folder, unfinished)


def _without_main_rank(folder: Path) -> Damage | None:
    """Judges a folder for which the journal has no entry from the main rank.

    Missing main files alone prove nothing, because no checkpoint on another node's local disk has them.
    """
    if older := listing.older_than(folder):
        is_torn = torn.has_marker(older[0]) and listing.is_named_by_step(folder.name)
    else:
        is_torn = all(map(checkpoint_files.is_rng_state, listing.names_in(folder)))
    return Damage(["the main rank's files are missing"]) if is_torn else None


def mixture_in(folder: Path, entries: Sequence[Entry]) -> Damage | None:
    """Returns damage if the folder mixes files of two saves, as after an interrupted overwrite with no backup."""
    files = {name: each for name, each in listing.of(folder).files.items() if checkpoint_files.is_main_file(name)}
    for entry in entries:
        old = [name for name, each in files.items() if each.mtime_ns <= entry.old_mtime_ns]
        if len(old) < len(files) and (stale := [name for name in old if name in entry.essential]):
            return Damage([f"{stale[0]} is from the save before"], is_loadable=True)
    return None


def _by_the_one_before(folder: Path) -> Damage | None:
    """Judges a folder with no journal entry. A file counts as missing only if the previous checkpoint has it."""
    before = next((each for each in listing.older_than(folder) if listing.names_in(each)), None)
    if not before or not torn.has_marker(before) or record.is_finished(folder):
        return torn.damage_of(folder)
    files, earlier = listing.of(folder).files, listing.of(before).files
    damage = torn.damage_of(folder, *_expected_like(earlier))
    if any(map(checkpoint_files.may_hold_weights, earlier)) and not any(map(checkpoint_files.may_hold_weights, files)):
        damage = Damage([*(damage.flaws if damage else ()), "it has no weights"])
    return damage and damage._replace(doubt=_doubt_about(folder, files))


def _expected_like(earlier: Collection[str]) -> tuple[list[str], list[str]]:
    """Returns the essential files and the markers to expect, given the files of an earlier checkpoint.

    Trainer writes its marker last, so no other file needs checking there.
    """
    if checkpoint_files.TRAINER_STATE in earlier:
        return [checkpoint_files.TRAINER_STATE], []
    markers = sorted(state.current[torn.Markers].intersection(earlier))
    return [name for name in earlier if checkpoint_files.is_needed_to_resume(name)] or markers, markers


def _doubt_about(folder: Path, files: Collection[str]) -> Doubt:
    if any(torn.is_cut_short(folder / name) for name in files):
        return Doubt.NONE
    of_training = [
        it for it in files if checkpoint_files.is_upstreams(it) and not checkpoint_files.may_hold_weights(it)
    ]
    if of_training and not torn.has_marker(folder):
        return Doubt.NONE
    if any(map(checkpoint_files.may_hold_weights, files)):
        return Doubt.MAY_BE_A_MODEL
    return Doubt.MAY_BE_UNUSED if all(map(checkpoint_files.may_belong_to_a_model, files)) else Doubt.MAY_BE_IN_USE


def better_than(folder: Path, damage: Damage) -> Path | None:
    """Returns the complete checkpoint to use instead of `folder`.

    Returns None if there is none, or if `folder` is loadable and the script may have recorded it as its latest.
    """
    began_ns = min((each.mtime_ns for each in listing.of(folder).files.values()), default=0)
    return None if damage.is_loadable and torn.has_script_relied_on(folder, began_ns) else torn.complete_before(folder)
