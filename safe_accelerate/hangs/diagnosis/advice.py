"""Writes the advice in a hang's report, which tells the user what to change."""

import re
from collections.abc import Iterable

from ...report import causes
from ...report.text import name_ranks, sentence
from ...runtime.records import JOIN, Wait
from . import evidence
from .rules import Finding
from .snapshot import JobSnapshot, Snapshot
from .wait_graph import what_differs

TRANSPORT_CHECKS = (
    "Run `safe-accelerate doctor` on each host, and check the network, the GPU links (ACS, IOMMU), the driver and "
    "the kernel log. A retry, perhaps on other machines, may well succeed."
)
_FIND_THE_KERNEL = "Run with CUDA_LAUNCH_BLOCKING=1 to find the kernel, and look for Xid errors in the kernel log."
_EQUAL_BATCHES = "Prepare the loader, and let no rank skip a batch or leave the loop alone."
_SLOW_ON_PURPOSE = (
    "If it is meant to sit there, put that block in `with safe_accelerate.patience('1h'):`, or raise "
    "SAFE_ACCELERATE_TIMEOUT."
)
_GENERATE = (
    "With a sharded or wrapped model each token of generate() needs every rank, and some ranks are no longer, or not "
    "at all, in that call.\nCall it on all ranks with synced_gpus=True, so that one that has finished keeps in step."
)
# The next two tables are keyed by `frames.CAUSES`. The first gives a cause's name in a report, and the second the
# advice for when only some ranks made that call.
_LABELS = {
    "save": "a collective inside a save or load",
    "shards": "collecting a sharded state dict",
    "generate": "generate",
    "loader": "broadcast of the loader's RNG state",
    "dispatch": "broadcast of a loader's batch",
    "prepare": "prepare (DDP's start-up)",
    "backward": "backward (gradient sync)",
    "forward": "forward (DDP or FSDP sync)",
    "gather": "gather",
    "barrier": "wait_for_everyone",
}
_DONE_ALONE = {
    "save": "{ranks} saved or loaded state alone, and that gathers or waits on every rank.\n"
    "Make the call on all ranks, outside `if accelerator.is_main_process`; it writes from one rank by "
    "itself.",
    "shards": "{ranks} collected a sharded state dict or tensor alone, and that gathers a shard from every rank.\n"
    "Collect it on all ranks, and then write it under `if accelerator.is_main_process`.",
    "loader": "{ranks} started a prepared, shuffled DataLoader alone, and starting one needs every rank.\n"
    "Iterate it on all ranks, or leave this loader out of prepare().",
    "dispatch": "{ranks} read from a prepared DataLoader alone, and this one broadcasts each batch to every rank.\n"
    "Iterate it on all ranks, or leave this loader out of prepare().",
    "prepare": "{ranks} prepared a model alone, and wrapping one in DDP needs every rank.\n"
    "Prepare it on all ranks, or pass evaluation_mode=True to prepare_model() if it is not trained.",
    "backward": "{ranks} began a training step that the others did not, and its gradient sync needs every rank: the "
    "ranks have unequal batch counts, or one skipped a batch.\n"
    "Give every rank the same number of batches (prepare the loader, and agree on `break` or `continue` "
    "with accelerator.set_trigger()), or train inside accelerator.join_uneven_inputs().",
    "forward": "{ranks} ran a forward pass through the DDP or FSDP wrapper alone, and the wrapper syncs buffers or "
    "weights with every rank.\n"
    "Run it on all ranks. With DDP, one rank can validate on accelerator.unwrap_model(model) instead.",
    "gather": "{ranks} called gather alone, and it needs every rank.\n"
    "Gather on all ranks, then use the result under `if accelerator.is_main_process`.",
    "barrier": "{ranks} reached a barrier that the others did not, so it stands on one branch only.\n"
    "Move it out of the `if`, so that every rank calls it equally often.",
}


def advise(job: JobSnapshot, finding: Finding) -> str:
    advisers = {"collective_mismatch": _for_mismatch, "stuck_call": _for_stuck_call, "transport_fault": _for_transport}
    advisers |= {"rank_exited": _for_exit, "rank_late": _for_lateness, "rank_frozen": _for_freeze}
    return advisers[finding.kind](job, finding)


def waits_involved(job: JobSnapshot, finding: Finding) -> dict[int, Wait]:
    """Returns the wait to show for each rank that waits in the finding or takes part in its mismatch."""
    waits = finding.waits
    # A rank may wait in a later collective, or seem to if the recorder is off.
    for rank in finding.versions.keys() - waits.keys():
        waits.update((rank, wait) for wait in job.live[rank].waits if wait.channel == finding.stalls[0].wait.channel)
    return waits


