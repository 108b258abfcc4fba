"""Works out what this rank waits for, from the flight recorder and from its threads' stacks."""

import re
import threading
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch.distributed as dist

from .. import settings
from ..diagnosis.causes import cause_among
from ..diagnosis.snapshot import Collective, Hold, Wait
from ..diagnosis.wording import runs
from . import recorder, stacks
from .activity import activity
from .groups import Channel, Groups, default_timeout, name_of
from .recorder import History
from .stacks import Line

_CREATION = "_new_process_group_helper"
_HIDDEN_OPS = {
    "_distributed_broadcast_coalesced": "broadcast",
    "_sync_params_and_buffers": "broadcast",
    "_verify_param_shape_across_processes": "all_gather",
    "_pre_forward": "broadcast",  # of the rebuilt bucket order
}
_HIDING_FILES = ("parallel/distributed.py", "distributed/utils.py")
_BACKWARD = ("_engine_run_backward", "backward")


def blocking_op(frame: FrameType) -> str | None:
    """The operation that a thread is in, if this is its innermost frame."""
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if file.endswith("distributed_c10d.py"):
        if function in ("send", "recv", _CREATION):
            return "new_group" if function == _CREATION else function
        return recorder.op_named(function)
    if function == "wait_for_barrier" and stacks.owner(file) == stacks.OURS:
        return "barrier"
    return _HIDDEN_OPS.get(function) if file.endswith(_HIDING_FILES) else None


def outside_backends(frames: dict[int, FrameType], groups: Groups) -> dict[int, FrameType]:
    """A backend written in Python has frames of its own, which would hide the operation that called it."""
    classes = [type(each.backend) for each in groups.channels.values() if isinstance(each.backend, dist.ProcessGroup)]
    methods = {getattr(method, "__code__", None) for cls in classes for method in vars(cls).values()}
    for thread, frame in frames.items() if methods else ():
        for each in stacks.frames(frame):
            if each.f_code in methods and each.f_back:
                frames[thread] = each.f_back
    return frames


def is_in_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name in _BACKWARD and stacks.owner(frame.f_code.co_filename) == stacks.FRAMEWORK


def new_wait(channel: str, number: int, op: str, members: list[tuple[int, int]], timeout: float, **rest: Any) -> Wait:
    limits = settings.current.limit(timeout), timeout, settings.current.longest_wait(timeout)
    return Wait(channel, number, op, members, 0.0, *limits, **rest)


def wait_on(channel: Channel, number: int, op: str, **rest: Any) -> Wait:
    return new_wait(channel.name, number, op, channel.members, channel.timeout, scripts_own=channel.scripts_own, **rest)


def locate(wait: Wait, stack: list[Line]) -> Wait:
    wait.cause, wait.place = wait.cause or cause_among(stacks.framework_functions(stack)), stacks.place(stack)
    wait.branches = stacks.branches(stack)
    return wait


def wait_in_frame(frame: FrameType, op: str, groups: Groups, rank: int) -> Wait | None:
    """All that a stack alone can tell."""
    arguments = frame.f_locals
    if op == "new_group":
        members, timeout = arguments.get("global_ranks_in_group"), arguments["timeout"].total_seconds()
        own = timeout != default_timeout(arguments.get("backend"))
        channel_name = f"{arguments['group_name']}/new"
        return new_wait(channel_name, 1, op, runs(members), timeout, scripts_own=own) if members else None
    group = group_in_frame(frame)
    tensor = arguments.get("tensor")
    channel = groups.for_device(getattr(getattr(tensor, "device", None), "type", "cuda"), group)
    if channel is None:
        return None
    wait = wait_on(channel, channel.number(), op)
    wait.scripts_own |= arguments.get("timeout") is not None or frame.f_code.co_name == "monitored_barrier"
    if op in ("send", "recv"):
        name = "dst" if op == "send" else "src"
        peer, peer_in_group = arguments.get(name), arguments.get(f"group_{name}")
        if peer is None and peer_in_group is not None:
            peer = dist.get_process_group_ranks(group or dist.group.WORLD)[peer_in_group]
        members = wait.members if peer is None else runs([rank, peer])
        return replace(wait, channel=f"p2p {rank}/{channel.kind}", number=0, members=members, peer=peer)
    return wait


def group_in_frame(frame: FrameType) -> Any:
    arguments = frame.f_locals
    return (
        arguments.get("group")
        or arguments.get("process_group")
        or getattr(arguments.get("self"), "process_group", None)
    )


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

    def blocks_every_thread(self, frames: dict[int, FrameType]) -> bool:
        threads = {thread.ident: thread for thread in threading.enumerate()}
        return all(
            self.held.get(ident) == Hold.CERTAIN
            for ident, frame in frames.items()
            if ident in self.issuers or _could_begin_a_collective(threads.get(ident), stacks.lines(frame))
        )


