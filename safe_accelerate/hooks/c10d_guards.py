"""The guards on torch.distributed's calls. They follow process groups from their start to their end."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist

from .. import settings
from ..compat import c10d, ddp, flight_recorder, frames, huggingface, patch_targets
from ..patching.call import Call
from ..runtime import events, stacks, state
from ..runtime.between_features import RescueStatus, StepTimes
from ..runtime.groups import Channel
from ..runtime.job import Job
from ..runtime.records import JOIN, Wait
from ..shutdown import policy
from ..store import rendezvous
from ..system import interpreter
from ..watchdog import backend_errors, watchdog_thread
from . import accelerate_guards, lifecycle, restarts

_SENDS_ARE_UNCOUNTED_FROM = "2.10"  # In older torch, a batch of sends may take a collective's number.
_MOST_BARRIER_SITES = 64


def init_process_group(call: Call) -> Any:
    """Guards `init_process_group`: leaves any earlier job, joins the new one, and emits INIT.

    The job is joined before the call where possible, so that the watchdog can report a rank that never arrives.
    """
    if dist.is_initialized():
        return call()
    lifecycle.survive_stop()
    lifecycle.leave()
    if not rendezvous.can_meet(call.argument("backend")):
        return call()
    if "hangs" not in settings.current.disable:
        flight_recorder.turn_on()
    place = rendezvous.before_init(*map(call.argument, ("init_method", "store", "rank", "world_size")))
    is_store_used = restarts.is_store_used(call, place)
    job = lifecycle.join(place)
    try:
        with ExitStack() as until_started:
            events.INIT.emit(call, job, until_started)
            result = _start_up(call, job, is_store_used) if job else call()
    except BaseException:
        lifecycle.leave()
        raise
    if job := job or lifecycle.join(place or rendezvous.of_default_group()):
        lifecycle.refresh_groups(job, call.argument("timeout"))
        job.made_by_accelerate = huggingface.is_in_partial_state(call.caller())
        lifecycle.finish_joining(job)
    return result


def spawned_rank(call: Call) -> Any:
    """Wraps the function of a rank that `mp.spawn` or `notebook_launcher` starts, so that its error is recorded."""
    function = call.argument(patch_targets.SPAWNED_FUNCTION)
    call.replace_argument(patch_targets.SPAWNED_FUNCTION, partial(interpreter.noting_its_error, function))
    return call()


def _start_up(call: Call, job: Job, is_store_used: bool) -> Any:
    given, backend, limit = call.argument("timeout"), call.argument("backend"), settings.current.timeout
    timeout = c10d.timeout_in_seconds(given, backend)
    if limit and c10d.will_use_nccl(backend) and torch.cuda.device_count():
        limit = max(limit, settings.current.connect_limit)
    with state.current.waiting(Wait.of(JOIN, 1, "start-up", [(0, job.world_size - 1)], timeout, place=stacks.here())):
        if is_store_used:
            restarts.use_fresh_keys(call, job, timeout)
        return accelerate_guards.timed(call, "start-up", limit, use_alarm=False)


def new_group(call: Call) -> Any:
    """Guards `new_group`, and starts tracking the group that it makes."""
    job = lifecycle.current_job()
    parent = job and job.groups.for_device("cuda")
    return _make_group(call, job, parent if parent and _splits_the_default_group(call, parent) else None)


def split_group(call: Call) -> Any:
    """Guards `split_group`, and starts tracking the group that it makes."""
    job = lifecycle.current_job()
    return _make_group(call, job, job.groups.for_device("cuda", call.argument("parent_pg")) if job else None)


def _splits_the_default_group(call: Call, parent: Channel) -> bool:
    """Returns whether torch will make the group by splitting the default one, which needs all ranks to take part."""
    is_bound = parent.kind == "nccl" and parent.recorder is not None and not parent.connects_late
    is_apart = call.argument("use_local_synchronization") or getattr(call.argument("pg_options"), "lazy_init", False)
    return is_bound and not is_apart and c10d.names_nccl(call.argument("backend") or "nccl")


def _make_group(call: Call, job: Job | None, parent: Channel | None) -> Any:
    with _splitting(job, parent) if job and parent else nullcontext():
        group = call()
    if job:
        lifecycle.refresh_groups(job, call.argument("timeout"), group)
    return group


def _splitting(job: Job, parent: Channel) -> AbstractContextManager[None]:
    job.groups.splits[name := f"{parent.group}/split"] += 1
    wait = Wait.of(name, job.groups.splits[name], "new_group", parent.members, parent.timeout, place=stacks.here())
    wait.connecting = settings.current.connect_limit
    return state.current.waiting(wait)


def destroy_process_group(call: Call) -> Any:
    """Guards `destroy_process_group`. For the default group it emits LEAVE and leaves the job.

    During a final stop the default group is not destroyed.
    """
    job, group = state.current.job, call.argument("group")
    if job is None:
        return call()
    if group is not None and group is not dist.group.WORLD:
        result = call()
        lifecycle.refresh_groups(job)
        return result
    lifecycle.prepare_to_leave(sys.exc_info()[1])
    try:
        return None if state.current.stop.is_final else call()  # after a hang, the teardown would hang too
    finally:
        lifecycle.leave()


def ddp_set_up(call: Call) -> Any:
    """Records a newly constructed DDP model, and emits DDP.

    torch also makes this call for a copy of a DDP model. One rank may make a copy alone, so copies are ignored.
    """
    model, job = ddp.being_constructed(call.caller()), lifecycle.current_job()
    if job and model is not None and job.groups.of(model.process_group):
        job.groups.note_ddp(model.process_group)
        state.current.ddp_models.add(model)
        events.DDP.emit(job, model)
    return call()


def barrier(call: Call) -> Any:
    """Guards `barrier`, which `wait_for_everyone` calls: counts it by call site, and emits BARRIER if asked to.

    It raises if the job is being stopped, and does nothing on a thread that saves a rescue alone. The code is kept in
    one function, because each Python call adds 1% to a barrier's time.
    """
    rank = state.current
    if (rescue := rank[RescueStatus]).saves_alone_on and rescue.is_saving_alone:
        return None
    if timer := rank[StepTimes].wait_timer:
        return timer(barrier, call)
    job = rank.job or lifecycle.current_job()
    if job is None or rank.is_capturing:
        return call()
    has_arguments = call.args or call.kwargs
    channels = job.groups.of(call.argument("group")) if has_arguments else job.groups.default
    for channel in channels:
        if channel.why_unrecorded:
            channel.last_barrier = channel.number() + 1
    if not channels or (has_arguments and call.argument("async_op")):
        return call()
    if rank.stop.report is not None:
        policy.raise_if_stopped()
    after: list[Callable[[], None]] = []
    if channels is job.groups.default:
        site, nth = stacks.plain_call_site(sys._getframe(1)), job.barrier_count
        if counts := job.barriers.get(site):
            counts[0], counts[2] = counts[0] + 1, nth
        elif len(job.barriers) < _MOST_BARRIER_SITES:
            job.barriers[site] = [1, nth, nth]
        job.barrier_count = nth + 1
        if rank.wants_barrier_event:
            events.BARRIER.emit(job, after)
    try:
        result = call()
    except RuntimeError as error:
        backend_errors.raise_if_peer_lost(error)
        raise
    for function in after:
        function()
    return result


def point_to_point(call: Call) -> Any:
    """Guards sends, receives and `monitored_barrier`, and keeps them out of the numbering of collectives.

    Only some ranks make a given send, and all ranks have to number their collectives alike.
    """
    job, name = state.current.job, call.hook.original.__name__
    if job is None or (name in ("isend", "irecv") and frames.is_send_or_recv(call.caller())):
        return call()
    job.groups.used_async_p2p |= name in ("isend", "irecv")
    device = getattr(getattr(call.argument("tensor"), "device", None), "type", "cpu")  # a barrier has no tensor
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


def failed_collective(call: Call) -> Any:
    """Records a collective's error that no other guard may see. torch calls the patched function when one raises."""
    error = sys.exc_info()[1]
    # Skip an error that an outer frame is handling.
    if error and error.__traceback__ and error.__traceback__.tb_frame is call.caller():
        backend_errors.note_lost_peer(error)
        backend_errors.note_refused_call(error)
    return call()