def make_the_same_call(waits: Iterable[Wait]) -> bool:
    """Returns whether all these waits come from the same kind of call.

    A barrier counts as its own kind, because to NCCL's recorder it looks like an all-reduce of another size.
    """
    return len({(wait.cause, wait.op == "barrier") for wait in waits}) == 1


def _for_mismatch(job: JobSnapshot, finding: Finding) -> str:
    waits = waits_involved(job, finding)
    involved = [job.live[rank] for rank in waits]
    if known := _from_history(involved):
        return known
    made_by = {wait.cause for wait in waits.values()}
    aspect = what_differs(finding.versions.values())
    if "generate" in made_by:
        return _GENERATE
    if skipped := evidence.other_modules(involved):
        return skipped
    if "barrier" in made_by and (drifted := evidence.unequal_barriers(involved, before_this_one=True)):
        return drifted
    is_one_call = len({wait.place for wait in waits.values()}) == 1 and make_the_same_call(waits.values())
    if not is_one_call and (shifted := evidence.extra_calls(involved, finding.suspects)):
        return shifted
    if aspect not in (None, "op") and make_the_same_call(waits.values()):
        return for_unlike_tensors(str(aspect), made_by.pop())
    if len({wait.channel for wait in waits.values()}) > 1 and not any(stall.awaited for stall in finding.stalls):
        return (
            "The ranks queued collectives of different groups in different orders, and a GPU runs a stream in order.\n"
            "Use the groups in the same order on every rank."
        )
    sides = {cause: {rank: wait for rank, wait in waits.items() if wait.cause == cause} for cause in sorted(made_by)}
    cause = _likeliest_mistake(sides, finding.suspects)
    if cause not in _DONE_ALONE or len(made_by) == 1:
        return f"The ranks wait in different collectives, so none of them can finish.\n{evidence.EQUAL_CALLS}"
    is_majority = finding.suspects and sides[cause].keys().isdisjoint(finding.suspects)
    if is_majority and cause in ("backward", "forward"):
        return _for_leaving_the_step(finding.suspects, waits)
    conditions = _own_conditions(cause, sides)
    # On a tie, a test for every nth step is the only sign that all ranks are meant to make the call.
    if is_majority or (not finding.suspects and conditions and all(map(_is_for_every_nth_step, conditions))):
        return _for_missing_a_call(sides.pop(cause), sides, conditions)
    text = _did_alone(cause, sides[cause])
    if cause in ("forward", "gather", "dispatch") and not conditions:
        text += f"\nIf all ranks run this loop, they have unequal batch counts. {_EQUAL_BATCHES}"
    return text


def _from_history(involved: list[Snapshot]) -> str | None:
    """Returns advice if an earlier error or a difference in resuming explains the hang, or else None."""
    return evidence.hidden_error(involved) or evidence.swallowed_error(involved) or evidence.resumed_apart(involved)


def _for_leaving_the_step(suspects: list[int], waits: dict[int, Wait]) -> str:
    """Returns the advice for when most ranks keep training, and the suspects have gone on to another call."""
    wait = next(waits[rank] for rank in [*suspects, *waits] if rank in waits)
    where = label(wait.cause, wait.op) + (f" at {wait.place}" if wait.place else "")
    return (
        f"{sentence(name_ranks(suspects))} went to {where}, while the others began another training step.\n"
        f"If that line follows the loop, the ranks have unequal batch counts. {_EQUAL_BATCHES} Otherwise, make that "
        "call on all ranks or on none."
    )


def _for_missing_a_call(callers: dict[int, Wait], others: dict[str, dict[int, Wait]], conditions: list[str]) -> str:
    """Returns the advice for when `callers` made a call that is meant for all ranks, and the others did not."""
    call, missing = next(iter(callers.values())), sorted(rank for side in others.values() for rank in side)
    where = label(call.cause, call.op) + (f" at {call.place}" if call.place else "")
    text = f"{sentence(name_ranks(missing))} did not come to {where}, where {name_ranks(callers)} went"
    if not conditions:
        return f"{text}.\nIf all ranks run this loop, they have unequal batch counts. {_EQUAL_BATCHES}"
    return (
        f"{text} under {conditions[0]}.\n"
        "That condition must come out the same on every rank. If it reads a step count, the ranks count differently, "
        "as when they resume from files of their own: take the count from one rank, with "
        "accelerate.utils.broadcast_object_list()."
    )


def _is_for_every_nth_step(condition: str) -> bool:
    source = condition.rpartition(" at ")[0]
    return "%" in source and not re.search("rank|process|main|master", source)


def _own_conditions(cause: str, sides: dict[str, dict[int, Wait]]) -> list[str]:
    """Returns the `if` lines that the ranks which wait for this cause are under, and that no other rank is under."""
    others = {line for name, side in sides.items() if name != cause for wait in side.values() for line in wait.branches}
    return [line for wait in sides[cause].values() for line in wait.branches if line not in others]


