"""The clock that all timeouts run on, deadlines, polling, and limits on the share of time that a check may take."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass


class Clock:
    """Counts the seconds in which this process was running.

    A gap of `longest_gap` or more between two ticks means that the process was suspended, and adds only `counts_as`.
    """

    def __init__(self, longest_gap: float, counts_as: float, source: Callable[[], float] = time.monotonic) -> None:
        self.now = 0.0  # as of the last tick
        self._longest_gap, self._counts_as, self._source = longest_gap, counts_as, source
        self._ticked_at = source()

    def tick(self) -> float:
        """Advances `now`, and returns the seconds that were added."""
        before, self._ticked_at = self._ticked_at, self._source()
        seconds = gap if (gap := self._ticked_at - before) < self._longest_gap else self._counts_as
        self.now += seconds
        return seconds


class Deadline:
    """Expires after this process has run for `seconds`. Poll it often: a gap between polls counts as 1 s at most."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._clock = seconds, Clock(1.0, counts_as=1.0)
        self._progress: object = None

    def is_over(self, progress: object = None) -> bool:
        """Returns whether the deadline has expired. It restarts whenever `progress` differs from its previous value."""
        self._clock.tick()
        if progress != self._progress:
            self._progress, self._clock.now = progress, 0.0
        return self._clock.now >= self._seconds


def wait_until(condition: Callable[[], object], seconds: float = math.inf, ranks: int = 1) -> bool:
    """Polls until the condition holds and returns True, or returns False after `seconds`.

    The pause between polls grows to 20 ms, or further if many `ranks` poll the same store.
    """
    deadline, pause = Deadline(seconds), 0.0005
    while not condition():
        if deadline.is_over():
            return False
        time.sleep(pause := min(pause * 1.2, max(0.02, ranks / 4000)))
    return True


@dataclass
class TimeBudget:
    """Limits some recurring work to a fraction of wall time. The work may run again once `free_at` has passed."""

    share: float
    saved_up: float  # seconds of work that may be done at once after a pause
    longest_pause: float  # one slow run must not put the next off for long
    free_at: float = -math.inf  # when the time spent so far will have been earned

    def charge(self, now: float, seconds: float) -> None:
        """Records that the work has just taken `seconds`, and moves `free_at` accordingly."""
        earned_at = max(self.free_at, now - self.saved_up / self.share) + seconds / self.share
        self.free_at = min(earned_at, now + self.longest_pause)
