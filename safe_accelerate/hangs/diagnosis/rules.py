"""Decides whether a job is stuck, with one rule for each way in which it can be.

Each rule takes the job's snapshot and its stalls, and yields findings. The rules that prove a hang are tried before
those that rely on a timeout. The constants are in seconds.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...report.schema import minority
from ...runtime.records import JOIN, Blocking, Wait
from ...settings import NOTICE_AFTER
from . import wait_graph
from .snapshot import NOT_A_BARRIER, Collective, JobSnapshot, Snapshot
from .wait_graph import Stall, what_differs

LATECOMER_GRACE = 1.5  # Wait this long for late ranks, because they may change which ranks are the minority.
SILENCE_AFTER_AN_ERROR = 1.5
# An NCCL error may come long after the wait began, while a dead peer still seems alive.
SILENCE_AFTER_AN_NCCL_ERROR = 3.0
# After this long, a rank that has never been heard from is assumed to run without this library.
UNGUARDED_GRACE = 2.0
HUNG_SO_FAR = 10.0  # A job that is ended from outside counts as hung if it had waited this long for an idle rank.


@dataclass
class Finding:
    """What a rule has found: the report's kind, the ranks to blame, and the evidence."""

    kind: str
    rule: str
    suspects: list[int]
    stalls: list[Stall] = field(default_factory=list)
    versions: dict[int, Collective] = field(default_factory=dict)  # each rank's version of a mismatched operation
    is_final: bool = False  # The evidence cannot change, so no later round has to confirm it.

    @property
    def key(self) -> tuple[object, ...]:
        """Returns a value that is equal when two rounds have found the same thing."""
        return self.rule, self.suspects, [stall.key for stall in self.stalls]

    @property
    def involved_ranks(self) -> set[int]:
        return {*self.suspects, *self.versions, *self.waits}

    @property
    def waits(self) -> dict[int, Wait]:
        return first_waits(self.stalls)


def first_waits(stalls: list[Stall]) -> dict[int, Wait]:
    """Returns each rank's first wait among these stalls. On a GPU, that is the wait that was queued earliest."""
    found: dict[int, Wait] = {}
    for stall in stalls:
        for rank, wait in stall.waits.items():
            if rank not in found or (wait.is_on_gpu and 0 < wait.issued < found[rank].issued):
                found[rank] = wait
    return found


def diagnose(job: JobSnapshot) -> Finding | None:
    """Returns the first finding of the first rule that has one, or None. A job in a debugger has no findings."""
    if job.traced or any(snapshot.debugging for snapshot in job.live.values()):
        return None  # ending any rank would make the launcher end the one being debugged
    stalls = wait_graph.find_stalls(job)
    rules = (
        ranks_disagree,
        a_rank_has_left,
        ranks_wait_in_a_ring,
        a_call_is_stuck,
        a_wait_is_overdue,
        all_ranks_are_stalled,
    )
    return next((finding for rule in rules for finding in rule(job, stalls)), None)


def ranks_disagree(job: JobSnapshot, stalls: list[Stall]) -> Iterator[Finding]:
    """Yields a finding where the ranks differ in the type, dtype, size or root of the same collective."""
    for stall in stalls:
        versions = {} if stall.has_user_timeout else wait_graph.first_disagreement(job, stall)
        if versions and (not stall.awaited or stall.since_last_arrival >= LATECOMER_GRACE or stall.error):
            yield Finding("collective_mismatch", "disagree", _unlike_the_rest(versions), [stall], versions)


def _unlike_the_rest(versions: dict[int, Collective]) -> list[int]:
    """Returns the ranks in the minority. A rank is left out if the property that differs is unknown for it."""
    aspect = str(what_differs(versions.values()))
    values = {rank: getattr(version, aspect) for rank, version in versions.items()}
    if {NOT_A_BARRIER, "barrier"} <= set(values.values()):
        return minority({rank: op == "barrier" for rank, op in values.items() if op})
    return minority({rank: value for rank, value in values.items() if value not in (None, NOT_A_BARRIER)})