def _likeliest_mistake(sides: dict[str, dict[int, Wait]], suspects: list[int]) -> str:
    """Returns the cause, among the keys of `sides`, that is most likely the script's mistake.

    A call under an `if` that the other ranks are not in comes first. Without one, some ranks are probably still in the
    training loop.
    """
    if on_a_branch := [cause for cause in sides if _own_conditions(cause, sides)]:
        return min(on_a_branch, key=lambda c: (sides[c].keys().isdisjoint(suspects), c == "backward", c == "barrier"))
    in_a_step = [cause for cause in ("backward", "forward") if cause in sides]
    return next(iter(in_a_step), min(sides, key=lambda c: (sides[c].keys().isdisjoint(suspects), c == "barrier")))


def _did_alone(cause: str, ranks: Iterable[int]) -> str:
    return sentence(_DONE_ALONE[cause].format(ranks=name_ranks(ranks)))


def for_unlike_tensors(aspect: str, cause: str) -> str:
    """Returns the advice for tensors that differ between ranks. `aspect` is a result of `what_differs`."""
    if aspect == "dtype":
        return "The ranks passed tensors of different dtypes.\nConvert them first, for example with .float()."
    if aspect == "root":
        return "The ranks named different ranks to broadcast from.\nPass the same from_process on every rank."
    if cause == "gather":
        return (
            "The ranks passed tensors of different shapes, and gather needs them equal.\n"
            "Pad them first with accelerator.pad_across_processes(tensor, dim=...), or use gather_object()."
        )
    if cause == "forward":
        return (
            "The wrapper sends tensors of different sizes. Under DDP a buffer has changed its size on some ranks, as a "
            "cache of positions does after a long batch: size it for the longest beforehand, or pass "
            "broadcast_buffers=False.\nWith a sharded model the ranks ran different modules: give a rank that would "
            "skip one a dummy input."
        )
    if cause == "backward":
        return (
            "The ranks are syncing different gradients.\n"
            "Run the same prepared models, forward and backward, in the same order on every rank."
        )
    return "The ranks passed tensors of different sizes.\nPass the same number of elements on every rank."


def exit_cause(job: JobSnapshot, finding: Finding, rank: int | None = None) -> causes.Cause | None:
    """Returns how this rank ended, by default the first suspect, or None if its script simply finished."""
    rank = finding.suspects[0] if rank is None else rank
    if finding.rule == "node_lost" or (rank not in job.live and rank not in job.dead):
        return causes.NODE_LOST
    if (leaver := job.live.get(rank)) is None:
        return causes.of_signal("SIGTERM or SIGHUP") if rank in job.terminated else causes.GONE
    if leaver.signal == "SIGINT" or (leaver.raised and leaver.raised.text.startswith("KeyboardInterrupt")):
        return causes.INTERRUPTED
    if leaver.signal:
        return causes.PREEMPTED
    return causes.of_error(leaver.raised.text) if leaver.raised else None


def _for_exit(job: JobSnapshot, finding: Finding) -> str:
    leaver = job.live.get(finding.suspects[0])
    ranks = sentence(name_ranks(finding.suspects))
    if cause_of_exit := exit_cause(job, finding):
        return cause_of_exit.advice
    assert leaver
    if known := _from_history([leaver, *(job.live[rank] for rank in finding.stalls[0].waits)]):
        return known
    waits = finding.stalls[0].waits
    cause = finding.stalls[0].wait.cause
    leave_together = (
        f"{ranks} finished, or ended the process group, while the others still had work that needs every rank.\n"
        "Have all ranks leave together: look for a return, break or sys.exit() that only some ranks reach."
    )
    minority_waits = len(waits) <= len(finding.suspects)
    if cause == "generate":
        return _GENERATE
    if cause == "barrier" and minority_waits:
        hint = evidence.unequal_barriers([leaver, *(job.live[rank] for rank in waits)])
    elif cause == "backward" or (cause in _DONE_ALONE and minority_waits):
        hint = _did_alone(cause, waits)
    else:
        hint = None
    return "\n".join(filter(None, [hint, leave_together] if minority_waits else [leave_together, hint]))


