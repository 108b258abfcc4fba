"""Waits that always end."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

from ..watch.activity import activity

T = TypeVar("T")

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


def within(seconds: float, function: Callable[[], T], otherwise: T) -> T:
    """For a driver or a network disk, which may never answer. A pool's thread would then block the exit."""
    answer: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            answer.set_result(function())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="safe_accelerate lookup", daemon=True).start()
    return answer.result() if futures.wait([answer], seconds).done else otherwise
