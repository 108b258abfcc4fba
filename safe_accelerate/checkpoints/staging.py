"""The staging folder of one save. Ranks that share a disk share it: the first sets it up, and any one commits it.

.unfinished-save-<owner>/         beside the target
    new/<parent's name>/          stands for the target's parent, with a placeholder for each older checkpoint
        <target's name>/          what upstream writes to
"""

import errno
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..compat import checkpoint_files
from ..runtime import state
from ..system import atomic, disk, signals
from . import debris, merge

_ROOM_TO_SPARE = 1.02
_MOST_LINKS_FOR_A_MODEL = 256
_PROBE, _UNCLAIMED = ".probe", "unclaimed"


class _Cleared(set[Path]):
    """The folders that a single file's save has cleared of debris. It may be called for each of thousands."""


@dataclass
class Destination:
    """Where a save goes, as the script has named it."""

    path: Path
    older: Sequence[str] = ()  # the checkpoints beside it that upstream's code may look for, or delete
    is_parent_listed: bool = False  # upstream takes everything beside it for a checkpoint
    is_replaced: bool = False  # upstream would delete it first
    is_file: bool = False
    is_model: bool = False  # it is often saved into the folder that holds all checkpoints and logs
    prefix: str = "."


class Staging:
    """One rank's view of it."""

    def __init__(self, destination: Destination, name: str) -> None:
        given = destination.path.resolve() if ".." in destination.path.parts else destination.path.absolute()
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

    def open(self, wait_for: Callable[[Callable[[], bool]], None]) -> None:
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
            wait_for(lambda: record.exists() or not self.root.exists())
            self.why_in_place, self.has_room, self._linked, self._placeholders = json.loads(record.read_bytes())
        except OSError as error:
            signals.reraise_from_handler(error)
            self.why_in_place = error.strerror or str(error)

    def _set_up(self) -> tuple[str | None, bool, merge.Listing | None, Sequence[str]]:
        wanted, linked = self.destination, None
        draft = self.root / "draft" / self._parent_name
        draft.mkdir(parents=True)
        (self.root / _UNCLAIMED).touch()
        if not wanted.is_file or self.root.parent not in state.current[_Cleared]:
            debris.clear(self.root.parent, self.given.name, but=self.root.name)  # its owner may just have died
        if wanted.is_file:
            state.current[_Cleared].add(self.root.parent)
        try:
            if self.target.is_dir() and wanted.is_replaced:
                linked = merge.listing_of(self.target)
            elif self.target.is_dir():
                linked = merge.link_files(
                    self.target,
                    draft / self.given.name,
                    _MOST_LINKS_FOR_A_MODEL if wanted.is_model else merge.MOST_LINKS,
                )
        except OSError as error:
            return f"its files cannot be hard-linked ({error.strerror})", True, None, ()
        for name in wanted.older:
            _make_placeholder(self.given.parent / name, draft / name)
        try:
            (draft.parent / _PROBE).touch()  # an object store has no empty folders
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
            is_weights = checkpoint_files.may_hold_weights
            names = [name for name in linked if not self.destination.is_model or ("/" not in name and is_weights(name))]
            return _size(self.target, names)
        older = [self.given.parent / name for name in self.destination.older if self.destination.is_parent_listed]
        newest = max(older, key=os.path.getmtime, default=None)
        return _size(newest, list(merge.names_under(newest))) if newest else 0

    @property
    def is_intact(self) -> bool:
        return (self.project / _PROBE).exists()

    def lost(self) -> OSError:
        return OSError(errno.EIO, "the staging folder was deleted during the save", str(self.destination.path))

    @property
    def was_absent(self) -> bool:
        return self._linked is None and not self.destination.is_file

    def detach(self, path: Path) -> None:
        """Replaces a link to an old file by an empty file, which can be written without harm to the old one."""
        linked = (self._linked or {}).get(str(path.relative_to(self.folder)))
        with signals.suppress(OSError):
            if merge.is_still_linked(path, linked) and not path.is_symlink() and os.access(path, os.W_OK):
                atomic.rename(path, old := self.root / os.urandom(8).hex())  # so that its inode is not used again
                path.touch()
                shutil.copymode(old, path)
                disk.drop_from_cache(old)  # as overwriting it would

    def new_names(self) -> list[str]:
        """What the staging folder holds, less the files of the folder that is saved over."""
        linked, names = self._linked or {}, merge.names_under(self.folder)
        return [name for name in names if not merge.is_still_linked(self.folder / name, linked.get(name))]

    def deleted(self) -> list[Path]:
        """The older checkpoints whose placeholders upstream has deleted."""
        return [self.given.parent / name for name in self._placeholders if not os.path.lexists(self.parent / name)]

    def commit(self) -> bool:
        """Puts the save in place. False if another rank on this disk does so."""
        try:
            (self.root / _UNCLAIMED).unlink()
        except FileNotFoundError:
            return bool(self.why_in_place)
        if not self.why_in_place:
            if not self.is_intact:
                raise self.lost()
            if self.folder.exists():  # upstream may have written nothing, or rotated it away
                self._commit_folder()
            for name in set(os.listdir(self.parent)) - {self.given.name, *self._placeholders}:
                self._move_beside(self.parent / name, self.given.parent / name)
            for name in set(os.listdir(self.project)) - {self.parent.name, _PROBE}:
                self._move_beside(self.project / name, self.given.parent.parent / name)
        debris.remove(self.root)
        return True

    def _commit_folder(self) -> None:
        for name in self.new_names():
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
        return merge.merge(self.folder, self.target, self._linked or {}, self.root / debris.JOURNAL)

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
                elif not any(
                    merge.is_still_linked(self.folder / name, other)
                    for other in ((self._linked or {}).get(name), merge.version_of(self.target / name))
                ):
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
