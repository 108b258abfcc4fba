"""Moving the arguments of a call to a device, and passing on to the caller what the callee did to the copies."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import Tensor

from . import peers
from .copies import Copy

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
ATOMS = frozenset({type(None), bool, int, float, str, bytes, slice, torch.Size, torch.dtype, torch.device})
_CONTAINERS = (tuple, list, dict, Mapping)  # dict is only there to be tested first: an abstract class is slow


def settled(values: Iterable[Any], device: torch.device) -> bool:
    """The quick test for the usual call. False only means that a `Move` has to look."""
    for value in values:
        kind = type(value)
        if kind is Tensor:
            if value.device != device:
                return False
        elif kind not in ATOMS and not (kind is tuple and settled(value, device)):
            return False
    return True


def keywords_settled(kwargs: dict[str, Any], device: torch.device, skip_keys: Collection[str]) -> bool:
    values = [value for key, value in kwargs.items() if key not in skip_keys] if skip_keys else kwargs.values()
    return settled(values, device)


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) not in ATOMS and (parts := _parts(value)):
        seen = set() if seen is None else seen
        if id(value) not in seen:
            seen.add(id(value))
            for part in parts.values():
                yield from tensors_in(part, seen)


def is_host_scalar(tensor: Tensor) -> bool:
    """Kernels take these on any device."""
    return tensor.is_cpu and tensor.ndim == 0


def _is_record(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Mapping)


def _holds_layers(container: Any) -> bool:
    """State for layers on several accelerators. Copying all of it to each would exhaust their memory."""
    fields = _is_record(container)
    tensors = _parts(container).values() if fields else tensors_in(container)
    return len({tensor.device for tensor in tensors if isinstance(tensor, Tensor) and not tensor.is_cpu}) > 1


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if _is_record(value):
        slots = {
            field.name: getattr(value, field.name) for field in dataclasses.fields(value) if hasattr(value, field.name)
        }
        return slots | getattr(value, "__dict__", {})
    return {}


def _rebuilt(original: Any, parts: dict[Any, Any]) -> Any:
    kind = type(original)
    if isinstance(original, tuple | list):
        return kind(*parts.values()) if hasattr(original, "_fields") else kind(list(parts.values()))
    if isinstance(original, Mapping) and not isinstance(original, defaultdict):
        try:
            return kind(parts)
        except TypeError:
            if not isinstance(original, dict):
                raise  # a shallow copy of it could share its storage with the caller's
    twin = shallow_copy(original)
    refill(twin, parts)
    return twin


def refill(container: Any, parts: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = parts.values()
    elif _is_record(container):
        for name, part in parts.items():
            object.__setattr__(container, name, part)  # it may be frozen
    else:
        for key in [key for key in container if key not in parts]:
            del container[key]
        for key, part in parts.items():
            container[key] = part


def _same(parts: dict[Any, Any], others: dict[Any, Any]) -> bool:
    return parts.keys() == others.keys() and all(part is others[key] for key, part in parts.items())


class Move:
    """One move of nested values. Whatever holds nothing that moves is passed on as the same object."""

    def __init__(self, device: torch.device, load: Callable[[Tensor], Tensor] | None = None, records: bool = True):
        self.left_behind = False  # the callee can reach a tensor that is still elsewhere
        self._device = device
        self._load = load
        self._records = records
        self._in_record = False
        self._moved: dict[int, Any] = {}
        self._tuples: dict[int, Any] = {}  # by the id of the twin
        self.copies: list[Copy] = []
        self.containers: list[tuple[Any, Any, dict[Any, Any]]] = []

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], skip_keys: Collection[str]) -> Arguments:
        """As upstream, `skip_keys` holds at any depth of the keyword arguments, and not in the positional ones."""
        if kwargs:
            kwargs = {key: value if key in skip_keys else self.value(value, skip_keys) for key, value in kwargs.items()}
        return tuple(map(self.value, args)), kwargs

    def value(self, value: Any, skip_keys: Collection[str] = ()) -> Any:
        if type(value) in ATOMS:
            return value
        if isinstance(value, Tensor):
            return value if value.device == self._device else self._tensor(value)
        if type(value) is tuple and settled(value, self._device):
            return value
        if hasattr(value, "to") and not (self._in_record or isinstance(value, type)):
            try:
                return value.to(self._device, non_blocking=False)
            except TypeError:
                return value.to(self._device)
        if isinstance(value, _CONTAINERS):
            return self._container(value, skip_keys)
        if self._records and _is_record(value):
            return self._record(value, skip_keys)
        # Any other object may be shared state, such as a cache with each layer on its own device.
        for part in getattr(value, "__dict__", {}).values():
            if type(part) not in ATOMS and isinstance(part, Tensor) and part.device != self._device:
                self.left_behind = True
        return value

    def _tensor(self, tensor: Tensor) -> Tensor:
        if self._in_record and tensor.is_cpu:
            # Upstream never looks in here, so working code may count on lengths and the like staying on the host.
            self.left_behind = True
            return tensor
        return self._copy(tensor)

    def _copy(self, tensor: Tensor) -> Tensor:
        """A tensor given twice is copied twice, as upstream does. One copy would sum its gradients in another order."""
        self.copies.append(copy := Copy(tensor, self._send))
        return copy.twin

    def _send(self, tensor: Tensor) -> Tensor:
        return peers.send(self._load(tensor) if self._load and tensor.is_meta else tensor, self._device)

    def _record(self, record: Any, skip_keys: Collection[str]) -> Any:
        outer, self._in_record = self._in_record, True
        try:
            return self._container(record, skip_keys)
        finally:
            self._in_record = outer

    def _container(self, container: Any, skip_keys: Collection[str]) -> Any:
        if id(container) in self._moved:
            return self._moved[id(container)]
        if self._in_record and _holds_layers(container):
            self.left_behind = True
            return container
        self._moved[id(container)] = container  # it may hold itself
        parts = _parts(container)
        moved = {key: part if key in skip_keys else self.value(part, skip_keys) for key, part in parts.items()}
        if _same(parts, moved):
            del self._moved[id(container)]
            return container
        twin = self._moved[id(container)] = _rebuilt(container, moved)
        if type(container) is not tuple:  # nothing can change it
            self.containers.append((container, twin, _parts(twin)))
        else:
            self._tuples[id(twin)] = container
        return twin

    def restore(self, output: Any) -> tuple[Any, list[Any]]:
        """Apply the callee's changes to the caller's containers. Returns the output, and the containers changed."""
        originals = {id(copy.twin): copy.original for copy in self.copies}
        originals |= self._tuples | {id(twin): container for container, twin, _ in self.containers}
        changed = []
        for container, twin, before in self.containers:
            if not _same(before, after := _parts(twin)):
                refill(container, {key: originals.get(id(part), part) for key, part in after.items()})
                changed.append(container)
        # Upstream hands a dataclass on as it is, so the caller expects its own back.
        if records := {id(twin): record for record, twin, _ in self.containers if _is_record(record)}:
            output = _swapped(output, records)
        return output, changed


def _swapped(value: Any, swaps: dict[int, Any]) -> Any:
    if id(value) not in swaps:
        swaps[id(value)] = value  # it may hold itself
        parts = _parts(value) if isinstance(value, _CONTAINERS) else {}
        if not _same(parts, swapped := {key: _swapped(part, swaps) for key, part in parts.items()}):
            swaps[id(value)] = _rebuilt(value, swapped)
    return swaps[id(value)]
