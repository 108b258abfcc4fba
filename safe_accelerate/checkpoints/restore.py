"""Puts the old files back after a save over them was killed or has failed.

Ranks on several hosts may do this at once, and any may be killed in it, so every step can be repeated. Nothing is
deleted but a backup that is no longer needed: the files of the broken save are set aside.
"""

import errno
import fcntl
import os
import shutil
from pathlib import Path

from ..compat import checkpoint_files
from ..log import say
from ..system import atomic, heartbeat, signals
from . import aside, listing, torn
from .backup import Backup, Manifest
from .listing import THE_FILE


def put_back(backup: Backup) -> None:
    """Restores the old files from `backup`, unless the target is complete or has been reused, and drops the backup.

    The caller must know that the save is over. Blocks while another process restores the same backup, and raises
    OSError if the files cannot be moved.
    """
    descriptor = os.open(backup.root, os.O_RDONLY)
    try:
        with signals.suppress(OSError):  # Not every file system has locks, and they may not reach other hosts.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        backup.note_restoring()
        _put_back(backup)
    finally:
        os.close(descriptor)


def _put_back(backup: Backup) -> None:
    manifest, target = backup.read_manifest(), backup.target
    if backup.is_void or not backup.files.exists() or (manifest and is_new_one_better(backup, manifest)):
        backup.drop()
    elif manifest and manifest.is_moved:
        place = aside.move_folder(target)
        atomic.rename(backup.files, target)
        _finish(backup, place, [])
    elif not target.exists() or (manifest and (_was_saved_again(backup, manifest) or _was_cleared(backup, manifest))):
        if place := aside.move_folder(backup.files, target):
            say(f"{target} has changed since a save over it was cut off. The files from before that are in {place}.")
        backup.drop()
    else:
        lost = lost_files(backup)
        _finish(backup, _swap_files(backup, manifest, lost), lost)


def _finish(backup: Backup, place: Path | None, lost: list[str]) -> None:
    if backup.drop() and (place or lost):
        text = f"a save over {backup.target} was cut off, so the files from before it have been put back."
        text += f" What it had written is in {place}." if place else ""
        say(text + (f" There was no old copy of {', '.join(lost[:3])}, which may be torn." if lost else ""))


def is_new_one_better(backup: Backup, manifest: Manifest) -> bool:
    """Returns whether to keep the new save.

    That is so if all ranks had written their files, or if the main rank had and the script may have recorded the save
    as its latest.
    """
    target = backup.target
    if not backup.is_written or (target.is_file() and torn.is_cut_short(target)):
        return False
    damage = torn.damage_of(target, manifest.essential, manifest.rng_files)
    versions = [
        (listing.version_of(target / name), listing.version_of(backup.files / name)) for name in manifest.rng_files
    ]
    # One node's disk cannot show whether the other nodes had finished.
    if not damage and not manifest.on_each_node and all(new != old for new, old in versions):
        return True
    return (not damage or damage.is_loadable) and torn.has_script_relied_on(target, manifest.began_ns)


def _was_saved_again(backup: Backup, manifest: Manifest) -> bool:
    """Returns whether new weights have been written to the target since the save, which a restore would remove."""
    weights, last_sign_of_life = backup.weights_in_target(), backup.manifest_path.stat().st_mtime_ns
    if manifest.left_by_failure is None:
        last_sign_of_life += int(heartbeat.SILENCE_SECONDS * 1e9)
    others = weights.items() - (manifest.left_by_failure or {}).items()
    later = [backup.path_of(name) for name, version in others if version.mtime_ns >= last_sign_of_life]
    return bool(later) and not any(map(torn.is_cut_short, later))


def _was_cleared(backup: Backup, manifest: Manifest) -> bool:
    """Returns whether the user has emptied the target since the save, to start afresh."""
    has_old_names = any(backup.path_of(name).exists() for name in manifest.saved if name)
    return not has_old_names and _is_later(backup, manifest, backup.target)


def _is_later(backup: Backup, manifest: Manifest, path: Path) -> bool:
    """Returns whether `path` was written after the save raised or was killed."""
    margin = 0 if manifest.left_by_failure is not None else heartbeat.MARGIN_SECONDS
    version, last_sign_of_life = listing.version_of(path), backup.manifest_path.stat().st_mtime_ns
    return bool(version and version.mtime_ns > last_sign_of_life + margin * 1e9)


