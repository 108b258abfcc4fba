"""A library's `generate`. It makes its tensors on `model.device`, which it takes for the device of its inputs.

Where that holds it runs unwatched, since it may compile the model, and its loop has many small operations.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import settings
from . import entries, findings, forward
from .nested import Arguments, is_host_scalar, tensors_in
from .state import Placement, placement_of
from .visit import explain

NAME = "generate"


def take_over(model: nn.Module, state: Placement) -> None:
    method = model.__dict__.get(NAME)
    if not callable(getattr(type(model), NAME, None)) or entries.leads_to(method, forward.entered):
        return
    if not entries.leads_to(method, generate):
        entries.install(model, NAME, generate)
    whole = getattr(model, "_no_split_modules", None) or ()
    layers = [placement_of(module) for module in model.modules() if type(module).__name__ in whole]
    state.mixes_in_generate |= any(layer and len(layer.devices or ()) > 1 for layer in layers)


def generate(model: nn.Module, name: str, shadowed: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    method, state = entries.behind(model, name, shadowed), placement_of(model)
    if state is None or is_dynamo_compiling() or forward.stands_aside():
        return method(*args, **kwargs)
    if _needs_watch(model, state, (args, kwargs)):
        return forward.entered(model, name, shadowed, *args, **kwargs)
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
    return (elsewhere or state.distrusted or state.mixes_in_generate) and not settings.current.observe
