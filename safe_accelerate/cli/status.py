"""`safe-accelerate status`: asks a running job's ranks what they are doing, over the job's own store."""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from .. import settings
from ..hangs.diagnosis.explain import describe
from ..hangs.diagnosis.rules import late_ranks
from ..hangs.diagnosis.snapshot import JobSnapshot, Snapshot
from ..hangs.diagnosis.wait_graph import find_stalls
from ..hangs.leader import read_snapshots
from ..report.schema import Place
from ..report.text import columns, name_ranks, name_seconds, printable, shorten, wrapped
from ..runtime.records import Pace
from ..store import keys
from ..store.client import Address, StoreLost, TcpStore
from ..store.job_store import JobStore
from ..system import background, processes
from ..system.clock import Deadline
from . import single

_DEFAULT_PORT = 29500
_ANSWER_SECONDS = 1.0
_DEADLINE_SECONDS = 1.4
_WATCH_SECONDS = 1.0
_NO_JOB = "found no guarded job of yours on this host; for one elsewhere, give HOST:PORT"
_SLOW_LOADER = (
    "The data loader is the limit on all ranks. Give it more workers, faster storage or lighter preprocessing."
)
_CLEAR_MARGIN = 0.25  # of the time spent waiting; the share is sampled, so a smaller gap may be chance
_LONG_WAIT = 3.0
_PACE_SECONDS = 30.0  # Step times are not shown once the latest step is older than this.
_LOADER_SHARE = 0.25
_MOST_ROWS_SHOWN = 30
_MOST_PACES_SHOWN = 8


def parse_address(text: str) -> Address:
    """Parses HOST:PORT, a host, a port or a URL for argparse. The defaults are localhost and port 29500."""
    text = text.strip()
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"//:{text}" if text.isdecimal() else f"//{text}")
        if text and url.port != 0 and not url.path.strip("/"):
            return Address(url.hostname or "localhost", url.port or _DEFAULT_PORT)
    raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as node17:29500")


def main(address: Address | None, watch: bool, with_stacks: bool, as_json: bool) -> int:
    """Prints the status of the job at `address`, or of the user's jobs on this host. Returns 1 if no job answers.

    With `watch` it repeats every second until the job ends, and then returns 0.
    """
    seen_a_job = False
    while True:
        addresses = [address] if address else [Address(*each) for each in processes.find_jobs()]
        jobs, problems = _ask_all(addresses, with_stacks)
        jobs += [] if address else single.find_all(with_stacks)
        if watch and jobs and not as_json and sys.stdout.isatty():
            print("\x1b[H\x1b[J", end="")
        if as_json:
            print(json.dumps({"schema": 1, "jobs": jobs}, indent=None if watch else 1), flush=True)
        elif jobs:
            print("\n\n".join(map(_render, jobs)), flush=True)
        if not jobs and not problems:
            problems = [_NO_JOB]
        if seen_a_job and not jobs:
            print("safe-accelerate: the job has ended, or no longer answers", file=sys.stderr)
            return 0
        for problem in problems:
            print(printable(f"safe-accelerate: {problem}"), file=sys.stderr)
        if not (watch and jobs):
            return int(not jobs)
        seen_a_job = True
        time.sleep(_WATCH_SECONDS)


