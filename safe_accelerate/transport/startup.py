"""Before NCCL starts: agree to probe, recall or find the mildest cure, and take it or stop."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

from .. import reports
from ..background import within
from ..diagnosis.snapshot import JOIN
from ..messages import logger, say
from ..watch import stacks
from ..watch.activity import activity
from ..watch.job import Job
from ..watch.store import StoreLost
from ..watch.waits import new_wait
from . import cache, environment, findings, ladder, roll_call
from .cache import Verdict
from .council import ROUND_SECONDS, CalledOff, Council
from .ladder import GLOO, Conclusion
from .prober import Prober
from .roll_call import Roll
from .trial import FAULTS

_DISK_SECONDS = 3.0
_PROBE_WAIT = 2  # on the JOIN channel, where 1 is the real start-up
_LEAST_SILENCE = 60.0  # before a rank that is probing counts as frozen
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


@dataclass
class _Memory:
    verdict: Verdict | None = None  # NCCL reads its settings once, so this holds for the life of the process
    keys: tuple[str, ...] = ()
    nccl_has_started: bool = False


_memory = _Memory()


def settle(job: Job, device: str, group_timeout: float) -> ladder.Cure:
    """The cure that all ranks have agreed on. Its NCCL variables are already set."""
    try:
        council = roll_call.convene(job, group_timeout)
        with council.sitting(), _probing(job, group_timeout):
            verdict = _decide(job, council, roll_call.take(council, device), device)
    except (CalledOff, StoreLost):
        logger.debug("safe_accelerate: the link was not probed, since not every rank took part")
        verdict = None
    cure = verdict.cure if verdict else {}
    if cure != GLOO:
        os.environ.update(cure)
        _memory.nccl_has_started = True
    return cure


def forget() -> None:
    """The link has failed, whatever the probe once said."""
    for key in _memory.keys:
        cache.drop(key)


@contextlib.contextmanager
def _probing(job: Job, group_timeout: float) -> Iterator[None]:
    """All ranks have joined, so this wait never runs out. It lets the watchdog notice one that dies."""
    wait = new_wait(JOIN, _PROBE_WAIT, "the link probe", [(0, job.world_size - 1)], group_timeout, place=stacks.here())
    wait.limit = max(wait.limit, _LEAST_SILENCE)
    wait.longest = max(wait.longest, 3600.0)
    with activity.waiting(wait):
        yield


def _decide(job: Job, council: Council, roll: Roll, device: str) -> Verdict | None:
    if "gloo" in roll.transports:
        return Verdict(GLOO)
    held = _memory.verdict or within(_DISK_SECONDS, lambda: cache.load(roll.key) or cache.load(roll.host_key), None)
    if held and held is not _memory.verdict and not roll.site.allows(held.cure):
        held = None
    slow_key = f"{roll.host_key}-slow"
    is_slow = held is None and within(_DISK_SECONDS, lambda: cache.load(slow_key), None) is not None
    own = [held, _memory.verdict is not None, _memory.nccl_has_started or is_slow]
    answers = council.gather(own, ROUND_SECONDS).values()
    unanimous = held is not None and all(theirs == list(held) for theirs, _, _ in answers)
    if unanimous and all(settled for _, settled, _ in answers):
        return held
    if any(cannot_probe for _, _, cannot_probe in answers):
        return None
    conclusion = None
    if not unanimous:
        assert job.meeting.address
        probe = Prober(council, job.meeting.address, roll.step_seconds, _local_rank(job), device)
        conclusion = ladder.climb(roll.site, probe)
        if probe.started_too_slowly and conclusion.state == ladder.UNKNOWN:
            within(_DISK_SECONDS, lambda: cache.save(slow_key, Verdict({}, "the probe started too slowly")), None)
        held = _conclude(council, roll, conclusion)
    _memory.verdict, _memory.keys = held, (roll.key, roll.host_key)
    if held and held.cure and job.rank == 0:
        reports.announce(environment.with_causes(findings.repaired(held, roll.site, roll.rows, conclusion)))
    return held


def _conclude(council: Council, roll: Roll, conclusion: Conclusion) -> Verdict | None:
    if conclusion.state in (ladder.SOUND, ladder.REPAIRED):
        verdict = Verdict(conclusion.cure, str(conclusion.as_given) if conclusion.cure else "")
        # A cluster seldom gives a job the same hosts twice. A cure may be for one of the others, so it stays with them.
        key = roll.key if verdict.cure else roll.host_key
        within(_DISK_SECONDS, lambda: cache.save(key, verdict), None)
        return verdict
    if conclusion.state == ladder.BROKEN:
        council.stop(environment.with_causes(findings.broken(conclusion, roll.site, roll.rows)))
    doubt = f"the probe could not tell whether the link works, so nothing was changed: {conclusion.tried[-1][1]}"
    if conclusion.as_given.kind in FAULTS and council.rank == 0:
        say(f"{conclusion.as_given}, but {doubt}")
    else:
        logger.debug("safe_accelerate: %s", doubt)
    return None


def _local_rank(job: Job) -> int:
    given = (os.environ.get(name, "") for name in _LOCAL_RANK_VARIABLES)
    return next((int(value) for value in given if value.isdecimal()), job.rank)
