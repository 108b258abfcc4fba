"""Looking for tensors inside objects that are never moved, such as a cache. It bypasses their methods."""

from collections.abc import Iterable
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .nested import ATOMS

_DEPTH = 6  # a tuple, an encoder-decoder's cache, its decoder's, the list of layers, a layer, a tensor
_WIDTH = 512
_CODE = (type, ModuleType, FunctionType, MethodType, nn.Module)
_MACHINERY = frozenset(vars(nn.Module())) - {"_buffers"} | {"_hf_hook", "_old_forward", "forward", "_safe_placement"}


def tensors_behind(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for _ in range(_DEPTH):
        inner: list[Any] = []
        for value in values:
            kind = type(value)  # not isinstance, which asks a proxy for its class
            if kind in ATOMS:
                continue
            if issubclass(kind, Tensor):
                found.append(value)
            elif len(inner) < 8 * _WIDTH:
                inner += islice(_parts(value, kind), _WIDTH)
        if not (values := inner):
            break
    return found


def attributes_below(module: nn.Module) -> list[Any]:
    return [value for each in module.modules() for name, value in list(vars(each).items()) if name not in _MACHINERY]


def _parts(value: Any, kind: type) -> Iterable[Any]:
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list):
        return list.__iter__(value)
    if issubclass(kind, tuple):
        return tuple.__iter__(value)
    if issubclass(kind, _CODE) or not kind.__dictoffset__:
        return ()
    try:
        return dict.values(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError, ValueError):  # a proxy with no target yet, or with a class as its target
        return ()
