"""Decides when DDP's replicas are compared. Weights are read just before a step, when training is sure to use them.

A script may swap other weights into its model for a while, to save an EMA or to score a checkpoint. So a save and the
end of training compare a sample from before a recent step, and not the model's current weights.

Comparisons run on the watchdog thread. Under STRICT, those at fixed steps and at the end of training instead block the
training thread for the other ranks, and may raise.
"""

import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...compat import ddp, dynamo
from ...hooks import lifecycle
from ...patching.call import Call
from ...runtime import stacks, state, user_code
from ...runtime.job import Job
from ...runtime.stacks import PlainSite
from ...runtime.user_code import Line
from ...store import keys
from ...store.job_store import JobStore
from ...system.clock import wait_until
from ...system.interpreter import outwards
from ...tensors import weights
from ...watchdog import compare
from ...watchdog.compare import Comparison
from .checksums import Checksums, Sample
from .explain import AT_THE_END, explain

_STEPS_TO_AVERAGE = 130  # A script that steps on each rank's own gradients has this many steps to average the weights.
EARLY_STEPS = (2, 10, _STEPS_TO_AVERAGE)
EVERY = 500
_WIDEST_SPACING = 32  # steps between two samples
# Steps for the other ranks to learn of a comparison that the main rank asks for after a save or a load.
_STEPS_TO_HEAR = 20
_GPU_SECONDS = 2.0
_TOPICS_KEPT, _REPLICAS_KEPT = 8, 16


@dataclass(eq=False)
class _Replica:
    """What is known of one DDP model. It outlives the model, which a script may drop before it ends."""

    name: str  # the same on every rank
    model: "ref[DistributedDataParallel]"
    job: object  # the job's id
    ranks: list[int]
    parameters: set[int]  # the parameters' ids
    drifts_on_purpose: bool = False
    optimizers: WeakSet[Any] = field(default_factory=WeakSet)
    steps: int = 0
    # The ids of the optimizers that have stepped in this step. Each may hold a part of the model.
    in_this_step: set[int] = field(default_factory=set)
    look_at: int = 1  # the next step at which to sample or compare
    compare_at: int = 0  # an extra step at which to compare, besides the fixed steps
    samples: deque[tuple[int, Sample]] = field(default_factory=lambda: deque(maxlen=2))  # with their steps
    saved_at: int = 0  # the step of the latest sample that a save has compared
    # One entry for each step, starting at the first step on unaveraged gradients.
    history: list[Checksums] = field(default_factory=list)
    no_sync_site: PlainSite = ()
    direct_call_site: tuple[Line, ...] = ()
    cause: str = ""  # why the gradients were not averaged, as of the latest `_look`
    site: tuple[Line, ...] = ()  # the line of the script that is responsible for `cause`
    facts: dict[str, Any] = field(default_factory=dict)  # About the optimizer and the device, as of the latest `_look`.

    @property
    def may_yet_average(self) -> bool:
        return 0 < len(self.history) < _STEPS_TO_AVERAGE

    def look_before(self, step: int) -> None:
        """Schedules an extra comparison just before optimizer step `step`."""
        self.compare_at, self.look_at = step, min(self.look_at, step)


class _Replicas(WeakKeyDictionary[DistributedDataParallel, _Replica]):
    """This rank's DDP models."""

    unsynced_backward: PlainSite | None = None  # the call site of the latest backward pass, if it did not sync
    forward_hook: Any = None  # the hook's handle, while we look for a call that bypasses DDP
    synced_backwards = 0
    asked_at = 0  # the step at which the main rank has asked all ranks to compare
    loads_best_weights = False  # Trainer will load its best weights when training ends

    def __init__(self) -> None:
        super().__init__()
        self.latest: deque[_Replica] = deque(maxlen=_REPLICAS_KEPT)
        self.by_optimizer = WeakKeyDictionary[Any, list[_Replica]]()
        self.topics: deque[str] = deque()  # the comparisons that other ranks may never join

    def sampled(self, job: Job) -> list[_Replica]:
        """Returns the job's replicas that have samples, or none during a stop or a CUDA graph capture."""
        latest = self.latest if state.current.stop.report is None and not state.current.is_capturing else ()
        return [each for each in latest if each.job is job.id and each.samples and not each.drifts_on_purpose]

    def remove_hook(self) -> None:
        handle, self.forward_hook = self.forward_hook, None
        if handle:
            handle.remove()


