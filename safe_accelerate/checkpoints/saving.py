"""Runs one save: writes its journal entry, makes upstream's call, and decides when the old copy may be deleted."""

import threading
import time

from ..hooks import lifecycle
from ..log import contained, say
from ..patching.call import Call
from ..runtime import state
from ..system import background, disk, heartbeat, signals
from ..system.clock import wait_until
from . import faults, finite, journal, listing, record, running, torn
from .listing import Listing
from .old_copy import OldCopy
from .peers import Peers, Phase
from .plan import Plan

# The wait for other ranks lasts this long, or as long as this rank's own save took if that is longer.
_PEER_SECONDS = 3.0
_ENTRY_SECONDS = 10.0  # A rank that died before its part of the save has been reported within this time.


class Save:
    """This rank's part in one save. The constructor writes the journal entry and the backup, and `run` saves."""

    def __init__(self, plan: Plan) -> None:
        self.target, self.thread, self._plan = plan.target, threading.get_ident(), plan
        self.upstream_seconds = 0.0  # how long the call has taken, once it has returned
        self._lock, self._patience_ends = threading.RLock(), 0.0
        lifecycle.watch_exit()
        earlier = state.current[running.Unsettled].get(self.target)
        inherited = earlier._hand_over() if isinstance(earlier, Save) else None
        job = lifecycle.current_job() if plan.is_checkpoint else None
        self._peers = Peers(job, self.target.name, plan.all_call) if job and job.store_once_joined() else None
        self._has_lost_store = bool(job and job.lost)
        self._expected = self._peers.expected() if self._peers and plan.is_writer else set()
        before = plan.list_target() if plan.is_writer else Listing({}, {})
        self._entry = plan.journal_entry(before, self._expected)
        self.old_copy = OldCopy(plan, before, self._entry)
        if plan.is_checkpoint:
            running.remove_old_entries()
            record.mark_as_model(self.target, False)
        is_new_model = plan.is_writer and not plan.is_file and listing.is_named_by_step(self.target.name)
        self._is_journaled = plan.is_checkpoint or self.old_copy.is_saved_over or is_new_model
        if self._is_journaled:
            self._entry.write()
        if self.old_copy.is_saved_over:
            self.old_copy.backup = inherited.backup if inherited else None
            if not plan.is_writer:
                self.old_copy.drop_earlier_backup(self._is_before_the_main_rank, self._is_main_rank_done_or_gone)
            self.old_copy.back_up()

    def _is_before_the_main_rank(self) -> bool:
        return not self._peers.has_main_reached(Phase.WRITING) if self._peers else self._has_lost_store

    def _is_main_rank_done_or_gone(self) -> bool:
        """Returns whether the main rank has no more use for its earlier save's backup, or may have died."""
        peers = self._peers
        return not peers or peers.has_job_failed() or peers.latest_phase_of_main() in (None, Phase.OLD_COPY_DELETED)

    @property
    def has_replaced_a_checkpoint(self) -> bool:
        """Whether this is the main rank, and it saves finite weights over an earlier checkpoint."""
        plan = self._plan
        return (
            plan.is_writer and plan.is_checkpoint and self.old_copy.is_saved_over and not finite.are_weights_nonfinite()
        )

    def _hand_over(self) -> OldCopy | None:
        """Settles this save as the next save to the same target begins.

        If a rank is still unfinished, returns the old copy for the next save to take over.
        """
        with self._lock:
            if self.settle():
                return None
            del state.current[running.Unsettled][self.target]
            return self.old_copy

    def run(self, call: Call) -> None:
        """Makes upstream's call on the calling thread, leaving its result in `call` or re-raising its error.

        If this rank has an old checkpoint to delete, it first blocks until the new files are flushed. The main rank
        then waits a limited time for the others. If they take longer, a background thread deletes the old one later.
        """
        plan, old_copy, began = self._plan, self.old_copy, time.monotonic()
        signs_of_life = self._entry.paths() if self._is_journaled else []
        if plan.is_writer and self._is_journaled:
            signs_of_life += [self.target] * (not plan.is_file)
            signs_of_life += [old_copy.backup.manifest_path] if old_copy.backup else []
        try:
            state.current[running.Writing].append(self)
            with heartbeat.touching(signs_of_life):
                call()
        except BaseException as error:
            old_copy.note_failure()
            self._entry.mark(journal.FAILED)
            if isinstance(error, Exception):
                last_file = next(reversed(old_copy.written), None)
                faults.explain_failed_save(error, plan.path, last_file, old_copy.what_is_intact)
            raise
        finally:
            state.current[running.Writing].remove(self)
        self.upstream_seconds = time.monotonic() - began
        if old_copy.backup and plan.is_writer:
            old_copy.backup.note_written()
        with heartbeat.touching(signs_of_life if old_copy.is_held else []):
            if self._flush():
                self._finish()

    def _flush(self) -> bool:
        """Flushes the new files, blocking only if this save deletes an old copy. Returns False if a write was lost."""
        plan = self._plan
        try:
            if self.old_copy.is_held or (plan.keeps_one and not plan.is_writer):
                self.old_copy.flush_new_files()
            elif plan.is_checkpoint and not disk.minds_open_files(self.target):
                background.Task(self._flush_in_background, is_loop=True)
        except OSError as error:
            signals.reraise_from_handler(error)
            self._entry.mark(journal.FAILED)
            say(f"{plan.path} could not be flushed to the disk ({error.strerror}), so the copy before it is kept.")
            return False
        return True

    def _flush_in_background(self) -> None:
        with signals.suppress(OSError):
            names = self._plan.list_target().files if self._plan.is_writer else ()
            for path in [*map(self.target.joinpath, names)] or list(self.old_copy.written):
                disk.flush([path])
            disk.flush([self.target, self.target.parent])

    def _finish(self) -> None:
        if self._peers:
            self._peers.post(Phase.WRITTEN)
        if not self.old_copy.is_held:
            self._entry.mark(journal.SAVED)
            return self._close()
        patience = max(_PEER_SECONDS, self.upstream_seconds)
        self._patience_ends = time.monotonic() + patience
        state.current[running.Unsettled][self.target] = self
        if not self.settle(patience):
            self._entry.mark(journal.SAVED)
            background.Task(self._settle_in_background, is_loop=True)
        return None

    def settle(self, seconds: float = 0.0, is_last_chance: bool = False) -> bool:
        """Deletes the old copy if the ranks have finished, and returns whether the save is settled.

        Any thread may call this. The main rank blocks for up to `seconds`. With `is_last_chance` the store is gone, so
        the files on disk decide instead.
        """
        if seconds and self._plan.is_writer and (peers := self._peers):
            with state.current.patient(seconds):
                wait_until(lambda: self._have_ranks_finished() or peers.has_job_failed(), seconds, len(self._expected))
        with self._lock:
            if state.current[running.Unsettled].get(self.target) is not self:
                return True
            if not (self._are_files_complete() if is_last_chance else self._have_ranks_finished()):
                return False
            self._close()
            del state.current[running.Unsettled][self.target]
            return True

    def _are_files_complete(self) -> bool:
        """Returns whether the journal and the files show a complete save.

        Until they do, every rank must keep its old files in case they have to be restored.
        """
        is_broken = any(each.status != journal.SAVED for each in journal.about(self.target))
        return not is_broken and not torn.damage_of(self.target, rng_files=self._entry.rng_files)

    def _have_ranks_finished(self) -> bool:
        """Returns whether the store shows that this rank may delete its old copy.

        An expected rank that has not begun in time is assumed to take no part in this save, unless the job has failed.
        """
        plan, peers = self._plan, self._peers
        if not peers:
            # The store may have died with the main rank. The files then decide, when this process exits.
            return plan.is_writer or not self._has_lost_store
        if not plan.is_writer:
            return peers.has_main_reached(Phase.OLD_COPY_DELETED)
        writing, written = peers.progress()
        if writing:
            return False
        if time.monotonic() < self._patience_ends:
            # This disk cannot show which ranks have saved on the other nodes before.
            return (peers.others if plan.on_each_node and peers.is_first_from_its_line else self._expected) <= written
        return self._expected <= written or not ((plan.on_each_node and plan.all_call) or peers.has_job_failed())

    def _settle_in_background(self) -> None:
        with contained("the end of a save"):
            pause = 0.02
            while not self.settle():
                time.sleep(pause := min(pause * 1.2, 2.0))

    def _close(self) -> None:
        plan, peers = self._plan, self._peers
        if peers and plan.is_writer:
            peers.post(Phase.OLD_COPY_DELETED)
        self.old_copy.delete()
        # Keep the entry while it may be the only pointer to a checkpoint that lacks another rank's files.
        if peers and (self._entry.on_each_node or not self._have_others_begun()):
            self._entry.mark(journal.SAVED)
            state.current[running.NoLongerNeeded].append(self._entry)
            if plan.is_writer and not self._entry.on_each_node:
                background.Task(self._remove_entry_later, is_loop=True)
        else:
            self._entry.remove()

    def _have_others_begun(self) -> bool:
        """Returns whether the ranks that this rank depends on have begun, and so have journal entries of their own."""
        assert self._peers
        if self._plan.is_writer:
            return self._expected <= set().union(*self._peers.progress())
        return self._peers.has_main_reached(Phase.WRITING)

    def _remove_entry_later(self) -> None:
        """Removes the journal entry, in the background, once the expected ranks have begun or the wait times out.

        If the job has not failed by then, a missing rank simply took no part in this save.
        """
        assert self._peers
        with contained("the end of a save"):
            wait_until(self._have_others_begun, _ENTRY_SECONDS, len(self._expected))
            if self._entry in state.current[running.NoLongerNeeded] and not self._peers.has_job_failed():
                self._entry.remove()
