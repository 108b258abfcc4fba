"""Turns a finding into a report, and a long wait into a notice."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...report import causes, table
from ...report.schema import Report, Row
from ...report.text import name_hosts, name_ranks, name_seconds, sentence
from ...runtime.records import Wait
from ...settings import NOTICE_AFTER
from .advice import advise, exit_cause, for_unlike_tensors, label, make_the_same_call, waits_involved
from .rules import Finding, late_ranks, seconds_all_stalled
from .snapshot import Collective, JobSnapshot, Snapshot, Worker
from .wait_graph import by_rank, chain, find_stalls, what_differs

_MOST_WORKER_STACKS = 3


def explain(job: JobSnapshot, finding: Finding) -> Report:
    shown = waits_involved(job, finding)
    with_tensors = what_differs(finding.versions.values()) not in (None, "op") and make_the_same_call(shown.values())
    versions = finding.versions if with_tensors else {}
    rows = [describe(job, rank, shown.get(rank), versions.get(rank)) for rank in range(job.world_size)]
    rows = _tell_apart(rows, finding.versions)
    details: dict[str, object] = {}
    if finding.versions:
        details["collective"] = next(iter(finding.versions.values())).number
    if interrupted := _interruption(job, finding):
        details["interrupted"] = interrupted
    if job.store_node and not finding.suspects:
        details["suspect_hosts"] = [job.store_node.host]
    if stack := _stack(job, finding):
        details["stack"] = stack
    if error := next(filter(None, (stall.error for stall in finding.stalls)), None):
        details["backend_error"] = error
    advice, retryable = advise(job, finding), _retryable(job, finding)
    return Report.of(finding.kind, _summary(job, finding, rows), advice, rows, finding.suspects, retryable, **details)


def _tell_apart(rows: list[Row], versions: dict[int, Collective]) -> list[Row]:
    """Adds the operation's name to rows that would read the same although their operations differ."""
    ops = defaultdict[str, set[str | None]](set)
    for rank, version in versions.items():
        ops[rows[rank].state].add(version.op)
    return [
        row._replace(state=f"{row.state}: {versions[row.rank].op}")
        if row.rank in versions and versions[row.rank].op and len(ops[row.state] - {None}) > 1
        else row
        for row in rows
    ]


def _interruption(job: JobSnapshot, finding: Finding) -> str | None:
    """Returns "wholly" or "in part" if the job was told to end, which is not a failure, or else None."""
    cause = exit_cause(job, finding) if finding.kind == "rank_exited" else None
    involved = [job.live[rank] for rank in finding.involved_ranks if rank in job.live]
    if involved and all(each.signal for each in involved) and job.dead <= job.terminated:
        return "wholly"
    return "in part" if cause is causes.INTERRUPTED else None


def unlike_tensors(versions: dict[int, Collective], own_rank: int, about: dict[str, Any]) -> Report:
    """Returns a report of mismatched tensors that is based on only two ranks.

    The shape check uses this under OBSERVE, where it may not hold a rank back while the others are asked.
    """
    states = {rank: f"{each.op} of {each.dtype} {list(each.shape or ())}" for rank, each in versions.items()}
    rows = [Row.of(rank, state, about) if rank == own_rank else Row(rank, state) for rank, state in states.items()]
    ours = versions[own_rank]
    advice = for_unlike_tensors(str(what_differs(versions.values())), "gather" if ours.op == "all_gather" else "")
    return Report.of(
        "collective_mismatch", f"ranks pass different tensors to {ours.op}", advice, rows, collective=ours.number
    )


