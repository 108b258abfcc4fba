"""The guards on torch's own calls. Most jobs never split a model, so they import nothing more until one has."""

from typing import Any

from ..compat import patch_targets
from ..patching.call import Call
from .placement import Placement


def checkpoint(call: Call, argument: str = patch_targets.CHECKPOINTED_FUNCTION) -> Any:
    if Placement.is_in_use:
        from .retry_mode import for_recomputation

        call.replace_argument(argument, for_recomputation(call.argument(argument)))
    return call()


def reentrant_checkpoint(call: Call) -> Any:
    return checkpoint(call, "run_function")


def script(call: Call) -> Any:
    """Takes the hooks off a model that lies on one device, since TorchScript would try to compile them."""
    if Placement.is_in_use:
        from .single_device import release

        release(call.argument(patch_targets.MODULE_TO_SCRIPT))
    return call()


def traced_operation(call: Call) -> Any:
    """Repairs an operation whose operands lie on two devices, as the compiler works out its result."""
    if not Placement.is_in_use:
        return call()
    from . import tracing

    return tracing.traced_operation(call)
