"""Access to the private state of DistributedDataParallel."""

import re
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

WRAPPER_PREFIX = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")  # in the names of wrapped parameters
_AVERAGING_HOOKS = (".default_hooks", ".powerSGD_hook")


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
