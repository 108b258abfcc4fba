"""Covers library code around a split model that mixes tensors from its devices: `generate`, and peft's wrapper."""

import inspect
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..compat import dynamo, huggingface, torch_internals
from ..tensors.nested import tensors_in
from . import aliases, entry_points, forward, messages, retry_mode
from .arguments import Arguments, is_host_scalar
from .module_call import explain
from .placement import Placement, placement_of
from .retry_mode import RetryMode

GENERATE = "generate"


def adopt_generate(model: nn.Module, state: Placement) -> None:
    if GENERATE not in model.__dict__ and inspect.isfunction(inspect.getattr_static(type(model), GENERATE, None)):
        entry_points.install_bound(model, GENERATE, _generate)
    whole = getattr(model, huggingface.NO_SPLIT_MODULES, None) or ()
    layers = [placement_of(module) for module in model.modules() if type(module).__name__ in whole]
    state.mixes_in_generate |= any(layer and len(layer.devices or ()) > 1 for layer in layers)


def _generate(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    method, state = entry_points.behind(model, GENERATE, None), placement_of(model)
    if state is None or is_dynamo_compiling() or forward.is_inactive():
        return method(*args, **kwargs)
    if _needs_retry_mode(model, state, (args, kwargs)):
        return forward.entered(model, GENERATE, None, *args, **kwargs)
    try:
        return method(*args, **kwargs)
    except RuntimeError as error:
        if state.layout is not None:
            explain(error, state, state.layout, (args, kwargs))
        raise


def _needs_retry_mode(model: nn.Module, state: Placement, arguments: Arguments) -> bool:
    """Returns whether `generate` may make tensors on the wrong device.

    If not it runs unchanged, since it may compile.
    """
    devices = {tensor.device for tensor in tensors_in(arguments) if not is_host_scalar(tensor)}
    if any(device.type == "meta" for device in devices):
        messages.meta_input(state)
    first = next(model.parameters(), None)
    elsewhere = first is not None and (first.is_meta or not devices <= {first.device})
    return state.always_checked or ((elsewhere or state.mixes_in_generate) and not dynamo.is_compiled(model))


def adopt_peft_wrapper(wrapper: nn.Module, model: nn.Module, config: object) -> None:
    """Runs a peft wrapper under the retry mode, if it computes anything itself.

    This intercepts `_call_impl`, because `unwrap_model` cannot restore a replaced `forward`.
    """
    computes = getattr(config, "peft_type", None) != "LORA"  # LoRA's wrapper only passes its arguments on
    if computes and (state := placement_of(model)) and state.spans:
        state.mixes_in_generate |= bool(getattr(config, "is_prompt_learning", False))
        entry_points.install_bound(wrapper, torch_internals.CALL, _call_wrapper)


@dynamo.only_inlined()
def _call_wrapper(wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(type(wrapper), torch_internals.CALL)
    if is_dynamo_compiling() or dynamo.evaluator() is not None or forward.is_inactive() or retry_mode.current():
        return method(wrapper, *args, **kwargs)
    model = next(filter(placement_of, wrapper.modules()), wrapper)
    if model is wrapper or not (inner := placement_of(model)) or any(map(dynamo.is_compiled, (wrapper, model))):
        return method(wrapper, *args, **kwargs)
    aliases.end_call()
    state = Placement(model=type(wrapper).__name__, reported=inner.reported)
    return RetryMode(state, inner.layout.slots if inner.layout else ()).over(method, (wrapper, *args), kwargs)
