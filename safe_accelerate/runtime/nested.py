"""The walker of nested values: tuples, lists, mappings and dataclasses, and what lies behind other objects."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import copy as shallow_copy
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

ATOMS = frozenset({type(None), bool, int, float, str, bytes, slice, torch.Size, torch.dtype, torch.device})
CONTAINERS = (tuple, list, dict, Mapping)  # dict is only there to be tested first: an abstract class is slow
_CODE = (type, ModuleType, FunctionType, MethodType, nn.Module)
_DEPTH = 6  # a tuple, an encoder-decoder's cache, its decoder's, the list of layers, a layer, a tensor
_WIDTH = 512


def is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Mapping)


def children(value: Any) -> dict[Any, Any]:
    """By index, key or field. dynamo traces this for lists, tuples and dicts."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, (dict, Mapping)):
        return dict(value.items())
    if not is_dataclass(value):
        return {}
    slots = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)}
    return slots | getattr(value, "__dict__", {})


def leaves(value: Any, in_dataclasses: bool = False) -> list[Any]:
    """In order, and each as often as it occurs."""
    found: list[Any] = []
    _collect((value,), found, in_dataclasses, ())
    return found


def _collect(parts: Iterable[Any], found: list[Any], in_dataclasses: bool, outer: tuple[int, ...]) -> None:
    for part in parts:
        is_leaf = (kind := type(part)) is Tensor or kind in ATOMS
        if is_leaf or not (isinstance(part, CONTAINERS) or (in_dataclasses and is_dataclass(part))):
            found.append(part)
        elif id(part) not in outer:  # it may hold itself
            _collect(part if kind is tuple else children(part).values(), found, in_dataclasses, (*outer, id(part)))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value, in_dataclasses=True) if isinstance(leaf, Tensor)]


def substitute(value: Any, replace: Callable[[Any], Any], _outer: tuple[int, ...] = ()) -> Any:
    """Replaces each leaf, a dataclass being one. A container in which nothing changes stays the same object."""
    if not isinstance(value, CONTAINERS):
        return replace(value)
    parts = {} if id(value) in _outer else children(value)
    replaced = {key: substitute(part, replace, (*_outer, id(value))) for key, part in parts.items()}
    return value if are_same(parts, replaced) else rebuilt(value, replaced)


def are_same(parts: dict[Any, Any], others: dict[Any, Any]) -> bool:
    return parts.keys() == others.keys() and all(part is others[key] for key, part in parts.items())


def rebuilt(original: Any, parts: dict[Any, Any]) -> Any:
    """A new container of the same type."""
    kind = type(original)
    if isinstance(original, tuple | list):
        return kind(*parts.values()) if hasattr(original, "_fields") else kind(list(parts.values()))
    if isinstance(original, Mapping) and not isinstance(original, defaultdict):
        try:
            return kind(parts)
        except TypeError:
            if not isinstance(original, dict):
                raise  # a shallow copy of it could share its storage with the caller's
    refill(twin := shallow_copy(original), parts)
    return twin


def refill(container: Any, parts: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = parts.values()
    elif is_dataclass(container):
        for name, part in parts.items():
            object.__setattr__(container, name, part)  # it may be frozen
    else:
        for key in [key for key in container if key not in parts]:
            del container[key]
        for key, part in parts.items():
            container[key] = part


def tensors_behind(values: Iterable[Any]) -> list[Tensor]:
    """Also inside any other object, such as a cache, to a bounded depth and width. It runs none of their methods."""
    found: list[Tensor] = []
    for _ in range(_DEPTH):
        inner: list[Any] = []
        for value in values:
            if (kind := type(value)) in ATOMS:  # not isinstance, which asks a proxy for its class
                continue
            if issubclass(kind, Tensor):
                found.append(value)
            elif len(inner) < 8 * _WIDTH:
                inner += islice(_stored_in(value, kind), _WIDTH)
        if not (values := inner):
            break
    return found


def _stored_in(value: Any, kind: type) -> Iterable[Any]:
    if issubclass(kind, (list, tuple)):
        return list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
    if not issubclass(kind, dict) and (issubclass(kind, _CODE) or not kind.__dictoffset__):
        return ()
    try:
        return dict.values(value if issubclass(kind, dict) else object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError, ValueError):  # a proxy with no target yet, or with a class as its target
        return ()
