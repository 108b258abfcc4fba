"""Moves files to a folder that the script does not list, where they stay until the user deletes them."""

import os
import shutil
import time
from pathlib import Path

from .. import settings
from ..system import atomic, disk, signals
from ..system.clock import wait_until
from . import heartbeat, listing

NAME = "safe_accelerate_set_aside"
_RECENT_SECONDS = 3600
_LARGEST_COPY = 2**30  # A larger one would hold up the restart, and could fill a container's own disk.


def _homes(target: Path) -> list[Path]:
    """The best is beside the reports, where a failed job adds a name in any case."""
    homes = settings.current.report_dir.parent.resolve(), target.parent.parent
    return [each / NAME for each in homes if not each.is_relative_to(target)]


def home_for(target: Path, size: int | None) -> Path:
    """The folder for that many bytes of a checkpoint's files. With no size, it lies on the checkpoint's own disk."""
    homes = _homes(target)
    if on_its_disk := [each for each in homes if disk.can_rename(target.parent, each.parent)]:
        return on_its_disk[0]
    may_copy = size is not None and size <= _LARGEST_COPY and homes and os.access(homes[0].parent, os.W_OK)
    if may_copy and disk.has_room(homes[0], 2 * (size or 0)):
        return homes[0]
    return target.parent / f".{NAME}"


def place_for(target: Path, moment: float, size: int | None) -> Path:
    """A path for files of that checkpoint. All ranks choose the same one, given the same `moment`."""
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(moment))}.{int(moment % 1 * 1000):03}-{target.name}"
    return home_for(target, size) / name[:200]


def make_home(place: Path) -> None:
    """Makes the folder that holds it. That is private, since the folder that the files come from may be."""
    place.parent.mkdir(mode=0o700, exist_ok=True)


def size_of(folder: Path) -> int:
    return sum(each.size for each in listing.of(folder).files.values())


def move_folder(folder: Path, target: Path | None = None) -> Path | None:
    """Returns where it now lies, or None if another rank has moved it. Raises OSError if it cannot be moved.

    `target` is the checkpoint that the files belong to, if that is not the folder itself.
    """
    try:
        place = place_for(target or folder, listing.last_change([folder]), size_of(folder))
        if not folder.exists():
            return None
        make_home(place)
        if disk.can_rename(folder.parent, place.parent):
            atomic.rename(folder, place)
            return place
        atomic.rename(folder, claimed := _claimed(folder))  # Only one rank can, and no rank sees half of it.
    except FileNotFoundError:
        return None
    _copy_away(claimed, place)
    return place


def was_just_moved(folder: Path) -> bool:
    """Whether some rank of this job, or of a recent one, has set that folder aside."""
    homes = [*_homes(folder), folder.parent / f".{NAME}"]
    places = [home / name for home in homes for name in listing.names_in(home) if name.endswith(f"-{folder.name}")]
    with signals.suppress(OSError):
        is_there = _claimed(folder).exists() or any(time.time() - it.stat().st_ctime < _RECENT_SECONDS for it in places)
        return is_there and not folder.exists()
    return False


def _claimed(folder: Path) -> Path:
    return folder.with_name(f".{NAME}-{folder.name}"[:200])


def _copy_away(claimed: Path, place: Path) -> None:
    make_home(place)
    with heartbeat.touching([claimed]):
        shutil.copytree(claimed, place, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(claimed, ignore_errors=True)


def finish_move(folder: Path) -> None:
    """Waits while another rank copies that folder to another disk, and does it here if that rank has been killed."""
    claimed = _claimed(folder)
    wait_until(lambda: listing.seconds_unchanged([claimed]) > heartbeat.MARGIN_SECONDS)
    if claimed.exists():
        _copy_away(claimed, place_for(folder, listing.last_change([claimed]), size_of(claimed)))


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if isinstance(error, FileExistsError | FileNotFoundError) or signals.is_from_a_handler(error):
            raise
        shutil.copy2(source, target)
