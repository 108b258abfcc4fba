"""When replicas are compared: at a few steps, before weights are saved, after a load and at the end of training."""

import functools
import sys
from collections import deque
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...compat import ddp, dynamo, huggingface
from ...patching.call import Call
from ...runtime import compare, lifecycle, stacks, state, user_code, weights
from ...runtime.compare import Comparison
from ...runtime.job import Job
from ...runtime.user_code import Line
from ...store import keys
from ...store.job_store import JobStore
from ...system.clock import wait_until
from ...system.interpreter import outwards
from .checksums import Checksums
from .explain import explain

EARLY_STEPS = (2, 10, 100)
EVERY = 500
_STEPS_TO_HEAR = 20  # after a save that the main rank may have made alone
_GPU_SECONDS = 2.0
_TOPICS_KEPT = 8


@dataclass
class _Replica:
    """What is known of one DDP model."""

    name: str  # the same on every rank
    drifts_on_purpose: bool = False
    no_sync_site: tuple[Line, ...] = ()
    direct_call_site: tuple[Line, ...] = ()
    optimizer: "ref[Any] | None" = None  # the latest that has trained it


class _Replicas(WeakKeyDictionary[DistributedDataParallel, _Replica]):
    """This rank's DDP models."""

    unsynced_backward: tuple[Line, ...] | None = None  # where the latest backward pass was, if it sent nothing
    forward_hook: Any = None  # its handle, while a direct call is looked for
    asked_at = 0  # a step
    saved_at: tuple[int, int] | None = None  # the counts of backward passes and of loads at the latest save
    loads = 0

    def __init__(self) -> None:
        super().__init__()
        self.samples = WeakKeyDictionary[Any, weights.Sample]()  # on a main rank: by optimizer, after its latest step
        self.topics: deque[str] = deque()  # of comparisons that other ranks may never come to

    @functools.cached_property
    def is_main(self) -> bool:
        return not huggingface.shared_state().get("local_process_index")

    def meant_to_agree(self, job: Job) -> list[tuple[DistributedDataParallel, _Replica]]:
        """A model may outlive its process group."""
        return [
            (model, replica)
            for model, replica in list(self.items())
            if job.groups.of(model.process_group) and ddp.averages_gradients(model) and not replica.drifts_on_purpose
        ]

    def remove_hook(self) -> None:
        handle, self.forward_hook = self.forward_hook, None
        if handle:
            handle.remove()


def on_ddp(job: Job, model: DistributedDataParallel) -> None:
    group = job.groups.of(model.process_group)[0].group
    state.current[_Replicas][model] = _Replica(f"{group} {job.nth(f'replica {group}')}")


def no_sync(call: Call) -> Any:
    if replica := state.current[_Replicas].get(call.args[0]):
        replica.no_sync_site = stacks.call_site(1)
    return call()


def local_sgd(call: Call) -> Any:
    result, manager = call(), call.args[0]
    for model, replica in state.current[_Replicas].items() if manager.enabled else ():
        replica.drifts_on_purpose |= any(module is model for module in manager.model.modules())
    return result


def on_backward(_job: Job, synced: bool) -> None:
    replicas = state.current[_Replicas]
    replicas.unsynced_backward = None if synced or not replicas else stacks.call_site(1)


def on_step(job: Job, optimizer: Any, step: int) -> None:
    """Compares before the step, by when a script that averages weights itself has done so."""
    (replicas := state.current[_Replicas]).remove_hook()
    is_asked = state.current.steps == replicas.asked_at
    if not (_is_due(step) or _is_due(step + 1) or is_asked):
        return
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for model, replica in replicas.meant_to_agree(job):
        if not (shared := _shared(model, trained)):
            continue
        replica.optimizer, when = ref(optimizer), f"before optimizer step {step:,}"
        if _is_due(step):
            compare.warn_if_different(job, _comparison(job, model, shared, when, step))
        elif is_asked:
            compare.in_background(job, _comparison(job, model, shared, when, step))
        elif replicas.unsynced_backward is not None:
            _find_the_direct_call(replicas, model)


def on_after_step(optimizer: Any) -> None:
    if (replicas := state.current[_Replicas]).is_main and replicas:
        replicas.samples[optimizer] = weights.after_step(optimizer)


def on_before_save(is_checkpoint: bool) -> None:
    """Any ranks may be saving, so nobody waits. In case the main one is alone, it asks all to compare soon."""
    rank, replicas = state.current, state.current[_Replicas]
    if not (job := lifecycle.current_job()) or not replicas or replicas.saved_at == (rank.backwards, replicas.loads):
        return
    replicas.saved_at = rank.backwards, replicas.loads
    _compare_now(job, f"as weights are saved after step {rank.step:,}", may_edit=not is_checkpoint, is_saving=True)
    _ask_all(job)


def on_loaded() -> None:
    (replicas := state.current[_Replicas]).loads += 1
    replicas.samples.clear()
    if (job := state.current.job) and replicas:
        _compare_now(job, "after load_state")
        _ask_all(job)


def on_trained() -> None:
    """Trainer has loaded its best weights by now, and every rank comes here."""
    if job := state.current.job:
        _compare_now(job, "at the end of Trainer.train", all_come=True)


def on_leave(job: Job, error: BaseException | None) -> None:
    if error is None and state.current.step:
        _compare_now(job, "at the end of training", may_edit=True, all_come=not state.current.is_exiting, waits=True)


