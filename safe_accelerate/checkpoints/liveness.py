"""Decides whether a save may still be running. Recovery moves and restores nothing until the save is over."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from ..log import say
from ..system import heartbeat
from . import journal, listing
from .backup import Backup
from .journal import Entry

_POLL_SECONDS = 0.25


def is_over(target: Path, entries: Sequence[Entry], backup: Backup | None = None, may_wait: bool = False) -> bool:
    """Returns whether a save is over: its processes are known to have stopped, or nothing has changed for a minute.

    Pass `may_wait` only for a save that is known to have a heartbeat. The call then blocks until that minute has passed
    or a file changes.
    """
    found = {(each.status, each.is_alive()) for each in entries}
    alive = {is_alive for _, is_alive in found}
    has_stopped = bool(found & {(journal.SAVING, False), (journal.FAILED, False), (journal.FAILED, True)})
    if (journal.SAVING, True) in found or (True in alive and not has_stopped):
        return False
    # A folder's heartbeat is its own modification time. A single file's heartbeat is on its backup's manifest.
    paths = [target, *([backup.manifest_path] if backup and not target.is_dir() else [])]
    changed_at = listing.last_change(paths)
    # A change after the last heartbeat was made by a job that is not in this journal.
    is_current = changed_at <= max((each.touched_at for each in entries), default=0) + heartbeat.MARGIN_SECONDS
    if is_current and (alive == {False} or (has_stopped and (journal.SAVING, None) not in found)):
        return True
    seconds = min(changed_at + heartbeat.SILENCE_SECONDS - time.time(), heartbeat.SILENCE_SECONDS)
    if seconds <= 0 or (backup and backup.is_being_restored):
        return True
    return may_wait and _stays_unchanged(paths, changed_at, backup, seconds)


def _stays_unchanged(paths: Sequence[Path], changed_at: float, backup: Backup | None, seconds: float) -> bool:
    began, has_said = time.monotonic(), bool(os.environ.get("LOCAL_RANK", "").strip("0"))
    while (waited := time.monotonic() - began) < seconds:
        time.sleep(_POLL_SECONDS)
        if listing.last_change(paths) != changed_at or (backup and not backup.manifest_path.exists()):
            # A change during a restore comes from another rank of this job, and not from the save.
            return bool(backup and backup.is_being_restored)
        if waited > heartbeat.MARGIN_SECONDS and not has_said:
            has_said = True
            say(
                f"{paths[0]} was being saved elsewhere. This job waits {seconds - waited:.0f} s to see if that is over."
            )
    return True
