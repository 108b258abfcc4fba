"""Follows where each thread is, at a cost that does not grow with the number of idle threads."""

import time
from collections.abc import Callable, Collection, Hashable, Iterable
from types import FrameType

from . import threads
from .threads import Sighting

_FEW_THREADS = 32
# With more: the share of the time that looks may take, and the longest pause between two.
_WHILE_QUIET, _WHILE_ATTENTIVE = (0.0005, 10.0), (0.01, 2.0)


class Sampler:
    """Of many threads it reads those in torch. The rest are read only while some rank waits, if they have moved."""

    def __init__(self, python_backends: Callable[[], Iterable[type]]) -> None:
        self.sightings: dict[int, Sighting] = {}
        self.in_torch: set[int] = set()  # the threads in a collective or in a backward pass
        self._python_backends = python_backends
        self._moved_at: dict[int, float] = {}
        self._marks: dict[int, Hashable] = {}
        self._looked_at = self._cost = 0.0

    def look(self, now: float, wanted: Collection[int], is_attentive: bool) -> None:
        share, longest = _WHILE_ATTENTIVE if is_attentive else _WHILE_QUIET
        if now - self._looked_at < min(self._cost / share, longest):
            return
        began, frames = time.thread_time(), threads.current_frames(self._python_backends())
        for thread in self.sightings.keys() - frames.keys():
            del self.sightings[thread], self._moved_at[thread], self._marks[thread]
            self.in_torch.discard(thread)
        are_few = len(frames) <= _FEW_THREADS
        for thread, frame in frames.items():
            matters = are_few or thread in wanted or thread in self.in_torch or "/torch/" in frame.f_code.co_filename
            if matters or (is_attentive and _mark(frame) != self._marks.get(thread)):
                self._read(thread, frame, now)
        self._looked_at, self._cost = now, 0 if are_few else time.thread_time() - began

    def still_for(self, thread: int) -> float:
        return self._looked_at - self._moved_at.get(thread, self._looked_at)

    def _read(self, thread: int, frame: FrameType, now: float) -> None:
        before, seen = self.sightings.get(thread), threads.sight(frame)
        if before is None or (before.frame_id, before.stack[0]) != (seen.frame_id, seen.stack[0]):
            self._moved_at[thread] = now
        self.sightings[thread], self._marks[thread] = seen, _mark(frame)
        (self.in_torch.add if seen.op or seen.is_in_backward else self.in_torch.discard)(thread)


def _mark(frame: FrameType) -> Hashable:
    caller = frame.f_back
    return id(frame), id(frame.f_code), frame.f_lasti, id(caller), caller and caller.f_lasti
