"""Stops a job whose script has ended and whose process does not, because the exit waits for something that never ends.

A launcher kills all ranks once one has failed, and another rank may still be saving or uploading. So every rank that is
not stuck gives regular signs on an `ExitBoard`, and a stuck rank stops only after a whole limit without any sign.
"""

import math
import sys
from typing import Any

from .. import settings
from ..report import causes
from ..report.schema import Report, Row
from ..report.text import name_ranks, name_seconds, sentence
from ..runtime import stacks, state, user_code
from ..runtime.job import Job
from ..runtime.records import Membership
from ..shutdown import alerts, policy
from ..system import interpreter
from ..watchdog import watchdog_thread
from . import leftovers, workers
from .exit_board import ExitBoard
from .leftovers import Leftover, Leftovers
from .rank_waits import BackwardThreads
from .sampler import RankSampler
from .work_meter import WorkMeter

_LIMIT_WITHOUT_A_GROUP = 1800.0  # torch's default timeout
_USUAL_EXIT_SECONDS = 0.5  # Nothing is measured during an exit that takes no longer.
_LONGEST_ROUND = 5.0
_BYTES_PER_SECOND = 2048  # A slow upload is above this, and a logger's heartbeat is below it.
_MOST_STACKS = 4
_ADVICE = {
    leftovers.THREAD: "Python waits at exit for every thread that is not a daemon.\n"
    "Start that thread with daemon=True, or have it return before the script ends.",
    leftovers.TASK: "Python waits at exit for every task of an executor, even after shutdown(wait=False).\n"
    "Have that task return before the script ends, or run it in a Thread or a Process with daemon=True.",
    leftovers.CHILD: "multiprocessing waits at exit for every child that is not a daemon.\n"
    "Start that child with daemon=True, or call its terminate() before the script ends.",
    leftovers.HANDLER: "Python runs every exit handler to its end, and this one does not return.\n"
    "Give its wait a timeout, or remove it with atexit.unregister().",
}
_ON_PURPOSE = "If it is meant to wait, put the wait in `with safe_accelerate.patience('1h'):`."


class ExitWatch:
    """Watches this rank's exit, and tells the other ranks while it runs. Only the watchdog thread uses it."""

    def __init__(self) -> None:
        self._clock = watchdog_thread.current().clock
        self._meter = WorkMeter(self._clock, _BYTES_PER_SECOND)
        self.board: ExitBoard | None = None
        self._group_timeout = _LIMIT_WITHOUT_A_GROUP
        self._ended_at = math.inf
        self._round_at = self._excused_at = self._signed_at = self._heard_at = self._clock.now
        self._signs: int | None = None
        self._is_reported = False

    @property
    def _has_ended(self) -> bool:
        return self._ended_at < math.inf

    @property
    def _limit(self) -> float:
        return settings.current.limit(self._group_timeout)

    @property
    def _round_seconds(self) -> float:
        return min(self._limit / 4, _LONGEST_ROUND if self._has_ended else math.inf)

    def note_timeout(self, job: Job) -> None:
        """Remembers the job's timeout, which also applies after the script has destroyed the process group."""
        self._group_timeout = min((each.timeout for each in job.groups.default), default=self._group_timeout)

    def tick(self, sampler: RankSampler) -> None:
        """Gives or reads the signs of life if that is due. If the job's exit is stuck, it may not return."""
        rank, now = state.current, self._clock.now
        if rank.is_exiting or self._is_reported or "hangs" in settings.current.disable:
            return
        if rank.job:
            self.note_timeout(rank.job)
        if not self._has_ended and interpreter.has_script_ended():
            self._ended_at = self._round_at = self._excused_at = self._signed_at = self._heard_at = now
        if now - self._ended_at >= _USUAL_EXIT_SECONDS:
            self._measure(sampler)
        # One round comes just as the limit runs out.
        is_overdue = self._has_ended and self._quiet_for >= self._limit > self._round_at - self._quiet_since
        if (now - self._round_at >= self._round_seconds or is_overdue) and (member := rank.membership):
            self._round_at = now
            self._take_a_round(self._board_of(member))

    @property
    def _quiet_since(self) -> float:
        return max(self._excused_at, self._heard_at)

    @property
    def _quiet_for(self) -> float:
        return self._clock.now - self._quiet_since

    def _board_of(self, member: Membership) -> ExitBoard:
        if self.board is None or self.board.member != member:
            if self.board:
                self.board.close()
            self.board = ExitBoard(member)
        return self.board

    def _measure(self, sampler: RankSampler) -> None:
        """Notes whether this rank is working, or is in a wait that something else times."""
        rank = state.current
        if self._meter.is_due(self._limit):
            address = rank.membership and rank.membership.address
            self._meter.sample(lambda *_: None, address[1] if address else None)
        is_timed = sampler.waits or rank.running or rank.saving or rank.patience_left() or alerts.are_running()
        is_attended = sampler.is_debugging or interpreter.is_interactive() or sys.flags.inspect
        self._excused_at = self._clock.now if is_timed or is_attended else max(self._excused_at, self._meter.worked_at)

    def _take_a_round(self, board: ExitBoard) -> None:
        """Gives a sign unless this rank is idle in its exit, and stops the job if no rank has given one for long."""
        if not self._has_ended:
            board.give_a_sign()
            return
        now = self._clock.now
        left = Leftovers() if now - self._excused_at >= self._limit / 2 else None
        if left and not self._is_stuck(left):
            self._excused_at = now
        if self._excused_at > self._signed_at:
            self._signed_at = now
            board.give_a_sign()
        signs, before = board.signs(), self._signs
        self._signs, self._heard_at = signs, self._heard_at if before in (None, signs) else now
        # Ranks that cannot be seen may be working, and get as long as any working rank is waited for.
        needed = self._limit if board.sees_all_ranks else settings.current.longest_wait(self._group_timeout)
        if left and self._quiet_for >= needed and self._meter.is_sure:
            self._stop(board, left.waited_for)

    def _is_stuck(self, left: Leftovers) -> bool:
        """Returns whether there is enough evidence that an idle exit will never end, or that the job has failed anyway.

        Mere idleness counts only if TIMEOUT is set and the script has done its training.
        """
        rank = state.current
        if not left.waited_for or left.waits_for_a_disk:
            return False
        if interpreter.uncaught_error():
            return True
        has_left = rank.job is None and rank.membership is not None and rank.membership.world_size > 1
        is_done = has_left or rank.training_calls or rank[BackwardThreads]
        is_done = is_done or left.waited_for[0].kind == leftovers.HANDLER
        return not left.may_be_the_program and (bool(settings.current.timeout and is_done) or left.is_deadlocked)

    def _stop(self, board: ExitBoard, left: list[Leftover]) -> None:
        """Collects the notes of the other stuck ranks, and has the policy report the job and end this rank."""
        self._is_reported, member, own = True, board.member, _note(board.member.rank, left)
        board.post(own)
        policy.wait_for_stuck_ranks(lambda: len(board.notes()) + 1 == member.world_size, self._round_seconds + 1)
        notes = dict(sorted((board.notes() | {member.rank: own}).items()))

        def are_others_busy() -> bool:
            board.post(own | {"is_done": True})
            return any(not note.get("is_done") for note in board.notes().values())

        report = _report(notes, self._clock.now - self._excused_at, member)
        has_failed = any(note["error"] for note in notes.values())
        policy.stop_after_the_script(report, board.claim_the_report(), board.store, has_failed, are_others_busy)


