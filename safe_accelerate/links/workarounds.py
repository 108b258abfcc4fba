"""Defines a probe's result, the workarounds, and the search for the cheapest workaround.

The search depends only on its arguments and the probes' results. All ranks see the same results, and so agree.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..report.text import name_ranks
from ..settings import RETRY_FACTOR

PASSED, CUT_SHORT, INCONCLUSIVE = "passed", "cut short", "inconclusive"
CORRUPT, CRASH, ERROR, UNCONNECTED, TIMEOUT = FAULTS = "corrupt", "crash", "error", "unconnected", "timeout"

# A failure on one rank shows on its peers as a kind that comes later in this list.
_MOST_TELLING_FIRST = (CORRUPT, INCONCLUSIVE, CRASH, ERROR, UNCONNECTED, TIMEOUT, CUT_SHORT, PASSED)
NcclEnv = dict[str, str]  # variables, as a job script would export them
Probe = Callable[[NcclEnv, float], "ProbeResult"]  # also takes a factor for the time that a step may take

SOUND, REPAIRED, BROKEN, UNKNOWN = "sound", "repaired", "broken", "unknown"


class RankResult(NamedTuple):
    """The outcome of a probe on one rank."""

    kind: str
    text: str
    device: str = ""


@dataclass(frozen=True)
class ProbeResult:
    """The outcome of a probe on every rank."""

    results: Mapping[int, RankResult]

    @property
    def kind(self) -> str:
        """Returns the kind, among all ranks' results, that is closest to the root cause."""
        return min((result.kind for result in self.results.values()), key=_MOST_TELLING_FIRST.index)

    @property
    def ranks_of_kind(self) -> list[int]:
        kind = self.kind
        return sorted(rank for rank, result in self.results.items() if result.kind == kind)

    @property
    def suspects(self) -> list[int]:
        """Returns the ranks that saw the fault if they are a minority, or else an empty list."""
        return self.ranks_of_kind if self.kind in FAULTS and 2 * len(self.ranks_of_kind) < len(self.results) else []

    def __str__(self) -> str:
        text = self.results[self.ranks_of_kind[0]].text
        return text if len(self.ranks_of_kind) == len(self.results) else f"{text} on {name_ranks(self.ranks_of_kind)}"


class Workaround(NamedTuple):
    """NCCL variables that avoid one kind of link, and what that costs."""

    env: NcclEnv
    cost: str
    needs_nvlink: bool = False
    alone: bool = True  # whether to try this workaround by itself
    combined: bool = True  # whether to try it together with the others, when none works by itself


GLOO: NcclEnv = {"SAFE_ACCELERATE_TRANSPORT": "gloo"}
GLOO_COST = "all traffic goes through the CPU and sockets, so gradient sync can be ten times slower or more"
NO_INFINIBAND: NcclEnv = {"NCCL_IB_DISABLE": "1"}

WORKAROUNDS = (
    Workaround(
        {"NCCL_NVLS_ENABLE": "0"}, "the NVLink switch no longer does the sums, which slows large ones a little", True
    ),
    Workaround(
        {"NCCL_P2P_LEVEL": "NVL"}, "GPUs with no NVLink between them talk through host memory", True, combined=False
    ),
    Workaround(
        {"NCCL_P2P_DISABLE": "1"},
        "GPUs talk through host memory, so gradient sync is somewhat slower on PCIe and several times slower on NVLink",
    ),
    Workaround(
        {"NCCL_CUMEM_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"},
        "NCCL allocates its buffers the older way, which usually costs little",
    ),
    Workaround(
        {"NCCL_SHM_DISABLE": "1"},
        "GPUs with no direct link talk through the network stack, so gradient sync can be several times slower",
    ),
    Workaround(
        NO_INFINIBAND, "network traffic uses plain sockets in place of InfiniBand, which is far slower", alone=False
    ),
)
VARIABLES = tuple(name for each in WORKAROUNDS for name in each.env)


@dataclass(frozen=True)
class Constraints:
    """The facts about a job that decide which workarounds it may take."""

    given: Sequence[Mapping[str, str]] = ({},)  # the variables that the user set, on each rank
    nvlink: bool = False
    several_hosts: bool = False
    engine: str = ""  # the engine that needs NCCL, such as FSDP; empty for plain DDP

    @property
    def pinned(self) -> list[str]:
        """Returns the variables that the user has set to a value other than a workaround's."""
        wanted = {name: value for each in WORKAROUNDS for name, value in each.env.items()}
        return [name for name, value in wanted.items() if any(each.get(name, value) != value for each in self.given)]

    def candidates(self) -> list[Workaround]:
        """Returns the workarounds to try, in order, without the variables that the user has already decided."""
        fixed = {*self.pinned, *(name for name in VARIABLES if all(name in each for each in self.given))}
        return [
            each._replace(env=env)
            for each in WORKAROUNDS
            if (env := {name: value for name, value in each.env.items() if name not in fixed})
            if self.nvlink or not each.needs_nvlink
        ]

    def objection(self, env: NcclEnv) -> str | None:
        """Returns why we must not apply this workaround unasked, even if it works, or None."""
        if env == GLOO and self.engine:
            return f"{self.engine} needs NCCL"
        if self.several_hosts and (env == GLOO or NO_INFINIBAND.items() <= env.items()):
            return f"giving up {'NCCL' if env == GLOO else 'InfiniBand'} across machines is too costly to do unasked"
        return None

    def allows(self, env: NcclEnv) -> bool:
        """Returns whether `env` uses only candidate settings or is `GLOO`, and there is no objection to it."""
        on_offer = GLOO if env == GLOO else _merge(self.candidates())
        return env.items() <= on_offer.items() and not self.objection(env)