def on_ddp(job: Job, model: DistributedDataParallel) -> None:
    """Handles DDP by starting to track the new model."""
    group, replicas = job.groups.of(model.process_group)[0].group, state.current[_Replicas]
    name, ranks = f"{group} {job.nth(f'replica {group}')}", dist.get_process_group_ranks(model.process_group)
    replicas[model] = _Replica(name, ref(model), job.id, ranks, set(map(id, model.parameters())))
    replicas.latest.append(replicas[model])
    replicas.by_optimizer.clear()


def no_sync(call: Call) -> Any:
    """Guards DDP's `no_sync`, and records its call site for the report."""
    if replica := state.current[_Replicas].get(call.args[0]):
        replica.no_sync_site = stacks.plain_call_site(sys._getframe(1), 1)
    return call()


def local_sgd(call: Call) -> Any:
    """Guards `LocalSGD.__enter__`, and exempts its model, whose replicas differ on purpose."""
    result, manager = call(), call.args[0]
    for model, replica in state.current[_Replicas].items() if manager.enabled else ():
        replica.drifts_on_purpose |= any(module is model for module in manager.model.modules())
    return result


def on_backward(_job: Job, synced: bool) -> None:
    """Handles BACKWARD by counting a backward pass that synced gradients, or recording the call site of another."""
    replicas = state.current[_Replicas]
    replicas.synced_backwards += synced
    replicas.unsynced_backward = None if synced or not replicas.latest else stacks.plain_call_site(sys._getframe(1), 1)
    if replicas.forward_hook:
        replicas.remove_hook()


def on_step(job: Job, optimizer: Any, step: int) -> None:
    """Handles STEP by counting each model's steps, however many optimizers it has, and sampling or comparing if due."""
    replicas = state.current[_Replicas]
    trained = replicas.by_optimizer.get(optimizer)
    if trained is None or not step % EVERY:  # The optimizer may have been given more parameters.
        trained = replicas.by_optimizer[optimizer] = _trained_by(optimizer, replicas)
    for replica in trained:
        if id(optimizer) in replica.in_this_step or not replica.in_this_step:
            replica.in_this_step = {id(optimizer)}
            replica.steps += 1
            if state.current.steps == replicas.asked_at:
                replica.look_before(replica.steps)
            if replica.steps >= replica.look_at:
                _look(job, replica, optimizer)
        else:
            replica.in_this_step.add(id(optimizer))


def _trained_by(optimizer: Any, replicas: _Replicas) -> list[_Replica]:
    held = set(map(id, weights.parameters_of(optimizer)))
    trained = [each for each in list(replicas.values()) if not each.parameters.isdisjoint(held)]
    for replica in trained:
        if optimizer not in replica.optimizers and replica.steps > 1:  # A new phase of training begins.
            replica.in_this_step.clear()
            replica.look_before(replica.steps + 2)
        replica.optimizers.add(optimizer)
    return trained


def _look(job: Job, replica: _Replica, optimizer: Any) -> None:
    """Takes a sample or compares, whichever this step is due for."""
    step, model = replica.steps, replica.model()
    # The spacing grows with the step, so that a short job is sampled on every step.
    spacing = min(2 ** max(step.bit_length() - 5, 0), _WIDEST_SPACING)
    planned = (*EARLY_STEPS, replica.compare_at, step - step % EVERY + EVERY, step - step % spacing + spacing)
    replica.look_at = min(each for each in planned if each > step)
    if model is None or not (shared := _shared(job, replica, model)):
        return
    _note_cause(replica, model)
    _note_facts(job, replica, model, optimizer, next(iter(shared.values())))
    is_in_history = replica.may_yet_average or bool(replica.cause and not replica.history)
    # After uneven inputs, the ranks' samples of one step are from different moments.
    if (is_in_history or not step % spacing) and not replica.facts["joined"]:
        sample = Sample(shared)
        if not step % spacing:
            replica.samples.append((step, sample))
        if is_in_history:
            replica.history.append(sample.as_a_whole())
            replica.look_at = step + 1
    is_due = step in EARLY_STEPS or not step % EVERY
    if is_due or step == replica.compare_at:
        comparison = _comparison(job, replica, f"step {step}", {_before(step): Checksums(shared)})
        compare.warn_if_different(job, comparison) if is_due else _compare_if_all_come(job, comparison)


