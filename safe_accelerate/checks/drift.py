"""The drift check: DDP's replicas must stay equal. It compares checksums of the weights, early and then rarely."""

import sys
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..compat import ddp, dynamo
from ..compat.torch_internals import SAME_WIDTH_INTEGER
from ..patching.call import Call
from ..report.schema import Report, Row, minority
from ..report.text import name_ranks, sentence
from ..runtime import compare, lifecycle, stacks, state, user_code
from ..runtime.compare import About, Comparison
from ..runtime.job import Job
from ..runtime.user_code import Line
from ..system.interpreter import outwards

EARLY_STEPS = (2, 10, 100)
EVERY = 500
_CAUSES = {
    "no_sync": "{ranks} stepped the optimizer on gradients from inside no_sync(), which were never averaged.\n"
    "Run the last forward and backward pass before each step outside no_sync(), or use accelerator.accumulate().",
    "bypassed": "{ranks} called the unwrapped model, so DDP never averaged the gradients and each rank trains its own "
    "copy.\nCall the model that prepare() returned, and not model.module, unwrap_model(model) or a method of theirs.",
}
_CHANGED = (
    "The gradients are averaged, so something else changes this parameter on some ranks: an edit or a load under "
    "`if is_main_process`, a skipped step, or gradients changed after backward.\n"
    "Make each such change on every rank, with the same values."
)
_OR_IGNORE = "or set SAFE_ACCELERATE_DISABLE=drift if differences in the last bits do not matter."


@dataclass
class _Replica:
    """What is known of one DDP model."""

    name: str  # the same on every rank
    drifts_on_purpose: bool = False
    no_sync_site: tuple[Line, ...] = ()
    direct_call_site: tuple[Line, ...] = ()


class _Replicas(WeakKeyDictionary[DistributedDataParallel, _Replica]):
    """This rank's DDP models."""

    unsynced_backward: tuple[Line, ...] | None = None  # where the latest backward pass was, if it sent nothing
    forward_hook: Any = None  # its handle, while a direct call is looked for

    def remove_hook(self) -> None:
        handle, self.forward_hook = self.forward_hook, None
        if handle:
            handle.remove()


def ddp_set_up(call: Call) -> Any:
    """Runs for a copy of a DDP model too, which one rank may make alone, and which is not compared."""
    model, job = ddp.being_constructed(call.caller()), lifecycle.current_job()
    if job and model is not None and (channels := job.groups.of(model.process_group)):
        job.groups.note_ddp(model.process_group)
        state.current[_Replicas][model] = _Replica(f"{channels[0].group} {job.nth(f'replica {channels[0].group}')}")
    return call()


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
    if not (_is_due(step) or _is_due(step + 1)):
        return
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for model, replica in list(replicas.items()):
        if replica.drifts_on_purpose or not ddp.averages_gradients(model) or not (shared := _shared(model, trained)):
            continue
        if _is_due(step):
            compare.warn_if_different(job, _comparison(job, model, optimizer, step, shared))
        elif replicas.unsynced_backward is not None:
            _find_the_direct_call(replicas, model)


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
    job: Job, model: DistributedDataParallel, optimizer: Any, step: int, shared: dict[str, Tensor]
) -> Comparison:
    replica, unsynced = state.current[_Replicas][model], state.current[_Replicas].unsynced_backward
    in_no_sync = not (model.require_backward_grad_sync and model.require_forward_param_sync)
    if unsynced is None and model.require_backward_grad_sync:
        cause, site = "", stacks.call_site(1)
    elif in_no_sync and replica.no_sync_site and not replica.direct_call_site:
        cause, site = "no_sync", replica.no_sync_site
    else:
        cause, site = "bypassed", replica.direct_call_site or unsynced or ()
    first, inner = next(iter(shared)), optimizer.optimizer
    options = vars(inner) | getattr(inner, "defaults", {})
    about = stacks.about_this_rank(
        site,
        cause=cause,
        step=step,
        rates=[rate for group in optimizer.param_groups[:4] if isinstance(rate := group.get("lr"), float)],
        gpu=torch.cuda.get_device_name(shared[first].device) if shared[first].is_cuda else "",
        # torchao, timm and others each have an option with this word in its name.
        rounds_at_random=any("stochastic" in str(name) and value is True for name, value in options.items()),
        joined=ddp.uses_join(model),
        collectives=sum(channel.count() for channel in job.groups.of(model.process_group)),
    )
    # DDP pairs parameters by position, and ranks may name them differently.
    topic = f"drift {replica.name} {[name for name, _ in model.module.named_parameters()].index(first)} {step}"
    topic += f" {job.nth(topic)}"  # a new optimizer counts its steps from 1 again
    ranks = dist.get_process_group_ranks(model.process_group)
    return Comparison(topic, ranks, Checksums(shared).read, about, explain, f"drift {replica.name}")


def _find_the_direct_call(replicas: _Replicas, model: DistributedDataParallel) -> None:
    """Gradients went unsynced, so look at the next forward pass. A global hook leaves the model itself as it is."""
    if replicas.forward_hook or (replica := replicas[model]).direct_call_site or dynamo.has_compiled_anything():
        return  # a new hook would make compiled code compile again
    wrapper, inside = id(model), {id(module) for module in model.module.modules()}

    def hook(module: nn.Module, _inputs: object) -> None:
        if torch.compiler.is_compiling() or not replicas.forward_hook or not torch.is_grad_enabled():
            return
        if id(module) in inside:  # with `model.module.encode(x)`, it first fires inside that method
            callers = list(outwards(sys._getframe(1)))
            methods = [each for each in callers if isinstance(each.f_locals.get("self"), nn.Module)]
            replica.direct_call_site = tuple(
                user_code.users_lines(stacks.lines((methods or callers[:1])[-1].f_back))[:1]
            )
        if id(module) in inside or id(module) == wrapper:
            replicas.remove_hook()

    replicas.forward_hook = nn.modules.module.register_module_forward_pre_hook(hook)


