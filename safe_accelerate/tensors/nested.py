"""Walks nested values: tuples, lists, mappings and dataclasses, and the attributes of other objects."""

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
CONTAINERS = (tuple, list, dict, Mapping)  # dict comes before Mapping because testing an abstract class is slow
_CODE = (type, ModuleType, FunctionType, MethodType, nn.Module)
_DEPTH = 6  # a tuple, an encoder-decoder's cache, its decoder's, the list of layers, a layer, a tensor
_WIDTH = 512


def is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Mapping)


def children(value: Any) -> dict[Any, Any]:
    """Returns a container's values by index, key or field. dynamo traces this for lists, tuples and dicts."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, (dict, Mapping)):
        return dict(value.items())
    if not is_dataclass(value):
        return {}
    slots = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if hasattr(value, each.name)}
    return slots | getattr(value, "__dict__", {})


def leaves(value: Any) -> list[Any]:
    """Returns the leaves as accelerate's operations visit them: in order, with repeats, and a dataclass as one leaf."""
    return _collect((value,), [], {}, as_upstream=True)


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors in a nested value, including those in dataclasses. Each container is entered only once."""
    return [leaf for leaf in _collect((value,), [], {}, as_upstream=False) if isinstance(leaf, Tensor)]


def _collect(parts: Iterable[Any], found: list[Any], entered: dict[int, Any], as_upstream: bool) -> list[Any]:
    for part in parts:
        is_leaf = (kind := type(part)) in ATOMS or isinstance(part, Tensor)
        if is_leaf or not (isinstance(part, CONTAINERS) or (not as_upstream and is_dataclass(part))):
            found.append(part)
        elif id(part) not in entered:
            entered[id(part)] = part
            _collect(part if kind is tuple else children(part).values(), found, entered, as_upstream)
            if as_upstream:
                del entered[id(part)]
    return found


def _plain(original: Any, parts: dict[Any, Any]) -> Any:
    return parts if isinstance(original, Mapping) else (list if isinstance(original, list) else tuple)(parts.values())


def substitute(
    value: Any, replace: Callable[[Any], Any], rebuild: Any = _plain, _done: dict[int, Any] | None = None
) -> Any:
    """Applies `replace` to each leaf, a dataclass being a leaf. A container in which nothing changes is not copied."""
    if not isinstance(value, CONTAINERS):
        return replace(value)
    if id(value) not in (done := {} if _done is None else _done):
        # The container may hold itself, and must stay alive so that its id is not reused.
        parts, done[id(value)] = children(value), (value, value)
        replaced = {key: substitute(part, replace, rebuild, done) for key, part in parts.items()}
        done[id(value)] = value, value if are_same(parts, replaced) else rebuild(value, replaced)
    return done[id(value)][1]


def are_same(parts: dict[Any, Any], others: dict[Any, Any]) -> bool:
    return parts.keys() == others.keys() and all(part is others[key] for key, part in parts.items())


def rebuilt(original: Any, parts: dict[Any, Any]) -> Any:
    """Returns a new container of the same type as `original` that holds `parts`."""
    kind = type(original)
    if isinstance(original, tuple | list):
        return kind(*parts.values()) if hasattr(original, "_fields") else kind(list(parts.values()))
    if isinstance(original, Mapping) and not isinstance(original, defaultdict):
        try:
            return kind(parts)
        except TypeError:
            if not isinstance(original, dict):
                raise  # A shallow copy of such a mapping could share its storage with the caller's.
    refill(twin := shallow_copy(original), parts)
    return twin


def refill(container: Any, parts: dict[Any, Any]) -> None:
    """Replaces the contents of a list, mapping or dataclass with `parts`, in place."""
    if isinstance(container, list):
        container[:] = parts.values()
    elif is_dataclass(container):
        for name, part in parts.items():
            object.__setattr__(container, name, part)  # The dataclass may be frozen.
    else:
        for key in [key for key in container if key not in parts]:
            del container[key]
        for key, part in parts.items():
            container[key] = part


def tensors_behind(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors inside any objects, such as a cache, to a bounded depth and width.

    No user method is called.
    """
    found: list[Tensor] = []
    for _ in range(_DEPTH):
        inner: list[Any] = []
        for value in values:
            if (kind := type(value)) in ATOMS:  # isinstance is avoided because it would ask a proxy for its class.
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