def _could_begin_a_collective(thread: threading.Thread | None, stack: list[Line]) -> bool:
    if stack[0].function == "_worker" and stacks.owner(stack[0].file) == stacks.STANDARD:
        return False  # an idle worker of a pool, which only another thread can give work
    if thread is None or not thread.daemon or isinstance(thread, threading.Timer):
        return True
    return any(stacks.owner(line.file) == stacks.USER or "distributed" in line.file for line in stack)


def survey(groups: Groups, rank: int, histories: dict[str, History], still: dict[int, FrameType], busy: bool) -> Survey:
    """`still` holds the innermost frame of each thread that has not moved for a while."""
    found = Survey(entered=dict.fromkeys(groups.former) | {"async p2p": int(activity.used_async_p2p)})
    for channel in groups.channels.values():
        found.entered[f"{channel.group}/new"] = 1
        _read_channel(found, channel, histories.get(channel.name), still, busy)
    for thread, frame in still.items():
        if thread not in found.held:
            _read_thread(found, groups, rank, histories, thread, frame, busy)
    for thread, declared in list(activity.declared.items()):
        if found.held.get(thread) != Hold.CERTAIN or declared.channel not in found.waits:
            found.add(replace(declared), thread)
    for intent in list(activity.intents.values()):
        counted = groups.channels.get(intent.channel)
        if counted and found.entered.get(intent.channel) == counted.count():  # so both number collectives alike
            listed = [*found.collectives.get(intent.channel, []), *intent.collectives()]
            found.collectives[intent.channel] = list({each.number: each for each in listed}.values())
    return found


def _read_channel(
    found: Survey, channel: Channel, history: History | None, still: dict[int, FrameType], busy: bool
) -> None:
    if history is None:
        found.entered[channel.name] = channel.count() if channel.counts_collectives else None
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
    if frame := still.get(thread):
        wait.hold = _hold(frame, channel, busy, wait)
        if wait.hold:
            found.held[thread] = max(wait.hold, found.held.get(thread, Hold.NONE))
            locate(wait, stacks.lines(frame))
    began_here = wait.hold == Hold.CERTAIN and (channel.kind == "gloo" or len(history.unfinished) == 1)
    if not began_here and not (frame and is_in_backward(frame) and channel.kind == "gloo"):
        found.records[channel.name] = (channel.kind, entry["record_id"])


def _hold(frame: FrameType, channel: Channel, busy: bool, wait: Wait) -> Hold:
    op = blocking_op(frame)
    if op not in (None, "send", "recv", "new_group"):
        if name_of(group_in_frame(frame)) != channel.group:
            return Hold.NONE
        wait.scripts_own |= frame.f_locals.get("timeout") is not None
        return Hold.CERTAIN
    if is_in_backward(frame) and channel.kind == "gloo":
        return Hold.LIKELY if busy else Hold.CERTAIN
    if channel.kind == "nccl":
        return Hold.LIKELY  # the host ran ahead, and now waits for the device somewhere else
    line = stacks.lines(frame)[0]
    waits_for_work = stacks.owner(line.file) != stacks.STANDARD and re.search(
        r"\bwait\w*\(", stacks.as_place(line).source
    )
    return Hold.LIKELY if op is None and waits_for_work else Hold.NONE


def _read_thread(
    found: Survey, groups: Groups, rank: int, histories: dict[str, History], thread: int, frame: FrameType, busy: bool
) -> None:
    """What the recorder does not show: gloo's recv, NCCL's first collective, or anything when it is off."""
    running = activity.running.get(thread)
    if op := blocking_op(frame):
        wait = wait_in_frame(frame, op, groups, rank)
        if wait is None or (wait.channel in histories and not wait.scripts_own):
            return
        if wait.number and wait.channel in groups.channels and frame.f_code.co_name != "monitored_barrier":
            same = "all_reduce" if op == "barrier" and not wait.channel.endswith("gloo") else op
            plain = frame.f_code.co_name not in _HIDDEN_OPS and (op != "all_gather" or wait.channel.endswith("gloo"))
            found.collectives[wait.channel] = [Collective(wait.number, same if plain else None)]
    elif (
        running and running.name == "backward" and is_in_backward(frame) and groups.total_count() > running.count_before
    ):
        channel = groups.for_device("cuda")
        if channel is None or channel.recorded or (busy and channel.kind == "gloo"):
            return
        wait = wait_on(channel, channel.number(), "all_reduce", hold=Hold.LIKELY)
    else:
        return
    found.add(locate(wait, stacks.lines(frame)), thread)
