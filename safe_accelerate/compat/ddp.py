"""What DistributedDataParallel keeps to itself."""

import re
from types import FrameType

from torch.nn.parallel import DistributedDataParallel

WRAPPER_PREFIX = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")  # in the names of wrapped parameters
_AVERAGING_HOOKS = (".default_hooks", ".powerSGD_hook")


def being_constructed(caller: FrameType) -> DistributedDataParallel | None:
    """The wrapper whose constructor that frame is. Copies and Join call the same helpers from elsewhere."""
    wrapper = caller.f_locals.get("self") if caller.f_code.co_name == "__init__" else None
    return wrapper if isinstance(wrapper, DistributedDataParallel) else None


def sends_buffers_at_start(constructor: FrameType) -> bool:
    variables = constructor.f_locals
    return bool(variables["init_sync_buffers" if "init_sync_buffers" in variables else "broadcast_buffers"])


def averages_gradients(wrapper: DistributedDataParallel) -> bool:
    """Whether its communication hooks all average. Any other may let the replicas differ on purpose."""
    return all(getattr(hook, "__module__", "").endswith(_AVERAGING_HOOKS) for hook, _ in wrapper._comm_hooks)


def uses_join(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._join_config.enable)
