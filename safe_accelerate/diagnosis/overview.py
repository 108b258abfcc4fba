"""A running job at a glance."""

import statistics
from collections import defaultdict
from typing import Any

from .explain import describe
from .report import Place, columns
from .rules import late_ranks
from .snapshot import Scene
from .stalls import find_stalls
from .wording import name_ranks, name_seconds, printable, shorten

_CLEAR_MARGIN = 0.25  # of the time spent waiting; the share is sampled, so a smaller gap may be chance
_LONG_WAIT = 3.0
_MOST_ROWS_SHOWN = 30


def summarise(scene: Scene) -> dict[str, Any]:
    ranks = []
    for rank in range(scene.world_size):
        row, snapshot = describe(scene, rank), scene.known(rank)
        entry: dict[str, Any] = {"rank": rank, "host": row.host, "device": row.device, "state": row.state}
        entry |= row.place._asdict() if row.place else {}
        if snapshot:
            entry |= {"pid": snapshot.pid, "step": snapshot.steps or snapshot.backwards}
        if snapshot and rank in scene.live and not snapshot.left:
            held = [wait.seconds for wait in snapshot.waits if not snapshot.free]
            seconds = max(held, default=snapshot.call.seconds if snapshot.call else snapshot.seconds_in_place)
            entry |= {"seconds": round(seconds, 1), "waiting_share": round(snapshot.waiting_share, 2)}
            entry |= {"stacks": snapshot.threads} if snapshot.threads else {}
        ranks.append(entry)
    return {"world_size": scene.world_size, "waited_for": waited_for(scene), "ranks": ranks}


def waited_for(scene: Scene) -> list[int]:
    """The ranks holding up a long wait, or else those that hardly ever wait while the others do."""
    stalls = find_stalls(scene)
    if late := late_ranks(scene, [stall for stall in stalls if stall.seconds >= _LONG_WAIT]):
        return late
    shares = {rank: snapshot.waiting_share for rank, snapshot in scene.live.items() if not snapshot.left}
    typical = statistics.median_high(shares.values()) if shares else 0
    slowest = [rank for rank, share in shares.items() if share < min(typical - _CLEAR_MARGIN, typical / 2)]
    return sorted(slowest) or late_ranks(scene, stalls)


def render(job: dict[str, Any]) -> str:
    alike: defaultdict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    for entry in job["ranks"]:
        step = f"step {entry['step']:,}" if "step" in entry else ""
        place = str(Place(entry["file"], entry["line"])) if "file" in entry else ""
        alike[step, entry["state"], place, shorten(entry.get("source", ""), 60)].append(entry)
    rows = []
    for (step, state, *where), entries in alike.items():
        seconds = [entry["seconds"] for entry in entries if "seconds" in entry]
        duration = f"for {name_seconds(max(seconds))}" if seconds else ""
        rows.append((name_ranks(entry["rank"] for entry in entries), step, state, duration, *where))
    lines = [printable(f"Job at {job['address']}, {job['world_size']:,} ranks"), "", *columns(rows[:_MOST_ROWS_SHOWN])]
    if len(rows) > _MOST_ROWS_SHOWN:
        lines.append(f"  and {len(rows) - _MOST_ROWS_SHOWN:,} more rows; see --json")
    late = job["waited_for"]
    lines += ["", f"The others mostly wait for {name_ranks(late)}." if late else "No single rank holds the others up."]
    return "\n".join(lines + _stacks(job["ranks"]))


def _stacks(entries: list[dict[str, Any]]) -> list[str]:
    alike: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for entry in entries:
        for thread, stack in entry.get("stacks", {}).items():
            alike[(thread, *stack)].append(entry["rank"])
    lines = []
    for (thread, *stack), ranks in alike.items():
        lines += ["", printable(f"{name_ranks(ranks)}, {thread}:"), *(f"  {printable(line)}" for line in stack)]
    return lines
