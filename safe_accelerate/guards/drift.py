"""Compares a checksum of each DDP model's trained parameters, early and then rarely."""

import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..diagnosis import replicas
from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.activity import activity
from ..watch.ballots import Ballot
from ..watch.job import Job
from . import comparing
from .checksums import Checksums

EARLY_STEPS = (2, 10, 100)
EVERY = 500
_HOOKS_THAT_KEEP_REPLICAS_EQUAL = (".default_hooks", ".powerSGD_hook")


@dataclass
class _Replica:
    name: str  # the same on every rank
    drifts_on_purpose: bool = False
    no_sync_site: tuple[stacks.Line, ...] = ()
    direct_call_site: tuple[stacks.Line, ...] = ()


_replicas: weakref.WeakKeyDictionary[DistributedDataParallel, _Replica] = weakref.WeakKeyDictionary()
_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # of each optimizer
_unsynced_backward: list[tuple[stacks.Line, ...]] = []  # where the latest backward pass was, if it sent nothing
_spies: list[Any] = []


def ddp_init_helper(call: Call) -> Any:
    """Runs for a copy of a DDP model too, which one rank may make alone, and which is not compared."""
    ddp, job = call.args[0], rank.current_job()
    if job and call.caller().f_code.co_name == "__init__" and (channels := job.groups.of(ddp.process_group)):
        group = channels[0].group
        job.groups.note_ddp(ddp.process_group)
        _replicas[ddp] = _Replica(f"{group} {job.nth(f'replica {group}')}")
    return call()


def no_sync(call: Call) -> Any:
    if replica := _replicas.get(call.args[0]):
        replica.no_sync_site = stacks.call_site(1)
    return call()


def local_sgd(call: Call) -> Any:
    result = call()
    manager = call.args[0]
    for ddp, replica in _replicas.items() if manager.enabled else ():
        replica.drifts_on_purpose |= any(module is ddp for module in manager.model.modules())
    return result


def note_backward(synced: bool) -> None:
    if synced:
        _unsynced_backward.clear()
    elif _replicas:
        _unsynced_backward[:] = [stacks.call_site(1)]


def optimizer_step(call: Call) -> Any:
    """Compares before the step, by when a script that averages weights itself has done so."""
    optimizer, job = call.args[0], activity.job
    if not optimizer.gradient_state.sync_gradients or activity.capturing_graph:
        return call()
    _steps[optimizer] = step = _steps.get(optimizer, 0) + 1
    activity.steps = max(activity.steps, step)
    if _spies:
        _spies.pop().remove()
    if job and (_is_due(step) or _is_due(step + 1)):
        trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for ddp, replica in list(_replicas.items()):
            if _should_stay_equal(ddp, replica) and (parameters := _shared_parameters(ddp, trained)):
                if _is_due(step):
                    comparing.warn_if_different(job, _ballot(job, ddp, replica, optimizer, step, parameters))
                elif _unsynced_backward:
                    _find_the_direct_call(ddp, replica)
    return call()


def _is_due(step: int) -> bool:
    return step in EARLY_STEPS or step % EVERY == 0


def _should_stay_equal(ddp: DistributedDataParallel, replica: _Replica) -> bool:
    hooks = [getattr(hook, "__module__", "") for hook, _ in getattr(ddp, "_comm_hooks", ())]
    return not replica.drifts_on_purpose and all(name.endswith(_HOOKS_THAT_KEEP_REPLICAS_EQUAL) for name in hooks)


def _shared_parameters(ddp: DistributedDataParallel, trained: set[int]) -> dict[str, torch.Tensor]:
    return {
        name: parameter
        for name, parameter in ddp.module.named_parameters()
        if id(parameter) in trained and parameter.requires_grad and name not in ddp.parameters_to_ignore
        if type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    }


def _ballot(
    job: Job,
    ddp: DistributedDataParallel,
    replica: _Replica,
    optimizer: Any,
    step: int,
    parameters: dict[str, torch.Tensor],
) -> Ballot:
    in_no_sync = not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync)
    if not _unsynced_backward and ddp.require_backward_grad_sync:
        cause, site = "", stacks.call_site(1)
    elif in_no_sync and replica.no_sync_site and not replica.direct_call_site:
        cause, site = "no_sync", replica.no_sync_site
    else:
        cause, site = "bypassed", replica.direct_call_site or next(iter(_unsynced_backward), ())
    device = next(iter(parameters.values())).device
    about = comparing.about_this_rank(
        site,
        cause=cause,
        step=step,
        rates=[rate for group in optimizer.param_groups[:4] if isinstance(rate := group.get("lr"), float)],
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else "",
        rounds_at_random=_rounds_at_random(optimizer),
        joined=bool(ddp._join_config.enable),
        collectives=sum(channel.count() for channel in job.groups.of(ddp.process_group)),
    )
    topic = f"drift {replica.name} {_position(ddp, next(iter(parameters)))} {step}"
    topic += f" {job.nth(topic)}"  # a new optimizer counts its steps from 1 again
    voters = dist.get_process_group_ranks(ddp.process_group)
    return Ballot(topic, voters, Checksums(parameters).read, about, replicas.judge, f"drift {replica.name}")


def _position(ddp: DistributedDataParallel, name: str) -> int:
    """DDP pairs parameters by position, and ranks may name them differently."""
    return [each for each, _ in ddp.module.named_parameters()].index(name)


def _rounds_at_random(optimizer: Any) -> bool:
    """torchao, timm and others each have an option with this word in its name."""
    inner = optimizer.optimizer
    options = vars(inner) | getattr(inner, "defaults", {})
    return any("stochastic" in str(name) and value is True for name, value in options.items())


def _find_the_direct_call(ddp: DistributedDataParallel, replica: _Replica) -> None:
    """Gradients went unsynced, so watch the next forward pass. A global hook leaves the model itself as it is."""
    dynamo = sys.modules.get("torch._dynamo.convert_frame")
    if _spies or replica.direct_call_site or getattr(dynamo, "FRAME_COUNTER", None):
        return  # a new hook would make compiled code compile again
    inside = {id(module) for module in ddp.module.modules()}

    def spy(module: torch.nn.Module, _inputs: object) -> None:
        if torch.compiler.is_compiling() or not _spies or not torch.is_grad_enabled():
            return
        if id(module) in inside:
            replica.direct_call_site = _site_outside_the_model()
        if id(module) in inside or id(module) == wrapper:
            _spies.pop().remove()

    wrapper = id(ddp)
    _spies.append(torch.nn.modules.module.register_module_forward_pre_hook(spy))


def _site_outside_the_model() -> tuple[stacks.Line, ...]:
    """With `model.module.encode(x)`, the hook first fires inside that method."""
    frames = list(stacks.frames(sys._getframe(2)))
    methods = [depth for depth, frame in enumerate(frames) if isinstance(frame.f_locals.get("self"), torch.nn.Module)]
    return tuple(stacks.users_lines(stacks.lines(frames[max(methods, default=0)].f_back))[:1])
