"""Moved inputs in a graph that is being traced. As in `aliases.py`, a write to one of them reaches the others.

The original is brought up to date at once, and a copy only when it is next read, so that a graph in which no write
matters gains next to nothing.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from . import dynamo, findings, private
from .aliases import has_gaps
from .state import Placement


@dataclass
class Moved:
    state: Placement
    source: Node
    twin: Node
    stale: bool = False
    updating: bool = False  # the write that is being traced is ours


def before_read(node: Node, moves: list[Moved], tracer: Any) -> None:
    for move in moves:
        if move.stale and _is_among(move.twin, [dynamo.traced_value(each) for each in node.all_input_nodes]):
            move.stale = False
            if dynamo.is_in_main_graph(tracer, node, move.twin):
                with node.graph.inserting_before(node):
                    _copy(move, move.source, move.twin, tracer)
            else:
                findings.lost_write(move.state, dynamo.traced_value(move.source).device)


def after_write(node: Node, written: list[Tensor], moves: list[Moved], tracer: Any) -> None:
    _outdate(written, moves)
    for move in [move for move in moves if not move.updating and _is_among(move.twin, written)]:
        original = dynamo.traced_value(move.source)
        refuses = private.is_saved_by_its_maker(original) or (original.requires_grad and private.base(original).is_leaf)
        if refuses or has_gaps(original, dynamo.traced_value(move.twin)) or not dynamo.is_in_main_graph(tracer, node):
            findings.lost_write(move.state, original.device)
        else:
            _copy(move, move.twin, move.source, tracer)  # tracing that passes it further up in turn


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
    return any(isinstance(value, Tensor) and private.may_share_memory(tensor, value) for value in values)
