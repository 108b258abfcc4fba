"""Decides on a workaround before NCCL starts.

The ranks agree to take part, and then use a cached result or probe for the cheapest workaround. If the link is broken
and no workaround may be taken, all ranks raise.
"""

import inspect
import os
import socket
from typing import Any, NamedTuple

import torch

from .. import settings
from ..compat import huggingface
from ..log import logger, say
from ..report.schema import Row
from ..report.text import digest
from ..runtime import stacks, state
from ..runtime.job import Job
from ..runtime.records import JOIN, Wait
from ..shutdown import policy
from ..store import keys
from ..store.all_gather import Cancelled
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system import processes, signals
from ..system.background import within
from ..system.clock import Deadline, wait_until
from ..system.interpreter import outwards
from ..watchdog import watchdog_thread
from . import cache, machine, messages, probe, workarounds
from .cache import CachedResult, Link
from .probe import Prober
from .rank_group import ROUND_SECONDS, RankGroup, waiting_briefly
from .workarounds import FAULTS, GLOO, Constraints, NcclEnv, SearchResult

_DISK_SECONDS = 3.0
_PROBE_WAIT = 2  # the probe's wait number on the JOIN channel, where 1 is the real start-up
_LEAST_SILENCE = 60.0  # before a rank that is probing counts as frozen
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
# A late rank looks the same as a rank that runs without this library, so the wait has to be short.
_LEAST_WAIT, _LONGEST_WAIT = 10.0, 30.0
_SECONDS_TO_ANSWER = 4.0  # for a rank that has joined the job, and may have this feature off
_DRIVER_SECONDS = 10.0
_ENGINES = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}


class Topology(NamedTuple):
    """The hosts, GPUs and settings of all ranks, as far as they bear on a probe."""

    constraints: Constraints
    key: str  # a cache key that is equal for jobs with the same hosts, GPUs and settings
    host_key: str  # a cache key for this host's part alone, whichever the other hosts are
    step_seconds: float
    transports: set[str]  # the values of TRANSPORT on all ranks
    rows: list[Row]


def agree_on_workaround(job: Job, device: str, group_timeout: float) -> NcclEnv:
    """Returns the environment variables that all ranks have agreed on, and sets those that are for NCCL.

    Every rank calls this before `init_process_group`, and it blocks during any probe. The result is `GLOO` if the job
    has to move to gloo. It is empty if nothing has to change, or if some rank did not take part. Raises
    SafeAccelerateError on all ranks if the link is broken and cannot be repaired.
    """
    # This wait is declared only once all ranks have joined, so it never times out. It lets the watchdog notice a rank
    # that dies during the probe.
    wait = Wait.of(JOIN, _PROBE_WAIT, "the link probe", [(0, job.world_size - 1)], group_timeout, place=stacks.here())
    wait.limit, wait.longest = max(wait.limit, _LEAST_SILENCE), max(wait.longest, 3600.0)
    try:
        ranks = _wait_for_all_ranks(job, group_timeout)
        with ranks.cancelling_on_error(), state.current.waiting(wait):
            result = _decide(job, ranks, _gather_topology(ranks, device), device)
    except (Cancelled, StoreLost):
        logger.debug("safe_accelerate: the link was not probed, since not every rank took part")
        result = None
    env = result.env if result else {}
    if env != GLOO:
        os.environ.update(env)
        state.current[Link].nccl_has_started = True
    return env


def _decide(job: Job, ranks: RankGroup, found: Topology, device: str) -> CachedResult | None:
    """Returns the result that all ranks already share, or else that of a new probe. None means that it is unknown."""
    if "gloo" in found.transports:
        return CachedResult(GLOO)
    link, slow_key = state.current[Link], f"{found.host_key}-slow"
    known = link.result or within(_DISK_SECONDS, lambda: cache.load(found.key) or cache.load(found.host_key), None)
    if known and known is not link.result and not found.constraints.allows(known.env):
        known = None
    is_slow = known is None and within(_DISK_SECONDS, lambda: cache.load(slow_key), None) is not None
    answers = ranks.gather([known, link.result is not None, link.nccl_has_started or is_slow], ROUND_SECONDS).values()
    unanimous = known is not None and all(theirs == list(known) for theirs, _, _ in answers)
    if unanimous and all(is_in_use for _, is_in_use, _ in answers):
        return known
    if any(cannot_probe for _, _, cannot_probe in answers):
        return None
    search = None
    if not unanimous:
        assert job.rendezvous.address
        given = (os.environ.get(name, "") for name in _LOCAL_RANK_VARIABLES)
        local_rank = next((int(value) for value in given if value.isdecimal()), job.rank)
        prober = Prober(ranks, job.rendezvous.address, found.step_seconds, local_rank, device)
        search = workarounds.find_workaround(found.constraints, prober)
        if prober.started_too_slowly and search.state == workarounds.UNKNOWN:
            within(_DISK_SECONDS, lambda: cache.save(slow_key, CachedResult({}, "the probe started too slowly")), None)
        known = _act_on(search, ranks, found)
    link.result, link.cache_keys = known, (found.key, found.host_key)
    if known and known.env and job.rank == 0:
        policy.announce(machine.with_known_faults(messages.repaired(known, found.constraints, found.rows, search)))
    return known


