"""Access to the private parts of torch's modes, tensors, modules, autograd and dispatcher."""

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
# A mode's __exit__ and __enter__ do the same through two more frames, which would slow every call of a module.
pop_mode: Callable[[], object] = torch._C._pop_torch_function_stack
push_mode: Callable[[Any], object] = torch._C._push_on_torch_function_stack
_is_alias_of: Callable[[Tensor, Tensor], bool] = vars(torch._C)["_is_alias_of"]
has_cuda_context: Any = getattr(torch._C, "_cuda_hasPrimaryContext", None)  # None except in CUDA builds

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
    """Returns the count of writes to a tensor, or None for a tensor made in inference mode, which keeps no count."""
    return None if tensor.is_inference() else tensor._version


def may_share_memory(tensor: Tensor, other: Tensor) -> bool:
    """Returns whether two tensors share storage. This quick test saves most callers from making two storage objects."""
    try:
        return _is_alias_of(tensor, other)
    except RuntimeError as error:
        signals.reraise_from_handler(error)
        return False


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_saved_by_its_maker(tensor: Tensor) -> bool:
    """Returns whether the operation that produced the tensor saves its result for the backward pass."""
    # Asking the node itself would unpack the tensor, and so start a checkpoint's recomputation.
    return hasattr(type(tensor.grad_fn), "_saved_result")


def gradient_devices(context: Any) -> list[torch.device]:
    """Returns the device on which autograd expects each gradient that a node has to return."""
    return [node._input_metadata[position].device for node, position in context.next_functions if node is not None]


def schemas(function: object) -> list[Any]:
    """Returns the schemas of an operator from `torch.ops`, or an empty list for any other function."""
    return [function._schema] if hasattr(function, "_schema") else list(getattr(function, "_schemas", {}).values())


# The public iterators cost ten times as much as these tables, which are read on every call of a model.
submodules: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
parameters: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_parameters")
buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module.__dict__.get("_non_persistent_buffers_set", ())


def fingerprint(references: list["weakref.ref[nn.Module]"]) -> list[object] | None:
    """Returns the ids of the modules' children and the devices of their own tensors, or None if a module is gone."""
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
    """Removes a module's forward hooks and pre-hooks of one class, without needing their handles."""
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = module.__dict__.get(table, {})
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            for flags in (table, f"{table}_with_kwargs", f"{table}_always_called"):
                module.__dict__.get(flags, {}).pop(key, None)


def is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def intercept_copies(kernel: Callable[[Tensor, Tensor], Tensor]) -> torch.library.Library:
    """Makes every `copy_` use `kernel(target, source)` as its source, for as long as the returned library is alive.

    Every copy between devices ends in `copy_`, whoever makes it. The BackendSelect key is on for all threads and modes.
    """
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    copy_, library = torch.ops.aten.copy_.default, torch.library.Library("aten", "IMPL")

    def intercepted(keys: Any, target: Tensor, source: Any, non_blocking: bool = False) -> Any:
        if not isinstance(source, Tensor):  # torch unwraps a wrapped number before it calls a Python kernel.
            source = torch.scalar_tensor(source, dtype=_WRAPPED[type(source)], device="cpu")
        return copy_.redispatch(keys & below, target, kernel(target, source), non_blocking)

    library.impl("copy_", intercepted, "BackendSelect", with_keyset=True)
    return library


def local_shard(tensor: Tensor) -> Any:
    """Returns a DTensor's local shard, with no collective and no autograd. Any other tensor is returned unchanged."""
    return getattr(tensor, "_local_tensor", tensor)


def nonfinite_witnesses(tensors: list[Tensor]) -> list[Tensor]:
    """Returns a scalar for each tensor, non-finite if and only if some value is. All must be on one device."""
    if not tensors[0].is_cpu:
        return list(torch._foreach_norm(tensors, math.inf))
    # On the CPU that norm is twenty times slower than a sum, so it only checks a non-finite sum, which may be an
    # overflow.
    sums = [each.sum().abs() for each in tensors]
    return [
        total if total.isfinite() else torch._foreach_norm([each], math.inf)[0]
        for each, total in zip(tensors, sums, strict=True)
    ]


def after_backward(callback: Callable[[], None]) -> None:
    """Queues `callback` for the end of the running backward pass.

    Callbacks run in the order in which they were queued.
    """
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def keywords_of_hooked_call(caller: FrameType) -> Any:
    """Returns a module call's keyword arguments, which a global hook is not given, from the hook's caller."""
    return caller.f_locals.get("kwargs")


def schedulers_in(scheduler: Any) -> list[Any]:
    """Returns a scheduler, followed by those that it chains."""
    return [scheduler, *(it for each in getattr(scheduler, "_schedulers", ()) for it in schedulers_in(each))]


def is_gradient_kept(tensor: torch.Tensor) -> bool:
    """Returns whether the script can see this tensor's gradient: as its `.grad`, or in a hook."""
    return tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad or bool(tensor._backward_hooks))


def is_in_this_backward(tensor: torch.Tensor) -> bool:
    """Returns whether the backward pass that is running on this thread computes the tensor's gradient."""
    if not tensor.requires_grad or tensor.is_meta:
        return False
    try:
        with torch.enable_grad():
            return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(tensor).node)
    except RuntimeError:  # torch refuses the question for a leaf under `autograd.grad`, which has asked for it.
        return True
    except (AssertionError, AttributeError):  # It has no node: it is an inference tensor, or a view from `no_grad`.
        return False


def is_initialized_module(module: nn.Module) -> bool:
    """Returns whether `Module.__init__` has run on the module, without which its children cannot be listed."""
    return "_modules" in vars(module)


def unscaled_optimizers(scaler: Any) -> frozenset[int]:
    """Returns the ids of the optimizers whose gradients a GradScaler has unscaled since its last update."""
    return frozenset(key for key, each in scaler._per_optimizer_states.items() if each["stage"].name != "READY")


def last_in_sequence(scheduler: Any) -> tuple[int, Any]:
    """Returns the position at which a SequentialLR's last scheduler begins, and that scheduler."""
    return scheduler._milestones[-1] if scheduler._milestones else 0, scheduler._schedulers[-1]
