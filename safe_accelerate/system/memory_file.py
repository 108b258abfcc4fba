"""In-memory files (memfd). Each is visible in /proc to its owner only, and disappears with its last holder."""

import contextlib
import ctypes
import math
import os
import time
from collections.abc import Iterator


class MemoryFile:
    """An in-memory file that holds one string. Creating it raises OSError outside Linux, and in some sandboxes."""

    def __init__(self, name: str, owns_descriptor: bool = True) -> None:
        """Without `owns_descriptor` the descriptor is never closed, so that the script may close it and reuse it."""
        create = getattr(ctypes.CDLL(None), "memfd_create", lambda *_: -1)  # conda's Python lacks os.memfd_create
        if (descriptor := create(name.encode(), 1)) < 0:  # closed on exec
            raise OSError("this system has no files in memory")
        self._file, self._text = os.fdopen(descriptor, "r+b", buffering=0, closefd=owns_descriptor), ""
        self.descriptor: int = descriptor
        self._identity = os.fstat(descriptor)

    @property
    def is_still_open(self) -> bool:
        """Whether the descriptor still refers to this file. It raises OSError if the descriptor is closed."""
        return os.path.samestat(self._identity, os.fstat(self.descriptor))

    def write(self, text: str) -> None:
        if text != self._text:
            os.pwrite(self._file.fileno(), text.encode() + b"\0", 0)
            self._text = text

    def close(self) -> None:
        self._file.close()

    @staticmethod
    def read(descriptor: int) -> str:
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).partition(b"\0")[0].decode()

    @staticmethod
    def read_from(pid: int, name: str, oldest: float = math.inf) -> str:
        """Returns the text of process `pid`'s in-memory file called `name`.

        The text is empty if there is no such file, or if it was last touched over `oldest` seconds ago.
        """
        for path in (path for path, each in held_by(pid) if each == name):
            with open(path, "rb") as file:
                is_fresh = time.time() - os.fstat(file.fileno()).st_mtime <= oldest
                return MemoryFile.read(file.fileno()) if is_fresh else ""
        return ""


def held_by(pid: int | str) -> Iterator[tuple[str, str]]:
    """Yields the /proc path and the name of each in-memory file that the process has open."""
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with contextlib.suppress(OSError):
                if (target := os.readlink(link)).startswith("/memfd:"):
                    yield link.path, target.removeprefix("/memfd:").removesuffix(" (deleted)")
