"""torch's modes, tensors, modules, autograd and dispatcher."""

import math
import weakref
from collections.abc import Callable
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..system import signals

mode_count: Callable[[], int] = torch._C._len_torch_function_stack
mode_at: Any = torch._C._get_function_stack_at
# A mode's own __exit__ and __enter__ do the same through two more frames, which shows on every call of a module.
pop_mode: Callable[[], object] = torch._C._pop_torch_function_stack
push_mode: Callable[[Any], object] = torch._C._push_on_torch_function_stack
_is_alias_of: Callable[[Tensor, Tensor], bool] = vars(torch._C)["_is_alias_of"]
has_cuda_context: Any = getattr(torch._C, "_cuda_hasPrimaryContext", None)  # CUDA builds have it

CALL = "_call_impl"  # the method behind a module's __call__, which runs its hooks and its forward
CONVERT = "_apply"  # the method behind a module's to(), cuda(), cpu() and half()
MODULE_MACHINERY = frozenset(vars(nn.Module())) - {"_buffers"}  # the attributes that hold none of a module's own data
PLAIN = (Tensor, nn.Parameter)  # a subclass, such as a quantized weight, is more than its values
SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by element size
_WRAPPED = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
# Operations, by name.
RETURNS_AN_ALIAS = frozenset({"data", "detach", "_get_data_attr"})
UPDATES_STATISTICS = ("batch_norm", "instance_norm", "native_batch_norm", "cudnn_batch_norm", "_batch_norm_impl_index")
TAKES_LISTS = ("_foreach_", "_fused_")  # prefixes


def top_mode() -> object:
    return mode_at(count - 1) if (count := mode_count()) else None


def version(tensor: Tensor) -> int | None:
    """A count of the writes to a tensor. Those made in inference mode keep none."""
    return None if tensor.is_inference() else tensor._version


def may_share_memory(tensor: Tensor, other: Tensor) -> bool:
    """A quick test, which spares most calls the making of two storage objects."""
    try:
        return _is_alias_of(tensor, other)
    except RuntimeError as error:
        signals.reraise_from_handler(error)
        return False


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_saved_by_its_maker(tensor: Tensor) -> bool:
    # Asking the node itself would unpack the tensor, and so start a checkpoint's recomputation.
    return hasattr(type(tensor.grad_fn), "_saved_result")


def gradient_devices(context: Any) -> list[torch.device]:
    """Where autograd expects each gradient that a node has to return."""
    return [node._input_metadata[position].device for node, position in context.next_functions if node is not None]


def schemas(function: object) -> list[Any]:
    """The schemas of an operator from `torch.ops`; none for any other function."""
    return [function._schema] if hasattr(function, "_schema") else list(getattr(function, "_schemas", {}).values())


# The public iterators cost ten times as much as these tables, which are read on every call of a model.
submodules: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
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


def is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def intercept_copies(kernel: Callable[[Tensor, Tensor], Tensor]) -> torch.library.Library:
    """Makes each `copy_` copy what `kernel(target, source)` returns, for as long as the result is kept.

    Every copy between devices ends there, whoever makes it. BackendSelect is on for all threads and modes.
    """
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    copy_, library = torch.ops.aten.copy_.default, torch.library.Library("aten", "IMPL")

    def intercepted(keys: Any, target: Tensor, source: Any, non_blocking: bool = False) -> Any:
        if not isinstance(source, Tensor):  # torch gives a Python kernel the bare number that it had wrapped
            source = torch.scalar_tensor(source, dtype=_WRAPPED[type(source)], device="cpu")
        return copy_.redispatch(keys & below, target, kernel(target, source), non_blocking)

    library.impl("copy_", intercepted, "BackendSelect", with_keyset=True)
    return library


def local_shard(tensor: Tensor) -> Any:
    """A DTensor's own part, with no collective and no autograd. Any other subclass stays as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def nonfinite_witnesses(tensors: list[Tensor]) -> list[Tensor]:
    """For tensors on one device. Each result is NaN or infinite if a value is, and is otherwise some finite number."""
    if not tensors[0].is_cpu:
        return list(torch._foreach_norm(tensors, math.inf))
    # On the CPU that norm is twenty times slower than a sum, which settles all but an infinity and an overflow.
    sums = [each.sum().abs() for each in tensors]
    return [
        total if total.isfinite() else torch._foreach_norm([each], math.inf)[0]
        for each, total in zip(tensors, sums, strict=True)
    ]


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass. Callbacks run at its end, in the order in which they were queued."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def keywords_of_hooked_call(caller: FrameType) -> Any:
    """The keyword arguments of a module's call, from the frame that calls a global hook, which is not given them."""
    return caller.f_locals.get("kwargs")
