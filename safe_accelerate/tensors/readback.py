"""Copies values from a GPU asynchronously.

Reading them touches only host memory, so any thread may, without blocking.
"""

import cmath
import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..runtime import state
from ..system import signals
from . import weights

_SLOTS, _WIDTH = 2048, 2  # twice as many slots as CUDA can queue launches
_NOT_YET = -(2.0**-120)  # a float32 that no loss or sum will be


class _InFlight(deque["Readback"]):
    """Readbacks whose pinned buffers the training thread must free.

    Freeing calls CUDA, which the watchdog must not do.
    """


class Readback:
    """An asynchronous copy of some vectors to the host."""

    def __init__(self, vectors: list[Tensor]) -> None:
        self._values: list[Any] | None = None
        self._buffers: list[Tensor] = list(map(_to_host, vectors))
        in_flight = state.current[_InFlight]
        while in_flight and in_flight[0].read() is not None:
            in_flight.popleft()._buffers.clear()
        in_flight.append(self)

    def read(self) -> list[Any] | None:
        """Returns the vectors' values concatenated, or None until they have arrived."""
        buffers = [each.numpy() for each in self._buffers]
        if self._values is None and all(each[-1] for each in buffers):
            self._values = [value for each in buffers for value in each[:-1].tolist()]
        return self._values


def _to_host(vector: Tensor) -> Tensor:
    """Starts the copy and returns its buffer.

    An extra last element becomes 1 once the values have arrived, because a stream copies in order.
    """
    on_host = torch.zeros(len(vector) + 1, dtype=vector.dtype, device="cpu", pin_memory=vector.is_cuda)
    on_host[:-1].copy_(vector, non_blocking=vector.is_cuda)
    on_host[-1:].copy_(vector.new_ones(1), non_blocking=vector.is_cuda)
    return on_host


class AsyncScalar:
    """An asynchronous copy of one or two numbers.

    It needs no new pinned memory, so it is cheap enough for every step.
    """

    __slots__ = ("_slot", "_values")

    def __init__(self, values: Tensor) -> None:
        self._values: list[float] | None = None
        if values.is_cuda:
            self._slot = state.current[_Ring].put(values.detach().float(), self)
        else:
            self._values = values.view(-1).tolist() if values.ndim else [values.item()]

    def read(self) -> list[float] | None:
        """Returns the numbers, or None until they have arrived."""
        if self._values is None and _NOT_YET not in (values := self._slot.tolist()):
            self._values = self._values or values
        return self._values

    def is_nonfinite(self, position: int = 0) -> bool:
        """Returns whether the number at `position` has arrived, and is a NaN or an infinity."""
        values = self._values or self.read() or ()
        return position < len(values) and not math.isfinite(values[position])


def async_scalar(value: object) -> AsyncScalar | None:
    """Starts reading a tensor that holds one float.

    Returns None for any other value, or if it cannot simply be read.
    """
    if type(value) is not Tensor or value.ndim:
        value = weights.local_values(value) if isinstance(value, Tensor) and value.numel() == 1 else None
    return (
        AsyncScalar(value)
        if value is not None and (value.is_cpu or value.is_cuda) and value.is_floating_point()
        else None
    )


def unless_finite(value: object) -> AsyncScalar | None:
    """Returns `async_scalar(value)`, or None for a finite number on the CPU, so that most steps keep nothing."""
    if type(value) is Tensor and value.is_cpu and not value.ndim and cmath.isfinite(value.item()):
        return None
    return async_scalar(value)


class _Ring:
    """A ring buffer of pinned memory, with one slot for each `AsyncScalar`."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._tensor = torch.empty(_SLOTS, _WIDTH, dtype=torch.float32, device="cpu", pin_memory=True)
        self._array, self._count = self._tensor.numpy(), 0
        self._owners: deque[AsyncScalar] = deque()
        # The views are cached, because making them costs as much as the copy.
        self._views: dict[tuple[int, torch.Size], tuple[Any, Tensor]] = {}

    def put(self, values: Tensor, owner: AsyncScalar) -> Any:
        """Starts the copy of a scalar or a short vector, and returns the array in which it will arrive."""
        if len(self._owners) == _SLOTS:
            self._owners.popleft().read()  # The old owner must take its values before its slot is reused.
        self._owners.append(owner)
        number, self._count = self._count % _SLOTS, self._count + 1
        if (views := self._views.get(key := (number, values.shape))) is None:
            with torch.inference_mode(False):
                count = values.numel()
                views = self._views[key] = self._array[number, :count], self._tensor[number, :count].view(values.shape)
        views[0].fill(_NOT_YET)
        views[1].copy_(values, non_blocking=True)
        return views[0]


def has_gpu_failed() -> bool:
    """Returns whether a kernel has failed, as by a device-side assert. No copy arrives after that, so a wait must end.

    Such an error is sticky, so the script's next CUDA call still raises it.
    """
    try:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().query()
    except RuntimeError as error:
        signals.reraise_from_handler(error)
        return True
    return False
