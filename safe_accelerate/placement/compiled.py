"""Repairs while `torch.compile` traces a split model. They are written into the graph, which needs no watch."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from .. import settings
from . import findings, forward, peers, private
from .aliases import has_gaps
from .nested import is_host_scalar
from .operands import Retry
from .state import placement_of
from .writes import name_of, written_by

_OPERATIONS = ("call_function", "call_method")
_MOVED_INPUT = "safe_accelerate_moved_input"  # in a node's meta: the id of the module that gets it, and its source


class Retrace(Exception):
    """The module that is being traced has to run uncompiled."""


def repair(error: Exception, node: Node, tracer: Any) -> bool:
    """Put the operands of a node that failed on one device. False if that is not why it failed, or not ours to do."""
    if not private.is_failed_operation(error):
        return False
    module, is_traced = next(_modules_being_called(tracer), (None, False))
    state = None if module is None else placement_of(module)
    if module is None or state is None or settings.current.observe or node.op not in _OPERATIONS:
        return False
    function, args, kwargs = _as_call(node)
    retry = Retry(function, args, kwargs, None)
    operands = [
        (source, value) for source in node.all_input_nodes if isinstance(value := private.traced_value(source), Tensor)
    ]
    if len({value.device for _, value in operands if not is_host_scalar(value)} | retry.written_on) < 2:
        return False
    name, where = name_of(function), findings.name_devices(retry.devices)
    if retry.device is not None and retry.written_on <= {retry.device}:
        for source, value in operands:
            if value.device != retry.device:
                _send(node, source, retry.device, tracer)
        findings.operands_moved(state, name, retry.devices)
        return True
    was_known, state.needed_repair = state.needed_repair, True  # it runs uncompiled from now on
    if is_traced and not was_known:
        raise Retrace
    offloaded = {id(weight): path for path, weight in module.named_parameters() if weight.is_meta}
    paths = sorted({offloaded[key] for key in map(id, _meta_inputs(node)) if key in offloaded})
    cause = f"reads the offloaded weight {', '.join(paths)}" if paths else f"has operands on {where}"
    advice = "Call the model again, or once before torch.compile: this module will then run uncompiled."
    findings.refuse(state, f"{name} in {state.name} {cause}, after a graph break.", advice, retry.devices)
    return False


def follow(node: Node, result: object, tracer: Any) -> None:
    """For a node that has been traced without an error."""
    if node.op == "call_method" and node.target in ("to", "cuda", "type_as"):
        _note_copy(node, result, tracer)
    elif node.op in _OPERATIONS and not settings.current.observe and (written := written_by(*_as_call(node))):
        _write_back(node, written, tracer)


def _as_call(node: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    function = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    args, kwargs = map_arg((node.args, node.kwargs), private.traced_value)
    return function, tuple(args), dict(kwargs)


def _note_copy(node: Node, result: object, tracer: Any) -> None:
    source = node.args[0]
    if not (isinstance(source, Node) and isinstance(result, Tensor)):
        return
    value, (module, _) = private.traced_value(source), next(_modules_being_called(tracer), (None, False))
    if module is None or not isinstance(value, Tensor) or value.device == result.device:
        return
    if private.is_tracing(tracer, "accelerate.hooks", "pre_forward"):
        node.meta[_MOVED_INPUT] = id(module), source
    if peers.any_corrupt([value.device], [result.device]):
        _send(node, source, torch.device("cpu"), tracer)


def _write_back(node: Node, written: list[Tensor], tracer: Any) -> None:
    """Pass a write to a moved input on to the caller's tensor. Tracing that passes it further up in turn."""
    running = {id(module): module for module, _ in _modules_being_called(tracer)}
    for twin in node.graph.find_nodes(op="call_method", target="to") if running else ():
        receiver, source = twin.meta.get(_MOVED_INPUT, (None, None))
        if receiver in running and any(private.may_share_memory(private.traced_value(twin), each) for each in written):
            original = private.traced_value(source)
            refuses = private.is_saved_by_its_maker(original) or (
                original.requires_grad and private.base(original).is_leaf
            )
            if private.is_in_main_graph(node, tracer) and not (
                refuses or has_gaps(original, private.traced_value(twin))
            ):
                private.trace(sent := node.graph.call_method("to", (twin, original.device)), tracer)
                private.trace(node.graph.call_method("copy_", (source, sent)), tracer)
            elif state := placement_of(running[receiver]):
                findings.lost_write(state, original.device)


def _send(node: Node, source: Node, device: torch.device, tracer: Any) -> None:
    with node.graph.inserting_before(node):
        moved = node.graph.call_method("to", (source, device))
    private.trace(moved, tracer)
    node.replace_input_with(source, moved)


def _meta_inputs(node: Node) -> Iterator[object]:
    for source in node.all_input_nodes:
        if getattr(private.traced_value(source), "is_meta", False):
            yield private.real_input(source)
            yield from _meta_inputs(source)


def _modules_being_called(tracer: Any) -> Iterator[tuple[nn.Module, bool]]:
    """Innermost first, each with whether its call is part of this trace. After a graph break, it is already running."""
    for module in private.traced_locals(tracer, vars(forward), "module"):
        yield module, True
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(forward) and isinstance(running := frame.f_locals.get("module"), nn.Module):
            yield running, False
        frame = frame.f_back
