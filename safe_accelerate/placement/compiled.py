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
from .nested import is_host_scalar
from .operands import Retry
from .state import placement_of
from .writes import name_of


class Retrace(Exception):
    """The module that is being traced has to run uncompiled."""


def repair(error: Exception, node: Node, tracer: Any) -> bool:
    """Put the operands of a node that failed on one device. False if that is not why it failed, or not ours to do."""
    if not private.is_failed_operation(error):
        return False
    module, is_traced = next(_modules_being_called(tracer), (None, False))
    state = None if module is None else placement_of(module)
    if module is None or state is None or settings.current.observe or node.op not in ("call_function", "call_method"):
        return False
    function: Any = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    args, kwargs = map_arg((node.args, node.kwargs), private.traced_value)
    retry = Retry(function, tuple(args), dict(kwargs), None)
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


def avoid_corrupt_link(node: Node, result: object, tracer: Any) -> None:
    source = node.args[0] if node.op == "call_method" and node.target in ("to", "cuda", "type_as") else None
    if not (isinstance(source, Node) and isinstance(result, Tensor)):
        return
    value = private.traced_value(source)
    crosses = isinstance(value, Tensor) and value.device != result.device
    if crosses and any(_modules_being_called(tracer)) and peers.any_corrupt([value.device], [result.device]):
        _send(node, source, torch.device("cpu"), tracer)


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
