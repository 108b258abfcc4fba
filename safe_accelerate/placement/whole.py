"""Modules that accelerate does not hook: a model whose device_map names one accelerator, and peft's wrapper.

Libraries take `_hf_hook` as a sign of offloading, and `DataParallel` cannot replicate a replaced `forward`. So this
uses torch's own hooks, and moves no input either: a call with inputs elsewhere runs under a watch.
"""

import contextlib
import functools
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.jit import ScriptModule

from ..messages import contained
from . import aliases, dynamo, findings, forward, private, watch
from .layout import FUSED
from .nested import is_host_scalar, settled, tensors_in
from .state import Placement, placement_of


class _Greeter:
    """Both the hook before a call, which gets three arguments, and the one after it, which gets four."""

    def __init__(self, state: Placement) -> None:
        self._state = state
        self._harmless: set[tuple[bool, ...]] = set()  # patterns of foreign inputs that the model handles itself
        self._pattern: tuple[bool, ...] = ()

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *output: Any) -> None:
        if is_dynamo_compiling() or dynamo.is_watching():
            return
        with contained("the check of a model's inputs"):
            running = watch.current()
            if output and running is not None and running.state is self._state:
                private.pop_mode()
                if output[0] is not None and not self._state.needed_repair:
                    self._harmless.add(self._pattern)
            elif not output and running is None and not forward.stands_aside():
                self._before(model, args, kwargs)

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        weight = next(model.parameters(), None)
        if weight is None or not findings.is_accelerator(home := weight.device):
            return  # something else now offloads it
        if settled(args, home) and settled(kwargs.values(), home):
            return
        pattern = tuple(tensor.device != home and not is_host_scalar(tensor) for tensor in tensors_in((args, kwargs)))
        if any(pattern) and pattern not in self._harmless:
            self._pattern = pattern
            private.push_mode(watch.Watch(self._state, home=home))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Greeter":
        return type(self)(Placement(self._state.path, self._state.model))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model must load without this package, so it gets a function that does nothing."""
        return functools.partial, (contextlib.nullcontext.__exit__,)


class _WrapperGreeter(_Greeter):
    """For a module with no device_map of its own, around a model that is split."""

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inner = next(filter(None, map(placement_of, model.modules())), None)
        if inner is not None and inner.spans:
            aliases.end_call()
            private.push_mode(watch.Watch(self._state, inner.layout.slots if inner.layout else ()))


def adopt(model: nn.Module) -> None:
    release(model)
    state = Placement(model=type(model).__name__)
    _greet(model, _Greeter(state))
    for path, part in _parts_called_first(model):
        _greet(part, _Greeter(Placement(path, state.model, state.said)))


def adopt_wrapper(wrapper: nn.Module, model: nn.Module, config: object) -> None:
    """accelerate's `unwrap_model` cannot restore a replaced `forward`, so this too uses torch's hooks."""
    if (state := placement_of(model)) and state.spans:
        state.mixes_in_generate |= bool(getattr(config, "is_prompt_learning", False))
        _greet(wrapper, _WrapperGreeter(Placement(model=type(wrapper).__name__, said=state.said)))


def release(model: nn.Module) -> None:
    if private.drop_call_hooks(model, _Greeter):
        for part in model.modules():
            private.drop_call_hooks(part, _Greeter)


def _greet(module: nn.Module, greeter: _Greeter) -> None:
    if not isinstance(module, ScriptModule):
        module.register_forward_pre_hook(greeter, with_kwargs=True)
        module.register_forward_hook(greeter, with_kwargs=True, always_call=True)


def _parts_called_first(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """`encode`, `decode` and the `generate` of an encoder-decoder hand their inputs to a part, not to the model."""
    if hasattr(type(model), "encode") or hasattr(type(model), "decode"):
        parts = list(model.named_children())
    else:
        parts = [(path, part) for path, part in model.named_modules() if path in ("encoder", "model.encoder")]
        parts = parts if hasattr(type(model), "generate") else []
    return [(path, part) for path, part in parts if not any(isinstance(each, FUSED) for each in part.modules())]
