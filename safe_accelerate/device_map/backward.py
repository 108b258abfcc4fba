"""Extends the retry mode to Python code that runs during the backward pass, after the forward pass's mode has ended."""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, Function
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..compat import torch_internals
from ..system.interpreter import outwards
from . import peer_copies
from .messages import is_accelerator

_RandomStates = dict[torch.device, Tensor]


def recomputation(
    function: Callable[..., Any], mode: TorchFunctionMode, devices: Iterable[torch.device]
) -> Callable[..., Any]:
    """Wraps a checkpointed function so that it gets the same repairs and the same dropout when it is recomputed.

    torch itself saves the random state only for the devices of the arguments.
    """
    states = _random_states(devices)

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch_internals.top_mode() is mode:  # This is the first run, in the forward pass.
            return function(*args, **kwargs)
        with _replaying(states), mode:
            return function(*args, **kwargs)

    return run


def _random_states(devices: Iterable[torch.device]) -> _RandomStates:
    modules = {device: getattr(torch, device.type, None) for device in devices if is_accelerator(device)}
    return {
        device: module.get_rng_state(device)
        for device, module in modules.items()
        if module is not None and hasattr(module, "get_rng_state") and not peer_copies.is_capturing(device)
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


def cover_custom_function(mode: TorchFunctionMode) -> None:
    """Makes the backward of any enclosing `autograd.Function` run under `mode`, since it will need repairs too.

    A mode is not told of such functions, so this searches the stack. It is called only when an operation needs a
    repair.
    """
    if torch.is_grad_enabled():
        return
    for frame in outwards(sys._getframe(1)):
        code = frame.f_code
        if code.co_name == "forward":
            first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if isinstance(first, BackwardCFunction):
                _cover(first, mode)
            elif not isinstance(first, nn.Module):
                for function in _functions_that_run(code, Function):
                    _cover_later_contexts(function, type(mode))


def _functions_that_run(code: CodeType, base: type[Function]) -> Iterator[type[Function]]:
    for function in base.__subclasses__():
        runs_it = getattr(inspect.unwrap(function.forward), "__code__", None) is code
        if runs_it and function.setup_context is not Function.setup_context:
            yield function
        yield from _functions_that_run(code, function)


def _cover(context: BackwardCFunction, mode: TorchFunctionMode) -> None:
    vars(context).setdefault("apply", functools.partial(_backward, weakref.ref(context), mode))


def _cover_later_contexts(function: Any, kind: type[TorchFunctionMode]) -> None:
    """Applies `_cover` in later calls of `setup_context`, the first place where such a function exposes its context."""
    original = function.setup_context

    def setup_context(context: BackwardCFunction, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and isinstance(mode := torch_internals.top_mode(), kind):
            _cover(context, mode)
        return original(context, *args, **kwargs)

    if getattr(original, "__code__", None) is not setup_context.__code__:
        function.setup_context = staticmethod(setup_context)


def _backward(reference: Callable[[], Any], mode: TorchFunctionMode, *gradients: Any) -> Any:
    context = reference()
    with mode:
        found = BackwardCFunction.apply(context, *gradients)
    results = list(found) if isinstance(found, tuple) else [found]
    wanted = [position for position, needed in enumerate(context.needs_input_grad[: len(results)]) if needed]
    for position, device in zip(wanted, torch_internals.gradient_devices(context), strict=False):
        if isinstance(results[position], Tensor):
            results[position] = peer_copies.send(results[position], device)
    return tuple(results)
