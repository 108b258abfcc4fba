"""Keeps the old files of a checkpoint, a model or a single file while upstream saves over it.

    .safe_accelerate-<digest>/     on the same disk, and if possible in no folder that the script lists
        files/                     a hard link to each file of upstream's and each large one, and a copy of the rest
        manifest.json              what the target held, and what the new save will write
        written                    upstream's call has returned on the main rank
        restoring                  the save is over, and a process has begun to put the files back
        void                       the copies are being deleted, so nothing may be restored from them

A hard link is safe from a writer that deletes or renames. For one that writes in place, `before_write` first gives the
name a new, empty file. Ranks that share a disk share this folder, and the first copy of a file is the one that stays.
"""

import json
import os
import shutil
import stat
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .. import settings
from ..compat import checkpoint_files
from ..report.text import digest
from ..system import atomic, disk, signals
from . import finite, listing
from .journal import Entry
from .listing import THE_FILE, Version

PREFIX = ".safe_accelerate-"
_MOST_BYTES_COPIED, _MOST_COPIES_FLUSHED = 32 * 2**20, 32
_WRITTEN_WITH_IT_NS = 10**9  # An index or a config may be written this long after the last weights.


@dataclass
class Manifest:
    """What the main rank found in the target before the save."""

    target: str  # relative to the backup's parent
    began_ns: int
    essential: list[str]  # `essential`, `rng_files` and `on_each_node` are as in `journal.Entry`.
    rng_files: list[str]
    on_each_node: bool
    is_moved: bool = False  # upstream was about to delete the folder, and `files` is that folder itself
    saved: dict[str, Version] = field(default_factory=dict)  # the files and crowded folders of the old checkpoint
    others: list[str] = field(default_factory=list)  # the other files, such as logs
    left_by_failure: dict[str, Version] | None = None  # the weights files in the target, if the save has raised


