"""Works out what this rank waits for, from the flight recorder and from its threads' stacks."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from .. import settings
from ..diagnosis.causes import cause_among
from ..diagnosis.snapshot import NEEDS_EVERY_MEMBER, NOT_A_BARRIER, Collective, Hold, Wait
from ..diagnosis.wording import runs
from . import call_log, history, stacks
from .activity import activity
from .channel import Channel
from .groups import Groups, default_timeout
from .history import Entry, History
from .stacks import Line
from .threads import HIDDEN_OPS, Sighting

_MOST_GUESSES = 64
_MOST_PEERS = 16


def new_wait(channel: str, number: int, op: str, members: list[tuple[int, int]], timeout: float, **rest: Any) -> Wait:
    limits = settings.current.limit(timeout), timeout, settings.current.longest_wait(timeout)
    return Wait(channel, number, op, members, 0.0, *limits, **rest)


def wait_on(channel: Channel, number: int, op: str, **rest: Any) -> Wait:
    return new_wait(channel.name, number, op, channel.members, channel.timeout, scripts_own=channel.scripts_own, **rest)


def locate(wait: Wait, stack: list[Line]) -> Wait:
    wait.cause, wait.place = wait.cause or cause_among(stacks.framework_functions(stack)), stacks.place(stack)
    wait.branches = stacks.branches(stack)
    return wait


def wait_in_sight(seen: Sighting, groups: Groups, rank: int) -> Wait | None:
    """All that a stack alone can tell."""
    op, arguments = str(seen.op), seen.arguments
    if op == "new_group":
        members, timeout = arguments["global_ranks_in_group"], arguments["timeout"].total_seconds()
        name, own = f"{arguments['group_name']}/new", timeout != default_timeout(arguments["backend"])
        wait = new_wait(name, 1, op, runs(members), timeout, scripts_own=own)
        if not own and (inherited := groups.scripts_default_timeout()):
            wait.limit = settings.current.limit(min(inherited, timeout))
        return wait if members else None
    channel = groups.for_device(arguments["device"], arguments["group"]) if arguments["group"] else None
    if channel is None:
        return None
    wait = wait_on(channel, channel.number(), op)
    wait.scripts_own |= arguments["timeout"] is not None or seen.function == "monitored_barrier"
    if channel.may_be_connecting:
        wait.number, wait.connecting = 1, settings.current.connect_limit
    return _with_peer(wait, channel, rank, arguments["peer"]) if op in ("send", "recv") else wait


def _with_peer(wait: Wait, channel: Channel, rank: int, peer: int | None) -> Wait:
    members = wait.members if peer is None else runs({rank, peer})
    return replace(wait, channel=f"p2p {rank} {wait.op} {peer} {channel.name}", number=0, members=members, peer=peer)


@dataclass
class Survey:
    waits: dict[str, Wait] = field(default_factory=dict)
    entered: dict[str, int | None] = field(default_factory=dict)
    collectives: dict[str, list[Collective]] = field(default_factory=dict)
    held: dict[int, Hold] = field(default_factory=dict)  # by thread
    issuers: set[int] = field(default_factory=set)  # threads that have begun collectives
    records: dict[str, tuple[Channel, Entry]] = field(default_factory=dict)  # of the waits with no sure line
    entries: dict[str, tuple[Channel, dict[int, Entry]]] = field(default_factory=dict)  # of `collectives`
    identities: dict[str, Hashable] = field(default_factory=dict)  # tell one wait from the next where numbers cannot

    def add(self, wait: Wait, thread: int | None = None) -> None:
        self.waits[wait.channel] = wait
        self.records.pop(wait.channel, None)
        if thread is not None:
            self.held[thread] = wait.hold

    def add_error(self, channel: Channel, error: str) -> None:
        """NCCL does not say which operation has failed."""
        failed = [wait for name, wait in self.waits.items() if name.rpartition(" ")[2] == channel.name]
        for wait in failed or [self.waits.setdefault(channel.name, wait_on(channel, 0, "a collective"))]:
            wait.error, wait.hold = error, max(wait.hold, Hold.LIKELY)

    def possible_issuers(self, sightings: dict[int, Sighting]) -> list[int]:
        threads = {thread.ident: thread for thread in threading.enumerate()}
        return [
            ident
            for ident, seen in sightings.items()
            if ident in self.issuers or _could_begin_a_collective(threads.get(ident), seen.stack)
        ]


def _could_begin_a_collective(thread: threading.Thread | None, stack: list[Line]) -> bool:
    if stack[0].function == "_worker" and stacks.owner(stack[0].file) == stacks.STANDARD:
        return False  # an idle worker of a pool, which only another thread can give work
    if thread is None or not thread.daemon or isinstance(thread, threading.Timer):
        return True
    return any(stacks.owner(line.file) == stacks.USER or "distributed" in line.file for line in stack)


def survey(groups: Groups, rank: int, histories: dict[str, History], still: dict[int, Sighting], busy: bool) -> Survey:
    """`still` holds each thread that has not moved for a while."""
    found = Survey(entered=dict.fromkeys(groups.former) | {"async p2p": int(activity.used_async_p2p)})
    found.entered |= groups.splits
    for channel in groups.channels.values():
        found.entered[f"{channel.group}/new"] = 1
        _read_channel(found, channel, rank, histories.get(channel.name), still, busy)
    _read_stream_order(found, groups, histories)
    for thread, seen in still.items():
        if found.held.get(thread, Hold.NONE) < (Hold.CERTAIN if seen.op else Hold.LIKELY):
            _read_thread(found, groups, rank, histories, thread, seen, busy)
    for thread, declared in list(activity.declared.items()):
        if found.held.get(thread) != Hold.CERTAIN or declared.channel not in found.waits:
            found.add(replace(declared), thread)
    for intent in list(activity.intents.values()):
        counted = groups.channels.get(intent.channel)
        if counted and found.entered.get(intent.channel) == counted.number():  # so both number collectives alike
            listed = [*found.collectives.get(intent.channel, []), *intent.collectives()]
            found.collectives[intent.channel] = list({each.number: each for each in listed}.values())
    return found


def _read_channel(
    found: Survey, channel: Channel, rank: int, known: History | None, still: dict[int, Sighting], busy: bool
) -> None:
    if known is None:
        found.entered[channel.name] = channel.number() if channel.counts_collectives else None
        return
    found.entered[channel.name] = known.entered if known.numbered else None
    if known.numbered:
        found.collectives[channel.name], found.entries[channel.name] = known.latest, (channel, known.entries)
    found.issuers.update(known.threads)
    for entry in known.unfinished[:1]:
        wait = wait_on(channel, entry["collective_seq_id"] if known.numbered else 0, history.op_of(entry))
        _read_entry(found, channel, entry, wait, still, busy, is_alone=len(known.unfinished) == 1)
    for entry in known.unfinished_p2p[:_MOST_PEERS]:
        peer = history.peer_of(entry)
        wait = _with_peer(wait_on(channel, 0, history.op_of(entry)), channel, rank, _global_rank(channel, peer))
        if wait.channel not in found.waits:
            _read_entry(found, channel, entry, wait, still, busy, is_alone=False)


def _global_rank(channel: Channel, rank: int | None) -> int | None:
    return None if rank is None else channel.ranks[rank]


def _read_entry(
    found: Survey, channel: Channel, entry: Entry, wait: Wait, still: dict[int, Sighting], busy: bool, is_alone: bool
) -> None:
    issuer = history.thread_of(entry)
    thread = issuer if issuer in still or channel.kind == "gloo" else None  # CUDA's backward has threads of its own
    thread = thread or activity.main_thread
    seen = still.get(thread)
    wait.hold, wait.issued = _hold(seen, channel, busy, wait) if seen else Hold.NONE, entry["time_created_ns"]
    found.add(wait)
    found.identities[wait.channel] = entry["record_id"]
    if seen and wait.hold:
        found.held[thread] = max(wait.hold, found.held.get(thread, Hold.NONE))
        locate(wait, seen.stack)
    if channel.kind == "gloo":
        began_here = seen and (wait.hold == Hold.CERTAIN or seen.is_in_backward)
    else:
        began_here = seen and wait.hold == Hold.CERTAIN and is_alone and seen.op == wait.op
    if not began_here:
        found.records[wait.channel] = channel, entry


def _read_stream_order(found: Survey, groups: Groups, histories: dict[str, History]) -> None:
    """A collective that is not `async_op` runs on the stream that queued it, and so holds up all later work there."""
    oldest: dict[str, call_log.Queued] = {}
    blocking: dict[str, list[call_log.Queued]] = {}
    for name, wait in found.waits.items():
        channel = groups.channels.get(name)
        if channel and (log := channel.log) and wait.number and wait.op in NEEDS_EVERY_MEMBER:
            queued = {each.number: each for each in list(log.queued)}
            # The parts of a coalesced call do not say how the whole was queued.
            numbers = [e["collective_seq_id"] for e in histories[name].unfinished if history.op_of(e) != "coalesced"]
            blocking[name] = [queued[n] for n in numbers if n in queued and queued[n].blocks_stream]
            oldest |= {name: queued[wait.number]} if wait.number in queued else {}
            wait.holds_stream = bool(blocking[name]) and len(call_log.streams) == 1
    for name, own in oldest.items():
        found.waits[name].behind = [
            other
            for other, listed in blocking.items()
            if other != name and any(each.stream == own.stream and each.turn < own.turn for each in listed)
        ]


def _hold(seen: Sighting, channel: Channel, busy: bool, wait: Wait) -> Hold:
    op = seen.op
    if wait.op in ("send", "recv") and channel.kind == "gloo":
        return Hold.CERTAIN if op == wait.op else Hold.NONE
    if op not in (None, "send", "recv", "new_group"):
        if seen.arguments["group"] != channel.group or wait.op in ("send", "recv"):
            return Hold.NONE
        wait.scripts_own |= seen.arguments["timeout"] is not None
        return Hold.CERTAIN
    if seen.waits_for_all_streams and channel.kind == "nccl" and wait.op in NEEDS_EVERY_MEMBER:
        return Hold.CERTAIN
    if seen.is_in_backward and channel.kind == "gloo":
        return Hold.LIKELY if busy else Hold.CERTAIN
    if channel.kind == "nccl":
        return Hold.LIKELY  # the host ran ahead, and now waits for the device somewhere else
    return Hold.LIKELY if seen.may_wait_for_work else Hold.NONE


def _read_thread(
    found: Survey, groups: Groups, rank: int, histories: dict[str, History], thread: int, seen: Sighting, busy: bool
) -> None:
    """What the recorder does not show: gloo's recv, NCCL's first collective, or anything when it is off."""
    running = activity.running.get(thread)
    since = running.count_before if running and running.name == "backward" else None
    if seen.op:
        wait = wait_in_sight(seen, groups, rank)
        is_split = seen.op == "new_group" and thread in activity.declared
        if wait is None or is_split or (wait.channel in histories and not wait.scripts_own):
            return
    elif since is not None and seen.is_in_backward and groups.training_count() > since:
        channel = groups.for_device("cuda")
        if channel is None or channel.recorded or (busy and channel.kind == "gloo"):
            return
        wait = wait_on(channel, channel.number(), "all_reduce", hold=Hold.LIKELY)
    else:
        return
    found.add(locate(wait, seen.stack), thread)
    if wait.number and (channel := groups.channels.get(wait.channel)) and (wait.connecting or not channel.recorded):
        found.collectives[wait.channel] = _guess_collectives(channel, wait, seen)


def _guess_collectives(channel: Channel, wait: Wait, seen: Sighting) -> list[Collective]:
    """A call may have begun several, but the barrier guard knows that none since the last barrier was one."""
    is_plain_call = seen.function not in HIDDEN_OPS and not seen.is_in_backward
    if channel.kind != "gloo":  # there a barrier is an all-reduce, and an uneven gather is several broadcasts
        op = "all_reduce" if wait.op == "barrier" else wait.op
        return [Collective(wait.number, op)] if is_plain_call and op != "all_gather" else []
    numbers = range(max(channel.last_barrier + 1, wait.number - _MOST_GUESSES), wait.number)
    exact = (is_plain_call or seen.is_in_backward) and wait.op != "reduce_scatter"  # gloo's is an all-reduce
    return [
        *(Collective(n, NOT_A_BARRIER) for n in numbers),
        Collective(wait.number, wait.op if exact else NOT_A_BARRIER),
    ]
