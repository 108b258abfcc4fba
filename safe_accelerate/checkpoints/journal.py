"""One small file for each recent save, in the user's cache folder. A later start learns from it where to look.

An entry only says what a save set out to write, and which process made it. The checkpoint's own files decide whether it
is torn. The import reads this folder, so this module loads nothing heavy.
"""

import json
import os
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..report.text import digest
from ..runtime import state
from ..system import atomic, disk, program, signals

SAVING, SAVED, FAILED = "saving", "saved", "failed"  # the endings of an entry's name
_LIFETIME_SECONDS = 30 * 86400


@dataclass
class Script:
    """Identifies the running program. It is recorded at import, because a script may change `sys.argv` later."""

    name: str = field(default_factory=lambda: digest(program.name()))
    command: str = field(default_factory=lambda: digest(sys.argv[1:]))


@dataclass
class Entry:
    """One process's part in one save."""

    target: str  # the real path of the folder or file
    is_writer: bool  # this process writes the weights, and not only its own shard or RNG state
    essential: list[str]  # the files without which the checkpoint cannot be loaded
    # This rank's RNG file, followed by those of the expected ranks. Empty for a model or a single file.
    rng_files: list[str]
    has_other_files: bool  # the folder held more than upstream's own files beforehand
    old_mtime_ns: int  # of the newest state file in the target before the save, or 0
    on_each_node: bool
    script: str
    command: str
    machine: str
    pid: int
    started: int | None  # the process's start time, because process ids are reused
    status: str = SAVING
    touched_at: float = 0.0  # the time of the latest heartbeat; set only when the entry is read from disk

    @property
    def is_for_a_checkpoint(self) -> bool:
        return bool(self.essential or self.rng_files)

    @property
    def _stem(self) -> str:
        return f"{self.script}-{digest(self.target)}-{digest([self.machine, self.pid, self.started])}"

    @property
    def path(self) -> Path:
        return _folder() / f"{self._stem}.{self.status}"

    def paths(self) -> list[Path]:
        """Returns a list holding the entry's path, or an empty list if the user has no cache folder."""
        with signals.suppress(OSError):
            return [self.path]
        return []

    def write(self) -> None:
        """Writes the entry. If the cache is not writable, recovery has to rely on the checkpoint's files alone."""
        with signals.suppress(OSError):
            _folder().mkdir(parents=True, exist_ok=True)
            for status in (SAVED, FAILED):  # An earlier save of this process to the same target may have left one.
                self.path.with_suffix(f".{status}").unlink(missing_ok=True)
            self.path.write_text(json.dumps(asdict(self)), encoding="ascii")

    def mark(self, status: str) -> None:
        """Changes the entry's status by renaming its file, which also works on a full disk."""
        with signals.suppress(OSError):
            before, self.status = self.path, status
            atomic.rename(before, self.path)
            os.utime(self.path)

    def remove(self) -> None:
        with signals.suppress(OSError):
            self.path.unlink()

    def is_alive(self) -> bool | None:
        """Returns whether the entry's process still runs, or None if it ran on another host or in another container."""
        from ..system import processes

        if not self.machine or self.machine != processes.pid_namespace():
            return None
        return processes.start_time(self.pid) == self.started


def _folder() -> Path:
    return disk.cache_folder() / "saves"


def of_this_script() -> list[Entry]:
    return _read(f"{state.current[Script].name}-")


def about(target: Path) -> list[Entry]:
    """Returns the entries of all scripts that saved to the real path `target`."""
    return _read(f"-{digest(str(target))}-")


def _read(part_of_name: str) -> list[Entry]:
    found = []
    with signals.suppress(OSError):
        for name in (each for each in os.listdir(_folder()) if part_of_name in each):
            # A kill may have truncated the file, or its process may have just renamed it.
            with signals.suppress(OSError, ValueError, TypeError):
                known = {"status": name.rpartition(".")[2], "touched_at": (_folder() / name).stat().st_mtime}
                found.append(Entry(**json.loads((_folder() / name).read_bytes()) | known))
    return found


def remove_expired() -> None:
    """Removes the entries of scripts that were never started again."""
    with signals.suppress(OSError), os.scandir(_folder()) as files:
        for each in files:
            if time.time() - each.stat().st_mtime > _LIFETIME_SECONDS:
                os.unlink(each.path)
