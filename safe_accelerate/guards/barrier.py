"""`torch.distributed.barrier`, where every route to `wait_for_everyone` ends."""

from datetime import timedelta
from typing import Any

from .. import settings
from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.activity import activity
from . import seed

_SLICE = timedelta(seconds=0.1)
_MOST_SITES = 64


def barrier(call: Call) -> Any:
    job, group = rank.current_job(), call.argument("group")
    channels = job.groups.of(group) if job and not activity.capturing_graph else []
    for channel in channels:
        channel.last_barrier = channel.number() + 1
    if not job or not channels or call.argument("async_op"):
        return call()
    activity.raise_if_stopped()
    after_barrier = None
    if channels[0].group == job.groups.default:
        _remember_site()
        after_barrier = seed.compare_at_barrier(job, channels[0])
    now = settings.current
    can_raise = len(channels) == 1 and channels[0].kind == "gloo" and not now.observe and "hangs" not in now.disable
    try:
        if can_raise and not channels[0].scripts_own and call.argument("timeout") is None:
            call.replace_argument("async_op", True)
            wait_for_barrier(call, group)
        else:
            call()
    except RuntimeError as error:
        rank.explain_backend_error(error)
        raise
    if after_barrier:
        after_barrier()
    return call.result


def wait_for_barrier(call: Call, group: Any) -> None:
    """Waits in slices, so that a verdict can be raised here. The watchdog reads `group` from this frame."""
    work, call.result = call(), None
    while not work.is_completed():
        try:
            work.wait(_SLICE)
            return
        except RuntimeError:  # the slice is over, or the last wait will raise it again
            pass
        activity.raise_if_stopped()
    try:
        work.wait()
    except RuntimeError as error:
        call.error = error
        raise


def _remember_site() -> None:
    site = stacks.call_site()
    if site in activity.barriers or len(activity.barriers) < _MOST_SITES:
        calls, first, _ = activity.barriers.get(site) or (0, activity.barrier_count, 0)
        activity.barriers[site] = calls + 1, first, activity.barrier_count
    activity.barrier_count += 1