def on_shut_down() -> None:
    """Handles SHUT_DOWN by closing the board's connection and file."""
    if (watch := state.current.get(ExitWatch)) and watch.board:
        watch.board.close()


def _note(rank: int, left: list[Leftover]) -> dict[str, Any]:
    """Describes what this rank's exit waits for, as JSON values."""
    lines = []
    for each in left[:_MOST_STACKS]:
        where = f"{sentence(each.title)} of rank {rank}"
        if each.stack:
            lines += [f"{where}, innermost call last:", *(f"  {line}" for line in user_code.format_stack(each.stack))]
        else:
            lines.append(f"{where} shows no Python stack; try `py-spy dump --native --pid {each.native_id}`.")
    lines += [f"{len(left) - _MOST_STACKS:,} more are left."] if len(left) > _MOST_STACKS else []
    error = stacks.describe_error(interpreter.uncaught_error())
    row = stacks.own_row(
        f"exit waits for {left[0].kind}", user_code.place(left[0].stack or workers.start_of(left[0].native_id))
    )
    kinds = list(dict.fromkeys(each.kind for each in left))
    return {"row": list(row), "title": left[0].title, "kinds": kinds, "stack": lines, "error": error and error.text}


def _report(notes: dict[int, dict[str, Any]], seconds: float, member: Membership) -> Report:
    rows = [Row.decode(note["row"]) for note in notes.values()]
    first, error = next(iter(notes.values())), next(filter(None, (note["error"] for note in notes.values())), None)
    summary = (
        f"the script has {'failed' if error else 'ended'}, but {name_ranks(notes)} cannot exit: {first['title']} has "
        f"done no work for {name_seconds(seconds)}" + (f", {rows[0].place}" if rows[0].place else "")
    )
    kinds = dict.fromkeys(kind for note in notes.values() for kind in note["kinds"])
    advice = [*(_ADVICE[kind] for kind in kinds), f"The script's own error was {error}" if error else _ON_PURPOSE]
    # A finished job must not be run again. For a failed one, its error decides.
    retryable = bool(error and causes.of_error(error).retryable)
    # A failed job has a report for its error already, and a launch gets only one.
    details = {
        "stack": first["stack"],
        "world_size": member.world_size,
        "launch": member.launch + "-exit" * bool(error),
    }
    return Report.of("stuck_call", summary, "\n".join(advice), rows, notes, retryable, **details)
