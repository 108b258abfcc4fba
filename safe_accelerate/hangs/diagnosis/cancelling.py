"""Which waits of our own to cancel: those for a rank that is not coming, or not before we have moved on."""

from ...store.all_gather import AllGather
from . import wait_graph
from .rules import without_progress
from .snapshot import JobSnapshot
from .wait_graph import Stall

UNGUARDED_GRACE = 2.0


def waits_to_cancel(job: JobSnapshot) -> dict[str, str]:
    """The reason, by topic."""
    stalls = wait_graph.find_stalls(job)
    reasons = ((stall.wait.all_gather, _reason(job, stall, stalls)) for stall in stalls if stall.wait.all_gather)
    return {topic: reason for topic, reason in reasons if reason}


def _reason(job: JobSnapshot, stall: Stall, stalls: list[Stall]) -> str | None:
    if gone := [rank for rank in stall.awaited if job.is_gone(rank)]:
        seen = [job.live.get(rank) for rank in gone]
        return AllGather.ELSEWHERE if all(it and it.left and not it.raised for it in seen) else AllGather.RANK_ENDED
    if stall.seconds >= UNGUARDED_GRACE and any(map(job.is_unheard, stall.awaited)) and not stall.wait.is_for_a_save:
        return AllGather.ELSEWHERE
    if not stall.wait.is_for_a_save:
        is_blocked = any(rank in job.live and not job.live[rank].free for rank in stall.awaited)
        return AllGather.ELSEWHERE if is_blocked else None
    linked = wait_graph.chain(stall, wait_graph.by_rank(stalls))
    if any(_needs(job, other, rank) for other in linked[1:] for rank in stall.waits):
        return AllGather.ELSEWHERE
    is_idle = stall.has_user_timeout and without_progress(job, linked) >= stall.wait.limit
    return AllGather.IDLE if is_idle else None


def _needs(job: JobSnapshot, stall: Stall, rank: int) -> bool:
    """Whether that rank has yet to begin the operation. A save has collectives too, which it may have finished."""
    return rank in stall.awaited and (job.live[rank].count(stall.wait.channel) or 0) < max(stall.wait.number, 1)
