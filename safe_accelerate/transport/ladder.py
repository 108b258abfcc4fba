"""The cures, mildest first, and the search for one that works. Pure: every rank sees the same trials and so agrees."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..settings import RETRY_FACTOR
from .trial import CORRUPT, CRASH, FAULTS, INCONCLUSIVE, PASSED, UNCONNECTED, Trial

Cure = dict[str, str]  # variables, as a job script would export them
Probe = Callable[[Cure, float], Trial]  # also takes a factor for the time that a step may take

SOUND, REPAIRED, BROKEN, UNKNOWN = "sound", "repaired", "broken", "unknown"


class Rung(NamedTuple):
    cure: Cure
    cost: str
    needs_nvlink: bool = False
    alone: bool = True  # is tried by itself
    combined: bool = True  # is tried with the others, when none works by itself


GLOO: Cure = {"SAFE_ACCELERATE_TRANSPORT": "gloo"}
GLOO_COST = "all traffic goes through the CPU and sockets, so gradient sync can be ten times slower or more"
NO_INFINIBAND: Cure = {"NCCL_IB_DISABLE": "1"}

RUNGS = (
    Rung({"NCCL_NVLS_ENABLE": "0"}, "the NVLink switch no longer does the sums, which slows large ones a little", True),
    Rung({"NCCL_P2P_LEVEL": "NVL"}, "GPUs with no NVLink between them talk through host memory", True, combined=False),
    Rung(
        {"NCCL_P2P_DISABLE": "1"},
        "GPUs talk through host memory, so gradient sync is somewhat slower on PCIe and several times slower on NVLink",
    ),
    Rung(
        {"NCCL_CUMEM_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"},
        "NCCL allocates its buffers the older way, which usually costs little",
    ),
    Rung(
        {"NCCL_SHM_DISABLE": "1"},
        "GPUs with no direct link talk through the network stack, so gradient sync can be several times slower",
    ),
    Rung(NO_INFINIBAND, "network traffic uses plain sockets in place of InfiniBand, which is far slower", alone=False),
)
VARIABLES = tuple(name for rung in RUNGS for name in rung.cure)


@dataclass(frozen=True)
class Site:
    """What decides which cures a job may take."""

    given: Sequence[Mapping[str, str]] = ({},)  # the variables that the user set, on each rank
    nvlink: bool = False
    several_hosts: bool = False
    engine: str = ""  # what needs NCCL, if the job is not plain DDP

    @property
    def pinned(self) -> list[str]:
        """Variables that the user set against a cure."""
        wanted = {name: value for rung in RUNGS for name, value in rung.cure.items()}
        return [name for name, value in wanted.items() if any(each.get(name, value) != value for each in self.given)]

    def rungs(self) -> list[Rung]:
        fixed = {*self.pinned, *(name for name in VARIABLES if all(name in each for each in self.given))}
        return [
            rung._replace(cure=cure)
            for rung in RUNGS
            if (cure := {name: value for name, value in rung.cure.items() if name not in fixed})
            if self.nvlink or not rung.needs_nvlink
        ]

    def objection(self, cure: Cure) -> str | None:
        """Why a cure is not ours to take, even if it works."""
        if cure == GLOO and self.engine:
            return f"{self.engine} needs NCCL"
        if self.several_hosts and (cure == GLOO or NO_INFINIBAND.items() <= cure.items()):
            return f"giving up {'NCCL' if cure == GLOO else 'InfiniBand'} across machines is too costly to do unasked"
        return None

    def allows(self, cure: Cure) -> bool:
        on_offer = GLOO if cure == GLOO else _merge(self.rungs())
        return cure.items() <= on_offer.items() and not self.objection(cure)


@dataclass
class Conclusion:
    state: str = UNKNOWN
    cure: Cure = field(default_factory=dict)  # of a broken link: one that works but was not taken, if any
    tried: list[tuple[Cure, Trial]] = field(default_factory=list)

    @property
    def as_given(self) -> Trial:
        return self.tried[0][1]


class _ProbeCannotRun(Exception):
    pass


def climb(site: Site, probe: Probe) -> Conclusion:
    found = Conclusion()

    def attempt(cure: Cure, patience: float = 1) -> str:
        found.tried.append((cure, trial := probe(cure, patience)))
        return trial.kind

    def works(cure: Cure) -> bool:
        if cure not in [tried for tried, _ in found.tried] and attempt(cure) == INCONCLUSIVE:
            attempt(cure)
        kind = next(trial.kind for tried, trial in reversed(found.tried) if tried == cure)
        if kind == INCONCLUSIVE or (kind == CRASH and cure == GLOO):  # with no NCCL in it, the crash is not NCCL's
            raise _ProbeCannotRun
        return kind == PASSED

    if (fault := attempt({})) == UNCONNECTED:  # a slow start is likelier than any fault that a cure would mend
        fault = attempt({}, RETRY_FACTOR)
    if fault not in FAULTS:
        return Conclusion(SOUND if fault == PASSED else UNKNOWN, {}, found.tried)
    try:
        # Each cure that fails to connect costs minutes, so first see whether any can work.
        is_hopeless = fault == UNCONNECTED and not works(_merge([rung for rung in site.rungs() if rung.combined]))
        cure = {} if is_hopeless else _mildest_cure(site.rungs(), works)
    except _ProbeCannotRun:
        return Conclusion(BROKEN if fault == CORRUPT else UNKNOWN, {}, found.tried)
    # Wrong values are proof; anything else may have been a cold start, or merely slow.
    if fault not in (CORRUPT, UNCONNECTED) and (again := attempt({}, RETRY_FACTOR)) not in FAULTS:
        return Conclusion(SOUND if again == PASSED else UNKNOWN, {}, found.tried)
    if cure and site.allows(cure):
        return Conclusion(REPAIRED, cure, found.tried)
    return Conclusion(UNKNOWN, {}, found.tried) if fault == UNCONNECTED else Conclusion(BROKEN, cure, found.tried)


def _mildest_cure(rungs: list[Rung], works: Callable[[Cure], bool]) -> Cure:
    for rung in rungs:
        if rung.alone and works(rung.cure):
            return rung.cure
    needed = [rung for rung in rungs if rung.combined]
    if not works(_merge(needed)):
        return GLOO if works(GLOO) else {}
    for rung in needed[::-1]:
        if works(_merge(fewer := [other for other in needed if other is not rung])):
            needed = fewer
    return _merge(needed)


def _merge(rungs: Sequence[Rung]) -> Cure:
    return {name: value for rung in rungs for name, value in rung.cure.items()}


def cost(cure: Cure) -> str:
    return GLOO_COST if cure == GLOO else "; ".join(rung.cost for rung in RUNGS if rung.cure.keys() & cure.keys())


def spell(cure: Cure) -> str:
    return " ".join(f"{name}={value}" for name, value in cure.items()) or "as given"