def a_rank_has_left(job: JobSnapshot, stalls: list[Stall]) -> Iterator[Finding]:
    """Yields a finding where ranks wait for a rank that has left, crashed or died."""
    for stall in stalls:
        if stall.has_user_timeout or stall.wait.may_be_survived or not stall.blocks(Blocking.LIKELY):
            continue
        gone = [rank for rank in stall.awaited if job.is_gone(rank)]
        if certain := [rank for rank in stall.absent if job.is_gone(rank)]:
            if stall.awaited == gone or stall.since_last_arrival >= LATECOMER_GRACE or stall.error:
                gone = sorted({*certain, *job.dead.intersection(gone)})
                yield Finding("rank_exited", "left", gone, [stall], is_final=bool(stall.error))
        elif stall.error and not _timed_out(stall):
            quiet = [rank for rank in stall.awaited if job.silent.get(rank, 0) >= SILENCE_AFTER_AN_ERROR]
            if suspects := gone or ([] if job.store_lost else quiet):
                yield Finding("rank_exited", "left", suspects, [stall], is_final=bool(gone))
        elif gone and _only_they_are_missing(job, stall, gone) and _cannot_be_in_transit(job, stall):
            yield Finding("rank_exited", "left", gone, [stall])


def _only_they_are_missing(job: JobSnapshot, stall: Stall, gone: list[int]) -> bool:
    """Returns whether the ranks in `gone` are enough to explain the stall.

    Without a store the other ranks cannot be asked. But no rank finishes a barrier, an all-reduce or an all-gather
    before every rank has begun it.
    """
    return gone == stall.awaited or (job.store_lost and stall.wait.op in ("barrier", "all_reduce", "all_gather"))


def _cannot_be_in_transit(job: JobSnapshot, stall: Stall) -> bool:
    """Returns whether the missing data will never come. A rank may have sent its part before it left."""
    counts = [job.live[rank].count(stall.wait.channel) for rank in stall.awaited if rank in job.live]
    if any((count or 0) >= stall.wait.number > 0 for count in counts):
        return False
    spins = not stall.wait.channel.endswith("gloo")
    left_cleanly = any(seen.left and not seen.raised for r in stall.awaited if (seen := job.live.get(r)))
    if spins and left_cleanly and not stall.wait.number:
        # A process may leave with its part still queued on the GPU. Without numbers, that cannot be ruled out.
        return False
    return stall.since_last_arrival >= LATECOMER_GRACE and (spins or not any(job.live[r].busy for r in stall.waits))


def ranks_wait_in_a_ring(job: JobSnapshot, stalls: list[Stall]) -> Iterator[Finding]:
    """Yields a finding if the waits form a cycle, so that none of them can end."""
    if ring := wait_graph.deadlocked(job, stalls):
        yield Finding("collective_mismatch", "ring", _odd_ones_out(ring), ring)


def _odd_ones_out(stalls: list[Stall]) -> list[int]:
    return minority({rank: (wait.channel, wait.number, wait.op) for rank, wait in first_waits(stalls).items()})


def a_call_is_stuck(job: JobSnapshot, stalls: list[Stall]) -> Iterator[Finding]:
    """Yields a finding if ranks have been idle beyond the limit in a guarded call that waits for no peer."""
    waiting = {rank for stall in stalls if stall.awaited or stall.wait.channel != JOIN for rank in stall.waits}
    stuck = [
        rank
        for rank, snapshot in sorted(job.live.items())
        if (call := snapshot.call) and call.limit and (snapshot.free or rank not in waiting) and not snapshot.left
        if min(call.seconds, _idle(job, rank)) >= call.limit
    ]
    if stuck:
        yield Finding("stuck_call", "stuck", stuck)


