"""What to change, for each finding."""

from collections.abc import Iterable

from . import barriers
from .causes import BY_NAME
from .rules import Finding
from .snapshot import JOIN, BarrierSite, Scene, Snapshot, Wait
from .stalls import what_differs
from .wording import name_ranks, sentence

TRANSPORT_CHECKS = (
    "Run `safe-accelerate doctor` on each host, and check the network, the GPU links (ACS, IOMMU), the driver and "
    "the kernel log. A retry, perhaps on other machines, may well succeed."
)
_FIND_THE_KERNEL = "Run with CUDA_LAUNCH_BLOCKING=1 to find the kernel, and look for Xid errors in the kernel log."
_SAME_ORDER = "Every rank must make the same collective calls in the same order."
_EQUAL_BATCHES = "Prepare the loader, and let no rank skip a batch or leave the loop alone."
_SLOW_ON_PURPOSE = (
    "If it is meant to sit there, put that block in `with safe_accelerate.patience('1h'):`, or raise "
    "SAFE_ACCELERATE_TIMEOUT."
)


def advise(scene: Scene, finding: Finding) -> str:
    advisers = {
        "collective_mismatch": _for_mismatch,
        "rank_exited": _for_exit,
        "rank_late": _for_lateness,
        "rank_frozen": _for_freeze,
        "stuck_call": _for_stuck_call,
        "transport_fault": _for_transport,
    }
    return advisers[finding.kind](scene, finding)


def waits_involved(scene: Scene, finding: Finding) -> dict[int, Wait]:
    waits = finding.waits
    for rank in finding.versions.keys() - waits.keys():  # a rank may be, or without the recorder seem, further on
        waits.update((rank, wait) for wait in scene.live[rank].waits if wait.channel == finding.stalls[0].wait.channel)
    return waits


def make_the_same_call(waits: Iterable[Wait]) -> bool:
    """On NCCL a barrier is an all-reduce too, so the recorder alone takes it for one of another size."""
    return len({(wait.cause, wait.op == "barrier") for wait in waits}) == 1


def _for_mismatch(scene: Scene, finding: Finding) -> str:
    waits = waits_involved(scene, finding)
    involved = [scene.live[rank] for rank in waits]
    if hidden := _hidden_error(involved):
        return hidden
    causes = {wait.cause for wait in waits.values()}
    aspect = what_differs(finding.versions.values())
    if aspect not in (None, "op") and make_the_same_call(waits.values()):
        return for_unlike_tensors(str(aspect), causes.pop())
    if len({wait.channel for wait in waits.values()}) > 1 and not any(stall.awaited for stall in finding.stalls):
        return (
            "The ranks queued collectives of different groups in different orders, and a GPU runs a stream in order.\n"
            "Use the groups in the same order on every rank."
        )
    if "barrier" in causes and (drifted := _unequal_barriers(involved, before_this_one=True)):
        return drifted
    sides = {cause: {rank: wait for rank, wait in waits.items() if wait.cause == cause} for cause in sorted(causes)}
    cause = _likeliest_mistake(sides, finding.suspects)
    if cause not in BY_NAME or len(causes) == 1:
        return f"The ranks wait in different collectives, so none of them can finish.\n{_SAME_ORDER}"
    text = _did_alone(cause, sides[cause])
    if cause in ("forward", "gather", "dispatch") and not _is_on_its_own_branch(cause, sides):
        text += f"\nIf all ranks run this loop, they have unequal batch counts. {_EQUAL_BATCHES}"
    return text


def _is_on_its_own_branch(cause: str, sides: dict[str, dict[int, Wait]]) -> bool:
    conditions = {name: {line for wait in side.values() for line in wait.branches} for name, side in sides.items()}
    return bool(conditions.pop(cause).difference(*conditions.values()))


def _likeliest_mistake(sides: dict[str, dict[int, Wait]], suspects: list[int]) -> str:
    """A call under an `if` that the other ranks are not in; with none, some ranks are still in a loop."""
    if on_a_branch := [cause for cause in sides if _is_on_its_own_branch(cause, sides)]:
        return min(on_a_branch, key=lambda c: (sides[c].keys().isdisjoint(suspects), c == "backward", c == "barrier"))
    in_a_step = [cause for cause in ("backward", "forward") if cause in sides]
    return next(iter(in_a_step), min(sides, key=lambda c: (sides[c].keys().isdisjoint(suspects), c == "barrier")))