def _compare_now(
    job: Job, when: str, may_edit: bool = False, all_come: bool = False, waits: bool = False, is_saving: bool = False
) -> None:
    """`may_edit`: the main rank may have prepared its weights for export, as by copying an EMA in."""
    rank, replicas = state.current, state.current[_Replicas]
    for model, _ in replicas.meant_to_agree(job) if rank.stop.report is None and not rank.is_capturing else ():
        if not (shared := _shared(model, set(map(id, model.parameters())))):
            continue
        comparison = _comparison(job, model, shared, when, rank.step, is_saving)
        if waits or (may_edit and replicas.samples):
            if not wait_until(lambda: comparison.read_value() is not None, _GPU_SECONDS):  # noqa: B023
                continue
            has_edited = may_edit and any(each.has_changed() for each in list(replicas.samples.values()))
            comparison.about.update(has_edited=has_edited, may_edit=may_edit and replicas.is_main)
        if all_come:
            compare.warn_if_different(job, comparison)
        else:
            compare.in_background(job, comparison)
            replicas.topics.append(comparison.topic)
            if len(replicas.topics) > _TOPICS_KEPT:
                compare.withdraw(job, replicas.topics.popleft())


def _ask_all(job: Job) -> None:
    def ask(store: JobStore) -> bool:
        store.set(keys.DRIFT_AT, str(step))
        return bool(store.add(keys.SNAPSHOT_REQUEST))

    replicas, steps = state.current[_Replicas], state.current.steps
    if job.rank == 0 and replicas.asked_at <= steps:
        step = replicas.asked_at = steps + _STEPS_TO_HEAR
        job.pending.append(ask)


def on_asked(job: Job, store: JobStore) -> None:
    if job.rank:
        state.current[_Replicas].asked_at = store.count(keys.DRIFT_AT)


def _is_due(step: int) -> bool:
    return step in EARLY_STEPS or step % EVERY == 0


def _shared(model: DistributedDataParallel, trained: set[int]) -> dict[str, Tensor]:
    return {
        name: parameter
        for name, parameter in model.module.named_parameters()
        if id(parameter) in trained and parameter.requires_grad and name not in model.parameters_to_ignore
        if type(parameter) is nn.Parameter and parameter.layout is torch.strided
    }


def _comparison(
    job: Job, model: DistributedDataParallel, shared: dict[str, Tensor], when: str, step: int, is_saving: bool = False
) -> Comparison:
    replica, unsynced = state.current[_Replicas][model], state.current[_Replicas].unsynced_backward
    in_no_sync = not (model.require_backward_grad_sync and model.require_forward_param_sync)
    if not when.startswith("before") or (unsynced is None and model.require_backward_grad_sync):
        cause, site = "", stacks.call_site(1)
    elif in_no_sync and replica.no_sync_site and not replica.direct_call_site:
        cause, site = "no_sync", replica.no_sync_site
    else:
        cause, site = "bypassed", replica.direct_call_site or unsynced or ()
    first, inner = next(iter(shared)), getattr(replica.optimizer and replica.optimizer(), "optimizer", None)
    options = getattr(inner, "__dict__", {}) | getattr(inner, "defaults", {})
    groups = getattr(inner, "param_groups", [])
    about = stacks.about_this_rank(
        site,
        cause=cause,
        step=step,
        when=when,
        rates=[rate for group in groups[:4] if isinstance(rate := group.get("lr"), float)],
        gpu=torch.cuda.get_device_name(shared[first].device) if shared[first].is_cuda else "",
        # torchao, timm and others each have an option with this word in its name.
        rounds_at_random=any("stochastic" in str(name) and value is True for name, value in options.items()),
        joined=ddp.uses_join(model),
        collectives=sum(channel.count() for channel in job.groups.of(model.process_group)),
    )
    # DDP pairs parameters by position, and ranks may name them differently.
    position = [name for name, _ in model.module.named_parameters()].index(first)
    topic = f"drift {replica.name} {position * when.startswith('before')} {when} {step}"
    topic += f" {job.nth(topic)}"  # a new optimizer counts its steps from 1 again
    ranks = dist.get_process_group_ranks(model.process_group)
    return Comparison(
        topic, ranks, Checksums(shared, is_in_a_hurry=is_saving).read, about, explain, f"drift {replica.name}"
    )


def _find_the_direct_call(replicas: _Replicas, model: DistributedDataParallel) -> None:
    """Gradients went unsynced, so look at the next forward pass. A global hook leaves the model itself as it is."""
    if replicas.forward_hook or (replica := replicas[model]).direct_call_site or dynamo.has_compiled_anything():
        return  # a new hook would make compiled code compile again
    wrapper, inside = id(model), {id(module) for module in model.module.modules()}

    def hook(module: nn.Module, _inputs: object) -> None:
        if torch.compiler.is_compiling() or not replicas.forward_hook or not torch.is_grad_enabled():
            return
        if id(module) in inside:  # with `model.module.encode(x)`, it first fires inside that method
            callers = outwards(sys._getframe(1))
            methods = [each for each in callers if isinstance(each.f_locals.get("self"), nn.Module)]
            replica.direct_call_site = tuple(
                user_code.users_lines(stacks.lines((methods or callers[:1])[-1].f_back))[:1]
            )
        if id(module) in inside or id(module) == wrapper:
            replicas.remove_hook()

    replicas.forward_hook = nn.modules.module.register_module_forward_pre_hook(hook)
