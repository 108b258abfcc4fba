"""Calls a compiled module's method. After a graph break no single graph sees the whole call, so Python fills in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..compat import dynamo
from ..patching.installer import active_guards
from ..shutdown import policy
from ..tensors.nested import children, tensors_in
from . import messages, retry_mode, write_back
from .arguments import Arguments
from .placement import ATTRIBUTE, GUARD, Placement, placement_of
from .retry_mode import first_line, is_mismatch
from .write_back import Pairs

# Keyed by the id of a module's state, because traced code cannot pass the state itself.
_reported_while_tracing: dict[int, set[str]] = {}


def cannot_compile(module: nn.Module) -> bool:
    """Returns whether the module must run uncompiled.

    A repair starts from a failed operation, which cannot be traced.
    """
    state = getattr(module, ATTRIBUTE, None)
    return state is not None and state.needed_repair and GUARD in active_guards


@dynamo.only_inlined()
def call(enter: Callable[..., Any], module: nn.Module, method: Any, hook: Any, given: Any, received: Arguments) -> Any:
    """Runs `method` under torch.compile.

    `given` and `received` are the arguments before and after accelerate's hook, and `enter` makes an uncompiled call.
    """
    if not (dynamo.CAN_RUN_BETWEEN_GRAPHS and GUARD in active_guards):
        return method(*received[0], **received[1])
    if is_dynamo_compiling():
        return _in_one_graph(module, method, write_back.pairs_of(hook, given, received), received)
    return _between_graphs(dynamo.evaluator(), enter, module, method, hook, given, received)


def _in_one_graph(module: nn.Module, method: Any, pairs: Pairs, received: Arguments) -> Any:
    if cannot_compile(module):  # This may have become known only after the hook's own graph break.
        dynamo.graph_break()
    args, kwargs = received
    state = getattr(module, ATTRIBUTE, None)
    copies = [(children(copy), copy) for _, copy in write_back.mutable(pairs)]
    # In torch 2.16 the caller's retry mode affects the tracing of a fused layer. Such a layer is not fused in training.
    if state is not None and state.fused_below and not torch.is_grad_enabled():
        output = retry_mode.without(method, *args, **kwargs)
    else:
        output = method(*args, **kwargs)
    # Only warn, since passing a change on could break a checkpoint's graph or make dynamo recompile on every call.
    for before, copy in copies:
        if state is not None and write_back.is_changed(before, copy):
            _say_lost_change(id(state), state.model, state.path)
    return output


@dynamo.while_tracing
def _say_lost_change(key: int, model: str, path: str) -> bool:
    messages.lost_change(Placement(path, model, _reported_while_tracing.setdefault(key, set())))
    return True


@dynamo.only_inlined(callees=True)
def _between_graphs(
    evaluator: object, enter: Any, module: nn.Module, method: Any, hook: Any, given: Any, received: Arguments
) -> Any:
    (args, kwargs), state = received, placement_of(module)
    if state is None or evaluator is None:  # torch.export should see only upstream's operations.
        return dynamo.call_under(evaluator, method, *args, **kwargs)
    run = method if state.needed_repair else functools.partial(dynamo.call_under, evaluator, method)
    with write_back.between_graphs(state, write_back.pairs_of(hook, given, received), received):
        if state.offloads_below or state.needed_repair:
            return enter(module, None, run, args, kwargs, is_forward=False)
        return _explained(state, run, args, kwargs)


def _explained(state: Placement, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls `method`, and reports a device error in code that dynamo left to Python.

    The retry mode is not used here, because it would change how jobs compile.
    """
    try:
        return method(*args, **kwargs)
    except RuntimeError as error:
        if is_mismatch(error):
            state.needed_repair = policy.may_act()
            devices = {*(state.devices or ()), *(tensor.device for tensor in tensors_in((args, kwargs)))}
            where = messages.name_devices(devices)
            summary = f"{state.name} failed between compiled graphs with tensors on {where}: {first_line(error)}"
            again = "Or call the model again, or once before torch.compile: this module will then run uncompiled."
            messages.refuse(state, summary, f"{messages.keep_together(state, devices)} {again}", devices)
        raise
