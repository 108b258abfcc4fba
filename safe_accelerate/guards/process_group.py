"""Follows process groups from their start to their end."""

import sys
from typing import Any

import torch.distributed as dist

from .. import settings
from ..diagnosis.snapshot import JOIN
from ..patching.call import Call
from ..watch import meeting, rank, stacks
from ..watch.activity import activity
from ..watch.groups import default_timeout
from ..watch.waits import new_wait
from . import transport
from .local_call import watched


def init_process_group(call: Call) -> Any:
    if dist.is_initialized():
        return call()
    rank.leave()
    if not meeting.can_meet(call.argument("backend")):
        return call()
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
    with activity.waiting(joining):
        return watched(call, "start-up", settings.current.timeout, use_alarm=False)


def new_group(call: Call) -> Any:
    job = rank.current_job()
    group = call()
    if job:
        job.groups.refresh(call.argument("timeout"), group)
    return group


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
        return None if activity.verdict else call()  # after a hang, the teardown would hang too
    finally:
        rank.leave()


def describe_failed_call(call: Call) -> Any:
    """torch calls this as any collective raises, so it sees errors that no guard does."""
    rank.note_backend_error(sys.exc_info()[1])
    return call()


def point_to_point(call: Call) -> Any:
    """Only some ranks make a send, so it has to be kept out of the count by which all of them number collectives."""
    job, name = activity.job, call.hook.original.__name__
    if job is None or (name in ("isend", "irecv") and _is_inside_send_or_recv(call)):
        return call()
    activity.used_async_p2p |= name in ("isend", "irecv")
    channels = job.groups.of(call.argument("group"))
    before = [channel.number() for channel in channels]
    for channel in channels:
        channel.counts_collectives &= len(channels) == 1 and channel.kind == "gloo" and name != "monitored_barrier"
        channel.sends += 1
    try:
        return call()
    finally:
        for channel, number in zip(channels, before, strict=True):
            channel.counts_collectives &= channel.number() == number


def _is_inside_send_or_recv(call: Call) -> bool:
    caller = call.caller().f_code
    return caller.co_name in ("send", "recv") and caller.co_filename.endswith("distributed_c10d.py")


def capture_begin(call: Call) -> Any:
    activity.capturing_graph = activity.captured_graph = True
    rank.check_in()  # so that no dump is under way
    return call()


def capture_end(call: Call) -> Any:
    try:
        return call()
    finally:
        activity.capturing_graph = False


def accelerator_init(call: Call) -> Any:
    """accelerate ignores InitProcessGroupKwargs once a group exists. We let its timeout lengthen ours."""
    result = call()
    timeout = getattr(call.args[0].init_handler, "timeout", None)
    if (job := rank.current_job()) and timeout:
        job.groups.lengthen_timeout(timeout)
    return result
