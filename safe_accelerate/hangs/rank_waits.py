"""Works out what this rank waits for and which line began each wait, from the flight recorder and thread stacks."""

import threading
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from ..compat import call_log, frames, torch_internals
from ..compat.call_log import Queued
from ..compat.recorder_entry import Entry
from ..patching.call import Call
from ..runtime import stacks, state, user_code
from ..runtime.groups import Channel, Groups
from ..runtime.records import Blocking, Wait
from ..runtime.stacks import ThreadSample
from ..runtime.user_code import Line
from ..watchdog import backend_errors
from .diagnosis.snapshot import NEEDS_EVERY_MEMBER, NOT_A_BARRIER, Collective, Issued
from .dumps import Dumps, History

_MOST_GUESSES = 64
_MOST_PEERS = 16
Samples = dict[int, ThreadSample]  # by thread
# Seconds after which an NCCL wait's line is looked up unasked, so that notices and `status` name it too.
_LONG_WAIT = 10.0


class Planned(dict[int, tuple[Channel, list[Collective]]]):
    """Maps a thread to the collectives that its guarded call is about to make. `shape_check.py` fills this in."""


class RankWaits:
    """This rank's waits at one moment.

    `still` holds a sample of each thread that has not moved for a while. `busy` says whether the process is using the
    CPU.
    """

    def __init__(self, groups: Groups, rank: int, histories: dict[str, History], still: Samples, busy: bool) -> None:
        self._groups, self._rank, self._histories, self._still, self._busy = groups, rank, histories, still, busy
        self.waits: dict[str, Wait] = {}  # keyed by channel name, as are the next five dicts
        self.entered: dict[str, int | None] = dict.fromkeys(groups.former) | groups.splits
        self.collectives: dict[str, list[Collective]] = {}
        self.entries: dict[str, tuple[Channel, dict[int, Entry]]] = {}  # recorder entries for `collectives`
        self.unlocated: dict[str, tuple[Channel, Entry]] = {}  # the waits whose line is not known for sure
        self.identities: dict[str, Hashable] = {}  # tells successive waits apart where they have no numbers
        self.issued: list[Issued] = []  # the latest collectives on the channel that has a mismatch
        self.blocked: dict[int, Blocking] = {}  # by thread
        self.issuers: set[int] = set()  # threads that have begun collectives
        self.entered["async p2p"] = int(groups.used_async_p2p)
        for channel in groups.channels.values():
            self.entered[f"{channel.group}/new"] = 1
            self._read_channel(channel, histories.get(channel.name))
        self._read_stream_order()
        for thread, sample in still.items():
            if self.blocked.get(thread, Blocking.NONE) < (Blocking.CERTAIN if sample.op else Blocking.LIKELY):
                self._read_thread(thread, sample)
        for thread, declared in list(state.current.declared_waits.items()):
            if self.blocked.get(thread) != Blocking.CERTAIN or declared.channel not in self.waits:
                self.add(replace(declared), thread)
        for channel, planned in list(state.current[Planned].values()):
            # The recorder and the backend agree on the numbering.
            if self.entered.get(channel.name) == channel.number():
                listed = [*self.collectives.get(channel.name, []), *planned]
                self.collectives[channel.name] = list({each.number: each for each in listed}.values())

    def add(self, wait: Wait, thread: int | None = None) -> None:
        """Sets the wait of its channel. If `thread` is given, notes how surely the wait blocks that thread."""
        self.waits[wait.channel] = wait
        self.unlocated.pop(wait.channel, None)
        if thread is not None:
            self.blocked[thread] = wait.blocking

    def add_error(self, channel: Channel, error: str) -> None:
        """Adds NCCL's error to a channel's wait. NCCL does not say which operation has failed."""
        failed = [wait for name, wait in self.waits.items() if name.rpartition(" ")[2] == channel.name]
        for wait in failed or [self.waits.setdefault(channel.name, channel.wait(0, "a collective"))]:
            wait.error, wait.blocking = error, max(wait.blocking, Blocking.LIKELY)

    def possible_issuers(self, samples: Samples) -> list[int]:
        """Returns the threads that have begun a collective or could still begin one."""
        known = {thread.ident: thread for thread in threading.enumerate()}
        return [t for t in samples if t in self.issuers or _could_begin_a_collective(known.get(t), samples[t].stack)]

    def _read_channel(self, channel: Channel, known: History | None) -> None:
        if known is None:
            self.entered[channel.name] = channel.number() if channel.counts_collectives else None
            return
        self.entered[channel.name] = known.entered if known.numbered else None
        if known.numbered:
            self.collectives[channel.name], self.entries[channel.name] = known.latest, (channel, known.entries)
        self.issuers.update(known.threads)
        for entry in known.unfinished[:1]:
            wait = channel.wait(entry.number if known.numbered else 0, entry.op)
            self._read_entry(channel, entry, wait, is_alone=len(known.unfinished) == 1)
        for entry in known.unfinished_p2p[:_MOST_PEERS]:
            peer = None if entry.peer is None else channel.ranks[entry.peer]
            wait = channel.wait(0, entry.op).between(self._rank, peer)
            if wait.channel not in self.waits:
                self._read_entry(channel, entry, wait, is_alone=False)

    def _read_entry(self, channel: Channel, entry: Entry, wait: Wait, is_alone: bool) -> None:
        is_issuer_known = entry.thread in self._still or channel.kind == "gloo"  # CUDA's backward has its own threads
        thread = (entry.thread if is_issuer_known else None) or state.current.training_thread
        sample = self._still.get(thread)
        wait.blocking, wait.issued = self._blocking(sample, channel, wait) if sample else Blocking.NONE, entry.time_ns
        self.add(wait)
        self.identities[wait.channel] = entry.id
        if sample and wait.blocking:
            self.blocked[thread] = max(wait.blocking, self.blocked.get(thread, Blocking.NONE))
            stacks.locate(wait, sample.stack)
        if channel.kind == "gloo":
            began_here = sample and (wait.blocking == Blocking.CERTAIN or sample.is_in_backward)
        else:
            began_here = sample and wait.blocking == Blocking.CERTAIN and is_alone and sample.op == wait.op
        if not began_here:
            self.unlocated[wait.channel] = channel, entry

    def _blocking(self, sample: ThreadSample, channel: Channel, wait: Wait) -> Blocking:
        """Returns how surely the unfinished operation in `wait` is what blocks the sampled thread."""
        if wait.op in ("send", "recv") and channel.kind == "gloo":
            return Blocking.CERTAIN if sample.op == wait.op else Blocking.NONE
        if (call := sample.operation) and call.op not in ("send", "recv", "new_group"):
            if call.group != channel.group or wait.op in ("send", "recv"):
                return Blocking.NONE
            wait.has_user_timeout |= call.timeout is not None
            return Blocking.CERTAIN
        if channel.kind == "nccl":  # The CPU has run ahead, and now waits for the GPU at some later line.
            syncs_all_streams = frames.is_device_sync(sample.stack[0].file, sample.function)
            return Blocking.CERTAIN if syncs_all_streams and wait.op in NEEDS_EVERY_MEMBER else Blocking.LIKELY
        if sample.is_in_backward and channel.kind == "gloo":
            return Blocking.LIKELY if self._busy else Blocking.CERTAIN
        return Blocking.LIKELY if sample.may_wait_for_work else Blocking.NONE

    def _read_stream_order(self) -> None:
        """Sets `behind` and `holds_stream` on the waits, from the order in which they were queued on CUDA streams.

        A collective without `async_op` runs on the caller's stream, so it holds up whatever is queued there later.
        """
        oldest: dict[str, Queued] = {}
        blocking: dict[str, list[Queued]] = {}
        for name, wait in self.waits.items():
            channel = self._groups.channels.get(name)
            if channel and channel.log and wait.number and wait.op in NEEDS_EVERY_MEMBER:
                queued = {each.number: each for each in list(channel.log.queued)}
                # The parts of a coalesced call do not say how the whole was queued.
                numbers = [entry.number for entry in self._histories[name].unfinished if entry.op != "coalesced"]
                blocking[name] = [queued[n] for n in numbers if n in queued and queued[n].blocks_stream]
                oldest |= {name: queued[wait.number]} if wait.number in queued else {}
                wait.holds_stream = bool(blocking[name]) and len(call_log.streams) == 1
        for name, own in oldest.items():
            self.waits[name].behind = [
                other
                for other, listed in blocking.items()
                if other != name and any(each.stream == own.stream and each.turn < own.turn for each in listed)
            ]

    def _read_thread(self, thread: int, sample: ThreadSample) -> None:
        """Adds a wait that only the thread's stack shows.

        The recorder misses gloo's recv and NCCL's first collective, and misses everything when it is off.
        """
        groups, call = self._groups, state.current.running.get(thread)
        before = call.collectives_before if call and call.name == "backward" else None
        if sample.op:
            wait = sample.wait(groups, self._rank)
            is_split = sample.op == "new_group" and thread in state.current.declared_waits
            if wait is None or is_split or (wait.channel in self._histories and not wait.has_user_timeout):
                return
        elif before is not None and sample.is_in_backward and groups.training_count() > before:
            channel = groups.for_device("cuda")
            if channel is None or channel.recorded or (self._busy and channel.kind == "gloo"):
                return
            wait = channel.wait(channel.number(), "all_reduce", blocking=Blocking.LIKELY)
        else:
            return
        self.add(stacks.locate(wait, sample.stack), thread)
        if wait.number and (channel := groups.channels.get(wait.channel)) and (wait.connecting or not channel.recorded):
            self.collectives[wait.channel] = _guess_collectives(channel, wait, sample)


