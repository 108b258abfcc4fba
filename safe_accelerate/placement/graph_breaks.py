"""The call of a compiled module's method. With a graph break no one graph sees it all, and Python does the rest."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import settings
from ..patching.active import in_force
from . import dynamo, findings, handover, rebuilt, watch
from .copies import Copy, memory_of
from .nested import Arguments, refill, tensors_in
from .operands import first_line, is_mismatch
from .peers import host_bytes
from .state import ATTRIBUTE, GUARD, TRIAL_CALLS, Placement, placement_of

_said_while_tracing: dict[int, set[str]] = {}  # by the id of a module's state, which tracing cannot hand over


def cannot_compile(module: nn.Module) -> bool:
    """A repair starts from a failed operation, which a trace cannot express."""
    state = getattr(module, ATTRIBUTE, None)
    return state is not None and state.needed_repair and GUARD in in_force


@dynamo.only_inlined()
def call(enter: Callable[..., Any], module: nn.Module, method: Any, hook: Any, given: Any, received: Arguments) -> Any:
    """`given` are the arguments before accelerate's hook, and `enter` is the way into an uncompiled call."""
    if not (dynamo.CAN_RUN_BETWEEN_GRAPHS and GUARD in in_force):
        return method(*received[0], **received[1])
    if is_dynamo_compiling():
        return _in_one_graph(module, method, rebuilt.pairs(hook, given, received), received)
    return _between_graphs(dynamo.evaluator(), enter, module, method, hook, given, received)


def _in_one_graph(module: nn.Module, method: Any, pairs: rebuilt.Pairs, received: Arguments) -> Any:
    if cannot_compile(module):  # found out after its hook's own graph break
        dynamo.graph_break()
    args, kwargs = received
    state = getattr(module, ATTRIBUTE, None)
    copies = [(rebuilt.contents(copy), copy) for _, copy in rebuilt.mutable(pairs)]
    # torch 2.16 minds the caller's watch when it traces a fused layer. Such a layer is not fused in training.
    if state is not None and state.fused_below and not torch.is_grad_enabled():
        output = watch.without(method, *args, **kwargs)
    else:
        output = method(*args, **kwargs)
    # To pass a change on could break a checkpoint's graph, or make dynamo compile again at every call.
    for before, copy in copies:
        if state is not None and rebuilt.is_changed(before, copy):
            _say_lost_change(id(state), state.model, state.path)
    return output


@dynamo.while_tracing
def _say_lost_change(key: int, model: str, path: str) -> bool:
    findings.lost_change(Placement(path, model, _said_while_tracing.setdefault(key, set())))
    return True


@dynamo.only_inlined(callees=True)
def _between_graphs(
    evaluator: object, enter: Any, module: nn.Module, method: Any, hook: Any, given: Any, received: Arguments
) -> Any:
    (args, kwargs), state = received, placement_of(module)
    if state is None or evaluator is None:  # torch.export, which wants upstream's operations alone
        return dynamo.call_under(evaluator, method, *args, **kwargs)
    run = method if state.needed_repair else functools.partial(dynamo.call_under, evaluator, method)
    with _passing_on(state, rebuilt.pairs(hook, given, received), received):
        if state.offloads_below or state.needed_repair:
            return enter(module, None, run, args, kwargs, is_forward=False)
        return _explained(state, run, args, kwargs)


@contextlib.contextmanager
def _passing_on(state: Placement, pairs: rebuilt.Pairs, received: Arguments) -> Iterator[None]:
    """Apply to the caller's objects what the module does to the copies that accelerate's hook made."""
    pairs = [] if settings.current.observe else pairs
    containers = [(*pair, *map(rebuilt.contents, pair)) for pair in rebuilt.mutable(pairs)]
    copies = [Copy(original, twin) for original, twin in pairs if _was_moved(original, twin)]
    # A tensor made in inference mode does not count the writes to it, so the first calls compare its values.
    on_trial = state.shares_inputs or state.copied_calls < TRIAL_CALLS
    values = {copy: host_bytes(copy.twin) for copy in copies if on_trial and _counts_no_writes(copy.twin)}
    state.copied_calls += bool(values)
    yield
    for original, twin, originals_parts, twins_parts in containers:
        if not rebuilt.is_changed(twins_parts, twin):
            continue
        if rebuilt.is_changed(originals_parts, original):
            findings.lost_change(state)
        else:
            unchanged = {key: originals_parts[key] for key in rebuilt.unchanged_keys(twins_parts, twin)}
            refill(original, rebuilt.contents(twin) | unchanged)
    for copy in copies:
        differs = copy in values and not torch.equal(host_bytes(copy.twin), values[copy])
        state.shares_inputs |= differs
        if (differs or copy.is_written()) and (handover.is_entangled(copy, copies, received) or not copy.pass_on()):
            findings.lost_write(state, copy.original.device)


def _was_moved(original: object, twin: Any) -> bool:
    return type(twin) is Tensor and isinstance(original, Tensor) and original.device != twin.device


def _counts_no_writes(twin: Tensor) -> bool:
    return twin.is_inference() and memory_of(twin) is not None and not twin.is_quantized


def _explained(state: Placement, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Report a device error in code that dynamo left to Python. A watch there would change how healthy jobs compile."""
    try:
        return method(*args, **kwargs)
    except RuntimeError as error:
        if is_mismatch(error):
            state.needed_repair = not settings.current.observe
            devices = {*(state.devices or ()), *(tensor.device for tensor in tensors_in((args, kwargs)))}
            where = findings.name_devices(devices)
            summary = f"{state.name} failed between compiled graphs with tensors on {where}: {first_line(error)}"
            again = "Or call the model again, or once before torch.compile: this module will then run uncompiled."
            findings.refuse(state, summary, f"{findings.keep_together(state, devices)} {again}", devices)
        raise