def _by_the_save(backup: Backup, manifest: Manifest | None, names: list[str]) -> list[str]:
    """Returns those of `names` that the interrupted save wrote, and not the script or the user afterwards.

    Per-rank files always count, because other ranks may have kept writing them.
    """

    def is_surely_its(name: str) -> bool:
        is_upstreams = checkpoint_files.is_upstreams(name) or checkpoint_files.is_per_rank(name)
        return is_upstreams or name == THE_FILE or torn.is_cut_short(backup.path_of(name))

    return [
        it for it in names if not manifest or is_surely_its(it) or not _is_later(backup, manifest, backup.path_of(it))
    ]


def lost_files(backup: Backup) -> list[str]:
    """Returns the old checkpoint's files and folders that the save has changed and that have no intact copy."""
    if (manifest := backup.read_manifest()) is None:
        return []
    lost = []
    for name, old in manifest.saved.items():
        path, copy = backup.path_of(name), backup.files / name
        has_copy, now = copy.is_file() and not (path.exists() and copy.samefile(path)), listing.version_of(path)
        is_changed = not now or now.size != old.size or (now != old and now.mtime_ns >= manifest.began_ns)
        if name and is_changed and not has_copy:
            lost.append(name)
    return lost


def has_changes(backup: Backup) -> bool:
    """Returns whether a restore would have anything to move or to report."""
    manifest = backup.read_manifest()
    is_moved = manifest and manifest.is_moved
    return bool(is_moved or lost_files(backup) or _changed(backup) or _added(backup, manifest))


def _changed(backup: Backup) -> list[str]:
    return [name for name in backup.names() if _must_go_back(backup.path_of(name), backup.files / name)]


def _must_go_back(path: Path, copy: Path) -> bool:
    """Returns whether `path` must be restored from `copy`. An unchanged file or an appended log need not be."""
    now, before = listing.version_of(path), listing.version_of(copy)
    if not before or not now or now == before:
        return before is not None and now is None
    if listing.may_hold_state(copy.name) or now.size <= before.size:
        return True
    with path.open("rb") as file:
        return file.read(before.size) != copy.read_bytes()


def _added(backup: Backup, manifest: Manifest | None) -> list[str]:
    """Returns the files that the interrupted save added, which a load could mistake for part of the old checkpoint."""
    if not manifest or THE_FILE in manifest.saved:
        return []
    known = {*manifest.saved, *manifest.others, *backup.names()}
    # The files in these folders were never listed.
    crowded = tuple(name for name in manifest.saved if not name or name.endswith("/"))
    names = listing.of(backup.target, with_subfolders=bool(manifest.essential)).files.keys() - known
    is_part = checkpoint_files.may_hold_state if manifest.essential else checkpoint_files.is_weights_of_a_model
    return [name for name in names if is_part(name) and not name.startswith(crowded)]


def _swap_files(backup: Backup, manifest: Manifest | None, lost: list[str]) -> Path | None:
    """Sets the interrupted save's files aside and moves the old files back.

    Returns the folder that now holds the interrupted save's files, or None if it had changed nothing.
    """
    added = _by_the_save(backup, manifest, _added(backup, manifest))
    changed = _by_the_save(backup, manifest, [name for name in _changed(backup) if name not in lost])
    if not added and not changed:
        return None
    size = sum(getattr(listing.version_of(backup.path_of(name)), "size", 0) for name in added + changed)
    moment = manifest.began_ns / 1e9 if manifest else backup.files.stat().st_mtime
    place = aside.place_for(backup.target, moment, size)
    aside.make_home(place)
    for name in added + changed:
        path, displaced = backup.path_of(name), place / (backup.target.name if name == THE_FILE else name)
        displaced.parent.mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with signals.suppress(FileExistsError, FileNotFoundError):
            aside.link_or_copy(path, displaced)  # A move could take the old file that another rank has just put back.
        with signals.suppress(FileNotFoundError):
            if name in added:
                path.unlink()
            else:
                _move_back(backup.files / name, path)
    return place


def _move_back(copy: Path, path: Path) -> None:
    try:
        atomic.rename(copy, path)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EXDEV):
            raise
        shutil.copy2(copy, path)  # The file is a mount point, so it can only be written into.
        copy.unlink()
