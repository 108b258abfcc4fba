"""Reads autograd's graphs without changing them, and tells whether they use reentrant checkpointing."""

import functools
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..system import signals

_CHECKPOINT = "torch.utils.checkpoint"


def next_node_number() -> int:
    """Returns the number that this thread's next node will get. Nodes are numbered in the order of their making."""
    return int(vars(torch.autograd)["_get_sequence_nr"]())


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def nodes_behind(tensors: Iterable[Tensor], seen: set[Any]) -> Iterator[Any]:
    """Yields the nodes of the tensors' graphs that are not in `seen`, and adds them to it."""
    pending: list[Any] = [each.grad_fn for each in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [each for each, _ in node.next_functions]


@functools.cache
def _slots_of(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> list[Tensor]:
    """Returns the tensors that a node still holds for its backward pass.

    They are not unpacked, since that would start a checkpoint's recomputation. Old releases of torch have no other way
    to read them, and the list is then empty.
    """
    found: list[Any] = []
    for name in _slots_of(node.__class__):
        try:
            slot = getattr(node, name)
            found += [getattr(each, "data", None) for each in (slot if isinstance(slot, tuple) else [slot])]
        except RuntimeError as error:  # A backward pass has freed them.
            signals.reraise_from_handler(error)
    return [each for each in found if isinstance(each, Tensor)]


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_call_impl"


def is_reentrant_checkpoint(node: Any) -> bool:
    return type(node).__name__ == "CheckpointFunctionBackward"


def is_in_a_reentrant_checkpoint(frame: FrameType) -> bool:
    """Returns whether the frame is the backward pass of torch's reentrant checkpoint."""
    return frame.f_globals.get("__name__") == _CHECKPOINT and frame.f_code.co_name == "backward"


def starts_a_backward_pass(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def has_checkpointed_without_gradients() -> bool:
    """Returns whether torch has warned that no input of a reentrant checkpoint needed a gradient."""
    given = getattr(sys.modules.get(_CHECKPOINT), "__warningregistry__", {})
    return any(isinstance(key, tuple) and "None of the inputs have requires_grad" in key[0] for key in list(given))


def reentrant_switch_of(model: nn.Module) -> bool | None:
    """Returns whether the checkpointing that transformers or diffusers has turned on in a model is reentrant.

    Returns None if they have turned none on.
    """
    for module in model.modules():
        function = vars(module).get("_gradient_checkpointing_func")
        if function and (vars(module).get("gradient_checkpointing") or vars(module).get("activation_checkpointing")):
            return isinstance(function, functools.partial) and function.keywords.get("use_reentrant") is not False
    return None
