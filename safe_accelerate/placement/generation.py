"""A library's `generate`. It makes its tensors on `model.device`, which it takes for the device of its inputs.

Where that holds it runs unwatched, since it may compile the model, and its loop has many small operations.
"""

import inspect
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from . import dynamo, entries, findings, forward
from .nested import Arguments, is_host_scalar, tensors_in
from .state import Placement, placement_of
from .visit import explain

_NAME = "generate"


def take_over(model: nn.Module, state: Placement) -> None:
    if _NAME not in model.__dict__ and inspect.isfunction(inspect.getattr_static(type(model), _NAME, None)):
        entries.install_bound(model, _NAME, _generate)
    whole = getattr(model, "_no_split_modules", None) or ()
    layers = [placement_of(module) for module in model.modules() if type(module).__name__ in whole]
    state.mixes_in_generate |= any(layer and len(layer.devices or ()) > 1 for layer in layers)


def release(model: nn.Module) -> None:
    entries.remove_bound(model, _NAME)


def _generate(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    method, state = entries.behind(model, _NAME, None), placement_of(model)
    if state is None or is_dynamo_compiling() or forward.stands_aside():
        return method(*args, **kwargs)
    if _needs_watch(model, state, (args, kwargs)):
        return forward.entered(model, _NAME, None, *args, **kwargs)
    try:
        return method(*args, **kwargs)
    except RuntimeError as error:
        if state.layout is not None:
            explain(error, state, state.layout, (args, kwargs))
        raise


def _needs_watch(model: nn.Module, state: Placement, arguments: Arguments) -> bool:
    devices = {tensor.device for tensor in tensors_in(arguments) if not is_host_scalar(tensor)}
    if any(device.type == "meta" for device in devices):
        findings.meta_input(state)
    first = next(model.parameters(), None)
    elsewhere = first is not None and (first.is_meta or not devices <= {first.device})
    return state.distrusted or ((elsewhere or state.mixes_in_generate) and not dynamo.is_compiled(model))