def describe(job: JobSnapshot, rank: int, wait: Wait | None = None, version: Collective | None = None) -> Row:
    """Returns the report row that says what `rank` is doing.

    `wait` is the wait to show, by default the rank's first. `version` adds the dtype and shape that the rank sent.
    """
    snapshot = job.known(rank)
    if snapshot is None:
        state = "process is gone" if rank in job.dead else "not known" if job.store_lost else "not heard from"
        is_on_lost_node = job.store_node and rank < job.store_node.local_size
        return (
            Row(rank, "no answer", host=job.store_node.host) if job.store_node and is_on_lost_node else Row(rank, state)
        )
    place, phase = snapshot.place, snapshot.phase
    wait = wait or next(iter(snapshot.waits), None)
    if rank in job.dead:
        state, place = "process is gone", None
    elif rank in job.silent:
        state = "no answer from its GPU driver" if rank in job.querying else "no answer"
        state += "; last seen at" if place else ""
    elif snapshot.left or snapshot.crashed:
        state = causes.of_error(snapshot.raised.text).state if snapshot.raised else "has left"
        place = snapshot.raised.place if snapshot.raised else place
    elif wait and (not snapshot.free or wait.place):
        state, place, phase = label(wait.cause, wait.op), wait.place or place, wait.phase
        if version and version.shape is not None:
            state += f" of {version.dtype} {list(version.shape)}"
    elif snapshot.call:
        state, place = f"in {snapshot.call.name}", snapshot.call.place or place
    elif snapshot.workers and snapshot.workers[0].number is not None:
        state = f"waiting for loader worker {snapshot.workers[0].number}"
    elif snapshot.workers and not snapshot.patient:
        state = "waiting for forked workers"
    elif snapshot.passing_through:
        state = snapshot.passing_through
    else:
        state = "in a debugger" if snapshot.debugging else "saving" if snapshot.saving else _effort(snapshot)
    # A silent rank's last snapshot is some seconds old, so the step in it may be out of date.
    step = None if rank in job.dead or rank in job.silent else snapshot.step
    return Row(rank, state, place, snapshot.host, snapshot.device, snapshot.pid, step, phase)


def _effort(snapshot: Snapshot) -> str:
    if snapshot.spinning and not snapshot.patient:
        return "waiting for its GPU"
    return "working" if snapshot.busy or snapshot.patient or 0 < snapshot.idle < 1 else "not working"


def _summary(job: JobSnapshot, finding: Finding, rows: list[Row]) -> str:
    blamed = [rows[rank] for rank in finding.suspects]
    hosts = name_hosts(row.host for row in blamed)
    suspects = name_ranks(finding.suspects) + (f" ({hosts})" if hosts else "")
    step = next((row.step for row in [*blamed, *rows] if row.step is not None), None)
    at_step = "" if step is None else f" at step {step:,}"
    if finding.rule == "all_stalled":
        return f"no rank has worked for {name_seconds(seconds_all_stalled(job))}{at_step}{_stands_at(job, rows[0])}"
    if finding.kind == "stuck_call":
        call = job.live[finding.suspects[0]].call
        assert call
        return f"{call.name} has not returned after {name_seconds(call.seconds)} on {suspects}{at_step}"
    if finding.kind == "rank_exited" and (cause := exit_cause(job, finding)):
        alike = [row for row in blamed if exit_cause(job, finding, row.rank) == cause]
        return causes.summary(alike, cause, with_line=blamed[0].rank in job.live)
    stall = finding.stalls[0]
    waited, where = name_seconds(stall.seconds), label(stall.wait.cause, stall.wait.op)
    found_after = name_seconds(min(each.since_last_arrival for each in finding.stalls))
    if finding.rule in ("disagree", "ring"):
        what = "ranks disagree" if finding.rule == "disagree" else "ranks wait for each other"
        return f"{what}{at_step}{_sides(rows, finding)} (deadlock found after {found_after})"
    if finding.rule == "store_lost":
        return f"no progress in {where} after {waited}{at_step}, and the job's store is gone"
    if finding.rule == "broken":
        return f"the connection between ranks broke in {where}{at_step}, though no rank has left"
    stands_at = _stands_at(job, next(iter(blamed), None), is_idle=finding.rule == "idle")
    return {
        "collective_mismatch": f"ranks wait in different collectives{at_step}, with no progress for {found_after}",
        "rank_exited": f"{suspects} left{at_step}, and {name_ranks(stall.waits)} cannot finish {where} alone",
        "rank_late": f"{suspects} did not reach {where} within {waited}{at_step}{stands_at}",
        "rank_frozen": f"{suspects} stopped responding{at_step}, and the others waited {waited} in {where}",
        "transport_fault": f"every rank is in {where}{at_step}, and it has not finished after {found_after}",
    }[finding.kind]


def _sides(rows: list[Row], finding: Finding) -> str:
    """Returns which ranks are in which call, for the summary. It is empty unless there are exactly two sides."""
    sides = defaultdict[str, list[int]](list)
    for rank in sorted(finding.waits.keys() | finding.versions.keys()):
        sides[rows[rank].state].append(rank)
    return (
        ": " + ", ".join(f"{name_ranks(ranks)} in {state}" for state, ranks in sides.items()) if len(sides) == 2 else ""
    )