def _act_on(search: SearchResult, ranks: RankGroup, found: Topology) -> CachedResult | None:
    """Caches and returns the result for a healthy or repaired link, raises for a broken one, or else returns None."""
    if search.state in (workarounds.SOUND, workarounds.REPAIRED):
        result = CachedResult(search.env, str(search.as_given) if search.env else "")
        # A cluster seldom gives a job the same hosts twice, so a pass is cached for this host alone. A fault may lie in
        # any host, so it is cached for this whole set of hosts.
        within(_DISK_SECONDS, lambda: cache.save(found.key if result.env else found.host_key, result), None)
        return result
    if search.state == workarounds.BROKEN:
        ranks.raise_together(machine.with_known_faults(messages.broken(search, found.constraints, found.rows)))
    doubt = f"the probe could not tell whether the link works, so nothing was changed: {search.tried[-1][1]}"
    if search.as_given.kind in FAULTS and ranks.rank == 0:
        say(f"{search.as_given}, but {doubt}")
    else:
        logger.debug("safe_accelerate: %s", doubt)
    return None


def _wait_for_all_ranks(job: Job, group_timeout: float) -> RankGroup:
    """Waits for every rank and returns their group. Raises Cancelled on all ranks unless all arrive in time."""
    limit = settings.current.limit(group_timeout)
    wanted = max(min(limit, _LONGEST_WAIT), _LEAST_WAIT, settings.current.probe_timeout or 0)
    unanswered = Deadline(_SECONDS_TO_ANSWER)

    def connect() -> JobStore | None:
        """Has the watchdog connect now. Waiting for its ticks would take longer than the rest of a cached start."""
        watchdog_thread.current().submit(job.connect, wait=0.5)
        return job.store

    def a_rank_has_declined(arrived: int) -> bool:
        if job.rank == 0:
            connect()
        joined = ranks.store.count(keys.JOINED_COUNT)
        return unanswered.is_over(progress=(joined, arrived)) and joined > arrived

    with waiting_briefly(wanted, group_timeout) as seconds:
        if not wait_until(lambda: job.store or connect(), seconds, job.world_size) or (store := job.store) is None:
            raise Cancelled
        ranks = RankGroup(store, "start-up", job.rank, range(job.world_size))
        ranks.gather(None, seconds, a_rank_has_declined)
    return ranks


def _gather_topology(ranks: RankGroup, device: str) -> Topology:
    answers = ranks.gather(_about_this_rank(len(ranks.members), device), _DRIVER_SECONDS + _LONGEST_WAIT)
    members = [answers[member] for member in ranks.members]
    constraints = Constraints(
        given=[each["given"] for each in members],
        nvlink=any(each["nvlink"] for each in members),
        several_hosts=len({each["machine"] for each in members}) > 1
        or any(each["has_remote_peers"] for each in members),
        engine=max(each["engine"] for each in members),
    )
    rows = [Row.of(member, "not probed again", each) for member, each in enumerate(members)]
    parts = [[each["machine"], each["stack"], each["device"]] for each in members]
    own = [part for part in parts if part[0] == answers[ranks.rank]["machine"]]
    host_key = digest(own if own == parts else [*own, "with other hosts"])
    seconds, transports = max(each["seconds"] for each in members), {each["transport"] for each in members}
    return Topology(constraints, digest(parts), host_key, seconds, transports, rows)


def _about_this_rank(world_size: int, device: str) -> dict[str, Any]:
    found, nccl = machine.read_driver(_DRIVER_SECONDS), machine.nccl_settings()
    relevant = {name: value for name, value in nccl.items() if not name.startswith("NCCL_DEBUG")}
    gpus = [[gpu.uuid for gpu in found.gpus], *map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"))]
    # Containers on one host share its boot id, but not these.
    container = [_shared_memory_size(), *map(os.environ.get, ("LD_PRELOAD", "LD_LIBRARY_PATH", "GLOO_SOCKET_IFNAME"))]
    local_size = os.environ.get("LOCAL_WORLD_SIZE", "")
    return {
        "host": socket.gethostname(),
        "machine": digest([socket.gethostname(), processes.boot_id(), nccl.get("NCCL_HOSTID")]),
        "stack": digest([gpus, found.version, _nccl_version(), str(torch.__version__), relevant, container]),
        "device": device,
        "given": {name: nccl[name] for name in workarounds.VARIABLES if name in nccl},
        "nvlink": any(gpu.nvlink for gpu in found.gpus),
        "has_remote_peers": local_size.isdecimal() and int(local_size) < world_size,
        "engine": _engine(),
        "seconds": probe.step_seconds(world_size),
        "transport": settings.current.transport,
        "place": stacks.here(),
        "pid": os.getpid(),
    }


def _shared_memory_size() -> int | None:
    with signals.suppress(OSError):
        return os.statvfs("/dev/shm").f_blocks
    return None


def _nccl_version() -> object:
    with signals.suppress(AttributeError, RuntimeError):  # a build without NCCL
        return torch.cuda.nccl.version()
    return None


def _engine() -> str:
    """Returns the name of the sharding engine in use, or "".

    Accelerator sets an environment variable for a plugin but not for a parallelism config, so that is looked for on the
    stack.
    """
    for variable, name in _ENGINES.items():
        if os.environ.get(variable, "").lower() in ("true", "1"):
            return name
    has_config = any(map(huggingface.has_parallelism_config, outwards(inspect.currentframe())))
    return _ENGINES["ACCELERATE_USE_PARALLELISM_CONFIG"] if has_config else ""
