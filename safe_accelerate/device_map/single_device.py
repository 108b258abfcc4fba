"""Handles a device_map that names one accelerator, for which accelerate adds no hook and so moves no inputs.

Libraries take `_hf_hook` as a sign of offloading, and `DataParallel` cannot replicate a replaced `forward`. So this
module uses torch's own hooks. It moves no inputs, but runs a call under the retry mode if they are on another device.
"""

import contextlib
import functools
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from ..compat import dynamo, torch_internals
from ..log import contained
from ..tensors.nested import tensors_in
from . import forward, messages, retry_mode
from .arguments import all_on, is_host_scalar
from .placement import Placement


class InputDeviceHook:
    """Serves as both the forward pre-hook, which gets three arguments, and the forward hook, which gets four."""

    def __init__(self, state: Placement) -> None:
        self._state = state
        # The patterns of inputs on other devices that the model has handled without a repair.
        self._harmless: set[tuple[bool, ...]] = set()
        self._pattern: tuple[bool, ...] = ()

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *output: Any) -> None:
        if dynamo.is_active():
            return
        with contained("the check of a model's inputs"):
            running = retry_mode.current()
            if output and running is not None and running.state is self._state:
                torch_internals.pop_mode()
                if output[0] is not None and not self._state.needed_repair:
                    self._harmless.add(self._pattern)
            elif not output and running is None and not forward.is_inactive():
                self._before(model, args, kwargs)

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        weight = next(model.parameters(), None)
        if weight is None or not messages.is_accelerator(home := weight.device):
            return  # Something else now offloads the model.
        if all_on(args, home) and all_on(kwargs.values(), home):
            return
        pattern = tuple(tensor.device != home and not is_host_scalar(tensor) for tensor in tensors_in((args, kwargs)))
        if any(pattern) and pattern not in self._harmless:
            self._pattern = pattern
            torch_internals.push_mode(retry_mode.RetryMode(self._state, home=home))

    def __deepcopy__(self, memo: dict[int, Any]) -> "InputDeviceHook":
        return InputDeviceHook(Placement(model=self._state.model))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a function that does nothing, since a model must load without this package."""
        return functools.partial, (contextlib.nullcontext.__exit__,)


def adopt(model: nn.Module) -> None:
    release(model)
    if not isinstance(model, ScriptModule):
        hook = InputDeviceHook(Placement(model=type(model).__name__))
        model.register_forward_pre_hook(hook, with_kwargs=True)
        model.register_forward_hook(hook, with_kwargs=True, always_call=True)


def release(model: nn.Module) -> None:
    torch_internals.drop_call_hooks(model, InputDeviceHook)
