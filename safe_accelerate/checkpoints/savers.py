"""The ranks that take part in one save agree, through one counter in the store, on when it can be committed.

Any of them may call, so the first save from a line waits for all ranks, and later ones for as many as came before.
"""

import contextlib
import enum
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..report.text import digest, runs
from ..runtime import policy, reporting, stacks, state, watchdog_thread
from ..runtime.job import Job
from ..runtime.records import Wait
from ..store import keys
from ..store.all_gather import AllGather
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system.clock import Deadline, wait_until

# From the start of a save, how long it waits for ranks that may never call, and for those that should.
_MAY_CALL_SECONDS, _WILL_CALL_SECONDS = 3.0, 600.0
_IDLE_SECONDS = 15.0  # the latter only while they work
_FAILING_JOB_SECONDS = 3.0
_STORE_SECONDS = 30.0
_BITS = 18
_ARRIVED, _DONE, _FAILED = 1, 1 << _BITS, 1 << 2 * _BITS
_MAIN, _CLOSED, _SHORT = (1 << 3 * _BITS + bit for bit in range(3))


class Verdict(enum.Enum):
    """What a rank is to do with the files that it has written."""

    WHOLE = "commit them, and delete older checkpoints"
    SHORT = "commit them, and delete nothing: a rank may be missing"
    FAILED = "drop them: another rank's save has raised"
    LEAVE = "leave them to the ranks that are still writing"
    UNKNOWN = "copy them into place: the ranks cannot agree"


class RankEnded(Exception):
    """A rank whose files the checkpoint needs has ended."""


class _End(enum.Enum):
    """Why a wait has ended before the awaited ranks came."""

    CALLED_OFF, TIMED_OUT, RANK_ENDED = range(3)


class _Count(NamedTuple):
    """The counter, unpacked."""

    value: int
    arrived: int
    done: int
    failed: int

    @classmethod
    def of(cls, value: int) -> "_Count":
        return cls(value, *((value >> shift) % (1 << _BITS) for shift in (0, _BITS, 2 * _BITS)))

    @property
    def stage(self) -> Hashable:
        return self.arrived, self.done == self.arrived, self.failed, self.value & _CLOSED


@dataclass
class _History:
    """What this rank knows from the job's earlier saves."""

    job: object = None
    store: JobStore | None = None
    connection: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    saves: Counter[str] = field(default_factory=Counter)  # by name
    callers: dict[Hashable, int] = field(default_factory=dict)  # by call site
    doubts: Counter[Hashable] = field(default_factory=Counter)

    def disconnect(self) -> None:
        self.connection.close()
        self.store = None


def _raise_if_store_went_with_main(job: Job) -> None:
    """For a rank that needs the main one. Its own files alone would spoil the checkpoint."""
    may_have = job.rank and job.rendezvous.hosted_by_rank_0
    if may_have and wait_until(lambda: job.lost and job.lost.refused, _FAILING_JOB_SECONDS):
        raise RankEnded


class Alone:
    """A save that needs no other rank."""

    def __init__(self, folder_name: str) -> None:
        self.folder_name, self.lacks_main = folder_name, False

    def wait_for_set_up(self, is_done: Callable[[], bool]) -> None:
        """Waits for the rank that makes the staging folder."""

    def finish_writing(self) -> Verdict:
        return Verdict.WHOLE

    def fail(self, has_a_rank_ended: bool = False) -> None:
        """Tells the other ranks."""

    def have_all_stopped_writing(self) -> bool:
        return True

    def finish_committing(self, has_committed: bool) -> bool | None:
        """Whether any rank has committed. None unless all are known to have finished."""
        return has_committed


