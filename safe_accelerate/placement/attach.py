"""Taking over the modules that accelerate hooks, and letting go of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import settings
from ..messages import contained
from . import entries, findings, forward, generation, layout, peers, private, upstream
from .state import ATTRIBUTE, ensure_placement


def before_hook(module: nn.Module) -> None:
    """Keep accelerate from taking our entry for the module's own forward."""
    entries.remove(module, forward.entered, ["forward"])


def after_hook(module: nn.Module) -> None:
    layout.invalidate()
    installed = module.__dict__.get("forward")
    if type(installed) is functools.partial and any(map(upstream.aligns, upstream.hooks_of(module))):
        ours = functools.partial(forward.hooked_forward, module)
        module.__dict__["forward"] = functools.update_wrapper(ours, module.__dict__["_old_forward"])
        ensure_placement(module)


def release(module: nn.Module) -> None:
    if module.__dict__.pop(ATTRIBUTE, None) is not None:
        layout.invalidate()
        entries.remove(module, forward.entered, module.__dict__)
        generation.release(module)
        entries.remove(module, _convert, [private.CONVERT])
        for name in [name for name, value in module.__dict__.items() if type(value) is _Mover]:
            del module.__dict__[name]


def adopt(model: nn.Module) -> None:
    """Take over a model that accelerate has just dispatched or offloaded."""
    state = ensure_placement(model)
    state.path, state.model, state.said = "", type(model).__name__, set()
    forward.survey(model, dispatching=True)
    if settings.current.observe:
        peers.any_corrupt(state.devices or (), state.devices or ())
        return
    generation.take_over(model, state)
    if private.CONVERT not in model.__dict__ and hasattr(model, private.CONVERT):
        entries.install(model, private.CONVERT, _convert)
    for name, value in list(model.__dict__.items()):
        if hasattr(nn.Module, name) and _is_upstream_mover(value):
            model.__dict__[name] = _Mover(model, name, value)


def _is_upstream_mover(value: Any) -> bool:
    code = getattr(value, "__code__", None)
    return code is not None and value.__globals__.get("__name__") == "accelerate.big_modeling"


def _convert(
    model: nn.Module, name: str, shadowed: None, conversion: Callable[[Tensor], Tensor], /, *args: Any, **kwargs: Any
) -> Any:
    """Pipelines and compiled code read the hooks without calling us, so a move updates them at once."""
    apply = entries.behind(model, name, shadowed)
    if forward.stands_aside() or ATTRIBUTE not in model.__dict__:
        return apply(conversion, *args, **kwargs)
    # to_empty() comes here too, so a result that differs from its source proves nothing.
    result = apply(functools.partial(peers.convert, conversion, keeps_values=False), *args, **kwargs)
    with contained("the survey of a split model"):
        forward.survey(model)
    return result


class _Mover:
    """accelerate's `model.to` is a closure, so on a deep copy it would move the original. This one is rebound."""

    _accelerate_added_attribute = True  # remove_hook_from_module looks for it

    def __init__(self, model: nn.Module, name: str, upstream_mover: Callable[..., Any] | None) -> None:
        self._model, self._upstream = model, upstream_mover
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._upstream is not None:
            return self._upstream(*args, **kwargs)
        for path, parameter in self._model.named_parameters():
            if parameter.is_meta:
                state = ensure_placement(self._model)
                summary = f"{state.name} cannot be moved, because {path} is offloaded."
                findings.refuse(state, summary, findings.keep_resident(path, None), [torch.device("meta")])
        return entries.behind(self._model, self.__name__, None)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mover, (self._model, self.__name__, None)
