"""Waits that always end."""

import contextlib
import time
from collections.abc import Iterator

from ..watch.activity import activity

_LONGEST_GAP = 1.0  # between two looks; more than that, and this process was suspended


class Countdown:
    """Has to be looked at often, since time in which the process did not run does not count."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._left, self._looked_at = self._seconds, time.monotonic()

    def is_over(self) -> bool:
        before, self._looked_at = self._looked_at, time.monotonic()
        self._left -= min(self._looked_at - before, _LONGEST_GAP)
        return self._left <= 0


@contextlib.contextmanager
def without_harm(seconds: float, group_timeout: float) -> Iterator[float]:
    """How long to wait for peers that may have gone ahead. They must neither time out nor take this rank for idle."""
    token, seconds = object(), min(seconds, group_timeout / 2)
    activity.patience[token] = time.monotonic() + 2 * seconds
    try:
        yield seconds
    finally:
        activity.patience.pop(token, None)