def _stands_at(job: JobSnapshot, row: Row | None = None, is_idle: bool = True) -> str:
    """Returns the end of a summary that says where the row's rank, or its worker, is stuck."""
    if row is None or (snapshot := job.live.get(row.rank)) is None:
        return ""
    if (worker := next(iter(snapshot.workers), None)) and (worker.number is not None or is_idle):
        return f": a {worker.kind} is stuck" + (f" at {worker.place}" if worker.place else "")
    return f", {row.place}" if row.place else ""


def _stack(job: JobSnapshot, finding: Finding) -> list[str]:
    """Returns the stack of the first live suspect and of its workers, unless the row's one line is enough."""
    ranks = finding.suspects or finding.involved_ranks or job.live
    if (snapshot := next((job.live[rank] for rank in ranks if rank in job.live), None)) is None:
        return []
    own = [f"Rank {snapshot.rank}, innermost call last:", *(f"  {line}" for line in snapshot.stack)]
    if snapshot.workers:
        return (own if snapshot.workers[0].number is None else []) + _stacks_of_workers(snapshot)
    return [] if job.is_gone(snapshot.rank) or len(snapshot.stack) < (2 if snapshot.free else 3) else own


def _stacks_of_workers(snapshot: Snapshot) -> list[str]:
    """Returns the stacks of the workers that the rank waits for. Equal stacks are given once."""
    alike = defaultdict[tuple[str, ...], list[Worker]](list)
    for worker in snapshot.workers:
        alike[tuple(worker.stack)].append(worker)
    lines = []
    for first, *others in list(alike.values())[:_MOST_WORKER_STACKS]:
        name = sentence(first.kind) + ("" if first.number is None else f" {first.number}")
        pids = f"pid {first.pid}" + (f", and {len(others):,} more" if others else "")
        if first.stack:
            lines.append(f"{name} of rank {snapshot.rank} ({pids}), innermost call last:")
            lines += [f"  {line}" for line in first.stack]
    return lines


def _retryable(job: JobSnapshot, finding: Finding) -> bool:
    if finding.kind == "rank_exited":
        return bool((cause := exit_cause(job, finding)) and cause.retryable)
    return finding.kind != "collective_mismatch"


def notices(job: JobSnapshot) -> Iterator[tuple[str, str]]:
    """Yields a topic and a message for each long wait that is not yet a finding.

    The caller prints one message for each topic. The topic changes each time that the wait doubles in length.
    """
    stalls = find_stalls(job)
    waiting = by_rank(stalls)
    for stall in (stall for stall in stalls if stall.seconds >= NOTICE_AFTER):
        wait, late = stall.wait, late_ranks(job, chain(stall, waiting)) or stall.awaited
        if late and all(_is_worth_waiting_for(job, rank, stall.seconds < wait.group_timeout) for rank in late):
            continue
        text = f"{name_ranks(stall.waits)} waited {name_seconds(stall.seconds)} so far in {label(wait.cause, wait.op)}"
        text += f" at {wait.place}" if wait.place else ""
        if late:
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
    if (seconds := seconds_all_stalled(job)) >= NOTICE_AFTER:
        rows = [describe(job, rank) for rank in sorted(job.live)]
        lines = table.lines([row.as_entry() for row in rows], ())
        lines += [f"  {line}" for line in _stack(job, Finding("stuck_call", "all_stalled", []))]
        text = f"no rank has worked for {name_seconds(seconds)}, and none waits for another"
        yield f"{rows[0].place} stalled {_doublings(seconds)}", "\n".join([text, *lines])


def _is_worth_waiting_for(job: JobSnapshot, rank: int, is_within_timeout: bool) -> bool:
    """Returns whether the rank is inside `patience()`, or is working while the group's timeout has not run out."""
    if (snapshot := job.live.get(rank)) is None or snapshot.left:
        return False
    return bool(snapshot.patient) or (is_within_timeout and not snapshot.spinning and snapshot.idle < NOTICE_AFTER / 2)


def _inner_calls(snapshot: Snapshot) -> str:
    return f"; stack: {' > '.join(line.partition('   ')[0] for line in snapshot.stack)}" if snapshot.call else ""


def _doublings(seconds: float) -> int:
    return int(math.log2(seconds / NOTICE_AFTER))
