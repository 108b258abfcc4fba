"""The staging folder of one save. Ranks that share a disk share it: the first sets it up, and any one commits it.

.unfinished-save-<owner>/         beside the target
    new/<parent's name>/          stands for the target's parent, with a placeholder for each older checkpoint
        <target's name>/          what upstream writes to
"""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..system import atomic, disk, signals
from ..system.clock import wait_until
from . import debris, merge

_SET_UP_SECONDS = 60.0
_ROOM_TO_SPARE = 1.02


@dataclass
class Destination:
    """Where a save goes, as the script has named it."""

    path: Path
    older: Sequence[str] = ()  # the checkpoints beside it that upstream's code may look for, or delete
    is_parent_listed: bool = False  # upstream takes everything beside it for a checkpoint
    is_replaced: bool = False  # upstream would delete it first
    is_file: bool = False
    most_links: int = 4096
    prefix: str = "."


class Staging:
    """One rank's view of it."""

    def __init__(self, destination: Destination, name: str) -> None:
        given = Path(os.path.abspath(destination.path))
        self.destination, self.given, self.target = destination, given, given.resolve()
        self.homes = [self.target.parent.parent] if destination.is_parent_listed else [self.target.parent, self.target]
        self.root = self.homes[0] / name
        self._parent_name = given.parent.name or "root"
        self.why_in_place: str | None = None
        self.has_room = True
        self._linked: merge.Listing | None = None
        self._placeholders: list[str] = []

    @property
    def project(self) -> Path:
        return self.root / "new"

    @property
    def parent(self) -> Path:
        return self.project / self._parent_name

    @property
    def folder(self) -> Path:
        return self.parent / self.given.name

    def open(self) -> None:
        """Sets it up, or waits for the rank that does. If that cannot be done, `why_in_place` says why."""
        try:
            self.target.parent.mkdir(parents=True, exist_ok=True)
            into = self.target if self.target.is_dir() else self.target.parent
            home = next((each for each in self.homes if each.is_dir() and disk.can_rename(each, into)), None)
            if home is None:
                raise OSError(0, "there is no folder for staging on its file system")
            self.root, record = home / self.root.name, home / self.root.name / "record.json"
            with signals.suppress(FileExistsError):
                self.root.mkdir()
                try:
                    atomic.write_atomically(record, json.dumps(self._set_up()))
                except OSError:
                    debris.remove(self.root)
                    raise
            wait_until(lambda: record.exists() or not self.root.exists(), _SET_UP_SECONDS)
            self.why_in_place, self.has_room, self._linked, self._placeholders = json.loads(record.read_bytes())
        except OSError as error:
            signals.reraise_from_handler(error)
            self.why_in_place = error.strerror or str(error)

    def _set_up(self) -> tuple[str | None, bool, merge.Listing | None, Sequence[str]]:
        wanted, linked = self.destination, None
        draft = self.root / "draft" / self._parent_name
        draft.mkdir(parents=True)
        debris.clear(self.root.parent, self.given.name)
        try:
            if self.target.is_dir() and wanted.is_replaced:
                linked = merge.listing_of(self.target)
            elif self.target.is_dir():
                linked = merge.link_files(self.target, draft / self.given.name, wanted.most_links)
        except OSError as error:
            return f"its files cannot be hard-linked ({error.strerror})", True, None, ()
        for name in wanted.older:
            _make_placeholder(self.given.parent / name, draft / name)
        try:
            (draft.parent / "probe").touch()  # an object store has no empty folders
            atomic.rename(draft.parent, self.project)
        except OSError as error:
            return f"folders cannot be renamed there ({error.strerror})", True, None, ()
        has_room = disk.has_room(self.root, int(self._expected_size(linked) * _ROOM_TO_SPARE))
        is_in_place = not has_room and self.target.exists()
        return "there is no room for a second copy" if is_in_place else None, has_room, linked, wanted.older

    def _expected_size(self, linked: merge.Listing | None) -> int:
        """That of the checkpoint which upstream would overwrite or delete to make room."""
        if self.destination.is_file:
            return self.target.stat().st_size
        if linked is not None:
            return _size(self.target, list(linked))
        older = [self.given.parent / name for name in self.destination.older if self.destination.is_parent_listed]
        newest = max(older, key=os.path.getmtime, default=None)
        return _size(newest, list(merge.names_under(newest))) if newest else 0

    def deleted(self) -> list[Path]:
        """The older checkpoints whose placeholders upstream has deleted."""
        return [self.given.parent / name for name in self._placeholders if not os.path.lexists(self.parent / name)]

    def commit(self) -> None:
        """Puts the save in place, unless another rank on this disk does so."""
        try:
            (self.root / "claimed").mkdir()
        except (FileExistsError, FileNotFoundError):
            return
        if not self.why_in_place:
            if self.folder.exists():  # upstream may have written nothing, or rotated it away
                self._commit_folder()
            for name in set(os.listdir(self.parent)) - {self.given.name, *self._placeholders}:
                self._move_beside(self.parent / name, self.given.parent / name)
        debris.remove(self.root)

    def _commit_folder(self) -> None:
        linked = self._linked or {}
        for name, version in merge.listing_of(self.folder).items():
            if version is None or version != linked.get(name):
                atomic.flush(self.folder / name)
        if self.destination.is_file:
            with signals.suppress(OSError):
                shutil.copymode(self.target, self.folder)
        atomic.flush(self.folder)
        if self._linked is None:
            try:
                atomic.rename(self.folder, self.target)
                return atomic.flush(self.target.parent)
            except OSError:
                if not self.target.is_dir():  # else it has been made since
                    raise
        return merge.merge(self.folder, self.target, linked, self.root / debris.JOURNAL)

    def _move_beside(self, source: Path, target: Path) -> None:
        """For what a hook has made beside the checkpoint, such as a link to it."""
        if source.is_symlink():
            text = os.readlink(source).replace(str(self.parent), str(self.given.parent))
            source.unlink()
            source.symlink_to(text)
        if source.is_dir() and not source.is_symlink() and target.is_dir():
            for name in os.listdir(source):
                self._move_beside(source / name, target / name)
        else:
            merge.move(source, target)

    def copy_into_place(self) -> None:
        """For when ranks cannot agree. Others may still be writing, so the staging folder stays as it is."""
        self.target.mkdir(exist_ok=True)
        for name, version in merge.listing_of(self.folder).items():
            with signals.suppress(FileNotFoundError):
                if version is None:
                    (self.target / name).mkdir(exist_ok=True)
                elif version not in ((self._linked or {}).get(name), merge.version_of(self.target / name)):
                    link = self.root / os.urandom(8).hex()
                    os.link(self.folder / name, link, follow_symlinks=False)
                    merge.move(link, self.target / name)

    def delete(self, checkpoints: Sequence[Path]) -> None:
        """Each loses its name first, so that a kill leaves no half of one."""
        trash = self.root.with_name(debris.new_name(self.given.name, self.destination.prefix))
        for each in checkpoints:
            try:
                trash.mkdir(exist_ok=True)
                atomic.rename(each, trash / each.name)
            except OSError:
                shutil.rmtree(each, ignore_errors=True)
        if checkpoints:
            atomic.flush(self.given.parent)
            debris.remove(trash)


def _make_placeholder(real: Path, placeholder: Path) -> None:
    """Upstream's own rules then choose which to delete, by name or by time."""
    with signals.suppress(FileNotFoundError):
        if real.is_symlink() or not real.is_dir():
            return placeholder.symlink_to(real)  # which upstream does not delete
        times = real.stat()
        placeholder.mkdir()
        os.utime(placeholder, ns=(times.st_atime_ns, times.st_mtime_ns))
    return None


def _size(folder: Path, names: list[str]) -> int:
    total = 0
    for name in names:
        with signals.suppress(OSError):
            total += (folder / name).lstat().st_size
    return total
