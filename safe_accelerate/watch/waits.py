"""Works out what this rank waits for, from the flight recorder and from its threads' stacks."""

import re
import threading
from dataclasses import dataclass, field, replace
from typing import Any

from .. import settings
from ..diagnosis.causes import cause_among
from ..diagnosis.snapshot import NOT_A_BARRIER, Collective, Hold, Wait
from ..diagnosis.wording import runs
from . import recorder, stacks
from .activity import activity
from .groups import Channel, Groups, default_timeout
from .recorder import History
from .stacks import Line
from .threads import HIDDEN_OPS, Sighting

_MOST_GUESSES = 64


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
        return new_wait(name, 1, op, runs(members), timeout, scripts_own=own) if members else None
    channel = groups.for_device(arguments["device"], arguments["group"]) if arguments["group"] else None
    if channel is None:
        return None
    wait = wait_on(channel, channel.number(), op)
    wait.scripts_own |= arguments["timeout"] is not None or seen.function == "monitored_barrier"
    if op in ("send", "recv"):
        members = wait.members if (peer := arguments["peer"]) is None else runs([rank, peer])
        return replace(wait, channel=f"p2p {rank}/{channel.kind}", number=0, members=members, peer=peer)
    return wait


@dataclass
class Survey:
    waits: dict[str, Wait] = field(default_factory=dict)
    entered: dict[str, int | None] = field(default_factory=dict)
    collectives: dict[str, list[Collective]] = field(default_factory=dict)
    held: dict[int, Hold] = field(default_factory=dict)  # by thread
    issuers: set[int] = field(default_factory=set)  # threads that have begun collectives
    records: dict[str, tuple[str, int]] = field(default_factory=dict)  # recorder entries of waits with no sure line

    def add(self, wait: Wait, thread: int | None = None) -> None:
        self.waits[wait.channel] = wait
        if thread is not None:
            self.held[thread] = wait.hold

    def blocks_every_thread(self, sightings: dict[int, Sighting]) -> bool:
        threads = {thread.ident: thread for thread in threading.enumerate()}
        return all(
            self.held.get(ident) == Hold.CERTAIN
            for ident, seen in sightings.items()
            if ident in self.issuers or _could_begin_a_collective(threads.get(ident), seen.stack)
        )


def _could_begin_a_collective(thread: threading.Thread | None, stack: list[Line]) -> bool:
    if stack[0].function == "_worker" and stacks.owner(stack[0].file) == stacks.STANDARD:
        return False  # an idle worker of a pool, which only another thread can give work
    if thread is None or not thread.daemon or isinstance(thread, threading.Timer):
        return True
    return any(stacks.owner(line.file) == stacks.USER or "distributed" in line.file for line in stack)


def survey(groups: Groups, rank: int, histories: dict[str, History], still: dict[int, Sighting], busy: bool) -> Survey:
    """`still` holds each thread that has not moved for a while."""
    found = Survey(entered=dict.fromkeys(groups.former) | {"async p2p": int(activity.used_async_p2p)})
    for channel in groups.channels.values():
        found.entered[f"{channel.group}/new"] = 1
        _read_channel(found, channel, histories.get(channel.name), still, busy)
    for thread, seen in still.items():
        if thread not in found.held:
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
    found: Survey, channel: Channel, history: History | None, still: dict[int, Sighting], busy: bool
) -> None:
    if history is None:
        found.entered[channel.name] = channel.number() if channel.counts_collectives else None
        return
    # Replayed graphs and batches of sends number NCCL's collectives differently on each rank.
    numbered = channel.kind != "nccl" or not (history.has_p2p or activity.captured_graph)
    found.entered[channel.name] = history.entered if numbered else None
    found.collectives[channel.name] = history.latest if numbered else []
    found.issuers.update(history.threads)
    if not history.unfinished:
        return
    entry = history.unfinished[0]
    op = recorder.op_named(entry["profiling_name"]) or entry["profiling_name"].partition(":")[2]
    wait = wait_on(channel, entry["collective_seq_id"] if numbered else 0, op, hold=Hold.NONE)
    issuer = recorder.thread_of(entry)
    thread = issuer if issuer in still or channel.kind == "gloo" else None  # CUDA's backward has threads of its own
    thread = thread or activity.main_thread
    found.add(wait)
    if seen := still.get(thread):
        wait.hold = _hold(seen, channel, busy, wait)
        if wait.hold:
            found.held[thread] = max(wait.hold, found.held.get(thread, Hold.NONE))
            locate(wait, seen.stack)
    began_here = wait.hold == Hold.CERTAIN and (channel.kind == "gloo" or len(history.unfinished) == 1)
    if not began_here and not (seen and seen.is_in_backward and channel.kind == "gloo"):
        found.records[channel.name] = (channel.kind, entry["record_id"])


def _hold(seen: Sighting, channel: Channel, busy: bool, wait: Wait) -> Hold:
    op = seen.op
    if op not in (None, "send", "recv", "new_group"):
        if seen.arguments["group"] != channel.group:
            return Hold.NONE
        wait.scripts_own |= seen.arguments["timeout"] is not None
        return Hold.CERTAIN
    if seen.is_in_backward and channel.kind == "gloo":
        return Hold.LIKELY if busy else Hold.CERTAIN
    if channel.kind == "nccl":
        return Hold.LIKELY  # the host ran ahead, and now waits for the device somewhere else
    line = seen.stack[0]
    waits_for_work = stacks.owner(line.file) != stacks.STANDARD and re.search(
        r"\bwait\w*\(", stacks.as_place(line).source
    )
    return Hold.LIKELY if op is None and waits_for_work else Hold.NONE


def _read_thread(
    found: Survey, groups: Groups, rank: int, histories: dict[str, History], thread: int, seen: Sighting, busy: bool
) -> None:
    """What the recorder does not show: gloo's recv, NCCL's first collective, or anything when it is off."""
    running = activity.running.get(thread)
    since = running.count_before if running and running.name == "backward" else None
    if seen.op:
        wait = wait_in_sight(seen, groups, rank)
        if wait is None or (wait.channel in histories and not wait.scripts_own):
            return
    elif since is not None and seen.is_in_backward and groups.total_count() > since:
        channel = groups.for_device("cuda")
        if channel is None or channel.recorded or (busy and channel.kind == "gloo"):
            return
        wait = wait_on(channel, channel.number(), "all_reduce", hold=Hold.LIKELY)
    else:
        return
    found.add(locate(wait, seen.stack), thread)
    if wait.number and wait.channel in groups.channels:
        found.collectives[wait.channel] = _guess_collectives(groups.channels[wait.channel], wait, seen)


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
