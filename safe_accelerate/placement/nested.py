"""Moving the arguments of a call to a device, and passing on to the caller what the callee did to the copies."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from . import peers, private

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


def trackable_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that counts the writes to it, even in inference mode."""
    if not torch.is_inference_mode_enabled():
        return peers.send(tensor, device)
    with torch.inference_mode(False), torch.no_grad():
        return peers.send(tensor, device)


def _is_record(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Mapping)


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
    twin = copy.copy(original)
    _refill(twin, parts)
    return twin


def _refill(container: Any, parts: dict[Any, Any]) -> None:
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
        self._tensors: list[tuple[Tensor, Tensor, int | None]] = []
        self._containers: list[tuple[Any, Any, dict[Any, Any]]] = []

    def arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], skip_keys: Collection[str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As upstream, `skip_keys` holds at any depth of the keyword arguments, and not in the positional ones."""
        moved = {key: value if key in skip_keys else self.value(value, skip_keys) for key, value in kwargs.items()}
        return tuple([self.value(value, ()) for value in args]), moved

    def value(self, value: Any, skip_keys: Collection[str]) -> Any:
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
        if id(tensor) not in self._moved:
            source = self._load(tensor) if self._load and tensor.is_meta else tensor
            twin = self._moved[id(tensor)] = trackable_copy(source, self._device)
            self._tensors.append((tensor, twin, private.version(twin)))
        return self._moved[id(tensor)]  # type: ignore[no-any-return]

    def _record(self, record: Any, skip_keys: Collection[str]) -> Any:
        if self._in_record:
            return self._container(record, skip_keys)
        if len({tensor.device for tensor in tensors_in(record) if not tensor.is_cpu}) > 1:
            self.left_behind = True  # state for several layers: copying all of it to each would exhaust memory
            return record
        self._in_record = True
        try:
            return self._container(record, skip_keys)
        finally:
            self._in_record = False

    def _container(self, container: Any, skip_keys: Collection[str]) -> Any:
        if id(container) in self._moved:
            return self._moved[id(container)]
        self._moved[id(container)] = container  # it may hold itself
        parts = _parts(container)
        moved = {key: part if key in skip_keys else self.value(part, skip_keys) for key, part in parts.items()}
        if _same(parts, moved):
            del self._moved[id(container)]
            return container
        twin = self._moved[id(container)] = _rebuilt(container, moved)
        self._containers.append((container, twin, _parts(twin)))
        return twin

    def write_back(self) -> list[Tensor]:
        """Apply the callee's writes to the caller's objects. Returns the tensors that could not take them."""
        refused = []
        # A write to a result that autograd has saved would end, at backward, a job that upstream lets run.
        for tensor, twin, version in self._tensors:
            if private.version(twin) != version and (
                private.is_saved_by_its_maker(tensor) or not write_into(tensor, twin)
            ):
                refused.append(tensor)
        if self._containers:
            originals = {id(twin): original for original, twin, _ in (*self._tensors, *self._containers)}
            for container, twin, before in self._containers:
                if not _same(before, after := _parts(twin)):
                    _refill(container, {key: originals.get(id(part), part) for key, part in after.items()})
        return refused


def write_into(tensor: Tensor, twin: Tensor) -> bool:
    if tensor.is_meta or tensor.shape != twin.shape:
        return False
    # A write that autograd did not see, like an update of statistics, must stay unseen.
    recorded = twin.grad_fn is not None and not twin.grad_fn.name().startswith("ToCopy")
    try:
        with torch.set_grad_enabled(recorded and torch.is_grad_enabled()):
            tensor.copy_(peers.send(twin, tensor.device))
    except RuntimeError:
        return False  # a leaf that needs a gradient, or an expanded view: one device would have refused the write
    return True