class _Capture:
    """When the latest CUDA graph capture began, and each GPU channel's collectives and sends before it."""

    began_ns, counts = 0, cast(dict[str, tuple[int, int]], {})


def capture_begin(call: Call) -> Any:
    """Guards `CUDAGraph.capture_begin`, and marks the rank as capturing so that no recorder dump disturbs it."""
    capture, state.current.is_capturing = state.current[_Capture], True
    capture.began_ns, capture.counts = time.time_ns(), {c.name: (c.count(), c.p2p_calls) for c in _gpu_channels()}
    try:
        watchdog_thread.current().check_in()  # so that no dump is under way
        return call()
    except BaseException:
        state.current.is_capturing = False
        raise


def capture_end(call: Call) -> Any:
    """Guards `CUDAGraph.capture_end`, and stops numbering the channels whose collectives were captured.

    A capture counts collectives that do not run, and a replay runs them without counting.
    """
    capture, job = state.current[_Capture], state.current.job
    for channel in _gpu_channels():
        collectives, sends = capture.counts.get(channel.name, (0, 0))
        if channel.count() != collectives:
            channel.stop_numbering("a CUDA graph has captured collectives")
        if job and channel.p2p_calls != sends:
            job.groups.captures.append(range(capture.began_ns, time.time_ns()))
    try:
        return call()
    finally:
        state.current.is_capturing = False


def _gpu_channels() -> list[Channel]:
    job = state.current.job
    return [each for each in job.groups.channels.values() if each.kind != "gloo"] if job else []
