"""`torch.distributed.barrier`, where every route to `wait_for_everyone` ends."""

import sys
from typing import Any

from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.activity import activity
from . import seed

_MOST_SITES = 64
_OUR_FRAMES = 2  # inside the stand-in


def barrier(call: Call) -> Any:
    job = rank.current_job()
    channels = job.groups.of(call.argument("group")) if job and not activity.capturing_graph else []
    for channel in channels:
        if not channel.recorded:
            channel.last_barrier = channel.number() + 1
    if not job or not channels or call.argument("async_op"):
        return call()
    activity.raise_if_stopped()
    after_barrier = None
    if channels[0].group == job.groups.default:
        _remember_site()
        after_barrier = seed.compare_at_barrier(job, channels[0])
    try:
        result = call()
    except RuntimeError as error:
        rank.explain_backend_error(error)
        raise
    if after_barrier:
        after_barrier()
    return result


def _remember_site() -> None:
    site, nth = stacks.plain_call_site(sys._getframe(_OUR_FRAMES)), activity.barrier_count
    if counts := activity.barriers.get(site):
        counts[0] += 1
        counts[2] = nth
    elif len(activity.barriers) < _MOST_SITES:
        activity.barriers[site] = [1, nth, nth]
    activity.barrier_count = nth + 1
