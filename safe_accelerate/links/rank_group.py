"""Ranks that decide together, by one all-gather over the store after another."""

import contextlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from .. import settings
from ..report.schema import Report
from ..report.text import runs
from ..runtime import state
from ..shutdown import policy
from ..store.all_gather import AllGather, Cancelled
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system.clock import Deadline

ROUND_SECONDS = 30.0  # for members that are known to be on their way


class RankGroup:
    """This rank's part in those all-gathers."""

    def __init__(self, store: JobStore, name: str, rank: int, members: Sequence[int]) -> None:
        self.store, self.rank, self.members = store, rank, members
        self._rounds = (AllGather(store, f"{name} {number}", members) for number in itertools.count())
        self.round = next(self._rounds)  # its keys are the same on all members

    @contextlib.contextmanager
    def cancelling_on_error(self) -> Iterator[None]:
        """Cancels the round if this member leaves by an error, which spares the others their wait."""
        try:
            yield
        except Exception:
            with contextlib.suppress(StoreLost):
                self.round.cancel()
            raise

    def gather(self, value: Any, seconds: float, hopeless: Callable[[int], bool] = lambda _: False) -> dict[int, Any]:
        """Each member's value. Raises Cancelled `seconds` after the latest arrival, or once `hopeless(arrivals)`."""
        deadline = Deadline(seconds)
        if gathered := self.round.put(self.rank, value):  # every member reads the result, so equal values go once
            alike: defaultdict[int, list[int]] = defaultdict(list)
            for rank, each in gathered[0].items():
                alike[id(each)].append(rank)
            self.round.post([(gathered[0][ranks[0]], runs(ranks)) for ranks in alike.values()])
        self.round.wait(lambda arrived: deadline.is_over(progress=arrived) or hopeless(arrived))
        result, self.round = self.round.result(), next(self._rounds)
        return {rank: each for each, spans in result for first, last in spans for rank in range(first, last + 1)}

    def raise_together(self, report: Report) -> NoReturn:
        """Raises on all members once the report and callbacks are done: the launcher ends all at the first exit."""
        if self.rank == self.members[0]:
            policy.announce(report, logging.ERROR)
        first = self.round
        with contextlib.suppress(Cancelled, StoreLost):
            if path := self.gather(report.get("path"), ROUND_SECONDS)[self.members[0]]:
                report["path"] = path
        try:
            policy.raise_on_all_ranks(report, len(self.members))
        finally:
            with contextlib.suppress(Cancelled, StoreLost):
                if self.round is not first:  # else a member has not come
                    self.gather(None, settings.CALLBACK_SECONDS + ROUND_SECONDS)


@contextlib.contextmanager
def waiting_briefly(seconds: float, group_timeout: float) -> Iterator[float]:
    """How long to wait for peers that may have gone ahead. They must neither time out nor take this rank for idle."""
    with state.current.patient(2 * (seconds := min(seconds, group_timeout / 2))):
        yield seconds