def _could_begin_a_collective(thread: threading.Thread | None, stack: list[Line]) -> bool:
    if stack[0].function == frames.IDLE_POOL_WORKER and user_code.owner(stack[0].file) == user_code.STANDARD:
        return False  # An idle pool worker gets work only from another thread.
    if thread is None or not thread.daemon or isinstance(thread, threading.Timer):
        return True
    return any(user_code.owner(line.file) == user_code.USER or "distributed" in line.file for line in stack)


def _guess_collectives(channel: Channel, wait: Wait, sample: ThreadSample) -> list[Collective]:
    """Returns what can be inferred about a channel's latest collectives without a flight recorder.

    On gloo, the barrier guard records the last barrier, so the collectives since then are known not to be barriers.
    """
    is_plain_call = sample.function not in frames.HIDDEN_OPS and not sample.is_in_backward
    if channel.kind != "gloo":  # On NCCL a barrier is an all-reduce, and an uneven gather is several broadcasts.
        op = "all_reduce" if wait.op == "barrier" else wait.op
        return [Collective(wait.number, op)] if is_plain_call and op != "all_gather" else []
    numbers = range(max(channel.last_barrier + 1, wait.number - _MOST_GUESSES), wait.number)
    # gloo implements reduce_scatter as an all-reduce.
    exact = (is_plain_call or sample.is_in_backward) and wait.op != "reduce_scatter"
    last = Collective(wait.number, wait.op if exact else NOT_A_BARRIER)
    return [*(Collective(number, NOT_A_BARRIER) for number in numbers), last]


