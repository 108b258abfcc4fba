"""`set_seed`: a call that must return, and a seed that should mean the same on every rank."""

import operator
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from .. import settings
from ..diagnosis import seeds
from ..diagnosis.wording import digest
from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.ballots import Ballot
from ..watch.channel import Channel
from ..watch.job import Job
from . import comparing
from .local_call import watched

DEFAULT_LIMIT = 120.0
_MOST_COMPARISONS = 8  # of one line; a rank that reseeds alone leaves a vote in the store each time

uncompared: list[tuple[int, tuple[stacks.Line, ...]]] = []  # the latest seed, and the line that set it


def set_seed(call: Call) -> Any:
    if get_worker_info() is not None:
        return call()
    result = watched(call, "set_seed", settings.current.timeout or DEFAULT_LIMIT)
    seed = call.argument("seed")
    deliberate = call.argument("device_specific") or not hasattr(seed, "__index__")
    uncompared[:] = [] if deliberate else [(operator.index(seed), stacks.call_site(depth=8))]
    return result


def prepare(call: Call) -> Any:
    if (job := rank.current_job()) and (ballot := _ballot(job, f"prepare {job.nth('prepare')}")):
        comparing.warn_if_different(job, ballot)
    return call()


def compare_at_barrier(job: Job, channel: Channel) -> Callable[[], None] | None:
    """Returns what has to be done after the barrier, if anything."""
    if not (ballot := _ballot(job, f"barrier {channel.number()}")):
        return None
    if comparing.is_strict():
        return comparing.raise_after_barrier(job, ballot)
    comparing.in_background(job, ballot)
    return None


def _ballot(job: Job, occasion: str) -> Ballot | None:
    """Only seeds from the same line, set before the same barrier, are compared: any other difference is meant."""
    if not uncompared:
        return None
    seed, site = uncompared.pop()
    line = stacks.site_name(site)
    if (nth := job.nth(f"seed {line}")) > _MOST_COMPARISONS:
        return None
    topic = f"seed {digest([line, occasion, nth])}"
    return Ballot(topic, range(job.world_size), seed, comparing.about_this_rank(site), seeds.judge, "seed")
