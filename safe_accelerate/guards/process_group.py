"""Follows process groups from their start to their end."""

import contextlib
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from .. import settings
from ..diagnosis.snapshot import JOIN
from ..patching.call import Call
from ..watch import failure, meeting, rank, recorder, stacks
from ..watch.activity import activity
from ..watch.channel import Channel
from ..watch.groups import default_timeout
from ..watch.job import Job
from ..watch.waits import new_wait
from . import transport
from .local_call import watched

_SENDS_ARE_UNCOUNTED_FROM = "2.10"  # before, a batch of them may take a collective's number

_counts_before_capture: dict[str, int] = {}
_before_capture = (0, 0)  # the time, and the number of sends


def init_process_group(call: Call) -> Any:
    if dist.is_initialized():
        return call()
    rank.forget_verdict()
    rank.leave()
    if not meeting.can_meet(call.argument("backend")):
        return call()
    if "hangs" not in settings.current.disable:
        recorder.turn_on()
    place = meeting.before_init(*map(call.argument, ("init_method", "store", "rank", "world_size")))
    job = rank.join(place)
    try:
        with transport.checked(call, job):
            result = _start_up(call, job.world_size) if job else call()
    except BaseException:
        rank.leave()
        raise
    if job := job or rank.join(place or meeting.of_default_group()):
        job.groups.refresh(call.argument("timeout"))
        job.made_by_accelerate = call.caller().f_globals.get("__name__") == "accelerate.state"
        rank.settle(job)
    return result


def _start_up(call: Call, world_size: int) -> Any:
    given = call.argument("timeout")
    timeout = given.total_seconds() if given else default_timeout(call.argument("backend"))
    joining = new_wait(JOIN, 1, "start-up", [(0, world_size - 1)], timeout, place=stacks.here())
    limit = settings.current.timeout
    if limit and transport.uses_nccl(call) and torch.cuda.device_count():
        limit = max(limit, settings.current.connect_limit)
    with activity.waiting(joining):
        return watched(call, "start-up", limit, use_alarm=False)


def new_group(call: Call) -> Any:
    job = rank.current_job()
    parent = job and job.groups.for_device("cuda")
    return _make_group(call, job, parent if parent and _splits_the_default_group(call, parent) else None)


def split_group(call: Call) -> Any:
    job = rank.current_job()
    return _make_group(call, job, job.groups.for_device("cuda", call.argument("parent_pg")) if job else None)


def _splits_the_default_group(call: Call, parent: Channel) -> bool:
    """As torch decides it. Ranks outside the new group must then take part too."""
    is_bound = parent.kind == "nccl" and parent.recorder is not None and not parent.connects_late
    is_apart = call.argument("use_local_synchronization") or getattr(call.argument("pg_options"), "lazy_init", False)
    backend = call.argument("backend")
    return is_bound and not is_apart and (backend is None or transport.names_nccl(backend))


def _make_group(call: Call, job: Job | None, parent: Channel | None) -> Any:
    with _splitting(job, parent) if job and parent else contextlib.nullcontext():
        group = call()
    if job:
        job.groups.refresh(call.argument("timeout"), group)
    return group


def _splitting(job: Job, parent: Channel) -> contextlib.AbstractContextManager[None]:
    name = f"{parent.group}/split"
    job.groups.splits[name] += 1
    wait = new_wait(name, job.groups.splits[name], "new_group", parent.members, parent.timeout, place=stacks.here())
    wait.connecting = settings.current.connect_limit
    return activity.waiting(wait)


def destroy_process_group(call: Call) -> Any:
    job, group = activity.job, call.argument("group")
    if job is None:
        return call()
    if group is not None and group is not dist.group.WORLD:
        result = call()
        job.groups.refresh()
        return result
    rank.say_farewell(sys.exc_info()[1])
    try:
        return None if activity.stopping else call()  # after a hang, the teardown would hang too
    finally:
        rank.leave()


def describe_failed_call(call: Call) -> Any:
    """torch calls this as any collective raises, so it sees errors that no guard does."""
    error = sys.exc_info()[1]
    if error and error.__traceback__ and error.__traceback__.tb_frame is call.caller():  # not one handled further out
        rank.note_backend_error(error)
        failure.note_refused_call(error)
    return call()


def point_to_point(call: Call) -> Any:
    """Only some ranks make a send, so it has to be kept out of the count by which all of them number collectives."""
    job, name = activity.job, call.hook.original.__name__
    if job is None or (name in ("isend", "irecv") and _is_inside_send_or_recv(call)):
        return call()
    activity.used_async_p2p |= name in ("isend", "irecv")
    device = (
        "cpu" if name == "monitored_barrier" else getattr(getattr(call.argument("tensor"), "device", None), "type", "")
    )
    if (channel := job.groups.for_device(device, call.argument("group"))) is None:
        return call()
    before = channel.number()
    channel.p2p_calls += 1
    if channel.kind == "gloo":
        channel.sends += 1
        channel.counts_collectives &= name != "monitored_barrier"
    elif channel.recorder is None or torch.__version__ < _SENDS_ARE_UNCOUNTED_FROM:
        channel.stop_numbering("the group has used send or recv")
    try:
        return call()
    finally:
        channel.counts_collectives &= channel.kind != "gloo" or channel.number() == before


def _is_inside_send_or_recv(call: Call) -> bool:
    caller = call.caller().f_code
    return caller.co_name in ("send", "recv") and caller.co_filename.endswith("distributed_c10d.py")


def capture_begin(call: Call) -> Any:
    global _before_capture
    activity.capturing_graph, _before_capture = True, (time.time_ns(), _sends())
    _counts_before_capture.update({channel.name: channel.count() for channel in _nccl_channels()})
    try:
        rank.check_in()  # so that no dump is under way
        return call()
    except BaseException:
        activity.capturing_graph = False
        raise


def capture_end(call: Call) -> Any:
    """A capture counts a collective that does not run, and a replay runs one that is not counted."""
    for channel in _nccl_channels():
        if channel.count() != _counts_before_capture.get(channel.name, 0):
            channel.stop_numbering("a CUDA graph has captured collectives")
    if _sends() != _before_capture[1]:
        activity.captures.append(range(_before_capture[0], time.time_ns()))
    try:
        return call()
    finally:
        activity.capturing_graph = False


def _sends() -> int:
    return sum(channel.p2p_calls for channel in _nccl_channels())


def _nccl_channels() -> list[Channel]:
    return [each for each in activity.job.groups.channels.values() if each.kind != "gloo"] if activity.job else []


def accelerator_init(call: Call) -> Any:
    """accelerate ignores InitProcessGroupKwargs once a group exists. We let its timeout lengthen ours."""
    result = call()
    timeout = getattr(call.args[0].init_handler, "timeout", None)
    if (job := rank.current_job()) and timeout:
        job.groups.lengthen_timeout(timeout)
    return result
