"""Python code that runs during the backward pass, long after the watch over its forward pass has ended."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from . import peers, private
from .findings import is_accelerator

_RandomStates = dict[torch.device, Tensor]


def recomputation(
    function: Callable[..., Any], watch: TorchFunctionMode, devices: Iterable[torch.device]
) -> Callable[..., Any]:
    """A checkpointed function that gets the same repairs, and the same dropout, the second time it runs.

    torch itself saves the random state only for the devices of the arguments.
    """
    states = _random_states(devices)

    def run(*args: Any, **kwargs: Any) -> Any:
        if private.top_mode() is watch:  # the first time
            return function(*args, **kwargs)
        with _replaying(states), watch:
            return function(*args, **kwargs)

    return run


def _random_states(devices: Iterable[torch.device]) -> _RandomStates:
    modules = {device: getattr(torch, device.type, None) for device in devices if is_accelerator(device)}
    return {
        device: module.get_rng_state(device)
        for device, module in modules.items()
        if module is not None and hasattr(module, "get_rng_state") and not peers.is_capturing(device)
    }


@contextlib.contextmanager
def _replaying(states: _RandomStates) -> Iterator[None]:
    current = _random_states(states)
    try:
        _restore(states)
        yield
    finally:
        _restore(current)


def _restore(states: _RandomStates) -> None:
    for device, state in states.items():
        getattr(torch, device.type).set_rng_state(state, device)


def cover_custom_function(watch: TorchFunctionMode) -> None:
    """If a repair happens inside an `autograd.Function`, its hand-written backward will need repairs too.

    A mode is not told of such calls, so this looks for one on the stack, at no cost to those that need no repair.
    """
    if torch.is_grad_enabled():
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        context = frame.f_locals.get(code.co_varnames[0]) if code.co_name == "forward" and code.co_argcount else None
        if isinstance(context, BackwardCFunction) and "apply" not in vars(context):
            vars(context)["apply"] = functools.partial(_backward, weakref.ref(context), watch)
        frame = frame.f_back


def _backward(reference: Callable[[], Any], watch: TorchFunctionMode, *gradients: Any) -> Any:
    context = reference()
    with watch:
        found = BackwardCFunction.apply(context, *gradients)
    results = list(found) if isinstance(found, tuple) else [found]
    wanted = [position for position, needed in enumerate(context.needs_input_grad[: len(results)]) if needed]
    for position, device in zip(wanted, private.gradient_devices(context), strict=False):
        if isinstance(results[position], Tensor):
            results[position] = peers.send(results[position], device)
    return tuple(results)
