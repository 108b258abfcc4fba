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
    """Our folder in the user's cache. It may not exist yet. Raises FileNotFoundError if the user has no cache."""
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):  # anything else would land in the job's folder
            return Path(base, "safe_accelerate")
    raise FileNotFoundError("there is no cache folder")


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def file_system_of(path: Path) -> str:
    """The type of the mount that holds that absolute path, such as "ext4". Every mount of a bucket gives "bucket"."""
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
    """Whether a file that we hold open there could make the script's deletion of its folder fail, as on NFS."""
    return file_system_of(path).startswith(("nfs", "fuse", "bucket", "cifs", "smb"))


def shows_hard_links(path: Path) -> bool:
    """False on FUSE, where two names of one file may each have their own inode number and a stale count of links."""
    return not file_system_of(path).startswith(("fuse", "bucket"))


def can_rename(source_folder: Path, target_folder: Path) -> bool:
    """Whether they lie on one mount. The kernel checks that before it looks for the file, so none is needed."""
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
    """Whether that many bytes fit there. A quota shows only in an attempt to reserve them, which writes nothing."""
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
    """Puts these files' data, or these folders' names, on their disk. Raises OSError only if a write has been lost."""
    if len(paths) > _MOST_FILES_FLUSHED_ONE_BY_ONE:
        return flush_file_system(next(iter(paths)).parent)
    for path in paths:
        _flush(path, os.fsync)
    return None


def flush_file_system(path: Path) -> None:
    """Flushes the whole file system that holds it. For thousands of files that is quicker than one call for each."""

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
    if hasattr(os, "posix_fadvise"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
