"""Turns a finding into a report, and a long wait into a notice."""

import math
from collections.abc import Iterator
from typing import Any

from ...report.schema import Report, Row
from ...report.text import name_ranks, name_seconds
from ...runtime.records import Wait
from ...settings import NOTICE_AFTER
from .advice import advise, for_unlike_tensors, label, make_the_same_call, waits_involved
from .rules import Finding, late_ranks
from .snapshot import Collective, JobSnapshot, Snapshot
from .wait_graph import by_rank, chain, find_stalls, what_differs


def explain(job: JobSnapshot, finding: Finding) -> Report:
    shown = waits_involved(job, finding)
    with_tensors = what_differs(finding.versions.values()) not in (None, "op") and make_the_same_call(shown.values())
    versions = finding.versions if with_tensors else {}
    rows = [describe(job, rank, shown.get(rank), versions.get(rank)) for rank in range(job.world_size)]
    details: dict[str, object] = {}
    if stack := _stack(job, finding):
        details["stack"] = stack
    if error := next(filter(None, (stall.error for stall in finding.stalls)), None):
        details["backend_error"] = error
    advice, retryable = advise(job, finding), _retryable(job, finding)
    return Report.of(finding.kind, _summary(job, finding), advice, rows, finding.suspects, retryable, **details)


def unlike_tensors(versions: dict[int, Collective], own_rank: int, about: dict[str, Any]) -> Report:
    """A report on unlike tensors from two ranks alone, for when nobody may be held back to ask the rest."""
    states = {rank: f"{each.op} of {each.dtype} {list(each.shape or ())}" for rank, each in versions.items()}
    rows = [Row.of(rank, state, about) if rank == own_rank else Row(rank, state) for rank, state in states.items()]
    ours = versions[own_rank]
    advice = for_unlike_tensors(str(what_differs(versions.values())), "gather" if ours.op == "all_gather" else "")
    return Report.of("collective_mismatch", f"ranks disagree on collective {ours.number:,}", advice, rows)


def describe(job: JobSnapshot, rank: int, wait: Wait | None = None, version: Collective | None = None) -> Row:
    snapshot = job.known(rank)
    if snapshot is None:
        state = "process is gone" if rank in job.dead else "not known" if job.store_lost else "not heard from"
        return Row(rank, state)
    place = snapshot.place
    wait = wait or next(iter(snapshot.waits), None)
    if rank in job.dead:
        state, place = "process is gone", None
    elif rank in job.silent:
        state = "no answer from its GPU driver" if rank in job.querying else "no answer"
        state += "; last seen at" if place else ""
    elif snapshot.left or snapshot.crashed:
        state = f"left with {snapshot.raised.text}" if snapshot.raised else "has left"
        place = snapshot.raised.place if snapshot.raised else place
    elif wait and (not snapshot.free or wait.place):
        state, place = label(wait.cause, wait.op), wait.place or place
        if version and version.shape is not None:
            state += f" of {version.dtype} {list(version.shape)}"
    elif snapshot.call:
        state, place = f"in {snapshot.call.name}", snapshot.call.place or place
    elif snapshot.passing_through:
        state = snapshot.passing_through
    else:
        state = "in a debugger" if snapshot.debugging else "saving" if snapshot.saving else _effort(snapshot)
    return Row(rank, state, place, snapshot.host, snapshot.device)


def _effort(snapshot: Snapshot) -> str:
    if snapshot.spinning and not snapshot.patient:
        return "waiting for its GPU"
    return "working" if snapshot.busy or snapshot.patient or 0 < snapshot.idle < 1 else "not working"


def _summary(job: JobSnapshot, finding: Finding) -> str:
    suspects = name_ranks(finding.suspects)
    if finding.kind == "stuck_call":
        call = job.live[finding.suspects[0]].call
        assert call
        return f"{call.name} has not returned after {name_seconds(call.seconds)} on {suspects}"
    stall = finding.stalls[0]
    waited, where = name_seconds(stall.seconds), label(stall.wait.cause, stall.wait.op)
    found_after = name_seconds(min(each.since_last_arrival for each in finding.stalls))
    if finding.rule == "disagree":
        number = next(iter(finding.versions.values())).number
        return f"ranks disagree on collective {number:,} (deadlock found after {found_after})"
    if finding.rule == "ring":
        return f"ranks wait for each other (deadlock found after {found_after})"
    if finding.rule == "store_lost":
        return f"no progress in {where} after {waited}, and the job's store is gone"
    if finding.rule == "broken":
        return f"the connection between ranks broke in {where}, though no rank has left"
    return {
        "collective_mismatch": f"ranks wait in different collectives, with no progress for {found_after}",
        "rank_exited": f"{suspects} left, and {name_ranks(stall.waits)} cannot finish {where} alone",
        "rank_late": f"{suspects} did not reach {where} within {waited}",
        "rank_frozen": f"{suspects} stopped responding, and the others waited {waited} in {where}",
        "transport_fault": f"every rank is in {where}, and it has not finished after {found_after}",
    }[finding.kind]


def _stack(job: JobSnapshot, finding: Finding) -> list[str]:
    """The first suspect's stack, where one line does not tell the whole story."""
    snapshot = next((job.live[rank] for rank in finding.suspects or finding.involved_ranks if rank in job.live), None)
    if snapshot is None or job.is_gone(snapshot.rank) or len(snapshot.stack) < (2 if snapshot.free else 3):
        return []
    return [f"Rank {snapshot.rank}, innermost call last:", *(f"  {line}" for line in snapshot.stack)]


def _retryable(job: JobSnapshot, finding: Finding) -> bool:
    if finding.kind == "rank_exited":
        return any(rank not in job.live for rank in finding.suspects)  # killed or crashed
    return finding.kind != "collective_mismatch"


def notices(job: JobSnapshot) -> Iterator[tuple[str, str]]:
    """A line about each long wait that is not yet a finding, after a topic for which it is given once."""
    stalls = find_stalls(job)
    waiting = by_rank(stalls)
    for stall in (stall for stall in stalls if stall.seconds >= NOTICE_AFTER):
        wait = stall.wait
        text = f"{name_ranks(stall.waits)} waited {name_seconds(stall.seconds)} so far in {label(wait.cause, wait.op)}"
        text += f" at {wait.place}" if wait.place else ""
        if late := late_ranks(job, chain(stall, waiting)) or stall.awaited:
            row = describe(job, late[0])
            text += f" for {name_ranks(late)} ({row.state}{f', {row.place}' if row.place else ''})"
        else:
            text += ", which every rank has reached" + _inner_calls(job.live[next(iter(stall.waits))])
        yield f"{wait.place} {wait.op} {_doublings(stall.seconds)}", text
    for rank, snapshot in job.live.items():
        call = snapshot.call
        if call and rank not in waiting and min(call.seconds, snapshot.idle) >= NOTICE_AFTER and not snapshot.patient:
            text = f"rank {rank} has been in {call.name} at {call.place} for {name_seconds(call.seconds)}"
            yield (
                f"{call.place} {call.name} {_doublings(call.seconds)}",
                f"{text} without working{_inner_calls(snapshot)}",
            )


def _inner_calls(snapshot: Snapshot) -> str:
    return f"; stack: {' > '.join(line.partition('   ')[0] for line in snapshot.stack)}" if snapshot.call else ""


def _doublings(seconds: float) -> int:
    return int(math.log2(seconds / NOTICE_AFTER))
