"""Sets files aside in a folder that the script does not list, where they stay until the user deletes them."""

import errno
import os
import shutil
import time
from pathlib import Path

from .. import settings
from ..system import atomic, disk, heartbeat, signals
from ..system.clock import wait_until
from . import listing

NAME = "safe_accelerate_set_aside"
_RECENT_SECONDS = 3600
_LARGEST_COPY = 2**30  # in bytes. A larger copy would delay the restart, and could fill a container's own disk.


def _homes(target: Path) -> list[Path]:
    """Returns the candidate folders, best first. The best is beside the reports, where a failed job writes anyway."""
    homes = settings.current.report_dir.parent.resolve(), target.parent.parent
    return [each / NAME for each in homes if not each.is_relative_to(target)]


def home_for(target: Path, size: int | None) -> Path:
    """Returns the folder in which to set aside `size` bytes of the checkpoint `target`.

    If `size` is None, the folder is on the checkpoint's own disk.
    """
    homes = _homes(target)
    if on_its_disk := [each for each in homes if disk.can_rename(target.parent, each.parent)]:
        return on_its_disk[0]
    may_copy = size is not None and size <= _LARGEST_COPY and homes and os.access(homes[0].parent, os.W_OK)
    if may_copy and disk.has_room(homes[0], 2 * (size or 0)):
        return homes[0]
    return target.parent / f".{NAME}"


def place_for(target: Path, moment: float, size: int | None) -> Path:
    """Returns a path for set-aside files of `target`. All ranks get the same path for the same `moment`."""
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(moment))}.{int(moment % 1 * 1000):03}-{target.name}"
    return home_for(target, size) / name[:200]


def make_home(place: Path) -> None:
    """Creates the parent of `place`, with private permissions because the files' original folder may be private."""
    place.parent.mkdir(mode=0o700, exist_ok=True)


def size_of(folder: Path) -> int:
    return sum(each.size for each in listing.of(folder).files.values())


def move_folder(folder: Path, target: Path | None = None) -> Path | None:
    """Sets a folder aside. Returns its new path, or None if another rank has already moved it.

    `target` is the checkpoint that the files belong to, if that is not `folder` itself. Blocks during a copy to another
    disk, and raises OSError if the folder cannot be moved.
    """
    try:
        place = place_for(target or folder, listing.last_change([folder]), size_of(folder))
        if not folder.exists():
            return None
        make_home(place)
        if disk.can_rename(folder.parent, place.parent):
            return _rename_to_free_place(folder, place)
        # Only one rank's rename can succeed, and no rank then sees a half-copied folder under the old name.
        atomic.rename(folder, claimed := _claimed(folder))
    except FileNotFoundError:
        return None
    _copy_away(claimed, place)
    return place


def _rename_to_free_place(folder: Path, place: Path) -> Path:
    """Two checkpoints in different folders can have the same name and time, as those of two nodes do."""
    try:
        atomic.rename(folder, place)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        place = place.with_name(place.name.replace(".", f".{os.urandom(3).hex()}.", 1))
        atomic.rename(folder, place)
    return place


def was_just_moved(folder: Path) -> bool:
    """Returns whether a rank of this job, or of a recent job, has set `folder` aside."""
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
    """Waits while another rank copies `folder` to another disk, and finishes the copy if that rank was killed."""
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
