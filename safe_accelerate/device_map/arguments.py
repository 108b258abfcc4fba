"""Moves a call's arguments to a device, and passes the callee's changes to the copies back to the caller."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from ..tensors import nested
from ..tensors.nested import ATOMS, CONTAINERS
from . import peer_copies
from .writes import Copy

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Arguments = tuple[Args, Kwargs]
Loader = Callable[[Tensor], Tensor] | None  # gives the values behind a placeholder


def all_on(values: Iterable[Any], device: torch.device) -> bool:
    """Returns True if the values certainly need no move. False only means that a `Move` has to look more closely."""
    for value in values:
        kind = type(value)
        if kind is Tensor:
            if value.device != device:
                return False
        elif kind not in ATOMS and not (kind is tuple and all_on(value, device)):
            return False
    return True


def keywords_all_on(kwargs: Kwargs, device: torch.device, skip_keys: Collection[str]) -> bool:
    values = [value for key, value in kwargs.items() if key not in skip_keys] if skip_keys else kwargs.values()
    return all_on(values, device)


def is_host_scalar(tensor: Tensor) -> bool:
    """Returns whether this is a zero-dimensional CPU tensor, which kernels accept on any device."""
    return tensor.is_cpu and tensor.ndim == 0


def _holds_layers(container: Any) -> bool:
    """Returns whether the container holds tensors on several accelerators, as state for several layers does.

    Copying all of it to each device would exhaust their memory.
    """
    fields = nested.is_dataclass(container)
    tensors = nested.children(container).values() if fields else nested.tensors_in(container)
    return len({tensor.device for tensor in tensors if isinstance(tensor, Tensor) and not tensor.is_cpu}) > 1


class Move:
    """One move of nested values to a device. A container in which nothing moves is passed on as the same object."""

    def __init__(self, device: torch.device, load: Loader = None, in_dataclasses: bool = True) -> None:
        self.left_behind = False  # the callee can reach a tensor that is still elsewhere
        self._device = device
        self._load = load
        self._dataclasses = in_dataclasses
        self._in_dataclass = False
        self._moved: dict[int, Any] = {}
        self._tuples: dict[int, Any] = {}  # by the id of the twin
        self.copies: list[Copy] = []
        self.containers: list[tuple[Any, Any, dict[Any, Any]]] = []

    def arguments(self, args: Args, kwargs: Kwargs, skip_keys: Collection[str]) -> Arguments:
        """Returns the moved arguments.

        As in upstream, `skip_keys` applies at any depth, but only inside keyword arguments.
        """
        if kwargs:
            kwargs = {key: value if key in skip_keys else self.value(value, skip_keys) for key, value in kwargs.items()}
        return tuple(map(self.value, args)), kwargs

    def value(self, value: Any, skip_keys: Collection[str] = ()) -> Any:
        if type(value) in ATOMS:
            return value
        if isinstance(value, Tensor):
            return value if value.device == self._device else self._tensor(value)
        if type(value) is tuple and all_on(value, self._device):
            return value
        if hasattr(value, "to") and not (self._in_dataclass or isinstance(value, type)):
            try:
                return value.to(self._device, non_blocking=False)
            except TypeError:
                return value.to(self._device)
        if isinstance(value, CONTAINERS):
            return self._container(value, skip_keys)
        if self._dataclasses and nested.is_dataclass(value):
            return self._dataclass(value, skip_keys)
        # Any other object may be shared state, such as a cache with each layer on its own device.
        for part in getattr(value, "__dict__", {}).values():
            if type(part) not in ATOMS and isinstance(part, Tensor) and part.device != self._device:
                self.left_behind = True
        return value

    def _tensor(self, tensor: Tensor) -> Tensor:
        if self._in_dataclass and tensor.is_cpu:
            # Upstream never looks inside a dataclass, so working code may rely on lengths and the like staying on the
            # host.
            self.left_behind = True
            return tensor
        return self._copy(tensor)

    def _copy(self, tensor: Tensor) -> Tensor:
        """Copies a tensor each time it occurs, as upstream does. A shared copy would sum gradients in another order."""
        self.copies.append(copy := Copy(tensor, self._send))
        return copy.twin

    def _send(self, tensor: Tensor) -> Tensor:
        return peer_copies.send(self._load(tensor) if self._load and tensor.is_meta else tensor, self._device)

    def _dataclass(self, record: Any, skip_keys: Collection[str]) -> Any:
        outer, self._in_dataclass = self._in_dataclass, True
        try:
            return self._container(record, skip_keys)
        finally:
            self._in_dataclass = outer

    def _container(self, container: Any, skip_keys: Collection[str]) -> Any:
        if id(container) in self._moved:
            return self._moved[id(container)]
        if self._in_dataclass and _holds_layers(container):
            self.left_behind = True
            return container
        self._moved[id(container)] = container  # The container may hold itself.
        parts = nested.children(container)
        moved = {key: part if key in skip_keys else self.value(part, skip_keys) for key, part in parts.items()}
        if nested.are_same(parts, moved):
            del self._moved[id(container)]
            return container
        twin = self._moved[id(container)] = nested.rebuilt(container, moved)
        if type(container) is not tuple:  # A tuple cannot be changed, so it needs no write-back.
            self.containers.append((container, twin, nested.children(twin)))
        else:
            self._tuples[id(twin)] = container
        return twin

    def restore(self, output: Any) -> tuple[Any, list[Any]]:
        """Applies the callee's changes to the caller's containers. Returns the output and the changed containers."""
        originals = {id(copy.twin): copy.original for copy in self.copies}
        originals |= self._tuples | {id(twin): container for container, twin, _ in self.containers}
        changed = []
        for container, twin, before in self.containers:
            if not nested.are_same(before, after := nested.children(twin)):
                nested.refill(container, {key: originals.get(id(part), part) for key, part in after.items()})
                changed.append(container)
        # Upstream passes a dataclass on unchanged, so the caller expects its own object back.
        if records := {id(twin): record for record, twin, _ in self.containers if nested.is_dataclass(record)}:
            output = nested.substitute(output, lambda leaf: records.get(id(leaf), leaf), nested.rebuilt)
        return output, changed
