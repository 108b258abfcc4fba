"""Warns of a rank that has made the others wait a third of the time, in every part of the last minute."""

import statistics
from collections import deque

from ..report.schema import Report, Row
from ..report.text import name_hosts, name_ranks
from ..runtime import stacks, state
from ..runtime.records import Pace
from ..shutdown import policy
from ..store import keys, once
from ..store.gather import Gather
from ..store.job_store import JobStore
from ..watchdog.compare import About

WINDOW_SECONDS = 10.0  # a minimum, since a window only ends when a step does
_WINDOWS = 6
_WAITING = 1 / 3
_WAITING_IN_EACH = 0.2  # lower than _WAITING, because one window's share is sampled and so is noisy
_MOST_WARNINGS = 3
_ADVICE = {
    "data": "The time goes into its data loader. Look at that host's disk, its CPU load and its loader's workers.",
    "compute": "Its data loader is not the cause. Look at its GPU's clocks and temperature, at other processes on "
    "that host, and at work that only this rank does, such as logging or longer samples.",
}


class _Windows(deque[Pace]):
    """This rank's pace in its latest windows."""


def note_window(pace: Pace) -> None:
    """Records a finished window, on the training thread, and has the watchdog thread publish the latest windows.

    Only the first and the last rank look for a straggler, since one of them is kept waiting unless both are slow.
    """
    windows, job = state.current[_Windows], state.current.job
    windows.append(pace)
    if len(windows) > _WINDOWS:
        windows.popleft()
    if job is None or len(windows) < _WINDOWS - 1:
        return
    own = [list(windows), stacks.about_this_rank(stacks.call_site(1))]
    has_waited = len(windows) == _WINDOWS and statistics.mean(each.waiting for each in windows) >= _WAITING_IN_EACH

    def publish(store: JobStore) -> bool:
        Gather(store, keys.PACE).post(job.rank, own)
        if has_waited and job.rank in (0, job.world_size - 1):
            _judge(store)
        return True

    job.pending.append(publish)


def _judge(store: JobStore) -> None:
    posted = Gather(store, keys.PACE).read()
    windows = {rank: [Pace(*each) for each in own] for rank, (own, _) in posted.items()}
    report = explain(windows, {rank: about for rank, (_, about) in posted.items()})
    if report and once.claim(f"straggler {report.suspects}", store) and store.add(keys.STRAGGLERS) <= _MOST_WARNINGS:
        policy.announce(report)


def explain(windows: dict[int, list[Pace]], about: About) -> Report | None:
    """Returns a report if some ranks have steadily kept the others waiting, or else None.

    The ranks' windows may be offset by one, which does not matter for a steady straggler.
    """
    count = min(map(len, windows.values()))
    windows = {rank: each[-count:] for rank, each in windows.items()}
    usual = [statistics.median_high(each[at].waiting for each in windows.values()) for at in range(count)]
    slow = [rank for rank, each in windows.items() if all(it.waiting < usual[at] / 2 for at, it in enumerate(each))]
    if not slow or min(usual) < _WAITING_IN_EACH:
        return None
    means = {rank: Pace(*map(statistics.mean, zip(*each, strict=True))) for rank, each in windows.items()}
    theirs, others = (
        Pace(
            *map(statistics.median, zip(*(it for rank, it in means.items() if (rank in slow) == is_slow), strict=True))
        )
        for is_slow in (True, False)
    )
    # Time that all ranks spend waiting is due to the network, and not to a straggler.
    if others.waiting - theirs.waiting < _WAITING:
        return None
    ratio = (1 - theirs.waiting) / max(1 - others.waiting, 0.01)
    hosts, takes = name_hosts(about[rank]["host"] for rank in slow), "takes" if len(slow) == 1 else "take"
    summary = f"{name_ranks(slow)} ({hosts}) {takes} {ratio:.1f} times as long for a step as the others, who have "
    summary += f"waited {others.waiting:.0%} of the time for a minute"
    rows = [Row.of(rank, str(theirs if rank in slow else others), about[rank]) for rank in means]
    part = "data" if theirs.data - others.data > theirs.compute - others.compute else "compute"
    return Report.of("straggler", summary, _ADVICE[part], rows, slow, ratio=round(ratio, 2), warning_only=True)
