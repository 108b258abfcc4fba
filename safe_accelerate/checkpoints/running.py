"""Tracks this process's unfinished saves. It imports nothing heavy, because every `torch.save` consults it."""

import os
import sys
import threading
from collections import deque
from pathlib import Path
from typing import Any, Protocol

from ..runtime import state
from ..system import signals
from .journal import Entry

_SECONDS_AT_THE_END = 60.0


class OldCopyHooks(Protocol):
    """What the guards on writers and on rotation need of `old_copy.OldCopy`."""

    def before_write(self, path: Path, is_in_place: bool) -> None: ...
    def make_room_after(self, error: Exception, path: Path, thing: Any) -> bool: ...
    def put_off_deletion(self, checkpoint: Path) -> bool: ...


class OpenSave(Protocol):
    """What the other modules need of `saving.Save`."""

    target: Path
    thread: int

    @property
    def old_copy(self) -> OldCopyHooks: ...
    def settle(self, seconds: float = 0.0, is_last_chance: bool = False) -> bool: ...


class Writing(list[OpenSave]):
    """The saves in which upstream's call is running, the innermost last."""


class Unsettled(dict[Path, OpenSave]):
    """Maps a target to its save that has returned but keeps the old copy, because another rank has not finished."""


class SavedPaths(deque[str]):
    """The absolute paths of the latest saves that have returned."""

    def __init__(self) -> None:
        super().__init__(maxlen=16)


class NoLongerNeeded(list[Entry]):
    """The journal entries to remove when this process next saves a checkpoint, or exits cleanly."""


def covering(path: Any) -> tuple[OpenSave, Path] | None:
    """Returns the running save whose target is or contains `path`, together with the real path, or else None."""
    if (saves := state.current[Writing]) and isinstance(path, str | os.PathLike):
        with signals.suppress(OSError, ValueError):
            real = Path(os.path.realpath(os.fsdecode(path)))
            return next(((each, real) for each in saves[::-1] if real.is_relative_to(each.target)), None)
    return None


def on_this_thread() -> OpenSave | None:
    return next((each for each in state.current[Writing][::-1] if each.thread == threading.get_ident()), None)


def remove_old_entries() -> None:
    while entries := state.current[NoLongerNeeded]:
        entries.pop().remove()


def on_leave(_job: object, error: BaseException | None) -> None:
    """Handles LEAVE by settling the open saves while the store can still show the other ranks' progress.

    Blocks for up to a minute for each save, unless the script has failed.
    """
    for save in list(state.current[Unsettled].values()):
        save.settle(0 if error else _SECONDS_AT_THE_END)


def on_shut_down() -> None:
    """Handles SHUT_DOWN by settling the open saves and removing their journal entries.

    After a failure the entries stay, so that the next start checks what the other ranks left.
    """
    if state.current.stop.report is None and not hasattr(sys, "last_value"):
        for save in list(state.current[Unsettled].values()):
            save.settle(is_last_chance=True)
        if not state.current[Unsettled]:
            # This process cannot know whether the other nodes have exited cleanly too.
            state.current[NoLongerNeeded][:] = [each for each in state.current[NoLongerNeeded] if not each.on_each_node]
            remove_old_entries()
