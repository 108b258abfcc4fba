"""peft's wrapper. It is made after dispatch, and its own code mixes tensors from all of the model's devices."""

from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from . import aliases, dynamo, entries, forward, private, watch
from .state import Placement, placement_of


def adopt(wrapper: nn.Module, model: nn.Module, config: object) -> None:
    """accelerate's `unwrap_model` cannot restore a replaced `forward`, so this stands in front of the whole call."""
    computes = getattr(config, "peft_type", None) != "LORA"  # LoRA's wrapper only passes its arguments on
    if computes and (state := placement_of(model)) and state.spans:
        state.mixes_in_generate |= bool(getattr(config, "is_prompt_learning", False))
        entries.install_bound(wrapper, private.CALL, _call)


@dynamo.only_inlined()
def _call(wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    method = getattr(type(wrapper), private.CALL)
    if is_dynamo_compiling() or dynamo.evaluator() is not None or forward.stands_aside() or watch.current():
        return method(wrapper, *args, **kwargs)
    model = next(filter(placement_of, wrapper.modules()), wrapper)
    if model is wrapper or not (inner := placement_of(model)) or any(map(dynamo.is_compiled, (wrapper, model))):
        return method(wrapper, *args, **kwargs)
    aliases.end_call()
    state = Placement(model=type(wrapper).__name__, said=inner.said)
    return watch.Watch(state, inner.layout.slots if inner.layout else ()).over(method, (wrapper, *args), kwargs)