def a_wait_is_overdue(job: JobSnapshot, stalls: list[Stall]) -> Iterator[Finding]:
    """Yields a finding for a wait that has failed in the backend, has long been idle, or has reached MAX_WAIT."""
    waiting = wait_graph.by_rank(stalls)
    for stall in stalls:
        if stall.has_user_timeout or (stall.wait.channel == JOIN and not stall.awaited):
            continue
        linked = wait_graph.chain(stall, waiting)
        if stall.error and (_timed_out(stall) or stall.seconds >= _time_for_a_death_to_show(stall)):
            yield _blame(job, linked, "backend_timeout" if _timed_out(stall) else "broken")
        elif _without_progress(job, linked) >= _limit(job, linked):
            yield _blame(job, linked, "idle", wait_graph.in_another_order(stall, stalls))
        elif stall.seconds >= max(wait.longest for wait in stall.waits.values()):
            yield _blame(job, linked, "max_wait")


def all_ranks_are_stalled(job: JobSnapshot, stalls: list[Stall]) -> Iterator[Finding]:
    """Yields a finding if every rank is idle and none waits for another. This applies only if TIMEOUT is set."""
    limits = [snapshot.stall_limit or math.inf for snapshot in job.live.values()]
    if limits and seconds_all_stalled(job) >= max(limits):
        yield Finding("stuck_call", "all_stalled", sorted(job.live) if len(job.live) == 1 else [])


def seconds_all_stalled(job: JobSnapshot) -> float:
    """Returns for how long every rank that has not left has neither worked nor waited for another rank."""
    present = [snapshot for snapshot in job.live.values() if not snapshot.left]
    if len(job.live) < job.world_size or any(each.debugging or each.signal for each in present):
        return 0
    return min((min(each.stalled_for, _idle(job, each.rank)) for each in present), default=0)


def hang_so_far(job: JobSnapshot) -> Finding | None:
    """Returns the finding that a timeout would give now, or None unless the job has been idle for a while."""
    stalls = [stall for stall in wait_graph.find_stalls(job) if not stall.has_user_timeout]
    if job.traced or any(snapshot.debugging for snapshot in job.live.values()):
        return None
    for stall in stalls:
        linked = wait_graph.chain(stall, wait_graph.by_rank(stalls))
        is_known = any(not job.is_unheard(rank) for each in linked for rank in each.awaited)
        if _without_progress(job, linked) >= (HUNG_SO_FAR if is_known else NOTICE_AFTER):
            return _blame(job, linked, "idle")
    if stuck := [
        r for r, each in job.live.items() if each.call and min(each.call.seconds, _idle(job, r)) >= NOTICE_AFTER
    ]:
        return Finding("stuck_call", "stuck", sorted(stuck))
    return Finding("stuck_call", "all_stalled", []) if seconds_all_stalled(job) >= NOTICE_AFTER else None


def _time_for_a_death_to_show(stall: Stall) -> float:
    return SILENCE_AFTER_AN_NCCL_ERROR if stall.wait.is_on_gpu else SILENCE_AFTER_AN_ERROR + 0.5


def _timed_out(stall: Stall) -> bool:
    return any(words in (stall.error or "").lower() for words in ("timed out", "timeout"))


def _idle(job: JobSnapshot, rank: int) -> float:
    """Returns for how many seconds the rank has been idle or silent.

    It is infinite if the rank has left or is unknown.
    """
    snapshot = job.known(rank)
    if rank in job.silent:
        return job.silent[rank] - (snapshot.patient if snapshot else 0)
    return math.inf if snapshot is None or snapshot.left else 0 if snapshot.patient else snapshot.idle


def _without_progress(job: JobSnapshot, linked: list[Stall]) -> float:
    """Returns the seconds since a rank last arrived in these stalls, or a rank that they depend on last worked."""
    not_waiting_here = [rank for rank in linked[0].waits if job.live[rank].free]
    ranks = {*not_waiting_here, *(rank for stall in linked for rank in stall.awaited)}
    # Once every rank has queued the operation, only work on their GPUs counts as progress.
    on_gpus = [job.live[rank].gpu_idle for stall in linked if not stall.awaited for rank in stall.waits]
    return min([stall.since_last_arrival for stall in linked] + [_idle(job, rank) for rank in ranks] + on_gpus)


