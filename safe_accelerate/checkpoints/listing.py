"""Lists a checkpoint's files within a fixed budget. Its folder may also hold a dataset, logs or other checkpoints."""

import itertools
import os
import re
import stat
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..compat import checkpoint_files
from ..system import signals

THE_FILE = ".file"  # the name that stands for the target itself, where that is a single file
SMALL_FILE = 4 * 2**20  # Up to this size a file is copied rather than linked, which is safe from any writer.
_MOST_NAMES, _MOST_SERIES = 256, 16
_MOST_NAMES_READ = 4096  # in one subfolder
_NAMED_BY_STEP = re.compile(r"(checkpoint|ckpt|chkpt|step|epoch|iter)\D{0,8}\d", re.IGNORECASE)


class Version(NamedTuple):
    """A file's size and modification time, which show whether it has been written between two looks."""

    size: int
    mtime_ns: int


class Listing(NamedTuple):
    """What a folder holds, by relative name."""

    files: dict[str, Version]  # regular files only
    crowded: dict[str, Version]  # the folders with so many files that only their main files are listed


def may_hold_state(name: str) -> bool:
    return name == THE_FILE or checkpoint_files.may_hold_state(name)


def version_of(path: Path) -> Version | None:
    with signals.suppress(OSError):
        found = path.stat()
        return Version(found.st_size, found.st_mtime_ns)
    return None


def of(folder: Path, with_subfolders: bool = True) -> Listing:
    """Lists a folder's regular files, except symlinks and subfolders that are ours or are checkpoints themselves.

    A missing folder gives an empty listing.
    """
    found, queue, budget = Listing({}, {}), deque([""]), _MOST_NAMES
    while queue:
        prefix = queue.popleft()
        with signals.suppress(OSError):
            with os.scandir(folder / prefix) as entries:
                names = [each.name for each in itertools.islice(entries, _MOST_NAMES_READ if prefix else None)]
            if prefix and not set(names).isdisjoint(checkpoint_files.MARKERS):
                continue
            if len(names) > budget:
                found.crowded[prefix] = version_of(folder / prefix) or Version(0, 0)
                names = [each for each in names if checkpoint_files.is_main_file(each)][:_MOST_NAMES]
            budget = max(budget - len(names), 0)
            for name in sorted(names):
                with signals.suppress(FileNotFoundError):
                    about = os.lstat(os.path.join(folder, prefix, name))
                    if stat.S_ISREG(about.st_mode):
                        found.files[prefix + name] = Version(about.st_size, about.st_mtime_ns)
                    elif stat.S_ISDIR(about.st_mode) and with_subfolders and not name.startswith(".safe_accelerate"):
                        queue.append(f"{prefix}{name}/")
    return found


def names_in(folder: Path) -> list[str]:
    with signals.suppress(OSError):
        return os.listdir(folder)
    return []


def last_change(paths: Iterable[Path]) -> float:
    """Returns when any of `paths`, or a file inside them, was last written, or 0 if none exists.

    In a folder that is not named by step, only files that may hold state count, so that a restarted job's logs are
    ignored.
    """
    versions: list[Version | None] = []
    for path in paths:
        found, is_one_step = of(path), is_named_by_step(path.name)
        versions += [version_of(path), *found.crowded.values()]
        versions += [each for name, each in found.files.items() if is_one_step or may_hold_state(name)]
    return max((each.mtime_ns for each in versions if each), default=0) / 1e9


def seconds_unchanged(paths: Iterable[Path]) -> float:
    return time.time() - last_change(paths)


def series_of(name: str) -> str:
    """Returns the name with each number replaced by 0, which is the same for all checkpoints of one series."""
    return re.sub(r"\d+", "0", name)


def number_of(name: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", name)))


def is_named_by_step(name: str) -> bool:
    """Returns True for names like `checkpoint-20` and `step_20`. `run_2` may be another job's whole output."""
    return bool(_NAMED_BY_STEP.search(name))


def _folders_in(parent: Path) -> list[str]:
    with signals.suppress(OSError), os.scandir(parent) as entries:
        return [each.name for each in entries if each.is_dir()]
    return []


def _series_around(folder: Path) -> list[Path]:
    series = series_of(folder.name)
    names = [each for each in _folders_in(folder.parent) if series_of(each) == series]
    return [folder.with_name(each) for each in sorted(names, key=number_of)]


def older_than(folder: Path) -> list[Path]:
    """Returns the sibling folders of the same series that have lower numbers, the nearest first."""
    return [each for each in _series_around(folder)[::-1] if number_of(each.name) < number_of(folder.name)]


def newer_than(folder: Path) -> list[Path]:
    """Returns the sibling folders of the same series that have higher numbers, the nearest first."""
    return [each for each in _series_around(folder) if number_of(each.name) > number_of(folder.name)]


def newest_of_each_series(parent: Path) -> list[Path]:
    """Returns the highest-numbered folder of each series in `parent` that is named by step."""
    names = sorted(filter(is_named_by_step, _folders_in(parent)), key=number_of)
    return [parent / name for name in list({series_of(each): each for each in names}.values())[:_MOST_SERIES]]
