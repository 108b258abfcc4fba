"""Repairs while `torch.compile` traces a split model. They are written into the graph, which needs no retry mode."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from ..compat import dynamo, patch_targets, torch_internals
from ..patching.call import Call
from ..shutdown import policy
from ..system.interpreter import outwards
from . import forward, messages, peer_copies
from .aliases import has_gaps
from .arguments import is_host_scalar
from .offload import needs_no_values
from .placement import Placement, placement_of
from .retry_mode import Retry
from .writes import name_of, written_by

_OPERATIONS = ("call_function", "call_method")


class LeaveToPython(Exception):
    """Raised when the code being traced has to run uncompiled. `signal` is the exception that tells dynamo so."""

    def __init__(self, signal: Exception) -> None:
        self.signal = signal


def traced_operation(call: Call) -> Any:
    """Returns the fake value of the node being traced, after inserting moves if its operands are on several devices.

    It may raise dynamo's exception to retrace or skip the frame, or SafeAccelerateError if no repair is possible.
    """
    node, tracer = call.argument(patch_targets.TRACED_NODE), call.argument(patch_targets.TRACER)
    try:
        try:
            with dynamo.kept_on_failure(node):
                result = call()
        except RuntimeError as error:
            repaired = _repair(error, node, tracer)
            dynamo.finish_failure(error, node, tracer, repaired)
            if not repaired:
                raise
            call.error = None
            result = call()
        _follow(node, result, tracer)
    except LeaveToPython as leave:
        call.error = leave.signal  # Otherwise the signal would be taken for a bug in this guard.
        raise leave.signal from None
    return result


def _repair(error: Exception, node: Node, tracer: Any) -> bool:
    """Moves a failed node's operands to one device.

    Returns False if it failed for another reason or cannot be repaired.
    """
    if not dynamo.is_failed_operation(error) or not policy.may_act() or node.op not in _OPERATIONS:
        return False
    if (state := _innermost(tracer)) is None:
        return False
    function, args, kwargs = _as_call(node)
    retry = Retry(function, args, kwargs, None)
    operands = [
        (each, value) for each in node.all_input_nodes if isinstance(value := dynamo.traced_value(each), Tensor)
    ]
    if len({value.device for _, value in operands if not is_host_scalar(value)} | retry.written_on) < 2:
        return False
    if retry.device is None or not retry.written_on <= {retry.device}:
        _give_up(node, retry.devices, tracer)
        return False
    for source, value in operands:
        if value.device != retry.device:
            _send(node, source, retry.device, tracer)
    messages.operands_moved(state, name_of(function), retry.devices)
    return True


def _follow(node: Node, result: object, tracer: Any) -> None:
    """Follows writes and copies in a node that has been traced without an error."""
    if node.op not in _OPERATIONS:
        return
    if policy.may_act():
        _check_placeholders(node, result, tracer)
    if moves := dynamo.notes(tracer):
        _before_read(node, moves, tracer)
        if written := written_by(*_as_call(node)):
            _after_write(node, written, moves, tracer)
    if node.op == "call_method" and node.target in ("to", "cuda", "type_as"):
        _note_copy(node, result, tracer)


def _check_placeholders(node: Node, result: object, tracer: Any) -> None:
    """Checks for meta operands now, since many operations accept them and the failure may come in a later graph."""
    values = [result, *map(dynamo.traced_value, node.all_input_nodes)]
    devices = {value.device for value in values if isinstance(value, Tensor)}
    if torch.device("meta") not in devices or needs_no_values(name_of(node.target), result):
        return
    offloads = any(state.offloads_below for state, _, _ in _calls(tracer))
    if offloads and not dynamo.is_tracing(tracer, "accelerate.utils.modeling"):
        _give_up(node, devices, tracer)


def _give_up(node: Node, devices: set[torch.device], tracer: Any) -> None:
    """Makes the innermost module run uncompiled from now on. If the current call cannot switch, reports the fault."""
    state, module, is_traced = next(_calls(tracer))
    was_known, state.needed_repair = state.needed_repair, True
    advice = "Call the model again, or once before torch.compile: this module will then run uncompiled."
    if dynamo.allows_no_break(tracer):
        advice = "Compile it without fullgraph=True: this module will then run uncompiled."
    elif is_traced and not was_known:
        raise LeaveToPython(dynamo.retrace(tracer))
    elif not is_traced and dynamo.CAN_RUN_BETWEEN_GRAPHS and state.offloads_below:
        raise LeaveToPython(dynamo.skip_frame(tracer, f"{state.name} reads an offloaded weight"))
    inputs = set(map(id, _meta_inputs(node)))
    paths = sorted(path for path, weight in module.named_parameters() if id(weight) in inputs)
    where = messages.name_devices(devices)
    cause = f"reads the offloaded weight {', '.join(paths)}" if paths else f"has operands on {where}"
    messages.refuse(state, f"{name_of(node.target)} in {state.name} {cause}, in compiled code.", advice, devices)


def _as_call(node: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    function = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    args, kwargs = map_arg((node.args, node.kwargs), dynamo.traced_value)
    return function, tuple(args), dict(kwargs)


def _note_copy(node: Node, result: object, tracer: Any) -> None:
    source = node.args[0]
    if not (isinstance(source, Node) and isinstance(result, Tensor)):
        return
    value = dynamo.traced_value(source)
    if not isinstance(value, Tensor) or value.device == result.device or (state := _innermost(tracer)) is None:
        return
    if dynamo.is_tracing(tracer, "accelerate.hooks", "pre_forward") and policy.may_act():
        dynamo.notes(tracer).append(Moved(state, source, node))
    if peer_copies.any_corrupt([value.device], [result.device]):
        _send(node, source, torch.device("cpu"), tracer)


def _send(node: Node, source: Node, device: torch.device, tracer: Any) -> None:
    with node.graph.inserting_before(node):
        moved = node.graph.call_method("to", (source, device))
    dynamo.trace(moved, tracer)
    node.replace_input_with(source, moved)


def _meta_inputs(node: Node) -> Iterator[object]:
    for source in node.all_input_nodes:
        if getattr(dynamo.traced_value(source), "is_meta", False):
            yield dynamo.real_input(source)
            yield from _meta_inputs(source)


def _innermost(tracer: Any) -> Placement | None:
    return next((state for state, _, _ in _calls(tracer)), None)


def _calls(tracer: Any) -> Iterator[tuple[Placement, nn.Module, bool]]:
    """Yields the modules being called, innermost first. The flag is False if the call began before a graph break."""
    for module in dynamo.traced_locals(tracer, vars(forward), "module"):
        if state := placement_of(module):
            yield state, module, True
    for frame in outwards(sys._getframe()):
        running = frame.f_locals.get("module") if frame.f_globals is vars(forward) else None
        if isinstance(running, nn.Module) and (state := placement_of(running)):
            yield state, running, False


@dataclass
class Moved:
    """A moved input, as two nodes of the graph. As in `aliases.py`, a write to either must reach the other.

    The original is updated at once, and the twin only when it is next read, so that a graph in which no write matters
    gains almost no nodes.
    """

    state: Placement
    source: Node
    twin: Node
    stale: bool = False
    updating: bool = False  # the write that is being traced is ours


def _before_read(node: Node, moves: list[Moved], tracer: Any) -> None:
    for move in moves:
        if move.stale and _is_among(move.twin, [dynamo.traced_value(each) for each in node.all_input_nodes]):
            move.stale = False
            if dynamo.is_in_main_graph(tracer, node, move.twin):
                with node.graph.inserting_before(node):
                    _copy(move, move.source, move.twin, tracer)
            else:
                messages.lost_write(move.state, dynamo.traced_value(move.source).device)


def _after_write(node: Node, written: list[Tensor], moves: list[Moved], tracer: Any) -> None:
    _outdate(written, moves)
    for move in [move for move in moves if not move.updating and _is_among(move.twin, written)]:
        original = dynamo.traced_value(move.source)
        is_trained = original.requires_grad and torch_internals.base(original).is_leaf
        refuses = is_trained or torch_internals.is_saved_by_its_maker(original)
        if refuses or has_gaps(original, dynamo.traced_value(move.twin)) or not dynamo.is_in_main_graph(tracer, node):
            messages.lost_write(move.state, original.device)
        else:
            _copy(move, move.twin, move.source, tracer)  # Tracing this copy passes the write further up in turn.


def _outdate(written: list[Tensor], moves: list[Moved]) -> None:
    for move in moves:
        if not move.updating and _is_among(move.source, written):
            move.stale = True
            _outdate([dynamo.traced_value(move.twin)], moves)


def _copy(move: Moved, source: Node, target: Node, tracer: Any) -> None:
    move.updating = True
    dynamo.trace(sent := target.graph.call_method("to", (source, dynamo.traced_value(target).device)), tracer)
    dynamo.trace(target.graph.call_method("copy_", (target, sent)), tracer)
    move.updating = False


def _is_among(node: Node, values: list[Any]) -> bool:
    tensor = dynamo.traced_value(node)
    return any(isinstance(value, Tensor) and torch_internals.may_share_memory(tensor, value) for value in values)