@dataclass
class SearchResult:
    """The state of the link, and each probe that was run to find it."""

    state: str = UNKNOWN
    # The workaround. For a BROKEN link, this is one that works but was not allowed, if there is one.
    env: NcclEnv = field(default_factory=dict)
    tried: list[tuple[NcclEnv, ProbeResult]] = field(default_factory=list)

    @property
    def as_given(self) -> ProbeResult:
        """Returns the result of the first probe, which ran with the user's own settings."""
        return self.tried[0][1]


class _ProbeCannotRun(Exception):
    """Ends the search, because the probe itself fails and can tell nothing more about the link."""


def find_workaround(constraints: Constraints, probe: Probe) -> SearchResult:
    """Probes with the user's settings and, if that fails, searches for the cheapest workaround that passes.

    All ranks must call this together with equal constraints, because each call of `probe` needs every rank.
    """
    found = SearchResult()

    def attempt(env: NcclEnv, time_factor: float = 1) -> str:
        found.tried.append((env, result := probe(env, time_factor)))
        return result.kind

    def works(env: NcclEnv) -> bool:
        if env not in [tried for tried, _ in found.tried] and attempt(env) == INCONCLUSIVE:
            attempt(env)
        kind = next(result.kind for tried, result in reversed(found.tried) if tried == env)
        if kind == INCONCLUSIVE or (kind == CRASH and env == GLOO):  # A crash on gloo shows that NCCL is not the cause.
            raise _ProbeCannotRun
        return kind == PASSED

    # A slow start is likelier than any fault that a workaround would fix, so retry with more time.
    if (fault := attempt({})) == UNCONNECTED:
        fault = attempt({}, RETRY_FACTOR)
    if fault not in FAULTS:
        return SearchResult(SOUND if fault == PASSED else UNKNOWN, {}, found.tried)
    try:
        # Each workaround that fails to connect costs minutes, so first see whether any can work.
        combined = _merge([each for each in constraints.candidates() if each.combined])
        is_hopeless = fault == UNCONNECTED and not works(combined)
        env = {} if is_hopeless else _mildest(constraints.candidates(), works)
    except _ProbeCannotRun:
        return SearchResult(BROKEN if fault == CORRUPT else UNKNOWN, {}, found.tried)
    # Wrong values prove a fault. Any other failure may have been a cold start or a slow link, so retry with more time.
    if fault not in (CORRUPT, UNCONNECTED) and (again := attempt({}, RETRY_FACTOR)) not in FAULTS:
        return SearchResult(SOUND if again == PASSED else UNKNOWN, {}, found.tried)
    if env and constraints.allows(env):
        return SearchResult(REPAIRED, env, found.tried)
    return SearchResult(UNKNOWN, {}, found.tried) if fault == UNCONNECTED else SearchResult(BROKEN, env, found.tried)


def _mildest(candidates: list[Workaround], works: Callable[[NcclEnv], bool]) -> NcclEnv:
    """Returns the cheapest variables that work, or an empty dict if none do.

    It tries each workaround alone, and then all together, from which it drops those that are not needed. gloo is the
    last resort.
    """
    for workaround in candidates:
        if workaround.alone and works(workaround.env):
            return workaround.env
    needed = [workaround for workaround in candidates if workaround.combined]
    if not works(_merge(needed)):
        return GLOO if works(GLOO) else {}
    for workaround in needed[::-1]:
        if works(_merge(fewer := [other for other in needed if other is not workaround])):
            needed = fewer
    return _merge(needed)


def _merge(candidates: Sequence[Workaround]) -> NcclEnv:
    return {name: value for workaround in candidates for name, value in workaround.env.items()}


def cost(env: NcclEnv) -> str:
    """Returns a description of how these variables slow the job."""
    return GLOO_COST if env == GLOO else "; ".join(each.cost for each in WORKAROUNDS if each.env.keys() & env.keys())


def format_env(env: NcclEnv) -> str:
    return " ".join(f"{name}={value}" for name, value in env.items()) or "as given"