class _BackwardSites(deque[tuple[int, tuple[Line, ...]]]):
    """The call sites of recent backward passes. Each is paired with the `time_ns` from which it applies."""

    def __init__(self) -> None:
        super().__init__(maxlen=2048)


class BackwardThreads(set[int]):
    """The ids of the threads that have started a backward pass."""


def autograd_engine(call: Call) -> Any:
    """Guards torch's entry to the autograd engine, and notes the thread and the line that started the backward pass.

    On CUDA the pass runs on another thread, so the recorder's stacks lack that line. This runs on the caller's thread,
    and passes on the original's result or error. An error that shows a lost peer is noted first.
    """
    state.current[BackwardThreads].add(threading.get_ident())
    if state.current.job and torch.cuda.is_initialized() and not torch_internals.is_inside_backward():
        sites = state.current[_BackwardSites]
        if (site := stacks.call_site()) and not (sites and sites[-1][1] == site):
            sites.append((time.time_ns(), site))
    try:
        return call()
    except RuntimeError as error:
        backend_errors.note_lost_peer(error)
        raise


class Origins:
    """Looks up the lines that began operations. With NCCL the CPU has usually moved on, and blocks at a later line."""

    def __init__(self, dumps: Dumps) -> None:
        self._dumps = dumps
        self._known: dict[tuple[str, int], list[Line]] = {}

    def apply(self, found: RankWaits, wanted: dict[str, int] | None) -> None:
        """Points each wait in `found` at the line that began its operation, and fills in `found.issued`.

        A lookup dumps the recorder, which is slow. So it is done only if `wanted` is not None, or for a long NCCL wait.
        `wanted` maps a channel to the number of the collective that the leader has asked about.
        """
        chosen = dict(found.unlocated)
        for name, number in (wanted or {}).items():
            channel, entries = found.entries.get(name, (None, {}))
            if channel and name in found.waits and number != found.waits[name].number and number in entries:
                chosen[name] = channel, entries[number]
        ids = {name: (str(channel.recorder), entry.id) for name, (channel, entry) in chosen.items()}
        latest = _latest_entries(found, wanted or {})
        self._look_up({
            ids[name]
            for name, (channel, entry) in chosen.items()
            if wanted is not None or (channel.kind == "nccl" and found.waits[name].seconds >= _LONG_WAIT)
            if not entry.is_from_autograd and ids[name] not in self._known
        } | (latest.keys() - self._known.keys()))  # fmt: skip
        for name, (_, entry) in chosen.items():
            _point_at(found.waits[name], entry, self._known.get(ids[name]))
        found.issued = [_issued(entry, self._known.get(key, [])) for key, entry in latest.items()]
        for name, number in (wanted or {}).items():  # A collective that the shape check holds back is in no recorder.
            if (wait := found.waits.get(name)) and wait.number == number > max(
                (e.number for e in found.issued), default=0
            ):
                found.issued.append(
                    Issued(number, f"{wait.place} {wait.cause}", wait.op, wait.cause, wait.branches, wait.place)
                )
        self._known = {key: self._known[key] for key in [*ids.values(), *latest] if key in self._known}

    def _look_up(self, missing: set[tuple[str, int]]) -> None:
        for recorder in {recorder for recorder, _ in missing} if not state.current.is_capturing else ():
            found = self._dumps.origins(recorder, ids := {each for name, each in missing if name == recorder})
            self._known |= {(recorder, each): list(map(Line._make, found.get(each, []))) for each in ids}


