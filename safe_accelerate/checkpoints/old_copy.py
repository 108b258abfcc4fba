"""The complete copy that a save replaces: the files that it saves over, or the checkpoint that its rotation deletes."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..compat import checkpoint_files
from ..log import say
from ..runtime import state
from ..store import once
from ..system import disk, signals
from . import aside, faults, finite, listing, recovery, rescued, restore, room, torn
from .backup import Backup
from .journal import Entry
from .listing import THE_FILE, Listing
from .plan import Plan

# Of the small files that a hook writes with `torch.save`, only this many are backed up as they are written.
_MOST_SMALL_FILES = 64


class OldCopy:
    """Keeps the old copy from the start of upstream's call until `delete`. If it cannot, the save goes on anyway."""

    def __init__(self, plan: Plan, before: Listing, entry: Entry) -> None:
        self._plan, self._target, self._before, self._entry = plan, plan.target, before, entry
        self.backup: Backup | None = None
        self.rotated: list[Path] = []  # the checkpoints that upstream's rotation chose and we have not deleted yet
        self.written: dict[Path, None] = {}  # the files that upstream's writers have opened, in order
        self.is_saved_over = self._is_saved_over()
        self._kept_in = rescued.place_for_old_copy(self._target) if plan.is_checkpoint and self.is_saved_over else None

    def _is_saved_over(self) -> bool:
        plan = self._plan
        if plan.is_file or plan.is_numbered:
            return plan.is_file
        # After a failed save, the only complete copy may be in the backup.
        if plan.is_writer and (backup := Backup.find(self._target)) and backup.read_manifest():
            return True
        if not plan.is_checkpoint:
            return any(map(checkpoint_files.may_hold_weights, listing.names_in(self._target)))
        if plan.is_writer:
            return torn.has_marker(self._target)
        return any((self._target / name).exists() for name in self._entry.rng_files)

    @property
    def is_held(self) -> bool:
        """Whether this rank has anything to delete at the end."""
        return bool(self.rotated or (self.backup and (self._plan.is_writer or self.backup.own)))

    @contextlib.contextmanager
    def _or_no_backup(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            signals.reraise_from_handler(error)
            if self.backup:  # A backup that lacks a file would restore a mixture of two saves.
                self.backup.give_up()

    # Saving over the old copy.

    def drop_earlier_backup(self, is_before_main: Callable[[], bool], is_main_done: Callable[[], bool]) -> None:
        """Deletes the backup that the main rank has left of a complete save. The other ranks call this.

        On NCCL a rank can reach its next save after the main rank has died. That backup would keep it from making its
        own, and the checkpoint would be left with this rank's later files.
        """
        with signals.suppress(OSError):
            if (backup := Backup.find(self._target)) and (backup.is_void or backup.is_written) and is_before_main():
                manifest = backup.read_manifest()
                if backup.is_void or (manifest and restore.is_new_one_better(backup, manifest) and is_main_done()):
                    backup.drop()

    def back_up(self) -> None:
        """Starts the backup, before upstream's call. The main rank backs files up now, other ranks as they write."""
        with self._or_no_backup():
            self.backup = self.backup or Backup.of(self._target)
            if self.backup and self._plan.is_writer:
                if self._must_go_first():
                    self._give_up()
                else:
                    self.backup.take(self._entry, self._before)

    def before_write(self, path: Path, is_in_place: bool) -> None:
        """Backs up `path` just before one of upstream's writers opens it. Any thread may call this."""
        is_again, self.written[path] = path in self.written, None
        if not self.backup or is_again or not os.path.lexists(path):
            return
        name = THE_FILE if path == self._target else str(path.relative_to(self._target))
        with self._or_no_backup():
            is_due = len(self.written) <= _MOST_SMALL_FILES or checkpoint_files.is_upstreams(name)
            if is_due or path.stat().st_size > listing.SMALL_FILE:
                self.backup.before_write(name, is_in_place)

    # Rotation.

    def put_off_deletion(self, checkpoint: Path) -> bool:
        """Returns whether upstream's rotation must skip deleting `checkpoint`.

        The guard on `rmtree` calls this on the saving thread. A postponed deletion is done by `delete`.
        """
        if checkpoint.parent != self._target.parent:
            return False
        if checkpoint != self._target and not finite.may_be_deleted(checkpoint):
            return True
        with signals.suppress(OSError):
            if checkpoint in state.current[recovery.PassedOver] and not torn.is_complete(checkpoint):
                recovery.set_aside(checkpoint, "is torn")
                return True
            if self._has_flushed_a_newer_one(checkpoint):
                return False
        self.rotated.append(checkpoint)
        with signals.suppress(OSError):
            # Trainer rotates only after it has written everything, so an early deletion would not help it.
            if self._plan.is_numbered and self._must_go_first():
                self._give_up()
        return checkpoint != self._target or self._move_out_of_the_way()

    def _has_flushed_a_newer_one(self, checkpoint: Path) -> bool:
        """Returns whether an earlier save left a complete checkpoint newer than `checkpoint`, and flushes it if so.

        This seldom blocks, because that save already began the flush.
        """
        rng_files = list(filter(checkpoint_files.is_rng_state, listing.names_in(checkpoint)))
        for each in listing.newer_than(checkpoint):
            is_earlier = each != self._target and each not in self.rotated
            if is_earlier and torn.has_marker(each) and not torn.damage_of(each, rng_files=rng_files):
                _flush(each, listing.of(each))
                return True
        return False

    def _move_out_of_the_way(self) -> bool:
        """Moves the target into a backup when automatic naming reuses the name of the checkpoint being rotated out.

        Returns whether upstream must skip its deletion.
        """
        if self._target not in self.rotated:
            return True
        self.rotated.remove(self._target)
        with self._or_no_backup():
            if (backup := Backup.of(self._target)) and not backup.root.is_relative_to(self._target):
                self.backup, self._before = backup, Listing({}, {})
                backup.take_folder(self._entry)
                return True
        return False

    # A disk with room for only one copy.

    def _size(self, is_surely_replaced: bool = False) -> int:
        """Returns the old copy's size in bytes.

        `is_surely_replaced` leaves out tensor files that a save may not write, such as a dataset.
        """
        size = sum(map(aside.size_of, self.rotated))
        if not self.backup or self.backup.is_void:
            return size
        names = [name for name in self._before.files if listing.may_hold_state(name)]
        if is_surely_replaced and not self._plan.is_file:
            names = [name for name in names if checkpoint_files.is_state(name) or checkpoint_files.is_per_rank(name)]
        replaced = sum(self._before.files[name].size for name in names)
        # The backup holds more than the target does after a failed save, or if the whole folder was moved.
        return size + max(replaced, aside.size_of(self.backup.files))

    def _may_go_early(self) -> bool:
        return not (self._kept_in or (self._plan.is_checkpoint and finite.are_weights_nonfinite()))

    def _must_go_first(self) -> bool:
        return self._may_go_early() and room.must_delete_first(
            self._target, self._size(is_surely_replaced=True), self._plan.least_bytes()
        )

    def make_room_after(self, error: Exception, path: Path, thing: Any) -> bool:
        """Deletes the old copy if a writer failed on a full disk and the rest of the save would then fit.

        Returns whether the writer should try again. `thing` is the object that was being written to `path`.
        """
        with signals.suppress(OSError):
            if self.is_held and self._size() and faults.error_number(error, path) in disk.FULL and self._may_go_early():
                sizes = {each: getattr(listing.version_of(each), "size", 0) for each in list(self.written)}
                rest = max(self._plan.least_bytes() - sum(sizes.values()), room.bytes_in(thing) - sizes[path])
                if room.would_fit(self._target, self._size(), rest):
                    self._give_up()
                    return True
        return False

    def _give_up(self) -> None:
        if once.claim("no room for two checkpoints"):
            say(
                f"the disk has no room for {self._plan.path} beside the copy that it replaces, so that copy goes "
                "first. A kill during such a save can leave no complete one."
            )
        self._delete_rotated()
        if self.backup:
            self.backup.make()
            self.backup.give_up()

    # The end of the save.

    def note_failure(self) -> None:
        """Keeps the backup for the next start or load, unless the failed save changed nothing."""
        with signals.suppress(OSError):
            if (backup := self.backup) and self._plan.is_writer:
                if backup.is_void or not restore.has_changes(backup):
                    backup.drop()
                else:
                    backup.note_failure()

    def what_is_intact(self) -> str:
        """Returns one or two sentences on what has survived, for the report of a failed save."""
        backup = self.backup
        if backup and backup.files.exists() and not backup.is_void:
            kept = f"The files that it was replacing are kept in {backup.root}, and the next start puts them back."
            lost = ", ".join(restore.lost_files(backup)[:3])
            return kept + (f" There is no old copy of {lost}, which the save has changed in place." if lost else "")
        if self.is_saved_over and self._before.files:
            is_intact = self._plan.list_target() == self._before
            return "It has changed no file." if is_intact else "It has written over old files that could not be kept."
        if self._plan.is_checkpoint and (complete := torn.complete_before(self._target)):
            return f"The newest complete checkpoint is {self._plan.path.with_name(complete.name)}."
        return faults.MAY_BE_TORN

    def flush_new_files(self) -> None:
        """Flushes the files that must be on disk before the old copy is deleted. Raises OSError if a write was lost."""
        plan, folder = self._plan, self._target.parent if self._plan.is_file else self._target
        if self.rotated:
            return _flush(folder, plan.list_target())
        if not self.backup:
            return disk.flush([*self.written, folder])
        now = plan.list_target().files if plan.is_writer else {}
        changed = [name for name, version in now.items() if version != self._before.files.get(name)]
        # Small files from a hook that were not backed up are not flushed, since there may be thousands.
        return disk.flush({*map(self.backup.path_of, [*changed, *self.backup.own]), folder})

    def delete(self) -> None:
        """Deletes this rank's part of the old copy, or moves the backup aside if a rescue wants it kept."""
        if self.backup and self._plan.is_writer:
            with signals.suppress(OSError):
                if self._kept_in and self.backup.files.exists():
                    aside.make_home(self._kept_in)
                    self.backup.move_files_to(self._kept_in)
            self.backup.drop()
        elif self.backup:
            self.backup.drop_own()
        self._delete_rotated()

    def _delete_rotated(self) -> None:
        while self.rotated:
            shutil.rmtree(self.rotated.pop(0), ignore_errors=True)


def _flush(folder: Path, found: Listing) -> None:
    if found.crowded:
        return disk.flush_file_system(folder)
    files = [folder / name for name in found.files]
    return disk.flush([*files, *{each.parent for each in files} | {folder, folder.parent}])
