"""The private names of torch that placement needs. Those that have changed between versions have a fallback."""

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import signals

mode_count: Callable[[], int] = getattr(torch._C, "_len_torch_function_stack", int)
mode_at: Any = getattr(torch._C, "_get_function_stack_at", lambda _position: None)
# A mode's own __exit__ and __enter__ do the same through two more frames, which shows on every call of a module.
pop_mode: Callable[[], object] = getattr(
    torch._C, "_pop_torch_function_stack", lambda: TorchFunctionMode().__exit__(None, None, None)
)
push_mode: Callable[[Any], object] = getattr(torch._C, "_push_on_torch_function_stack", TorchFunctionMode.__enter__)
_is_alias_of: Callable[[Tensor, Tensor], bool] = getattr(torch._C, "_is_alias_of", lambda _one, _other: True)

CALL = "_call_impl"  # the method behind a module's __call__, which runs its hooks and its forward
CONVERT = "_apply"  # the method behind a module's to(), cuda(), cpu() and half()
PLAIN = (Tensor, nn.Parameter)  # a subclass, such as a quantized weight, is more than its values


def top_mode() -> object:
    count = mode_count()
    return mode_at(count - 1) if count else None


def version(tensor: Tensor) -> int | None:
    """A count of the writes to a tensor. Those made in inference mode keep none."""
    return None if tensor.is_inference() else tensor._version


def may_share_memory(tensor: Tensor, other: Tensor) -> bool:
    """A quick test, which spares most calls the making of two storage objects."""
    try:
        return _is_alias_of(tensor, other)
    except RuntimeError as error:
        signals.let_through(error)
        return False


def base(tensor: Tensor) -> Tensor:
    found: Tensor | None = getattr(tensor, "_base", None)
    return tensor if found is None else found


def is_saved_by_its_maker(tensor: Tensor) -> bool:
    # Asking the node itself would unpack the tensor, and so start a checkpoint's recomputation.
    return hasattr(type(tensor.grad_fn), "_saved_result")


def gradient_devices(context: Any) -> list[torch.device]:
    """Where autograd expects each gradient that a node has to return."""
    return [node._input_metadata[position].device for node, position in context.next_functions if node is not None]


def schemas(function: object) -> list[Any]:
    """The schemas of an operator from `torch.ops`; none for any other function."""
    if (schema := getattr(function, "_schema", None)) is not None:
        return [schema]
    return list(getattr(function, "_schemas", {}).values())


# The public iterators cost ten times as much as these tables, which are read on every call of a model.
children: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
parameters: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_parameters")
buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module.__dict__.get("_non_persistent_buffers_set", ())


def fingerprint(references: list["weakref.ref[nn.Module]"]) -> list[object] | None:
    """The direct children of all these modules, and the devices of their own tensors. None if one of them is gone."""
    found: list[object] = []
    tensors: list[Tensor | None] = []
    for reference in references:
        if (module := reference()) is None:
            return None
        tables = module.__dict__
        if table := tables.get("_modules"):
            found += map(id, table.values())
        if table := tables.get("_parameters"):
            tensors += table.values()
        if table := tables.get("_buffers"):
            tensors += table.values()
    return found + [tensor.device for tensor in tensors if tensor is not None]


def drop_call_hooks(module: nn.Module, kind: type) -> None:
    """Remove a module's forward hooks and pre-hooks of one class, where no handle was kept."""
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = module.__dict__.get(table, {})
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            for flags in (table, f"{table}_with_kwargs", f"{table}_always_called"):
                module.__dict__.get(flags, {}).pop(key, None)
