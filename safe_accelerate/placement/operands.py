"""Running one operation again, after it failed, with its operands on one device."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import peers
from .copies import Copy, write_into
from .findings import is_accelerator
from .nested import is_host_scalar
from .writes import name_of, writes_in_steps, written_by

# torch has no class for this error, and words it in many ways.
_MISMATCH = re.compile(r"device|cpu|cuda|gpu|should be the same", re.IGNORECASE)
_CERTAIN_MISMATCH = re.compile(r"same device|two devices|different devices", re.IGNORECASE)
_ALWAYS_MIXED = ("backward", "grad", "__set__")  # they run other code, or rebind a tensor


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def may_be_mismatch(error: Exception) -> bool:
    """For an operation whose operands will be looked at next."""
    return _is_torchs(error) and bool(_MISMATCH.search(first_line(error)))


def is_mismatch(error: Exception) -> bool:
    """For an error with no operands to look at."""
    return _is_torchs(error) and bool(_CERTAIN_MISMATCH.search(first_line(error)))


def _is_torchs(error: Exception) -> bool:
    """A subclass, such as the out-of-memory error, is something else, and scripts catch it by its class."""
    return type(error) in (RuntimeError, ValueError)


def operands_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += operands_of(tuple(value), {})
    return found


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: substitute(part, replace) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [substitute(part, replace) for part in value]
        if all(map(operator.is_, parts, value)):
            return value
        return parts if isinstance(value, list) else tuple(parts)
    return replace(value)


class Retry:
    """The plan for one failed operation. `device` is None where running it again would not be safe."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], home: torch.device | None
    ) -> None:
        self._call = function, args, kwargs
        self._written = written_by(function, args, kwargs)
        operands = operands_of(args, kwargs)
        self.devices = {tensor.device for tensor in operands}
        self.written_on = {tensor.device for tensor in self._written}
        self.device: torch.device | None = None
        unsafe = writes_in_steps(function) or name_of(function) in _ALWAYS_MIXED
        outputs = {tensor.device for tensor in operands_of((kwargs.get("out"),), {})}
        if unsafe or len(outputs) > 1 or any(tensor.is_meta for tensor in operands):
            return
        if self._written:
            self.device = self._written[0].device
        else:
            self.device = home if home in self.devices else _cheapest(operands)

    def run(self) -> tuple[Any, list[Tensor]]:
        """The result, and any operands that were written to in a copy and could not be updated from it."""
        function, args, kwargs = self._call
        copies: dict[int, Copy] = {}

        def bring(value: Any) -> Any:
            if not isinstance(value, Tensor) or self.device in (None, value.device):
                return value
            if id(value) not in copies:
                assert self.device is not None
                copies[id(value)] = Copy(value, functools.partial(peers.send, device=self.device))
            return copies[id(value)].twin

        result = function(*substitute(args, bring), **substitute(kwargs, bring))
        declared = set(map(id, self._written))
        lost = []
        for copy in copies.values():
            if id(copy.original) in declared or copy.is_written():
                # Autograd has saved the twin, not the original, so this write cannot spoil the backward pass.
                if not write_into(copy.original, copy.twin):
                    lost.append(copy.original)
                result = copy.original if result is copy.twin else result
        return result, lost


def _cheapest(operands: list[Tensor]) -> torch.device:
    """The device that holds most of the bytes. The host counts only for weights, which were put there to fit."""
    held: Counter[torch.device] = Counter()
    for tensor in operands:
        counts = is_accelerator(tensor.device) or (isinstance(tensor, nn.Parameter) and not is_host_scalar(tensor))
        held[tensor.device] += 1 + tensor.numel() * tensor.element_size() if counts else 0
    return max(held, key=held.__getitem__)