def _did_alone(cause: str, ranks: Iterable[int]) -> str:
    return sentence(BY_NAME[cause].advice.format(ranks=name_ranks(ranks)))


def for_unlike_tensors(aspect: str, cause: str) -> str:
    if aspect == "dtype":
        return "The ranks passed tensors of different dtypes.\nConvert them first, for example with .float()."
    if aspect == "root":
        return "The ranks named different ranks to broadcast from.\nPass the same from_process on every rank."
    if cause == "gather":
        return (
            "The ranks passed tensors of different shapes, and gather needs them equal.\n"
            "Pad them first with accelerator.pad_across_processes(tensor, dim=...), or use gather_object()."
        )
    if cause == "backward":
        return (
            "The ranks are syncing different gradients.\n"
            "Run the same prepared models, forward and backward, in the same order on every rank."
        )
    return "The ranks passed tensors of different sizes.\nPass the same number of elements on every rank."


def _hidden_error(involved: list[Snapshot]) -> str | None:
    raising = [snapshot for snapshot in involved if snapshot.raised]
    if not raising or len(raising) == len(involved) or not (raised := raising[0].raised):
        return None
    where = f" at {raised.place}" if raised.place else ""
    return (
        f"Rank {raising[0].rank} raised {raised.text}{where}, and its clean-up then waited for ranks that are still "
        "running.\nFix that error, and keep barriers and gathers out of `except` and `finally` blocks."
    )


def _unequal_barriers(involved: list[Snapshot], before_this_one: bool = False) -> str | None:
    """Names the line at which the ranks' barriers stopped pairing up, which may be long before the hang."""
    totals = {snapshot.rank: sum(site.calls for site in snapshot.barriers) for snapshot in involved}
    most, fewest = max(totals.values(), default=0), min(totals.values(), default=0)
    if most == fewest:
        return None
    ahead, behind = (next(s for s in involved if totals[s.rank] == total) for total in (most, fewest))
    sites = barriers.surplus(ahead.barriers, behind.barriers) or barriers.repeated(ahead.barriers, behind.barriers)
    if before_this_one and most - fewest == 1:
        sites = [site for site in sites if site.last < most - 1]
    if not sites:
        return None
    ranks = name_ranks(rank for rank, total in totals.items() if total == most)
    return (
        f"{sentence(ranks)} called a barrier that the others did not, at {' or at '.join(map(_site, sites[:3]))}. "
        "From there on each barrier pairs with the wrong call.\n"
        "A barrier must not stand on one branch only: have every rank call it equally often."
    )


def _site(site: BarrierSite) -> str:
    return ", called from ".join(map(str, site.places)) or "an unknown line"


def _for_exit(scene: Scene, finding: Finding) -> str:
    leaver = scene.live.get(finding.suspects[0])
    ranks = sentence(name_ranks(finding.suspects))
    if leaver is None:
        return (
            f"{ranks} ended without a word: killed (often for lack of memory), crashed, or through os._exit.\n"
            "Look at the end of its log and at the kernel log of its host."
        )
    if leaver.raised:
        where = f" at {leaver.raised.place}" if leaver.raised.place else ""
        return f"Rank {leaver.rank} left with {leaver.raised.text}{where}.\nFix that error; the rest follows from it."
    waits = finding.stalls[0].waits
    cause = finding.stalls[0].wait.cause
    leave_together = (
        f"{ranks} finished, or ended the process group, while the others still had work that needs every rank.\n"
        "Have all ranks leave together: look for a return, break or sys.exit() that only some ranks reach."
    )
    minority_waits = len(waits) <= len(finding.suspects)
    if cause == "barrier" and minority_waits:
        hint = _unequal_barriers([leaver, *(scene.live[rank] for rank in waits)])
    elif cause == "backward" or (cause in BY_NAME and minority_waits):
        hint = _did_alone(cause, waits)
    else:
        hint = None
    return "\n".join(filter(None, [hint, leave_together] if minority_waits else [leave_together, hint]))