def _latest_entries(found: RankWaits, wanted: dict[str, int]) -> dict[tuple[str, int], Entry]:
    """Returns the recorder entries up to and including the collective on which the ranks disagree."""
    return {
        (str(channel.recorder), entry.id): entry
        for name, (channel, entries) in found.entries.items()
        for number, entry in entries.items()
        if number <= wanted.get(name, 0)
    }


def _issued(entry: Entry, stack: list[Line]) -> Issued:
    cause = "backward" if entry.is_from_autograd else stacks.cause_of(stack)
    place = None if cause == "backward" else user_code.place(stack)
    return Issued(entry.number, f"{place} {cause}", entry.op, cause, stacks.branches_of(stack), place)


def _point_at(wait: Wait, entry: Entry, stack: list[Line] | None) -> None:
    """Sets a wait's line and cause from the stack that began it. `stack` is None if it has not been looked up."""
    cause = ""
    if entry.is_from_autograd:
        sites = [site for began, site in list(state.current[_BackwardSites]) if began <= entry.time_ns]
        stack, cause = list(sites[-1]) if sites else [], "backward"
    wait.origin_unsure, wait.op = stack is None, entry.op
    if stack and user_code.place(stack):
        wait.cause = cause
        stacks.locate(wait, stack)
    else:
        wait.cause = cause or wait.cause
