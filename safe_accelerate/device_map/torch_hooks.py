"""Guards torch's own functions. Most jobs never split a model, so the guards import nothing more until one is split."""

from typing import Any

from ..compat import patch_targets
from ..patching.call import Call
from .placement import Placement


def checkpoint(call: Call, argument: str = patch_targets.CHECKPOINTED_FUNCTION) -> Any:
    """Guards activation checkpointing, so that the recomputation runs under the same retry mode as the forward pass."""
    if Placement.is_in_use:
        from .retry_mode import for_recomputation

        call.replace_argument(argument, for_recomputation(call.argument(argument)))
    return call()


def reentrant_checkpoint(call: Call) -> Any:
    return checkpoint(call, "run_function")


def script(call: Call) -> Any:
    """Guards TorchScript's conversion by removing our single-device hooks, which it would try to compile."""
    if Placement.is_in_use:
        from .single_device import release

        release(call.argument(patch_targets.MODULE_TO_SCRIPT))
    return call()


def traced_operation(call: Call) -> Any:
    """Guards dynamo's tracing of an operation, and repairs the operation if its operands are on two devices."""
    if not Placement.is_in_use:
        return call()
    from . import tracing

    return tracing.traced_operation(call)
