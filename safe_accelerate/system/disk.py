"""Asks a file system what it can do and how much room it has, and flushes files to it."""

import ctypes
import errno
import functools
import os
import resource
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from . import atomic, signals

FULL = (errno.ENOSPC, errno.EDQUOT)
_LOST_WRITES = (errno.EIO, *FULL)
_MOST_FILES_FLUSHED_ONE_BY_ONE = 64
_BUCKETS = ("s3fs", "mountpoint-s3", "gcsfuse", "blobfuse", "rclone", "goofys", "geesefs")

flushing: set[int] = set()  # the descriptors for which some thread waits for the disk


def cache_folder() -> Path:
    """Returns our folder in the user's cache, which may not exist yet.

    Raises FileNotFoundError if there is no cache.
    """
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):  # anything else would land in the job's folder
            return Path(base, "safe_accelerate")
    raise FileNotFoundError("there is no cache folder")


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def file_system_of(path: Path) -> str:
    """Returns the file system type of an absolute path, such as "ext4", or "bucket" for a mounted object store."""
    existing = _existing(path)
    return _file_system(existing.stat().st_dev, existing if existing.is_dir() else existing.parent)


@functools.lru_cache(maxsize=64)
def _file_system(_device: int, folder: Path) -> str:
    import psutil

    mounts = [each for each in reversed(psutil.disk_partitions(all=True)) if folder.is_relative_to(each.mountpoint)]
    if (mount := max(mounts, key=lambda each: len(each.mountpoint), default=None)) is None:
        return ""
    is_bucket = mount.fstype.startswith("fuse") and any(name in f"{mount.fstype} {mount.device}" for name in _BUCKETS)
    return "bucket" if is_bucket else mount.fstype


def minds_open_files(path: Path) -> bool:
    """Returns whether a file that we keep open at `path` could make the deletion of its folder fail, as on NFS."""
    return file_system_of(path).startswith(("nfs", "fuse", "bucket", "cifs", "smb"))


def shows_hard_links(path: Path) -> bool:
    """Returns whether `stat` reliably shows hard links at `path`.

    On FUSE, two names of one file may each have their own inode number and a stale link count.
    """
    return not file_system_of(path).startswith(("fuse", "bucket"))


def can_rename(source_folder: Path, target_folder: Path) -> bool:
    """Returns whether files can be renamed from one folder to the other, which needs both on the same mount.

    The kernel checks the mounts before it looks for the file, so the test renames a file that does not exist.
    """
    missing = f".{os.urandom(8).hex()}"
    try:
        atomic.rename(source_folder / missing, target_folder / missing)
    except OSError as error:
        signals.reraise_from_handler(error)
        return error.errno == errno.ENOENT and os.access(target_folder, os.W_OK)
    return True


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(_existing(path)).free


def has_room(path: Path, size: int) -> bool:
    """Returns whether `size` bytes fit at `path`. To detect a quota it tries to reserve them, which writes no data."""
    import tempfile

    if (kind := file_system_of(path)) == "bucket":
        return True
    if free_bytes(path) < size:
        return False
    libc, is_limited = ctypes.CDLL(None, use_errno=True), resource.getrlimit(resource.RLIMIT_FSIZE)[0] >= 0
    if not size or is_limited or kind == "tmpfs" or kind.startswith("fuse") or not hasattr(libc, "fallocate"):
        return True
    with signals.suppress(OSError), tempfile.TemporaryFile(dir=_existing(path)) as file:
        # Unlike os.posix_fallocate, this never falls back to writing.
        has_failed = libc.fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))
        return not has_failed or ctypes.get_errno() not in FULL
    return True


def flush(paths: Collection[Path]) -> None:
    """Fsyncs these files or folders, blocking until that is done. Raises OSError only if a write has been lost."""
    if len(paths) > _MOST_FILES_FLUSHED_ONE_BY_ONE:
        return flush_file_system(next(iter(paths)).parent)
    for path in paths:
        _flush(path, os.fsync)
    return None


def flush_file_system(path: Path) -> None:
    """Flushes the entire file system that holds `path`. For thousands of files that is faster than an fsync each."""

    def syncfs(descriptor: int) -> None:
        if (function := getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)) and function(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    _flush(path, syncfs)


def _flush(path: Path, function: Callable[[int], None]) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            flushing.add(descriptor)
            function(descriptor)
        finally:
            flushing.discard(descriptor)
            os.close(descriptor)
    except OSError as error:
        if error.errno in _LOST_WRITES or signals.is_from_a_handler(error):
            raise


def drop_from_cache(path: Path) -> None:
    """Asks the kernel to drop the file from the page cache."""
    if hasattr(os, "posix_fadvise"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