def explain(fingerprints: dict[int, list[list[Any]]], about: About) -> Report | None:
    if any(each["joined"] for each in about.values()) and len({each["collectives"] for each in about.values()}) > 1:
        return None  # after uneven inputs, the same step count is another moment on each rank
    sums = {rank: dict(fingerprint) for rank, fingerprint in fingerprints.items()}
    if len({len(each) for each in sums.values()}) == 1 and len({frozenset(each) for each in sums.values()}) > 1:
        names = next(iter(sums.values()))  # the ranks name them differently, and DDP pairs them by position
        sums = {rank: dict(zip(names, each.values(), strict=True)) for rank, each in sums.items()}
    shared = [name for name in next(iter(sums.values())) if all(name in each for each in sums.values())]
    differing = [name for name in shared if len({each[name] for each in sums.values()}) > 1]
    if not differing:
        return None
    first = differing[0]
    copies = {value: number for number, value in enumerate(dict.fromkeys(each[first] for each in sums.values()), 1)}
    alone = len(copies) == len(sums)
    states = {rank: "its own values" if alone else f"version {copies[each[first]]}" for rank, each in sums.items()}
    rows = [Row.of(rank, text, about[rank]) for rank, text in states.items()]
    step = next(iter(about.values()))["step"]
    summary = f"replicas differ before optimizer step {step:,}: {first}"
    summary += f" and {len(differing) - 1:,} more of {len(shared):,} parameters" if len(differing) > 1 else ""
    suspects = minority({rank: each[first] for rank, each in sums.items()})
    mistake, rounding = _mistake(about), _rounding(about)
    report = Report.of("replica_drift", summary, mistake or rounding or _CHANGED, rows, suspects, tensor=first)
    return Report(report, warning_only=True) if rounding and not mistake else report


def _rounding(about: About) -> str | None:
    """A harmless reason for the difference, if any: the comparison is bit for bit."""
    if len(gpus := sorted({each.get("gpu", "") for each in about.values()})) > 1:
        cause = f"The ranks run on different GPU models ({', '.join(gpus)}), which may round differently."
        return f"{cause}\nUse one model of GPU to keep the replicas equal, {_OR_IGNORE}"
    if any(each.get("rounds_at_random") for each in about.values()):
        cause = "The optimizer rounds stochastically, so ranks with different seeds round differently."
        return f"{cause}\nGive its rounding the same seed on every rank, {_OR_IGNORE}"
    return None


def _mistake(about: About) -> str | None:
    for cause, advice in _CAUSES.items():
        if ranks := [rank for rank, each in about.items() if each["cause"] == cause]:
            return sentence(advice.format(ranks=name_ranks(ranks)))
    rates = {tuple(each["rates"]) for each in about.values()}
    if len(rates) > 1:
        listed = " and ".join(", ".join(f"{rate:g}" for rate in each) for each in sorted(rates)[:2])
        return (
            f"The ranks step with different learning rates ({listed}).\n"
            "Build the optimizer alike on every rank, and step the scheduler on all of them with the same values."
        )
    return None


class _InFlight(deque["Checksums"]):
    """Pinned buffers for the training thread to free, since that calls CUDA, which the watchdog must not do."""


class Checksums:
    """Sums of the bits as wrapping integers: exact, the same in any order of addition, and with no copy."""

    def __init__(self, parameters: dict[str, torch.Tensor]) -> None:
        self._names, self._is_read = list(parameters), False
        self._parts: list[tuple[list[str], torch.Tensor]] = []
        in_flight = state.current[_InFlight]
        while in_flight and in_flight[0]._is_read:
            in_flight.popleft()._parts.clear()
        alike: defaultdict[tuple[torch.device, torch.dtype], dict[str, torch.Tensor]] = defaultdict(dict)
        for name, parameter in parameters.items():
            values = torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
            integer = SAME_WIDTH_INTEGER[values.element_size()]
            alike[values.device, integer][name] = values.view(integer).sum(dtype=integer)
        self._parts += [(list(sums), _to_host(torch.stack(list(sums.values())))) for sums in alike.values()]
        in_flight.append(self)

    def read(self) -> list[tuple[str, int]] | None:
        """The sums, or None until they have arrived. It reads host memory alone, so any thread may ask."""
        if not all(on_host.tolist()[-1] for _, on_host in self._parts):
            return None
        sums = {name: each for names, part in self._parts for name, each in zip(names, part.tolist(), strict=False)}
        self._is_read = True
        return [(name, sums[name]) for name in self._names]


def _to_host(sums: torch.Tensor) -> torch.Tensor:
    """Starts the copy. A last element turns to 1 once the others have arrived, since a stream copies in order."""
    on_host = torch.zeros(len(sums) + 1, dtype=sums.dtype, device="cpu", pin_memory=sums.is_cuda)
    on_host[:-1].copy_(sums, non_blocking=sums.is_cuda)
    on_host[-1:].copy_(sums.new_ones(1), non_blocking=sums.is_cuda)
    return on_host
