"""Changes files whole or not at all, and flushes them."""

import ctypes
import errno
import os
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_LOST_WRITES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)


def write_atomically(path: Path, text: str, overwrite: bool = True) -> None:
    """Writes it. Without `overwrite`, raises FileExistsError if it is there or another process is writing it."""
    draft = Path(f"{path}.{os.urandom(4).hex()}.part" if overwrite else f"{path}.part")
    with draft.open("x", encoding="utf-8") as file:
        try:
            if not overwrite and path.exists():
                raise FileExistsError(path)
            file.write(text)
            file.flush()
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)


def exchange(one: Path, other: Path) -> bool:
    """Swaps two folders in one step. False where that cannot be done, as on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(renameat2 and renameat2(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0)


def flush(path: Path) -> None:
    """Puts a file's data, or a folder's names, on the disk. One that is gone, or cannot be flushed, is passed over."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in _LOST_WRITES:
            raise
