"""`torch.distributed.barrier`, where every route to `wait_for_everyone` ends."""

import sys
from typing import Any

from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.activity import activity
from . import seed

_MOST_SITES = 64


def barrier(call: Call) -> Any:
    """After a wait the CPU's caches are cold, so every call that this makes shows in a barrier's time."""
    job = activity.job or rank.current_job()
    if job is None or activity.capturing_graph:
        return call()
    has_arguments = call.args or call.kwargs
    channels = job.groups.of(call.argument("group") if has_arguments else None)
    for channel in channels:
        if channel.why_unrecorded:
            channel.last_barrier = channel.number() + 1
    if not channels or (has_arguments and call.argument("async_op")):
        return call()
    if activity.verdict is not None:
        activity.raise_if_stopped()
    after_barrier = None
    if channels[0].group == job.groups.default:
        site, nth = stacks.plain_call_site(sys._getframe(1)), activity.barrier_count
        if counts := activity.barriers.get(site):
            counts[0], counts[2] = counts[0] + 1, nth
        elif len(activity.barriers) < _MOST_SITES:
            activity.barriers[site] = [1, nth, nth]
        activity.barrier_count = nth + 1
        after_barrier = seed.compare_at_barrier(job, channels[0]) if seed.uncompared else None
    try:
        result = call()
    except RuntimeError as error:
        rank.explain_backend_error(error)
        raise
    if after_barrier:
        after_barrier()
    return result
