"""Keeps what the flight recorders last showed, and dumps them again only when that may tell something new."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from . import history, recorder
from .activity import activity
from .channel import Channel
from .groups import Groups
from .history import Entry, History
from .recorder import Status
from .stacks import Line

T = TypeVar("T")
Key = tuple[str, str]  # a recorder, and its id for a group
Announcer = Callable[[], AbstractContextManager[object]]

_TIME_SHARE = 0.01
_TIME_SAVED_UP = 1.0
_MOST_TIME_OWED = 10.0
_LEAST_SECONDS_BETWEEN = 0.5


class _Kept(NamedTuple):
    history: History | None
    counts: tuple[int, int]


class Dumps:
    def __init__(self, groups: Groups, announce_gpu_query: Announcer = nullcontext) -> None:
        self.statuses: dict[Key, Status] = {}
        self._groups = groups
        self._announce_gpu_query = announce_gpu_query
        self._kept: dict[str, _Kept] = {}
        self._dumped_statuses: dict[Key, Status] = {}
        self._changed_at = self._dumped_at = 0.0
        self._free_at = -float("inf")  # when the time spent on dumps will have been earned

    def _recorded(self) -> list[Channel]:
        return [channel for channel in self._groups.channels.values() if channel.recorded]

    def read_statuses(self, is_quiet: bool) -> None:
        names = {str(channel.recorder) for channel in self._recorded()}
        if torch.version.hip and not is_quiet:
            names.discard("nccl")  # on ROCm even the status asks RCCL to dump every communicator
        self.statuses = {(name, group): each for name in names for group, each in recorder.status(name).items()}
        empty = names - {name for name, _ in self.statuses}
        for channel in self._recorded() if empty else ():
            if channel.recorder in empty and channel.number() > 1 and not recorder.status(str(channel.recorder)):
                channel.step_down("collectives have run, and the flight recorder holds none of them")

    def histories(
        self, now: float, stalled: Collection[Key], is_quiet: bool, force: bool = False
    ) -> dict[str, History]:
        """By channel, for those of which something is known. `is_quiet`: no operation has been begun for a while."""
        known = self._still_true()
        if not activity.capturing_graph:  # a dump would spoil the capture
            is_news = any(self._is_news(key) for key in stalled) or ((is_quiet or force) and self._is_outdated())
            if (is_news or self._is_due_again(now, known, is_quiet, force)) and (force or now >= self._free_at):
                self._changed_at = now if is_news else self._changed_at
                self._dump(now)
                known = self._still_true()
        return known

    def _is_news(self, key: Key) -> bool:
        begun, ended = self._dumped_statuses.get(key, ("", ""))
        return begun == ended or ended != self.statuses[key][1]

    def _is_outdated(self) -> bool:
        counts = {name: kept.counts for name, kept in self._kept.items()}
        return self.statuses != self._dumped_statuses or counts != {c.name: _counts(c) for c in self._recorded()}

    def _is_due_again(self, now: float, known: dict[str, History], is_quiet: bool, force: bool) -> bool:
        """An entry retires a moment apart from the status changing, and a send's end need not change that at all."""
        in_doubt = any(each.unfinished_p2p or ((is_quiet or force) and each.unfinished) for each in known.values())
        return in_doubt and now - self._dumped_at >= max(self._dumped_at - self._changed_at, _LEAST_SECONDS_BETWEEN)

    def _still_true(self) -> dict[str, History]:
        found = {}
        for channel in self._recorded():
            kept = self._kept.get(channel.name)
            if kept is None or kept.history is None:
                continue
            key = str(channel.recorder), str(kept.history.group_id)
            then, status = (statuses.get(key, ("", "")) for statuses in (self._dumped_statuses, self.statuses))
            if (then, kept.counts) == (status, _counts(channel)):
                found[channel.name] = kept.history
            elif then[1] == status[1] and kept.history.unfinished:  # more has been queued behind it
                found[channel.name] = replace(kept.history, entered=None)
        return found

    def _dump(self, now: float) -> None:
        began, channels = time.thread_time(), self._recorded()
        counts = {channel.name: _counts(channel) for channel in channels}
        dumps = {name: self._ask(name, recorder.entries) for name in {str(channel.recorder) for channel in channels}}
        entries = {channel.name: dumps[str(channel.recorder)][0].get(channel.group, []) for channel in channels}
        gloo_is_whole = "gloo" in dumps and dumps["gloo"][1]
        unnumbered = self._number_backends_apart(entries, gloo_is_whole)
        self._kept = {}
        for channel in channels:
            listed = _without_calls_that_never_ran(channel, entries[channel.name])
            found = history.read(channel.kind, listed) if listed else None
            # NCCL lists a group's first collective only once it has connected, so there an empty list proves nothing.
            found = found or (History() if channel.kind == "gloo" and gloo_is_whole else None)
            if found:
                found.numbered = channel.group not in unnumbered and not channel.why_unnumbered
            self._kept[channel.name] = _Kept(found, counts[channel.name])
        self._dumped_statuses, self._dumped_at = self.statuses, now
        earned_at = max(self._free_at, now - _TIME_SAVED_UP / _TIME_SHARE) + (time.thread_time() - began) / _TIME_SHARE
        self._free_at = min(earned_at, now + _MOST_TIME_OWED)

    def _number_backends_apart(self, entries: dict[str, list[Entry]], gloo_is_whole: bool) -> set[str]:
        """Returns the groups for which too little is left to do that."""
        failed = set()
        for channel in self._recorded() if recorder.numbers_backends_together() else ():
            if (
                channel.kind == "gloo"
                and channel.count()
                and (nccl := entries.get(f"{channel.group}/nccl")) is not None
            ):
                if gloo_is_whole:
                    history.number_apart(entries[channel.name], nccl)
                else:
                    failed.add(channel.group)
        return failed

    def origins(self, name: str, record_ids: set[int]) -> dict[int, list[Line]]:
        return self._ask(name, lambda _: recorder.origins(name, record_ids))

    def _ask(self, name: str, question: Callable[[str], T]) -> T:
        """Querying a CUDA event can block, with the GIL held, so the other ranks are told first."""
        with self._announce_gpu_query() if recorder.queries_the_gpu(name) else nullcontext():
            return question(name)


def _without_calls_that_never_ran(channel: Channel, entries: list[Entry]) -> list[Entry]:
    """A recorder lists a call that the backend then refuses, and a send that a graph captures. Neither retires."""
    for entry in [each for each in entries if each["is_p2p"] and not each["retired"] and channel.kind == "nccl"]:
        entry["retired"] = any(entry["time_created_ns"] in capture for capture in list(activity.captures))
    for call in list(channel.failed_calls):
        earlier = [e for e in entries if history.thread_of(e) == call.thread and e["time_created_ns"] <= call.time_ns]
        if earlier and history.op_of(earlier[-1]) == call.op and call.time_ns - earlier[-1]["time_created_ns"] < 10**9:
            earlier[-1]["retired"] = True
    return entries


def _counts(channel: Channel) -> tuple[int, int]:
    return channel.count(), channel.p2p_calls