def _for_lateness(job: JobSnapshot, finding: Finding) -> str:
    ranks = sentence(name_ranks(finding.suspects))
    if finding.rule == "store_lost":
        return (
            "The job's store no longer answers, so what the other ranks are doing cannot be seen.\n"
            "The store lives in the launcher or in rank 0: check that host and its log."
        )
    if any(map(job.is_unheard, finding.suspects)):
        if job.formed and finding.stalls[0].wait.channel != JOIN:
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
            f"{ranks} {_is(finding)} still working, but the wait has reached its upper limit.\n"
            "If that is an endless loop, fix it; if the work is real, raise SAFE_ACCELERATE_MAX_WAIT."
        )
    if finding.rule == "backend_timeout":
        return (
            f"The backend's own timeout ran out before {ranks.lower()} came.\n"
            "See the line above; if it is only slow, give the process group a longer timeout."
        )
    if loading := _for_stuck_workers([job.live[rank] for rank in finding.suspects if rank in job.live]):
        return loading
    if all(rank in job.live and job.live[rank].spinning for rank in finding.suspects):
        return (
            f"{ranks} {_is(finding)} busy-waiting in one call, probably for a GPU, and that GPU shows no work. "
            "Most likely a kernel that was queued before the line above has hung.\n"
            f"{_FIND_THE_KERNEL} {_SLOW_ON_PURPOSE}"
        )
    return (
        f"{ranks} {_is(finding)} not computing, reading or writing, but asleep, polling, or blocked on a lock, a "
        f"queue, a file or a worker.\nSee what the line above waits for. {_SLOW_ON_PURPOSE}"
    )


def _for_stuck_workers(stalled: list[Snapshot]) -> str | None:
    if not stalled or not all(each.workers or each.phase == "data" for each in stalled):
        return None
    ranks = sentence(name_ranks(each.rank for each in stalled))
    if (worker := next(iter(stalled[0].workers), None)) is None:
        return f"{ranks} got no further in loading a batch, and nothing is being read.\nSee what that line waits for."
    where = f"stands at {worker.place}" if worker.place else f"has sent no stack; try `py-spy dump --pid {worker.pid}`"
    if worker.number is None:
        where = f"stands at {worker.place}" if worker.place else "stands in a library's code"
        return (
            f"{ranks} got no result from a forked worker that is doing no work. It {where}.\n"
            "If it waits there for a lock or a thread, it was forked while another thread was running: fork the "
            "workers before that thread starts, or start them with the 'spawn' method. Without num_proc, datasets runs "
            f"the same line in the rank itself. {_SLOW_ON_PURPOSE}"
        )
    return (
        f"{ranks} got no batch from a loader worker that is doing no work. It {where}.\n"
        "If it waits there for a lock or a thread, it was forked while another thread was running: pass "
        "multiprocessing_context='spawn' to the DataLoader. With num_workers=0 the same line runs in the rank itself."
    )


def _for_freeze(job: JobSnapshot, finding: Finding) -> str:
    if job.querying.issuperset(finding.suspects):
        return (
            f"{sentence(name_ranks(finding.suspects))} fell silent while asking CUDA about an unfinished collective, "
            f"so another call there holds the driver's lock and waits for the GPU.\n{_FIND_THE_KERNEL}"
        )
    seen = job.known(finding.suspects[0])
    return (
        f"No Python runs on {name_ranks(finding.suspects)}: the process is stopped, its host is down "
        "or cut off, or a native call holds the GIL.\n"
        f"Check that host; `py-spy dump --pid {seen.pid if seen else 'PID'}` shows a native call."
    )


def _for_stuck_call(job: JobSnapshot, finding: Finding) -> str:
    if finding.rule == "all_stalled":
        return _for_stuck_workers([each for each in job.live.values() if not each.left]) or (
            "No rank computes, reads or writes, and none waits for another.\n"
            f"See what the lines above wait for. {_SLOW_ON_PURPOSE}"
        )
    call = job.live[finding.suspects[0]].call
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


def _for_transport(job: JobSnapshot, finding: Finding) -> str:
    stall = finding.stalls[0]
    if finding.rule == "store_lost":
        return (
            "The job's store has gone too, so a rank or a launcher has most likely died.\nCheck their hosts and logs."
        )
    if stall.wait.connecting and not stall.error:
        return (
            "Every rank has come, but NCCL has not connected them. If it is only slow, raise "
            f"SAFE_ACCELERATE_PROBE_TIMEOUT: NCCL gets 30 times that long to connect.\n{TRANSPORT_CHECKS}"
        )
    if stall.wait.is_on_gpu and not stall.error:
        return (
            "Every rank has queued it, so either the link between the GPUs is broken, or one GPU never got there "
            f"because an earlier kernel has hung.\n{_FIND_THE_KERNEL}\n{TRANSPORT_CHECKS}"
        )
    return f"The script is not at fault as far as can be seen: the link between the ranks is.\n{TRANSPORT_CHECKS}"


def label(cause: str, op: str) -> str:
    """Returns what a report calls a wait with this cause, or the operation's name if the cause has no label."""
    return _LABELS.get(cause, op)


def _is(finding: Finding) -> str:
    return "is" if len(finding.suspects) == 1 else "are"