class Together(Alone):
    """This rank's part in a save that other ranks may join, until one of them closes it."""

    def __init__(self, job: Job, store: JobStore, saved_as: str, folder_name: str, all_call: bool) -> None:
        self._job, self._store, self._history, self._began = job, store, state.current[_History], time.monotonic()
        self._site, self._is_done = stacks.call_site(), False
        self._expected = self._history.callers.get(self._site, job.world_size)
        self._will_call = all_call or self._site in self._history.callers
        self._is_failing = bool(state.current.stop.report or reporting.shared_failure(store))
        name = digest(saved_as)
        number = max(store.count(keys.SAVE.format(name, "closed")), self._history.saves[name])
        while True:
            self._name, self._number = name, (number := number + 1)
            store.set(self._key(f"rank {job.rank}"), "1")
            if not (value := store.add(self._key("count"), _ARRIVED)) & _CLOSED:
                break
        store.add(self._key("count"), _MAIN * (job.rank == 0))
        self._is_late, self._history.saves[name] = number > self._history.saves[name] + 1, number
        is_lost = _Count.of(value).failed  # the shared folder may be being deleted
        super().__init__(folder_name if is_lost else store.swap(self._key("folder"), None, folder_name))

    @classmethod
    def join(cls, job: Job, saved_as: str, folder_name: str, all_call: bool) -> "Together | None":
        """None if there is no store, or some rank runs without us."""
        if (history := state.current[_History]).job is not job.id:
            history.disconnect()
            history.job, history.saves, history.callers, history.doubts = job.id, Counter(), {}, Counter()
        is_lost = bool(job.lost)
        try:
            if (store := job.store_once_joined()) and watchdog_thread.current().is_working:
                if job.rendezvous.address and not history.store:  # one slow answer must not part a rank from the rest
                    history.store = history.connection.enter_context(job.slow_store(_STORE_SECONDS))
                store, patience = history.store or store, job.started + 2 - time.monotonic()
                if wait_until(lambda: store.count(keys.JOINED_COUNT) >= job.world_size, patience):
                    return cls(job, store, saved_as, folder_name, all_call)
        except StoreLost:
            is_lost = True
        history.disconnect()
        if is_lost and (all_call or history.callers.get(stacks.call_site(), 0) > 1):
            _raise_if_store_went_with_main(job)
        return None

    def _key(self, part: str) -> str:
        return keys.SAVE.format(self._name, f"{self._number}/{part}")

    def _count(self) -> _Count:
        return _Count.of(self._store.count(self._key("count")))

    def wait_for_set_up(self, is_done: Callable[[], bool]) -> None:
        try:
            for attempt in itertools.count():
                if is_done() or (end := self._wait(f"set-up {attempt}", self._members(), is_done)) is _End.TIMED_OUT:
                    return
                if end is _End.RANK_ENDED:
                    raise RankEnded
        except StoreLost as error:
            if not wait_until(is_done, _FAILING_JOB_SECONDS):
                raise RankEnded from error

    def finish_writing(self) -> Verdict:
        self._is_done, count = True, _Count.of(0)
        try:
            self._store.add(self._key("count"), _DONE)
            while not (verdict := self._decide(count := self._count())):
                pass
            return verdict
        except StoreLost:
            self._history.disconnect()
            if count.value & _MAIN or (self._will_call and self._expected > 1):
                _raise_if_store_went_with_main(self._job)
            return Verdict.UNKNOWN

    def _decide(self, count: _Count) -> Verdict | None:
        """None once the count may have changed."""
        self.lacks_main = not count.value & _MAIN and self._is_failing
        if count.failed and self._store.count(self._key("ended")):
            raise RankEnded
        if count.failed:
            return Verdict.FAILED
        if count.value & _CLOSED:
            self._learn(count)
            return Verdict.SHORT if count.value & _SHORT else Verdict.WHOLE
        if count.done < count.arrived:
            return self._wait_for_writers(count)
        end = self._wait_for_callers(count) if count.arrived < self._expected else _End.CALLED_OFF
        if end is _End.RANK_ENDED and (self._will_call or not count.value & _MAIN):
            raise RankEnded
        if end is not None:
            closed = count.value + _CLOSED + _SHORT * (end is not _End.CALLED_OFF)
            self._store.swap(self._key("count"), str(count.value), str(closed))
            self._store.set(keys.SAVE.format(self._name, "closed"), str(self._number))
        return None

    def _learn(self, count: _Count) -> None:
        """That a rank was slow, or the main one was missing, counts only the second time in a row."""
        history, has_main = self._history, count.value & _MAIN
        if self._is_late and not has_main:
            return
        is_doubtful = count.value & _SHORT or not has_main
        history.doubts[self._site] = history.doubts[self._site] + 1 if is_doubtful else 0
        if history.doubts[self._site] != 1:
            history.callers[self._site] = count.done

    def _wait_for_writers(self, count: _Count) -> Verdict | None:
        end = self._wait(f"writing {count.arrived}", self._members(), lambda: self._count().stage != count.stage)
        if end is _End.RANK_ENDED:
            raise RankEnded
        if end is None:
            return None
        self._store.add(self._key("committed"))
        return Verdict.UNKNOWN if self._job.rank == 0 and end is _End.TIMED_OUT else Verdict.LEAVE

    def _wait_for_callers(self, count: _Count) -> _End | None:
        # Without the main rank there are no weights.
        seconds = _WILL_CALL_SECONDS if self._will_call or not count.value & _MAIN else _MAY_CALL_SECONDS
        ranks, left = list(range(self._job.world_size)), self._began + seconds - time.monotonic()
        return self._wait(f"calling {count.arrived}", ranks, lambda: self._count().stage != count.stage, left)

    def _members(self) -> list[int]:
        ranks = range(self._job.world_size)
        if self._count().arrived == len(ranks):
            return list(ranks)
        marks = self._store.get_many(self._key(f"rank {rank}") for rank in ranks)
        return [rank for rank, mark in enumerate(marks) if mark]

    def _wait(
        self, stage: str, ranks: list[int], is_over: Callable[[], bool], seconds: float = math.inf
    ) -> _End | None:
        """With no `seconds` this stands in for the script's next collective, and the watchdog limits it likewise."""
        job, channel = self._job, f"save {self._name} {self._number}"
        timeout = max((each.timeout for each in job.groups.default), default=_WILL_CALL_SECONDS)
        wait = Wait.of(channel, 1, "the end of a save", runs(ranks), timeout, place=stacks.here(), cause="save")
        wait.all_gather, wait.is_for_a_save = f"{channel} {stage}", True
        if seconds < math.inf:
            wait.has_user_timeout, wait.limit = True, min(wait.limit, _IDLE_SECONDS)
        longest = wait.longest + 60 if policy.may_stop_hangs() else timeout
        deadline = Deadline(min(seconds, _FAILING_JOB_SECONDS if self._is_failing else longest))
        gather, end = AllGather(self._store, wait.all_gather), None

        def has_ended() -> bool:
            nonlocal end
            reason = gather.why_cancelled()
            if is_over():
                return True
            if reason == AllGather.RANK_ENDED or (state.current.stop.report and not self._is_failing):
                end = _End.TIMED_OUT if self._is_failing else _End.RANK_ENDED
            elif reason == AllGather.IDLE or deadline.is_over() or not watchdog_thread.current().is_working:
                end = _End.TIMED_OUT
            elif reason:
                end = _End.CALLED_OFF
            return end is not None

        with contextlib.nullcontext() if self._is_failing else state.current.waiting(wait):
            wait_until(has_ended, ranks=len(ranks))
        return end

    def fail(self, has_a_rank_ended: bool = False) -> None:
        with contextlib.suppress(StoreLost):
            self._store.add(self._key("ended"), int(has_a_rank_ended))
            self._store.add(self._key("count"), _FAILED + _DONE * (not self._is_done))

    def have_all_stopped_writing(self) -> bool:
        """Waits a moment. Whichever rank is the last deletes the staging folder."""
        with contextlib.suppress(StoreLost):
            return wait_until(lambda: (count := self._count()).done == count.arrived, 1.0)
        return False

    def finish_committing(self, has_committed: bool) -> bool | None:
        key, commits = self._key("committed"), self._key("commits")
        with contextlib.suppress(StoreLost):
            members, ranks = self._count().done, self._members()
            self._store.add(commits, int(has_committed))
            if self._store.add(key) < members and self._wait(key, ranks, lambda: self._store.count(key) >= members):
                return None
            self._store.delete([self._key(f"rank {self._job.rank}"), self._key("folder")])
            return None if self._count().failed else self._store.count(commits) > 0
        return None