def _ask_all(addresses: list[Address], with_stacks: bool) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns a summary of each job that answers, and a message for each address that does not.

    Each job is asked on a thread that can be abandoned, because a name lookup has no timeout.
    """
    jobs: dict[str, dict[str, Any]] = {}
    problems = {address: f"no answer from {address}; its host or its rank 0 may be frozen" for address in addresses}

    def ask(address: Address) -> None:
        try:
            with contextlib.closing(TcpStore(address, _DEADLINE_SECONDS)) as client:
                if (store := JobStore.latest(client)) is None:
                    problems[address] = f"the job at {address} is still starting, or has not imported safe_accelerate"
                    return
                jobs[store.attempt] = {"address": str(address)} | _summarise(_ask(store, with_stacks))
                del problems[address]
        except (StoreLost, ValueError, TypeError) as error:
            problems[address] = f"no job's store answers at {address} ({error})"

    tasks, deadline = [background.Task(partial(ask, each)) for each in addresses], time.monotonic() + _DEADLINE_SECONDS
    for task in tasks:
        task.wait(deadline - time.monotonic())
    return sorted(jobs.values(), key=lambda job: job["address"]), list(problems.values())


def _ask(store: JobStore, with_stacks: bool) -> JobSnapshot:
    """Requests a snapshot from every rank, and waits up to 1 s.

    A rank that has not answered by then counts as silent.
    """
    if with_stacks:
        store.set(keys.STACKS_REQUEST, str(store.count(keys.SNAPSHOT_REQUEST) + 1))
    request, deadline = store.add(keys.SNAPSHOT_REQUEST), Deadline(_ANSWER_SECONDS)
    while True:
        time.sleep(0.1)
        snapshots = read_snapshots(store)
        live = {rank: each for rank, each in snapshots.items() if each.request >= request or each.left}
        if len(live) == store.world_size or deadline.is_over():
            silent = {rank: snapshot for rank, snapshot in snapshots.items() if rank not in live}
            return JobSnapshot(store.world_size, live, dict.fromkeys(silent, _ANSWER_SECONDS), silent)


def _summarise(job: JobSnapshot) -> dict[str, Any]:
    ranks = []
    for rank in range(job.world_size):
        row, snapshot = describe(job, rank), job.known(rank)
        entry = {key: value for key, value in row.as_entry().items() if snapshot or key not in ("pid", "step")}
        if row.step is None:  # The rank does not answer.
            entry.pop("step", None)
        if snapshot and rank in job.live and not snapshot.left:
            held = [wait.seconds for wait in snapshot.waits if not snapshot.free]
            seconds = max(held, default=snapshot.call.seconds if snapshot.call else snapshot.seconds_in_place)
            entry |= {"seconds": round(seconds, 1), "waiting_share": round(snapshot.waiting_share, 2)}
            if (pace := snapshot.pace) and snapshot.seconds_since_step < max(2 * pace.seconds, _PACE_SECONDS):
                shares = {"data_share": pace.data, "compute_share": pace.compute, "waiting_share": pace.waiting}
                entry |= {"step_seconds": round(pace.seconds, 4)} | {key: round(it, 2) for key, it in shares.items()}
            if _is_stepping(snapshot) and entry["state"] == "not working":
                entry["state"] = "working"
            entry |= {"stacks": snapshot.threads} if snapshot.threads else {}
        ranks.append(entry)
    in_force = next((snapshot.settings for snapshot in job.live.values() if snapshot.settings), {})
    found = {"waited_for": _waited_for(job), "loader_is_the_limit": _is_loader_the_limit(job)}
    return {"world_size": job.world_size, "settings": in_force} | found | {"ranks": ranks}


def _is_stepping(snapshot: Snapshot) -> bool:
    return snapshot.pace is not None and snapshot.seconds_since_step < max(2 * snapshot.pace.seconds, 1)


def _is_loader_the_limit(job: JobSnapshot) -> bool:
    shares = [each.pace.data for each in job.live.values() if each.pace and _is_stepping(each)]
    return len(shares) == job.world_size and min(shares) >= _LOADER_SHARE


def _waited_for(job: JobSnapshot) -> list[int]:
    """Returns the ranks that hold up a long wait, or else the ranks that hardly ever wait while the others do."""
    stalls = find_stalls(job)
    present = {rank: snapshot for rank, snapshot in job.live.items() if not snapshot.left}
    are_stepping = not job.silent and all(map(_is_stepping, present.values()))
    if late := late_ranks(job, [stall for stall in stalls if stall.seconds >= _LONG_WAIT]):
        return late
    shares = {
        rank: each.pace.waiting if each.pace and are_stepping else each.waiting_share for rank, each in present.items()
    }
    typical = statistics.median_high(shares.values()) if shares else 0
    slowest = [rank for rank, share in shares.items() if share < min(typical - _CLEAR_MARGIN, typical / 2)]
    return sorted(slowest) or ([] if are_stepping else late_ranks(job, stalls))


def _render(job: dict[str, Any]) -> str:
    alike: defaultdict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    for entry in job["ranks"]:
        step = f"step {entry['step']:,}" if "step" in entry else ""
        place = str(Place(entry["file"], entry["line"])) if "file" in entry else ""
        state = ": ".join(filter(None, [entry.get("phase"), entry["state"]]))
        alike[step, state, place, shorten(entry.get("source", ""), 60)].append(entry)
    rows = []
    for (step, state, *where), entries in alike.items():
        seconds = [entry["seconds"] for entry in entries if "seconds" in entry]
        duration = f"for {name_seconds(max(seconds))}" if seconds else ""
        rows.append((name_ranks(entry["rank"] for entry in entries), step, state, duration, *where))
    is_single = job["world_size"] == 1
    title = (
        f"Job of one process, {job['address']}"
        if is_single
        else f"Job at {job['address']}, {job['world_size']:,} ranks"
    )
    lines = [printable(title), "", *columns(rows[:_MOST_ROWS_SHOWN])]
    if len(rows) > _MOST_ROWS_SHOWN:
        lines.append(f"  and {len(rows) - _MOST_ROWS_SHOWN:,} more rows; see --json")
    lines += _paces(job["ranks"])
    late = job["waited_for"]
    verdict = f"The others mostly wait for {name_ranks(late)}." if late else "No single rank holds the others up."
    lines += [] if is_single else ["", verdict]
    if job["loader_is_the_limit"]:
        lines += wrapped(_SLOW_LOADER)
    usual = settings.Settings().in_words()
    changed = [f"{name} {value}" for name, value in job["settings"].items() if value != usual.get(name)]
    lines += wrapped(f"Settings: {', '.join(changed)}; the rest are at their defaults.") if changed else []
    return "\n".join(lines + _stacks(job["ranks"]))


def _paces(entries: list[dict[str, Any]]) -> list[str]:
    """Returns the table of step times.

    In a large job it lists the ranks that wait least, and the median of the rest.
    """
    paces = {
        each["rank"]: Pace(each["step_seconds"], each["data_share"], each["waiting_share"])
        for each in entries
        if "step_seconds" in each
    }
    shown = sorted(sorted(paces, key=lambda rank: paces[rank].waiting)[:_MOST_PACES_SHOWN])
    rows = [(f"rank {rank}", str(paces[rank])) for rank in shown]
    if rest := [paces[rank] for rank in paces.keys() - shown]:
        rows.append((f"{len(rest):,} more", str(Pace(*map(statistics.median, zip(*rest, strict=True))))))
    return ["", *columns(rows)] if rows else []


def _stacks(entries: list[dict[str, Any]]) -> list[str]:
    alike: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for entry in entries:
        for thread, stack in entry.get("stacks", {}).items():
            alike[(thread, *stack)].append(entry["rank"])
    lines = []
    for (thread, *stack), ranks in alike.items():
        lines += ["", printable(f"{name_ranks(ranks)}, {thread}:"), *(f"  {printable(line)}" for line in stack)]
    return lines
