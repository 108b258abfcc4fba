"""Recovers from a save that was killed under version 0.2 or 0.3 of this library.

Those versions saved into a hidden folder. To overwrite a checkpoint they wrote `journal.json` and then renamed the new
files into place one by one, so a kill during the renames left files of both saves.
"""

import json
import os
import re
import shutil
from pathlib import Path

from ..log import say
from ..report.text import digest
from ..system import atomic, processes, signals
from . import aside, listing

_NAME = re.compile(r"[._]unfinished-save-([0-9a-f]{8})-(\d{1,9})(?:-[0-9a-f]{8}){3}")
_SILENCE_SECONDS = 3600  # Those versions had no heartbeat.
_ROUNDING_NS = 1000  # An archive or another file system may store times less precisely.


def clear(folder: Path) -> None:
    """Clears such saves from `folder` and its two nearest ancestors.

    A save that had begun its renames is finished, and any other is set aside.
    """
    for home in {folder, folder.parent, folder.parent.parent}:
        for name in listing.names_in(home):
            if (owner := _NAME.fullmatch(name)) and not (root := home / name).is_symlink():
                with signals.suppress(OSError, ValueError, KeyError, TypeError):
                    _clear(root, *owner.groups())


def _clear(root: Path, host: str, pid: str) -> None:
    if host == digest(processes.pid_namespace() or os.uname().nodename)[:8]:
        is_over = processes.state_of(int(pid)) == "gone"
    else:
        is_over = listing.seconds_unchanged([root]) > _SILENCE_SECONDS or (root / "journal.json").exists()
    if is_over and (root / "journal.json").exists():
        _finish_merge(root)
        shutil.rmtree(root, ignore_errors=True)
    elif is_over and (place := aside.move_folder(root)):
        say(f"the remains of a save that was cut off have been moved from {root} to {place}.")


def _is_as_recorded(path: Path, recorded: list[int] | None) -> bool:
    """Returns whether `path` is still the recorded old file.

    The record is (inode, mtime), and only the mtime is compared because it survives a copy to another disk.
    """
    return bool(recorded and os.path.lexists(path) and abs(path.lstat().st_mtime_ns - recorded[1]) < _ROUNDING_NS)


def _finish_merge(root: Path) -> None:
    """Renames the remaining staged files into place, except over files that have changed since.

    If the two folders were already exchanged, the staged files are the old ones and are not moved.
    """
    record = json.loads((root / "journal.json").read_bytes())
    paths = [Path(name) for name in (record["staged"], record["target"], *record["removed"])]
    staged, target, old = root / paths[0], root.parent / paths[1], record["old"]
    if not target.is_dir() or any(path.is_absolute() or ".." in path.parts for path in paths):
        raise ValueError("the journal names a folder that is not there")
    for path in sorted(staged.rglob("*"), key=lambda each: (each.suffix == ".json", each)):
        name = str(path.relative_to(staged))
        is_new = name not in record["removed"] and not _is_as_recorded(path, old.get(name))
        with signals.suppress(FileNotFoundError):  # All ranks may be doing this.
            if is_new and path.is_dir() and not path.is_symlink():
                (target / name).mkdir(exist_ok=True)
            elif is_new and (not os.path.lexists(target / name) or _is_as_recorded(target / name, old.get(name))):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                atomic.rename(path, target / name)
    for name in sorted(record["removed"], reverse=True):
        with signals.suppress(OSError):
            if not old[name]:
                (target / name).rmdir()
            elif _is_as_recorded(target / name, old[name]):
                (target / name).unlink()