def _for_lateness(scene: Scene, finding: Finding) -> str:
    ranks = sentence(name_ranks(finding.suspects))
    if finding.rule == "store_lost":
        return (
            "The job's store no longer answers, so what the other ranks are doing cannot be seen.\n"
            "The store lives in the launcher or in rank 0: check that host and its log."
        )
    if any(map(scene.is_unheard, finding.suspects)):
        if scene.formed and finding.stalls[0].wait.channel != JOIN:
            return (
                f"{ranks} did not import safe_accelerate, so what it is doing cannot be seen.\nImport it on all ranks."
            )
        return (
            f"{ranks} never joined the job: it was not started, or is stuck or has died before Accelerator().\n"
            "Check its log, the number of processes and machines given to the launcher, and that MASTER_ADDR and "
            "MASTER_PORT are the same on every host and can be reached."
        )
    if finding.rule == "max_wait":
        return (
            f"{ranks} is still working, but the wait has reached its upper limit.\n"
            "If that is an endless loop, fix it; if the work is real, raise SAFE_ACCELERATE_MAX_WAIT."
        )
    if finding.rule == "backend_timeout":
        return (
            f"The backend's own timeout ran out before {ranks.lower()} came.\n"
            "See the line above; if it is only slow, give the process group a longer timeout."
        )
    if all(rank in scene.live and scene.live[rank].spinning for rank in finding.suspects):
        return (
            f"{ranks} spins inside one call, as a host does that waits for its GPU, and that GPU shows no work. "
            "Most likely a kernel that was queued before the line above has hung.\n"
            f"{_FIND_THE_KERNEL} {_SLOW_ON_PURPOSE}"
        )
    return (
        f"{ranks} is not computing, reading or writing: it is asleep, polling, or blocked on a lock, a queue, a file "
        f"or a worker.\nSee what the line above waits for. {_SLOW_ON_PURPOSE}"
    )


def _for_freeze(scene: Scene, finding: Finding) -> str:
    if scene.querying.issuperset(finding.suspects):
        return (
            f"{sentence(name_ranks(finding.suspects))} fell silent while asking CUDA about an unfinished collective, "
            f"so another call there holds the driver's lock and waits for the GPU.\n{_FIND_THE_KERNEL}"
        )
    return (
        f"{sentence(name_ranks(finding.suspects))} runs no Python at all: its process is stopped, its host is down "
        "or cut off, or a native call holds the GIL.\n"
        f"Check that host; `py-spy dump --pid PID` shows a native call. {_SLOW_ON_PURPOSE}"
    )


def _for_stuck_call(scene: Scene, finding: Finding) -> str:
    call = scene.live[finding.suspects[0]].call
    if call and call.name == "backward":
        return (
            "The backward pass waits for no other rank and does no work: a kernel, a hook or the driver is stuck.\n"
            "Run with CUDA_LAUNCH_BLOCKING=1 to find the kernel, and check the machine with `safe-accelerate doctor`."
        )
    if call and call.name == "start-up":
        return (
            "Every rank has joined, but the backend cannot connect them.\n"
            "Check GLOO_SOCKET_IFNAME, NCCL_SOCKET_IFNAME and the firewall, and run `safe-accelerate doctor`."
        )
    return (
        "Seeding is often the first call that reaches the GPU driver, and the driver is not answering.\n"
        "Run `safe-accelerate doctor`; a driver that was upgraded without a reboot is the usual cause."
    )


def _for_transport(scene: Scene, finding: Finding) -> str:
    stall = finding.stalls[0]
    if stall.wait.connecting and not stall.error:
        return (
            "Every rank has come, but NCCL has not connected them. If it is only slow, raise "
            f"SAFE_ACCELERATE_PROBE_TIMEOUT, of which it gets thirty times.\n{TRANSPORT_CHECKS}"
        )
    if stall.wait.is_on_gpu and not stall.error:
        return (
            "Every host has queued it, so either the link between the GPUs is broken, or one GPU never got there "
            f"because an earlier kernel has hung.\n{_FIND_THE_KERNEL}\n{TRANSPORT_CHECKS}"
        )
    return f"The script is not at fault as far as can be seen: the link between the ranks is.\n{TRANSPORT_CHECKS}"
