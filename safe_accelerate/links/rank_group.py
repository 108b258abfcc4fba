"""Lets a group of ranks decide together, through a series of all-gathers over the store."""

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
    """This rank's handle on a series of all-gathers. All members must make the same calls in the same order."""

    def __init__(self, store: JobStore, name: str, rank: int, members: Sequence[int]) -> None:
        self.store, self.rank, self.members = store, rank, members
        self._rounds = (AllGather(store, f"{name} {number}", members) for number in itertools.count())
        self.round = next(self._rounds)  # the current all-gather, whose store keys are the same on all members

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
        """Posts `value`, blocks until every member has posted, and returns all values by rank.

        Raises Cancelled if no further member arrives for `seconds`, if `hopeless(number_arrived)` becomes true, or if
        another member cancels the round. Values are sent as JSON.
        """
        deadline = Deadline(seconds)
        # Only the last member to arrive gets here. Every member reads the result, so equal values are posted once.
        if gathered := self.round.put(self.rank, value):
            alike: defaultdict[int, list[int]] = defaultdict(list)
            for rank, each in gathered[0].items():
                alike[id(each)].append(rank)
            self.round.post([(gathered[0][ranks[0]], runs(ranks)) for ranks in alike.values()])
        self.round.wait(lambda arrived: deadline.is_over(progress=arrived) or hopeless(arrived))
        result, self.round = self.round.result(), next(self._rounds)
        return {rank: each for each, spans in result for first, last in spans for rank in range(first, last + 1)}

    def raise_together(self, report: Report) -> NoReturn:
        """Announces the report on the first member, and raises SafeAccelerateError on all members.

        No member raises until all have run their callbacks, because the launcher ends every rank when the first exits.
        """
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
                if self.round is not first:  # Otherwise some member has missed the last round.
                    self.gather(None, settings.CALLBACK_SECONDS + ROUND_SECONDS)


@contextlib.contextmanager
def waiting_briefly(seconds: float, group_timeout: float) -> Iterator[float]:
    """Yields how many seconds to wait for peers that may have gone ahead into a collective.

    The wait is at most half the group's timeout, so that those peers do not time out. Meanwhile this rank counts as
    patient, so that they do not report it as idle.
    """
    with state.current.patient(2 * (seconds := min(seconds, group_timeout / 2))):
        yield seconds
