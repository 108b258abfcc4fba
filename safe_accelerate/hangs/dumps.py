"""Reads torch's flight recorders to learn which operations are unfinished, and their types, dtypes and shapes."""

import bisect
import itertools
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from ..compat import flight_recorder
from ..compat.flight_recorder import Status
from ..compat.recorder_entry import Entry
from ..runtime import state
from ..runtime.groups import Channel, Groups
from ..system.clock import TimeBudget
from .diagnosis.snapshot import Collective

_HISTORY = 32
_SAME_SIZE_EVERYWHERE = ("all_reduce", "all_gather", "broadcast", "reduce")
T = TypeVar("T")
Key = tuple[str, str]  # a recorder's name, and that recorder's id for a process group
Announcer = Callable[[], AbstractContextManager[object]]

_LEAST_SECONDS_BETWEEN = 0.5


@dataclass
class History:
    """The operations of one channel, as one flight recorder dump shows them."""

    group_id: str | None = None  # the recorder's id for the group
    latest: list[Collective] = field(default_factory=list)
    entries: dict[int, Entry] = field(default_factory=dict)  # the recorder's entries for `latest`, by number
    unfinished: list[Entry] = field(default_factory=list)  # collectives, oldest first
    unfinished_p2p: list[Entry] = field(default_factory=list)
    threads: set[int] = field(default_factory=set)
    entered: int | None = 0  # how many collectives have begun; None if more may have begun since the dump
    # Whether all members of the group give a collective the same number.
    numbered: bool = True


