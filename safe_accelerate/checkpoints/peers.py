"""Shares each rank's progress with a save through the store. Only a rank that holds an old copy waits for others.

Any subset of ranks may call a save. The ranks that took part in the last save from the same line of the script are
expected again.
"""

import contextlib
import enum
import json
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from ..report.text import digest
from ..runtime import stacks, state
from ..runtime.job import Job
from ..shutdown import failure
from ..store import keys
from ..store.client import StoreLost
from . import listing


class Phase(enum.IntEnum):
    """How far a rank has come with a save."""

    WRITING, WRITTEN, OLD_COPY_DELETED = range(3)


class _Post(NamedTuple):
    """A rank's entry in the store. Two posts refer to the same save if `step` and `number` agree."""

    step: int
    number: int  # among this series' saves at that step
    phase: int
    name: str


@dataclass
class _Previous:
    """This rank's latest save of one series."""

    job: object
    post: _Post
    site: Hashable


class _History(dict[str, _Previous]):
    """Maps each series of checkpoints to this rank's latest save in it."""


class Peers:
    """One save's view of the other ranks. If the store is lost, reads return nothing and posts are dropped."""

    def __init__(self, job: Job, name: str, all_call: bool) -> None:
        self._job, self._series, site = job, digest(listing.series_of(name)), stacks.call_site()
        previous = state.current[_History].get(self._series)
        previous = previous if previous and previous.job is job.id else None
        step = 0 if all_call else state.current.own_step  # Ranks that always save together may differ in steps.
        count = previous.post.number + 1 if previous and previous.post.step == step else 1
        self._own = _Post(step, count, Phase.WRITING, name)
        self.others = set(range(job.world_size)) - {job.rank}
        self._previous = previous.post if previous and previous.site == site else None
        self._all_call = all_call
        state.current[_History][self._series] = _Previous(job.id, self._own, site)
        self.post(Phase.WRITING)

    def post(self, phase: Phase) -> None:
        """Publishes this rank's phase, unless it has already begun a later save of the same series."""
        with contextlib.suppress(StoreLost):
            if (store := self._job.store) and state.current[_History][self._series].post is self._own:
                store.set(keys.SAVE.format(self._series, self._job.rank), json.dumps(self._own._replace(phase=phase)))

    def _read(self, ranks: Collection[int]) -> dict[int, _Post]:
        with contextlib.suppress(StoreLost):
            if store := self._job.store:
                texts = store.get_many(keys.SAVE.format(self._series, rank) for rank in ranks)
                return {rank: _Post(*json.loads(text)) for rank, text in zip(ranks, texts, strict=True) if text}
        return {}

    def expected(self) -> set[int]:
        """Returns the other ranks that should write a part of this checkpoint, judging by the previous save."""
        if (previous := self._previous) is None:
            return set(self.others if self._all_call else ())
        posts, names = self._read(self.others), (previous.name, self._own.name)
        return {rank for rank, post in posts.items() if post[:2] >= previous[:2] and post.name in names}

    @property
    def is_first_from_its_line(self) -> bool:
        return self._previous is None

    def progress(self) -> tuple[set[int], set[int]]:
        """Returns the other ranks that are still writing their part of this save, and those that have finished."""
        posts, written = self._read(self.others), self._own._replace(phase=Phase.WRITTEN)
        writing = {rank for rank, post in posts.items() if post == self._own}
        return writing, {rank for rank, post in posts.items() if post[:3] >= written[:3]}

    def has_main_reached(self, phase: Phase) -> bool:
        return any(post[:3] >= self._own._replace(phase=phase)[:3] for post in self._read([0]).values())

    def latest_phase_of_main(self) -> int | None:
        """Returns the main rank's phase in its latest save of this series, or None if that is unknown."""
        return post.phase if (post := self._read([0]).get(0)) else None

    def has_job_failed(self) -> bool:
        with contextlib.suppress(StoreLost):
            if (store := self._job.store) and failure.shared(store):
                return True
        return state.current.stop.report is not None