def on_before_save(_is_checkpoint: bool) -> None:
    """Handles BEFORE_SAVE by comparing the latest sample in the background.

    It never waits, because any subset of ranks may be saving. In case the main rank saves alone, it also asks all ranks
    to compare soon.
    """
    if not (job := lifecycle.current_job()) or not (replicas := state.current[_Replicas]):
        return
    for replica in replicas.sampled(job):
        if (step := replica.samples[-1][0]) > replica.saved_at:
            replica.saved_at, sums = step, {_before(step): replica.samples[-1][1].by_name()}
            _compare_if_all_come(job, _comparison(job, replica, f"save {step}", sums))
    _ask_all(job)


def on_loaded(_accelerator: Any, _folder: object) -> None:
    """Handles LOADED by scheduling a comparison, since only some ranks may have loaded."""
    if (job := state.current.job) and (replicas := state.current[_Replicas]):
        for replica in list(replicas.values()):
            replica.look_before(replica.steps + 1)
        _ask_all(job)


def on_train(call: Call) -> None:
    state.current[_Replicas].loads_best_weights = getattr(call.args[0].args, "load_best_model_at_end", False)


def on_trained() -> None:
    """Handles TRAINED, which every rank reaches, by comparing the last samples.

    If Trainer has loaded its best weights, those should be equal on all ranks and are compared too.
    """
    if not (job := state.current.job):
        return
    for replica in (replicas := state.current[_Replicas]).sampled(job):
        comparisons = [_last_comparison(job, replica)]
        replica.samples.clear()
        model = replica.model() if replicas.loads_best_weights else None
        if model is not None and (shared := _shared(job, replica, model)):
            sums = {"after Trainer has loaded its best weights": Checksums(shared)}
            comparisons.append(_comparison(job, replica, "best", sums, is_last=True))
        for comparison in comparisons:
            compare.warn_if_different(job, comparison)


def on_leave(job: Job, error: BaseException | None) -> None:
    """Handles LEAVE by comparing the last samples, unless the script has failed.

    Waits up to 2 s per model for the GPU.
    """
    (replicas := state.current[_Replicas]).remove_hook()
    for replica in replicas.sampled(job) if error is None else ():
        comparison = _last_comparison(job, replica)
        if wait_until(lambda: comparison.read_value() is not None, _GPU_SECONDS):  # noqa: B023
            compare.warn_if_different(job, comparison)


def _last_comparison(job: Job, replica: _Replica) -> Comparison:
    """Returns the comparison for the end of training.

    It holds two samples, because a rank that skipped a step may not have reached the later sample. It also holds one of
    the current weights, which counts only if some rank has skipped steps.
    """
    sums = {_before(step): sample.by_name() for step, sample in replica.samples}
    if (model := replica.model()) is not None and (shared := _shared(job, replica, model)):
        sums[AT_THE_END] = Sample(shared).by_name()
    return _comparison(job, replica, "end", sums, is_last=True)


def _before(step: int) -> str:
    return f"before optimizer step {step:,}"


def _compare_if_all_come(job: Job, comparison: Comparison) -> None:
    compare.in_background(job, comparison)
    (topics := state.current[_Replicas].topics).append(comparison.topic)
    if len(topics) > _TOPICS_KEPT:
        compare.withdraw(job, topics.popleft())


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


def _shared(job: Job, replica: _Replica, model: DistributedDataParallel) -> dict[str, Tensor]:
    """Returns the trained parameters that should be equal on all ranks, or none if the process group is gone."""
    if replica.drifts_on_purpose or not (job.groups.of(model.process_group) and ddp.averages_gradients(model)):
        return {}
    trained = {id(each) for optimizer in list(replica.optimizers) for each in weights.parameters_of(optimizer)}
    return {
        name: parameter
        for name, parameter in model.module.named_parameters()
        if id(parameter) in trained and parameter.requires_grad and name not in model.parameters_to_ignore
        if type(parameter) is nn.Parameter and parameter.layout is torch.strided and not parameter.is_meta
    }


