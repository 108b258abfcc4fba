"""Names the staging folders, and clears those of saves that were killed."""

import os
import re
import shutil
import time
from pathlib import Path

from ..report.text import digest
from ..runtime import state
from ..runtime.job import launch_from_environment
from ..system import processes, signals
from . import merge

JOURNAL = "journal.json"
_NAME = re.compile(r"[._]unfinished-save-([0-9a-f]{8})-(\d{1,9})-([0-9a-f]{8})-([0-9a-f]{8})-[0-9a-f]{8}")
# Whether a process on another host still runs shows only in how long its files have been untouched.
_SAME_SAVE_SECONDS, _ANY_SAVE_SECONDS, _JOURNAL_SECONDS = 30, 3600, 5


def new_name(saved_as: str, prefix: str = ".") -> str:
    """It tells who owns the folder: the host, the process, the launch, and the checkpoint."""
    return f"{prefix}unfinished-save-{_host()}-{os.getpid()}-{_launch()}-{digest(saved_as)[:8]}-{os.urandom(4).hex()}"


def clear(folder: Path, saved_as: str | None = None, but: str = "") -> None:
    """Finishes the commits that had begun, and deletes the rest. A running save is left alone. A load gives no name."""
    with signals.suppress(OSError):
        for name in os.listdir(folder):
            if (owner := _NAME.fullmatch(name)) and name != but and not (folder / name).is_symlink():
                with signals.suppress(OSError, ValueError, KeyError, TypeError):
                    if _is_abandoned(folder / name, saved_as, *owner.groups()):
                        with signals.suppress(FileNotFoundError):
                            merge.finish(folder / name / JOURNAL)
                        remove(folder / name)


def remove(root: Path) -> None:
    with signals.suppress(OSError):
        (root / JOURNAL).unlink()
    shutil.rmtree(root, ignore_errors=True)


def _host() -> str:
    return digest(processes.pid_namespace() or os.uname().nodename)[:8]


def _launch() -> str:
    return digest(member.launch if (member := state.current.membership) else launch_from_environment())[:8]


def _is_abandoned(root: Path, saved_as: str | None, host: str, pid: str, launch: str, checkpoint: str) -> bool:
    if host == _host() and processes.state_of(int(pid)) == "gone":
        return True
    age = time.time() - max(each.lstat().st_ctime for each in (root, *map(root.joinpath, merge.names_under(root))))
    if host == _host() or launch == _launch():
        return age > 24 * _ANY_SAVE_SECONDS  # the process id has been used again
    if (root / JOURNAL).exists():  # finishing it beside its owner would do no harm
        return age > _JOURNAL_SECONDS
    return age > (_SAME_SAVE_SECONDS if checkpoint == digest(saved_as)[:8] else _ANY_SAVE_SECONDS)
