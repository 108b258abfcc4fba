"""Tracks the line that each thread is at, without reading the stacks of many idle threads on every tick."""

import time
from collections.abc import Callable, Collection, Hashable, Iterable
from types import FrameType

from ..compat import frames
from ..runtime import stacks
from ..runtime.stacks import ThreadSample
from ..system.clock import Clock
from ..system.interpreter import caller_of

_FEW_THREADS = 32
# With more threads than that: the share of the time that sampling may take, and the longest pause in seconds.
_WHILE_QUIET, _WHILE_ATTENTIVE = (0.0005, 10.0), (0.01, 2.0)
_CLOSER_LOOKS = 16


class ThreadSampler:
    """Reads the stacks of the script's threads, and notes when each thread last moved.

    With up to 32 threads, every stack is read. With more, only the wanted threads and those inside torch always are.
    Another thread is read if it moves while some rank is asking about this rank. A thread that has never moved is read
    once this rank itself waits, because the rank may be waiting for that thread.
    """

    def __init__(self, clock: Clock, python_backends: Callable[[], Iterable[type]]) -> None:
        self.samples: dict[int, ThreadSample] = {}
        self.in_torch: set[int] = set()  # the threads in a collective or in a backward pass
        self._clock, self._python_backends = clock, python_backends
        self._moved_at: dict[int, float] = {}
        self._marks: dict[int, Hashable] = {}
        self._looked_at = self._cost = 0.0

    def look(self, wanted: Collection[int], is_attentive: bool, is_waiting: bool) -> None:
        """Updates `samples`, unless sampling has used up its share of the time.

        The threads in `wanted` are always read. `is_waiting` means that this rank waits, and `is_attentive` that it
        waits or is being asked about.
        """
        share, longest = _WHILE_ATTENTIVE if is_attentive else _WHILE_QUIET
        if self._clock.now - self._looked_at < min(self._cost / share, longest):
            return
        began, found = time.thread_time(), stacks.scripts_frames(self._python_backends())
        for thread in self._marks.keys() - found.keys():
            for table in (self.samples, self._moved_at, self._marks):
                table.pop(thread, None)
            self.in_torch.discard(thread)
        are_few = len(found) <= _FEW_THREADS
        for thread, frame in found.items():
            matters = are_few or thread in wanted or thread in self.in_torch or "/torch/" in frame.f_code.co_filename
            matters = matters or (is_waiting and thread not in self.samples)
            if matters or (is_attentive and self._has_news(thread, frame)):
                self._read(thread, frame)
        self._looked_at, self._cost = self._clock.now, 0 if are_few else time.thread_time() - began

    def _has_news(self, thread: int, frame: FrameType) -> bool:
        """Returns whether the thread has moved since it was last seen, or is seen first inside a debugger."""
        if thread not in self._marks and frames.DEBUGGER_FILE.search((caller_of(frame) or frame).f_code.co_filename):
            return True
        return self._marks.setdefault(thread, mark := _mark(frame)) != mark

    def read_the_rest(self) -> None:
        """Reads the threads that have been skipped so far, to answer a request for all stacks."""
        for thread, frame in stacks.scripts_frames(self._python_backends()).items():
            if thread not in self.samples:
                self._read(thread, frame)

    def still_for(self, thread: int) -> float:
        """Returns how many seconds the thread had stayed on one line, as of the last `look`."""
        return self._looked_at - self._moved_at.get(thread, self._looked_at)

    def moving_on_a_closer_look(self, doubted: set[int]) -> set[int]:
        """Returns the threads in `doubted` that move during 16 more samples, taken 1 ms apart.

        Several ticks in a row may find a running loop on its slowest line, so that it seems to stand still.
        """
        moved: set[int] = set()
        for _ in range(_CLOSER_LOOKS if doubted else 0):
            time.sleep(0.001)
            found = stacks.scripts_frames(self._python_backends())
            moved |= {t for t in doubted & found.keys() if stacks.lines(found[t]) != self.samples[t].stack}
            del found
        return moved

    def _read(self, thread: int, frame: FrameType) -> None:
        before, sample = self.samples.get(thread), ThreadSample(frame)
        if before is None or (before.frame_id, before.stack[0]) != (sample.frame_id, sample.stack[0]):
            self._moved_at[thread] = self._clock.now
        self.samples[thread], self._marks[thread] = sample, _mark(frame)
        (self.in_torch.add if sample.op or sample.is_in_backward else self.in_torch.discard)(thread)


def _mark(frame: FrameType) -> Hashable:
    """Returns a cheap value that changes when the thread moves, without walking its whole stack."""
    caller = caller_of(frame)
    return id(frame), id(frame.f_code), frame.f_lasti, id(caller), caller and caller.f_lasti
