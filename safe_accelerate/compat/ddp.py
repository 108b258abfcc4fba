"""Access to the private state of DistributedDataParallel."""

import re
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

WRAPPER_PREFIX = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")  # in the names of wrapped parameters
_AVERAGING_HOOKS = (".default_hooks", ".powerSGD_hook")
# The reducer's errors. The first match wins, and a pattern's group holds the parameters' indices.
_FAULTS = {
    "changed": r"training graph has changed in this iteration()",
    "missing": r"Expected to have finished reduction.*indices which did not receive grad for rank \d+:([\d .]*)",
    "twice": r"Expected to mark a variable ready only once.*Parameter at index (\d+)",
}


class Fault(NamedTuple):
    """What an error of the reducer says."""

    kind: str  # "changed" for a static graph, or "missing" or "twice" for gradients
    indices: list[int]
    is_cut_off: bool  # torch lists no more than 100


def being_constructed(caller: FrameType) -> DistributedDataParallel | None:
    """Returns the wrapper being built if `caller` is DDP's constructor, or None.

    Copying a model and Join call the same helpers from elsewhere.
    """
    wrapper = caller.f_locals.get("self") if caller.f_code.co_name == "__init__" else None
    return wrapper if isinstance(wrapper, DistributedDataParallel) else None


def sends_buffers_at_start(constructor: FrameType) -> bool:
    variables = constructor.f_locals
    return bool(variables["init_sync_buffers" if "init_sync_buffers" in variables else "broadcast_buffers"])


def buffer_buckets(argument: Callable[[str], Any]) -> list[tuple[torch.dtype, tuple[int]]]:
    """Returns the dtype and size of each bucket, given the arguments of DDP's broadcast of its buffers."""
    tensors, bucket_bytes = argument("tensors"), argument("buffer_size")
    buckets = dist._compute_bucket_assignment_by_size(tensors, [bucket_bytes])[0] if tensors else []
    return [(tensors[bucket[0]].dtype, (sum(tensors[index].numel() for index in bucket),)) for bucket in buckets]


def averages_gradients(wrapper: DistributedDataParallel) -> bool:
    """Returns whether all communication hooks average gradients. Another hook may let replicas differ on purpose."""
    return all(getattr(hook, "__module__", "").endswith(_AVERAGING_HOOKS) for hook, _ in wrapper._comm_hooks)


def uses_join(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._join_config.enable)


def wrapper_of(layers: list[Any], wrappers: Iterable[DistributedDataParallel]) -> DistributedDataParallel | None:
    """Returns the wrapper around a prepared model, given that model's layers. accelerate lists the model without it."""
    return next((each for each in wrappers if any(each.module is it or each is it for it in layers)), None)


def reduced_by_name(wrapper: DistributedDataParallel) -> dict[str, Any]:
    """Returns the parameters in the order of the reducer's indices, unless one has been frozen since DDP was built.

    A shared parameter has the first of its names that is not ignored. DDP looks for the name of one of the root
    module's own parameters with a leading dot, and so reduces it even if it is listed as ignored.
    """
    found: dict[int, tuple[str, Any]] = {}
    for prefix, module in wrapper.module.named_modules():
        for name, each in module.named_parameters(recurse=False):
            if each.requires_grad and f"{prefix}.{name}" not in wrapper.parameters_to_ignore:
                found.setdefault(id(each), (f"{prefix}.{name}".removeprefix("."), each))
    return dict(found.values())


def reduced_parameters(wrapper: DistributedDataParallel) -> list[Any]:
    return list(reduced_by_name(wrapper).values())


def count_reduced(wrapper: DistributedDataParallel) -> int:
    return len(wrapper.reducer.get_backward_stats())


def fault_in(message: str) -> Fault | None:
    """Returns what the message says, or None if it is not one of the reducer's errors about gradients."""
    for kind, pattern in _FAULTS.items():
        if found := re.search(pattern, message, re.DOTALL):
            return Fault(kind, [int(each) for each in re.findall(r"\d+", found[1])], "..." in found[1])
    return None


def raiser_of(
    message: str, frames: list[FrameType], wrappers: list[DistributedDataParallel]
) -> DistributedDataParallel | None:
    """Returns the wrapper whose reducer has raised an error, given its frames from the outermost, or None if unknown.

    An error in a backward pass has no frame of the wrapper's, but the reducer leaves the message in its log.
    """
    if frames and isinstance(wrapper := frames[-1].f_locals.get("self"), DistributedDataParallel):
        return wrapper
    logs = [(each, each._get_ddp_logging_data().get("error")) for each in wrappers if getattr(each, "logger", None)]
    found = [each for each, logged in logs if logged and logged in message]
    return found[0] if len(found) == 1 else None


def gradient_order(wrapper: DistributedDataParallel) -> list[int] | None:
    """Returns the parameters' indices in the order by which DDP lays out its buckets, or None before its first pass.

    DDP logs that layout only from its third pass on. Until then, the times of the latest pass give the order.
    """
    if logged := wrapper._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices"):
        return [int(each) for each in re.findall(r"\d+", logged)]
    times = wrapper.reducer.get_backward_stats()
    return sorted(range(len(times)), key=times.__getitem__) if any(times) else None


def will_lay_out_buckets_anew(wrapper: DistributedDataParallel) -> bool:
    """Returns whether DDP has yet to make its first backward pass, and one of zeros can safely take that place."""
    is_special = wrapper.find_unused_parameters or wrapper.static_graph or wrapper.mixed_precision is not None
    is_special = is_special or wrapper._delay_all_reduce_params or wrapper._use_python_reducer or uses_join(wrapper)
    has_state = not all(getattr(hook, "__module__", "").endswith(".default_hooks") for hook, _ in wrapper._comm_hooks)
    parameters = reduced_parameters(wrapper)
    is_sparse = any(getattr(each, "sparse", False) is True for each in wrapper.module.modules())
    times = wrapper.reducer.get_backward_stats()
    steps_in_backward = any(hasattr(each, "_in_backward_optimizers") for each in parameters)
    is_new = len(times) == len(parameters) and not any(times)
    return is_new and not (is_special or has_state or is_sparse or steps_in_backward)


def reduce_zeros(wrapper: DistributedDataParallel, order: list[int]) -> None:
    """Makes a backward pass of zeros, with the gradients in that order. All ranks must call this together.

    The script's own hooks on the parameters do not see it, and the gradients are left as they were.
    """
    parameters = reduced_parameters(wrapper)
    hooks = [it for each in parameters for it in (each._backward_hooks, each._post_accumulate_grad_hooks) if it]
    kept_hooks, kept_gradients = [dict(each) for each in hooks], [each.grad for each in parameters]
    try:
        for each in hooks:
            each.clear()
        for parameter in parameters:
            parameter.grad = None
        wrapper.reducer.prepare_for_backward([])
        for parameter in map(parameters.__getitem__, order):
            torch.autograd.backward(parameter, parameter.new_zeros(()).expand_as(parameter))
    finally:
        for each, kept in zip(hooks, kept_hooks, strict=True):
            each.update(kept)
        for parameter, gradient in zip(parameters, kept_gradients, strict=True):
            parameter.grad = gradient


def has_never_run(wrapper: DistributedDataParallel) -> bool:
    """Returns whether the wrapper's forward method has never been called. A compiled call leaves no such trace."""
    return vars(wrapper).get("_lazy_init_ran") is False