def read_history(kind: str, entries: list[Entry]) -> History:
    """Builds a channel's history from its recorder entries, which must be oldest first and not empty."""
    found = History(entries[-1].group_id, threads={entry.thread for entry in entries if entry.thread})
    collectives: list[Entry] = []
    for parts in _operations(kind, entries):
        last = parts[-1]
        # Each pair of ranks may have its own stream, so a later operation's end does not mean that these have ended.
        if parts[0].is_p2p:
            found.unfinished_p2p += [] if last.is_retired else [part for part in parts if part.is_p2p]
            continue
        # After an error torch retires no more entries, even finished ones, so an entry marked as completed counts as
        # finished. That mark is not trusted on the last entry.
        if kind == "nccl" and [each.is_completed for each in found.unfinished[:2]] == [True]:
            found.unfinished.clear()
        collectives.append(last if len(parts) == 1 else replace(last, title="coalesced"))
        if not last.is_retired:
            found.unfinished.append(collectives[-1])
        elif kind == "nccl":
            found.unfinished.clear()  # a communicator runs its collectives in order
    found.entered = (collectives or entries)[-1].number
    # With NCCL the CPU runs far ahead of the GPU, so keep the entries around the oldest unfinished one.
    oldest = found.unfinished[0].number if found.unfinished else found.entered
    found.entries = {entry.number: entry for entry in collectives if abs(entry.number - oldest) <= _HISTORY // 2}
    found.latest = [_collective(kind, entry) for entry in found.entries.values()]
    return found


def _operations(kind: str, entries: list[Entry]) -> list[list[Entry]]:
    """Groups the entries by operation.

    ProcessGroupNCCL adds an entry for each part of a coalesced call, and never retires the parts.
    """
    if kind != "nccl":
        return [[entry] for entry in entries]
    return [list(parts) for _, parts in itertools.groupby(entries, lambda entry: (entry.number, entry.p2p_number))]


def number_by_backend(gloo: list[Entry], nccl: list[Entry]) -> None:
    """Renumbers a group's entries in place, so that gloo and NCCL each have their own sequence.

    A shared sequence cannot be compared across ranks, because two threads interleave differently on each rank.
    """
    taken = sorted(entry.number for entry in gloo if not entry.is_p2p)
    for entry in gloo:
        entry.number = bisect.bisect(taken, entry.number)
    for entry in nccl:
        entry.number -= bisect.bisect(taken, entry.number)


def _collective(kind: str, entry: Entry) -> Collective:
    """Returns the properties of an entry that must be equal on all ranks."""
    # NCCL's barrier is an all-reduce of one float, and so pairs with any other such all-reduce.
    if kind == "nccl" and entry.op == "barrier":
        return Collective(entry.number, "all_reduce", "float32", (1,))
    is_even = len({math.prod(size) for size in entry.output_sizes}) <= 1
    if entry.op in _SAME_SIZE_EVERYWHERE and entry.has_one_dense_input and is_even:
        return Collective(entry.number, entry.op, entry.dtype, tuple(entry.input_sizes[0]))
    return Collective(entry.number, entry.comparable_op)


class Dumps:
    """Caches the flight recorders' statuses and their last dump.

    A status is cheap and is read on every tick. A dump holds the GIL for tens of milliseconds, so dumps are limited to
    about 1% of the time.
    """

    def __init__(self, groups: Groups, announce_gpu_query: Announcer = nullcontext) -> None:
        self.statuses: dict[Key, Status] = {}
        self._groups, self._asked = groups, set[str]()
        self._announce_gpu_query = announce_gpu_query
        self._kept: dict[str, History] = {}  # by channel name, from the last dump, as is `_dumped_counts`
        self._dumped_counts: dict[str, tuple[int, int]] = {}
        self._dumped_statuses: dict[Key, Status] = {}
        self._changed_at = self._dumped_at = 0.0
        self._budget = TimeBudget(share=0.01, saved_up=1.0, longest_pause=10.0)

    def _recorded(self) -> list[Channel]:
        return [channel for channel in self._groups.channels.values() if channel.recorded]

    def _counts(self) -> dict[str, tuple[int, int]]:
        return {channel.name: (channel.count(), channel.p2p_calls) for channel in self._recorded()}

    def read_statuses(self, is_quiet: bool) -> None:
        """Refreshes `statuses`. `is_quiet` means that no operation has begun for a while."""
        self._asked = names = {str(channel.recorder) for channel in self._recorded()}
        if torch.version.hip and not is_quiet:
            names.discard("nccl")  # On ROCm, even reading the status makes RCCL dump every communicator.
        self.statuses = {(name, group): each for name in names for group, each in flight_recorder.status(name).items()}

    def missed_channels(self) -> list[Channel]:
        """Returns the channels whose recorder is empty although collectives have run."""
        empty = self._asked - {name for name, _ in self.statuses}
        doubtful = [each for each in self._recorded() if each.recorder in empty and each.number() > 1]
        return [each for each in doubtful if not flight_recorder.status(str(each.recorder))]

    def histories(self, now: float, stalled: list[Key], is_quiet: bool, force: bool) -> dict[str, History]:
        """Returns the known history of each channel, by name, after a new dump if one is needed.

        `stalled` lists the groups with a stalled operation, and `is_quiet` means that no operation has begun for a
        while. `force` ignores the time budget. Nothing is dumped during a CUDA graph capture. A dump may block on CUDA.
        """
        known = self._still_true()
        if not state.current.is_capturing:  # a dump would spoil the capture
            is_news = any(self._is_news(key) for key in stalled) or ((is_quiet or force) and self._is_outdated())
            if (is_news or self._is_due_again(now, known, is_quiet, force)) and (force or now >= self._budget.free_at):
                self._changed_at = now if is_news else self._changed_at
                self._dump(now)
                known = self._still_true()
        return known

    def _is_news(self, key: Key) -> bool:
        """Returns whether this group has stalled in an operation that the last dump does not show as its oldest."""
        begun, ended = self._dumped_statuses.get(key, ("", ""))
        return begun == ended or ended != self.statuses[key][1]

    def _is_outdated(self) -> bool:
        return self.statuses != self._dumped_statuses or self._dumped_counts != self._counts()

    def _is_due_again(self, now: float, known: dict[str, History], is_quiet: bool, force: bool) -> bool:
        """Returns whether to dump again, at growing intervals, while operations seem unfinished.

        An entry can retire without a change in the status, and the status may not show the end of a send.
        """
        in_doubt = any(each.unfinished_p2p or ((is_quiet or force) and each.unfinished) for each in known.values())
        return in_doubt and now - self._dumped_at >= max(self._dumped_at - self._changed_at, _LEAST_SECONDS_BETWEEN)

    def _still_true(self) -> dict[str, History]:
        """Returns the histories from the last dump that the current statuses show to be still valid."""
        found, counts = {}, self._counts()
        for channel in self._recorded():
            if (kept := self._kept.get(channel.name)) is None:
                continue
            key = str(channel.recorder), str(kept.group_id)
            then, status = (statuses.get(key, ("", "")) for statuses in (self._dumped_statuses, self.statuses))
            if (then, self._dumped_counts[channel.name]) == (status, counts.get(channel.name)):
                found[channel.name] = kept
            # The same operation is still unfinished, and more have been queued behind it.
            elif then[1] == status[1] and kept.unfinished:
                found[channel.name] = replace(kept, entered=None)
        return found

    def _dump(self, now: float) -> None:
        began, channels, counts = time.thread_time(), self._recorded(), self._counts()
        dumps = {name: self._ask(name, flight_recorder.entries) for name in {str(each.recorder) for each in channels}}
        entries = {channel.name: dumps[str(channel.recorder)][0].get(channel.group, []) for channel in channels}
        gloo_is_whole = "gloo" in dumps and dumps["gloo"][1]
        unnumbered = self._number_backends_apart(entries, gloo_is_whole)
        self._kept = {}
        for channel in channels:
            listed = _without_calls_that_never_ran(channel, entries[channel.name], list(self._groups.captures))
            found = read_history(channel.kind, listed) if listed else None
            # NCCL lists a group's first collective only once it has connected, so there an empty list proves nothing.
            found = found or (History() if channel.kind == "gloo" and gloo_is_whole else None)
            if found and channel.name in counts:
                found.numbered = channel.group not in unnumbered and not channel.why_unnumbered
                self._kept[channel.name] = found
        self._dumped_statuses, self._dumped_counts, self._dumped_at = self.statuses, counts, now
        self._budget.charge(now, time.thread_time() - began)

    def _number_backends_apart(self, entries: dict[str, list[Entry]], gloo_is_whole: bool) -> set[str]:
        """Renumbers each group that uses both gloo and NCCL.

        Returns the groups that cannot be renumbered, because gloo's recorder no longer holds all its entries.
        """
        failed = set()
        for channel in self._recorded() if flight_recorder.NUMBERS_BACKENDS_TOGETHER else ():
            nccl = entries.get(f"{channel.group}/nccl")
            if channel.kind == "gloo" and channel.count() and nccl is not None:
                if gloo_is_whole:
                    number_by_backend(entries[channel.name], nccl)
                else:
                    failed.add(channel.group)
        return failed

    def origins(self, name: str, record_ids: set[int]) -> dict[int, list[tuple[str, int, str]]]:
        """Returns the Python stack that began each of these recorder entries, by id. This dumps the recorder again."""
        return self._ask(name, lambda _: flight_recorder.origins(name, record_ids))

    def _ask(self, name: str, question: Callable[[str], T]) -> T:
        """Runs `question`, which dumps the named recorder.

        A dump that queries CUDA events can block with the GIL held, so the other ranks are told of it first.
        """
        with self._announce_gpu_query() if name == flight_recorder.QUERIES_THE_GPU else nullcontext():
            return question(name)


def _without_calls_that_never_ran(channel: Channel, entries: list[Entry], captures: list[range]) -> list[Entry]:
    """Marks as retired the calls that the backend refused, and the sends and recvs that a CUDA graph captured.

    torch never retires such entries, so they would look like a hang.
    """
    for entry in [each for each in entries if each.is_p2p and not each.is_retired and channel.kind == "nccl"]:
        entry.is_retired = any(entry.time_ns in capture for capture in captures)
    for call in list(channel.refused_calls):
        earlier = [entry for entry in entries if entry.thread == call.thread and entry.time_ns <= call.time_ns]
        if earlier and earlier[-1].op == call.op and call.time_ns - earlier[-1].time_ns < 10**9:
            earlier[-1].is_retired = True
    return entries