def _limit(job: JobSnapshot, linked: list[Stall]) -> float:
    """Returns for how many seconds these stalls may go without progress."""
    limit = max(wait.limit for wait in linked[0].waits.values())
    limit = max([limit, *(wait.connecting for stall in linked if not stall.awaited for wait in stall.waits.values())])
    if job.formed and any(job.is_unheard(rank) for stall in linked for rank in stall.awaited):
        # That rank runs without this library, so its work cannot be seen.
        return max(limit, linked[0].wait.group_timeout)
    return limit


def late_ranks(job: JobSnapshot, linked: list[Stall]) -> list[int]:
    """Returns the awaited ranks that are not themselves waiting for a peer."""
    awaited = {rank for stall in linked for rank in stall.awaited}
    return sorted(rank for rank in awaited if rank not in job.live or job.live[rank].free)


def _blame(job: JobSnapshot, linked: list[Stall], rule: str, reordered: Sequence[Stall] = ()) -> Finding:
    """Returns the finding for an overdue wait, with the kind and the suspects that fit the late ranks' states."""
    # The report should begin with a stall that lacks a rank.
    linked = sorted(linked, key=lambda stall: not stall.awaited)
    late = late_ranks(job, linked)
    if gone := [rank for rank in late if job.is_gone(rank)]:
        return Finding("rank_exited", "left", gone, linked)
    if job.store_lost and job.store_node and rule == "broken":
        return Finding("rank_exited", "node_lost", list(range(job.store_node.local_size)), linked)
    if job.store_lost:
        return Finding("transport_fault" if rule == "broken" else "rank_late", "store_lost", [], linked)
    if rule == "broken":
        return Finding("transport_fault", rule, [], linked)
    # A rank that is blocked in a CUDA query is most likely waiting too.
    late = [rank for rank in late if rank not in job.querying] or late
    if frozen := [rank for rank in late if rank in job.silent]:
        return Finding("rank_frozen", rule, frozen, linked)
    calls = [job.live[rank].call if rank in job.live else None for rank in late]
    if late and rule == "idle" and all(call and call.limit and call.seconds > call.limit / 2 for call in calls):
        return Finding("stuck_call", "stuck", late, linked)
    if late:
        return Finding("rank_late", rule, late, linked)
    if reordered or _in_different_operations(job, linked):
        stalls = [*linked, *(stall for stall in reordered if stall not in linked)]
        return Finding("collective_mismatch", "unproven", _odd_ones_out(stalls), stalls)
    return Finding("transport_fault", rule, [], linked)


def _in_different_operations(job: JobSnapshot, linked: list[Stall]) -> bool:
    """Returns whether the ranks seem to be in different operations, even where the recorder does not show them."""
    return any(
        stall.absent
        or len({wait.op for wait in stall.waits.values()}) > 1
        or (stall.wait.peer is not None and stall.wait.peer in stall.awaited)
        or any(not _may_have_done_its_part(job.live[rank], stall.wait) for rank in stall.awaited)
        for stall in linked
    )


def _may_have_done_its_part(snapshot: Snapshot, wait: Wait) -> bool:
    is_counted = wait.number and snapshot.count(wait.channel) is not None
    return bool(is_counted) or any(other.channel == wait.channel for other in snapshot.waits)


def all_gathers_to_cancel(job: JobSnapshot) -> list[str]:
    """Returns the topics of our all-gathers over the store that wait for a rank that will not come.

    Such a rank has left, runs without this library, or is blocked until the waiting ranks move on.
    """
    return [
        stall.wait.all_gather
        for stall in wait_graph.find_stalls(job)
        if stall.wait.all_gather and any(_is_not_coming(job, rank, stall) for rank in stall.awaited)
    ]


def _is_not_coming(job: JobSnapshot, rank: int, stall: Stall) -> bool:
    if job.is_gone(rank) or (job.is_unheard(rank) and stall.seconds >= UNGUARDED_GRACE):
        return True
    return rank in job.live and not job.live[rank].free
