"""Saves over an existing folder. The staging folder starts as hard links to its files, so a save finds them there.

At the end the two folders are exchanged in one step. Where that cannot be done the new files are renamed one by one,
and a journal lets the next load or save finish that.
"""

import errno
import json
import os
import re
import shutil
import stat
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ..system import atomic, signals

# Each name under a folder, with the inode and mtime of a file, or None for a folder.
Listing = dict[str, list[int] | None]
MOST_LINKS = 4096
_READ_BY_A_SAVE = re.compile(r"model|config|README")


def version_of(path: Path) -> list[int] | None:
    with signals.suppress(FileNotFoundError, NotADirectoryError):
        found = path.lstat()
        return None if stat.S_ISDIR(found.st_mode) else [found.st_ino, found.st_mtime_ns]
    return None


def is_still_linked(path: Path, linked: list[int] | None) -> bool:
    """Whether the save has left that link alone. The file's owner may have written to it since."""
    now = version_of(path)
    return bool(now and linked and (now == linked if path.is_symlink() else now[0] == linked[0]))


def names_under(folder: Path) -> Iterator[str]:
    """A folder comes before what it holds. Symbolic links are not followed."""
    for parent, folders, files in os.walk(folder):
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in folders + files)


def listing_of(folder: Path) -> Listing:
    return {name: version_of(folder / name) for name in names_under(folder)}


def link_files(target: Path, staged: Path, most: int) -> Listing:
    """Fills `staged`. After `most` names, each further folder is one symbolic link, and most files are left out."""
    folders, count = deque([Path()]), 0
    while folders:
        (staged / (folder := folders.popleft())).mkdir()
        with signals.suppress(OSError):  # so that new files get the same group and access list
            os.chown(staged / folder, -1, (target / folder).stat().st_gid)
        with signals.suppress(OSError):
            shutil.copystat(target / folder, staged / folder)
        names = os.listdir(target / folder)
        for name in filter(_READ_BY_A_SAVE.search, names) if len(names) > most else names:
            old, count = target / folder / name, count + 1
            with signals.suppress(FileNotFoundError):
                if staged.is_relative_to(old):
                    continue
                if old.is_file() and not old.is_symlink():
                    os.link(old, staged / folder / name)
                elif old.is_dir() and not old.is_symlink() and (count := count + len(os.listdir(old))) <= most:
                    folders.append(folder / name)
                else:
                    (staged / folder / name).symlink_to(old)
    return listing_of(staged)


def merge(staged: Path, target: Path, linked: Listing, journal: Path) -> None:
    """Gives `target` what the save has written, and takes from it what the save has deleted."""
    now = listing_of(staged)
    removed = [name for name in linked if name not in now]
    written = [
        name for name, version in now.items() if version and not is_still_linked(staged / name, linked.get(name))
    ]
    for name in now.keys() - written:
        if now[name]:
            (staged / name).unlink()  # someone else may have replaced the original since
    if not target.exists():  # the script has moved it away
        atomic.rename(staged, target)
        return atomic.flush(target.parent)
    old = {name: version_of(target / name) for name in written + removed}
    is_exchanged = len(old) > 1 and _may_exchange(staged, target, {*old, *now.keys() - linked.keys()})
    rest = _link_the_rest(target, staged, set(old)) if is_exchanged else {}
    old |= rest
    record = {"staged": os.path.relpath(staged, journal.parent), "old": old, "removed": removed}
    record["target"] = os.path.relpath(target, journal.parent.parent)
    atomic.write_atomically(journal, json.dumps(record))
    for each in (journal, *(each for each in staged.parents if each.is_relative_to(journal.parent.parent))):
        atomic.flush(each)
    if is_exchanged:
        flush_folders(staged)
        for name in rest if atomic.exchange(staged, target) else ():
            if not os.path.lexists(staged / name) and is_still_linked(target / name, rest[name]):
                (target / name).unlink(missing_ok=True)  # its owner has just deleted it
    _move_files(staged, target, old, removed)
    for folder in {target.parent, target, *((target / name).parent for name in written + removed)}:
        atomic.flush(folder)
    return journal.unlink(missing_ok=True)


def finish(journal: Path) -> None:
    """Completes a merge that was killed. A file that has changed since then is left alone."""
    record = json.loads(journal.read_bytes())
    paths = [Path(name) for name in (record["staged"], record["target"], *record["removed"])]
    target = journal.parent.parent / paths[1]
    if target.is_dir() and not any(path.is_absolute() or ".." in path.parts for path in paths):
        _move_files(journal.parent / paths[0], target, record["old"], record["removed"])


def flush_folders(folder: Path) -> None:
    for each, _, _ in os.walk(folder):
        atomic.flush(Path(each))


def move(source: Path, target: Path) -> None:
    try:
        atomic.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target)


def _may_exchange(staged: Path, target: Path, changed: set[str]) -> bool:
    """Not if the folder is in use for more than this save, since a process may be inside it."""
    saved_to = {Path(name).parts[0] for name in changed}
    names = os.listdir(target)
    has_others = len(names) > MOST_LINKS or any((target / name).is_dir() for name in set(names) - saved_to)
    is_in_use = has_others or any(each.is_relative_to(target) for each in (Path.cwd(), staged))
    return not is_in_use and target.stat().st_uid == os.getuid()


def _link_the_rest(target: Path, staged: Path, changed: set[str]) -> Listing:
    rest = {name: version for name, version in listing_of(target).items() if name not in changed}
    for name, version in rest.items():
        with signals.suppress(FileNotFoundError, FileExistsError):
            os.link(target / name, staged / name, follow_symlinks=False) if version else (staged / name).mkdir()
    return rest


def _move_files(staged: Path, target: Path, old: Listing, removed: list[str]) -> None:
    """After an exchange `staged` is the old folder, and this moves only what others have put there meanwhile."""
    for name in sorted(set(names_under(staged)) - set(removed), key=lambda name: (name.endswith(".json"), name)):
        source, before, present = version_of(staged / name), old.get(name), version_of(target / name)
        with signals.suppress(FileNotFoundError):  # all ranks may be doing this at a load
            if source is None and (staged / name).is_dir():
                (target / name).mkdir(exist_ok=True)
            elif source and all(source[0] != it[0] for it in (before, present) if it) and present in (None, before):
                move(staged / name, target / name)
    for name in sorted(removed, reverse=True):
        with signals.suppress(OSError):
            if version_of(target / name) == old[name]:
                (target / name).unlink() if old[name] else (target / name).rmdir()
