"""Asks a file system what it can do, without changing it."""

import ctypes
import errno
import os
import resource
import shutil
import tempfile
from pathlib import Path

from . import atomic

_TMPFS = 0x01021994
_FULL = (errno.ENOSPC, errno.EDQUOT)


def can_rename(source_folder: Path, target_folder: Path) -> bool:
    """Whether they lie on one mount. The kernel checks that before it looks for the file, so none is needed."""
    missing = f".{os.urandom(8).hex()}"
    try:
        atomic.rename(source_folder / missing, target_folder / missing)
    except OSError as error:
        return error.errno != errno.EXDEV and os.access(source_folder, os.W_OK)
    return True


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def has_room(folder: Path, size: int) -> bool:
    """Whether that many bytes fit. A quota shows only in an attempt to reserve them, which writes nothing."""
    if free_bytes(folder) < size:
        return False
    libc, about = ctypes.CDLL(None, use_errno=True), (ctypes.c_long * 32)()
    fills_memory = not hasattr(libc, "fallocate") or libc.statfs(bytes(folder), about) or about[0] == _TMPFS
    if not size or fills_memory or resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        return True
    with tempfile.TemporaryFile(dir=folder) as file:  # unlike os.posix_fallocate, this never falls back to writing
        has_failed = libc.fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))
        return not has_failed or ctypes.get_errno() not in _FULL


def drop_from_cache(path: Path) -> None:
    if hasattr(os, "posix_fadvise"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