def _note_cause(replica: _Replica, model: DistributedDataParallel) -> None:
    replicas = state.current[_Replicas]
    unsynced, syncs = replicas.unsynced_backward, model.require_backward_grad_sync
    in_no_sync = not (syncs and model.require_forward_param_sync)
    # Another model's sync in the same backward pass says nothing about this one.
    if unsynced is None and syncs and (dynamo.has_compiled_anything() or not ddp.has_never_run(model)):
        replica.cause, replica.site = "", ()
    elif in_no_sync and replica.no_sync_site and not replica.direct_call_site:
        replica.cause, replica.site = "no_sync", tuple(map(Line._make, replica.no_sync_site))
    else:
        replica.cause, replica.site = "bypassed", replica.direct_call_site or tuple(map(Line._make, unsynced or ()))
    if replica.cause and len(replica.history) < 2:
        _find_the_direct_call(replicas, replica, model)


def _note_facts(job: Job, replica: _Replica, model: DistributedDataParallel, optimizer: Any, weight: Tensor) -> None:
    inner = getattr(optimizer, "optimizer", optimizer)
    options = getattr(inner, "__dict__", {}) | getattr(inner, "defaults", {})
    joined = ddp.uses_join(model)
    replica.facts = {
        "rates": [rate for group in inner.param_groups[:4] if isinstance(rate := group.get("lr"), float)],
        "gpu": replica.facts.get("gpu") or (torch.cuda.get_device_name(weight.device) if weight.is_cuda else ""),
        # torchao, timm and others each have an option with "stochastic" in its name.
        "rounds_at_random": any(value is True and "stochastic" in str(name) for name, value in options.items()),
        "joined": joined,
        "collectives": sum(channel.count() for channel in job.groups.of(model.process_group)) if joined else 0,
    }


def _comparison(
    job: Job, replica: _Replica, occasion: str, sums: dict[str, Checksums], is_last: bool = False
) -> Comparison:
    """Builds a comparison. `sums` maps a description of each moment to its checksums, with the latest last."""
    history = list(replica.history)

    def read() -> dict[str, Any] | None:
        found, earlier = {when: each.read() for when, each in sums.items()}, [each.read() for each in history]
        return None if None in (*found.values(), *earlier) else {"sums": found, "history": earlier}

    about = stacks.about_this_rank(
        replica.site or stacks.call_site(1),
        cause=replica.cause,
        may_yet_average=replica.may_yet_average and not is_last,
        steps=replica.steps,
        backwards=state.current.backwards,
        synced_backwards=state.current[_Replicas].synced_backwards,
        **replica.facts,
    )
    topic = f"drift {replica.name} {occasion}"
    return Comparison(f"{topic} {job.nth(topic)}", replica.ranks, read, about, explain, f"drift {replica.name}")


def _find_the_direct_call(replicas: _Replicas, replica: _Replica, model: DistributedDataParallel) -> None:
    """Watches the next forward pass for a call that bypasses DDP. A global hook leaves the model unmodified."""
    if replicas.forward_hook or replica.direct_call_site or dynamo.has_compiled_anything():
        return  # A new hook would make compiled code recompile.
    wrapper, inside = id(model), {id(module) for module in model.module.modules()}

    def hook(module: nn.Module, _inputs: object) -> None:
        if torch.compiler.is_compiling() or not replicas.forward_hook or not torch.is_grad_enabled():
            return
        if id(module) in inside:  # With `model.module.encode(x)`, the hook first fires inside that method.
            callers = outwards(sys._getframe(1))
            methods = [each for each in callers if isinstance(each.f_locals.get("self"), nn.Module)]
            replica.direct_call_site = tuple(
                user_code.users_lines(stacks.lines((methods or callers[:1])[-1].f_back))[:1]
            )
        if id(module) in inside or id(module) == wrapper:
            replicas.remove_hook()

    replicas.forward_hook = nn.modules.module.register_module_forward_pre_hook(hook)