class Backup:
    """One process's handle on a backup folder.

    Methods may raise OSError, and the save then goes on without a backup.
    """

    def __init__(self, root: Path, target: Path) -> None:
        self.root, self.target, self.files = root, target, root / "files"
        self.manifest_path = root / "manifest.json"  # The manifest's modification time is the save's last heartbeat.
        self.own: dict[str, int] = {}  # the inodes of the copies that `before_write` has made

    @staticmethod
    def _places(target: Path) -> list[Path]:
        name = PREFIX + digest([target.parent.name, target.name])
        return [each / name for each in (target.parent.parent, target.parent, target)]

    @classmethod
    def find(cls, target: Path) -> "Backup | None":
        """Returns the existing backup of `target`, or None.

        Another user's backup is ignored, because a restore would put that user's files into the checkpoint.
        """
        for root in cls._places(target):
            with signals.suppress(OSError):
                if stat.S_ISDIR((about := root.lstat()).st_mode) and cls._is_own(about, target):
                    return cls(root, target)
        return None

    @staticmethod
    def _is_own(about: os.stat_result, target: Path) -> bool:
        """Returns whether this user or the target's owner owns the backup.

        A file system may give all files one owner, as NFS does for root.
        """
        return about.st_uid == os.geteuid() or about.st_uid == target.stat().st_uid

    @classmethod
    def of(cls, target: Path) -> "Backup | None":
        """Returns the existing backup of `target`, or a handle on a new backup whose folder is not created yet.

        Returns None on a mounted bucket, where every link or rename would be a copy.
        """
        if disk.file_system_of(target) == "bucket":
            return None
        if found := cls.find(target):
            return found
        above, beside, inside = cls._places(target)
        folder, last_resort = (target, inside) if target.is_dir() else (target.parent, beside)
        # The folder that holds our reports already has an entry of ours, while its parent may be outside the project.
        best = beside if target.parent == settings.current.report_dir.parent.resolve() else above
        is_usable = disk.can_rename(folder, best.parent) and not os.path.lexists(best)
        # Another rank may have just created the backup, so look again before using the last resort.
        return cls(best, target) if is_usable else cls.find(target) or cls(last_resort, target)

    @classmethod
    def all_under(cls, folder: Path) -> list["Backup"]:
        """Returns the backups of `folder`, of its entries, and of its subfolders' entries."""
        found = []
        for home in (folder.parent.parent, folder.parent, folder):
            for root in (home / name for name in listing.names_in(home) if name.startswith(PREFIX)):
                manifest = cls(root, home).read_manifest()
                if manifest and (target := Path(os.path.normpath(home / manifest.target))).is_relative_to(folder):
                    found.append(cls.find(target))
        return [each for each in found if each]

    @property
    def is_void(self) -> bool:
        return (self.root / "void").exists()

    @property
    def is_written(self) -> bool:
        return (self.root / "written").exists()

    @property
    def is_being_restored(self) -> bool:
        return (self.root / "restoring").exists()

    def note_restoring(self) -> None:
        with signals.suppress(OSError):
            (self.root / "restoring").touch()

    def note_written(self) -> None:
        with signals.suppress(OSError):
            (self.root / "written").touch()

    def make(self) -> None:
        """Creates the backup folder, with private permissions because the files' original folder may be private."""
        self.root.mkdir(mode=0o700, exist_ok=True)

    def read_manifest(self) -> Manifest | None:
        with signals.suppress(OSError, ValueError, TypeError, AttributeError):
            manifest = Manifest(**json.loads(self.manifest_path.read_bytes()))
            manifest.saved = {name: Version(*each) for name, each in manifest.saved.items()}
            if left := manifest.left_by_failure:
                manifest.left_by_failure = {name: Version(*each) for name, each in left.items()}
            return manifest
        return None

    def _new_manifest(self, entry: Entry) -> Manifest:
        self.make()
        os.utime(self.root)  # This stamps the folder by the disk's clock, which may differ from this host's.
        target, began_ns = os.path.relpath(self.target, self.root.parent), self.root.stat().st_mtime_ns
        return Manifest(target, began_ns, entry.essential, entry.rng_files, entry.on_each_node)

    def _write(self, manifest: Manifest) -> Path:
        atomic.write_atomically(self.manifest_path, json.dumps(asdict(manifest)))
        return self.manifest_path

    def take(self, entry: Entry, found: listing.Listing) -> None:
        """Backs up the old checkpoint's files. The main rank calls this before upstream's save.

        A file that is newer than the old checkpoint, such as a log or a status file, is not backed up. If an earlier
        save failed, its backup still holds the last complete copy and is kept instead.
        """
        if self.is_void:
            self.drop()
        elif earlier := self.read_manifest():
            earlier.left_by_failure = None
            for name in ("written", "restoring"):
                (self.root / name).unlink(missing_ok=True)
            return disk.flush([self._write(earlier)])
        manifest = self._new_manifest(entry)
        times = [each.mtime_ns for name, each in found.files.items() if listing.may_hold_state(name)]
        ended_ns = max(times or [manifest.began_ns])
        saved = {name: each for name, each in found.files.items() if each.mtime_ns <= ended_ns + _WRITTEN_WITH_IT_NS}
        manifest.saved, manifest.others = saved | found.crowded, sorted(found.files.keys() - saved.keys())
        to_flush, budget = [self._write(manifest)], _MOST_BYTES_COPIED
        # On overlayfs a link copies the file up from the image, so a file is linked only just before it is replaced.
        may_link = disk.file_system_of(self.target) != "overlay"
        for name, version in sorted(saved.items(), key=lambda each: each[1].size):
            is_guarded = name == THE_FILE or (checkpoint_files.is_upstreams(name) and not name.endswith(".json"))
            if not is_guarded and version.size <= min(listing.SMALL_FILE, budget):
                with signals.suppress(OSError):
                    to_flush.append(self._copy(name))
                    budget -= version.size
                    continue
            if may_link and listing.may_hold_state(name):
                self._link(name)
        disk.flush([self.root, self.files, *to_flush[:_MOST_COPIES_FLUSHED]])
        return None

    def take_folder(self, entry: Entry) -> None:
        """Moves the whole target into the backup, when upstream would delete it and then save under the same name."""
        self.drop()
        manifest = self._new_manifest(entry)
        manifest.is_moved = True
        self._write(manifest)
        atomic.rename(self.target, self.files)

    def path_of(self, name: str) -> Path:
        return self.target if name == THE_FILE else self.target / name

    def before_write(self, name: str, is_in_place: bool) -> None:
        """Backs up a file that one of upstream's writers is about to replace. Any rank and thread may call this."""
        path, copy = self.path_of(name), self.files / name
        if not stat.S_ISREG((about := path.lstat()).st_mode) or not os.access(path, os.W_OK):
            return
        links = about.st_nlink - _is_same(copy, path) - finite.holds(about)
        # The file must keep its inode if it has other hard links, or an owner that we cannot set on a new file.
        must_keep_inode = is_in_place and (links > 1 or os.geteuid() not in (0, about.st_uid))
        if not self.is_void and not os.path.lexists(copy):
            if must_keep_inode or not self._link(name):
                disk.flush([self._copy(name)])
            self.own[name] = copy.stat().st_ino
        if is_in_place and must_keep_inode and _is_same(copy, path):
            disk.flush([self._copy(name, replaces=True)])
        elif is_in_place and (_is_same(copy, path) or finite.holds(about)):
            self._replace_by_empty_file(path, about)

    def _link(self, name: str) -> bool:
        """Hard-links a file into the backup. Returns False if that is impossible, as for a mount point."""
        if not disk.shows_hard_links(self.target):
            return False
        self.make()
        (self.files / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self.path_of(name), self.files / name)
        except OSError as error:
            signals.reraise_from_handler(error)
            return isinstance(error, FileExistsError)
        return True

    def _copy(self, name: str, replaces: bool = False) -> Path:
        path, copy, draft = self.path_of(name), self.files / name, self.root / os.urandom(8).hex()
        self.make()
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(path, draft)
            _copy_attributes(path, draft)
            # Every rank backs a file up before writing it. So if no backup exists yet, our draft holds the old
            # contents.
            if replaces or not os.path.lexists(copy):
                atomic.rename(draft, copy)
        finally:
            draft.unlink(missing_ok=True)
        return copy

    def _replace_by_empty_file(self, path: Path, about: os.stat_result) -> None:
        self.make()
        (draft := self.root / os.urandom(8).hex()).touch()
        _copy_attributes(path, draft)
        os.utime(draft)
        if about.st_size > listing.SMALL_FILE:
            disk.drop_from_cache(path)  # Overwriting the file would have freed its page cache too.
        atomic.rename(draft, path)

    def names(self) -> list[str]:
        """Returns the relative names of the files in the backup."""
        return [str(each.relative_to(self.files)) for each in self.files.rglob("*") if not each.is_dir()]

    def weights_in_target(self) -> dict[str, Version]:
        """Returns the target's top-level weights files that a load would read. Only the main rank writes these."""
        if self.target.is_file():
            return {THE_FILE: version} if (version := listing.version_of(self.target)) else {}
        files = listing.of(self.target, with_subfolders=False).files
        names = [name for name in files if checkpoint_files.is_state(name) or (self.files / name).exists()]
        return {name: files[name] for name in names if checkpoint_files.may_hold_weights(name)}

    def note_failure(self) -> None:
        """Records the weights files that a failed save left.

        A restore can then tell whether the script caught the error and saved in some other way.
        """
        if manifest := self.read_manifest():
            manifest.left_by_failure = self.weights_in_target()
            self._write(manifest)

    def give_up(self) -> bool:
        """Deletes all copies and keeps other ranks from making more.

        Returns whether this process was first to do so.
        """
        self.own.clear()
        try:
            (self.root / "void").touch(exist_ok=False)
            is_first = True
        except OSError as error:
            signals.reraise_from_handler(error)
            is_first = error.errno in disk.FULL
        shutil.rmtree(self.files, ignore_errors=True)
        return is_first

    def drop(self) -> bool:
        """Deletes the backup folder in an order that is safe against a kill. Returns the result of `give_up`."""
        is_first = self.give_up()
        with signals.suppress(OSError):
            self.manifest_path.unlink()
        shutil.rmtree(self.root, ignore_errors=True)
        return is_first

    def move_files_to(self, place: Path) -> None:
        """Moves the copies to `place` once the save is complete, so that `drop` does not delete them."""
        (self.root / "void").touch()
        shutil.rmtree(place, ignore_errors=True)
        atomic.rename(self.files, place)

    def drop_own(self) -> None:
        """Deletes this rank's copies, and the folder if no other rank has any in it."""
        while self.own:
            name, inode = self.own.popitem()
            with signals.suppress(OSError):
                if (self.files / name).stat().st_ino == inode:
                    (self.files / name).unlink()
                    for parent in Path(name).parents:
                        (self.files / parent).rmdir()
        with signals.suppress(OSError):
            self.root.rmdir()


def _is_same(one: Path, other: Path) -> bool:
    return os.path.exists(one) and os.path.samefile(one, other)


def _copy_attributes(source: Path, target: Path) -> None:
    """Copies the owner, group, mode, access list and times."""
    about = source.stat()
    with signals.suppress(OSError):
        os.chown(target, about.st_uid, about.st_gid)
    shutil.copystat(source, target)
