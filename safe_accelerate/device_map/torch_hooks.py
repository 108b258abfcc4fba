"""The guards on torch's own calls. Most jobs never split a model, so they import nothing more until one has."""

from typing import Any

from ..patching.call import Call
from .placement import Placement


def checkpoint(call: Call, argument: str = "recompute_fn") -> Any:
    if Placement.is_in_use:
        from .retry_mode import for_recomputation

        call.replace_argument(argument, for_recomputation(call.argument(argument)))
    return call()


def reentrant_checkpoint(call: Call) -> Any:
    return checkpoint(call, "run_function")


def script(call: Call) -> Any:
    """TorchScript would try to compile the hooks on a model that lies on one device."""
    if Placement.is_in_use:
        from .single_device import release

        release(call.argument("nn_module"))
    return call()


def traced_operation(call: Call) -> Any:
    """The compiler works out each operation's result here, and fails on operands that lie on two devices."""
    if not Placement.is_in_use:
        return call()
    from . import tracing

    return tracing.traced_operation(call)
