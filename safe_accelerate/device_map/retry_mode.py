"""The torch function mode for code that spans devices: an operation that fails runs again, on one device."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..compat import dynamo, torch_internals
from ..log import contained
from ..shutdown import policy
from ..tensors.nested import substitute, tensors_in
from . import aliases, backward, messages, peer_copies
from .arguments import Args, Kwargs, is_host_scalar
from .messages import is_accelerator
from .offload import PlaceholderLoader, is_concerned
from .placement import Placement, Slot
from .writes import Copy, name_of, write_into, writes_in_steps, written_by

# torch has no exception class for a device mismatch, and words it in many ways.
_MISMATCH = re.compile(r"device|cpu|cuda|gpu|should be the same", re.IGNORECASE)
_CERTAIN_MISMATCH = re.compile(r"same device|two devices|different devices", re.IGNORECASE)
_ALWAYS_MIXED = ("backward", "grad", "__set__")  # These run other code or rebind a tensor, so they are never retried.


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def may_be_mismatch(error: Exception) -> bool:
    """Returns whether the error may be a device mismatch. The caller must confirm that from the operands."""
    return _is_torchs(error) and bool(_MISMATCH.search(first_line(error)))


def is_mismatch(error: Exception) -> bool:
    """Returns whether the message alone shows a device mismatch, for callers that cannot see the operands."""
    return _is_torchs(error) and bool(_CERTAIN_MISMATCH.search(first_line(error)))


def _is_torchs(error: Exception) -> bool:
    """Returns whether this is a plain error.

    Subclasses such as out-of-memory are left alone, since scripts catch them.
    """
    return type(error) in (RuntimeError, ValueError)


class Retry:
    """The plan for one failed operation. `device` is None where running it again would not be safe."""

    def __init__(self, function: Callable[..., Any], args: Args, kwargs: Kwargs, home: torch.device | None) -> None:
        self._call = function, args, kwargs
        self._written = written_by(function, args, kwargs)
        operands = tensors_in((args, kwargs))
        self.devices = {tensor.device for tensor in operands}
        self.written_on = {tensor.device for tensor in self._written}
        self.device: torch.device | None = None
        unsafe = writes_in_steps(function) or name_of(function) in _ALWAYS_MIXED
        outputs = {tensor.device for tensor in tensors_in(kwargs.get("out"))}
        if unsafe or len(outputs) > 1 or any(tensor.is_meta for tensor in operands):
            return
        if self._written:
            self.device = self._written[0].device
        else:
            self.device = home if home in self.devices else _cheapest(operands)

    def run(self) -> tuple[Any, list[Tensor]]:
        """Runs the operation on `device`.

        Returns its result, and the operands whose writes could not be copied back.
        """
        function, args, kwargs = self._call
        copies: dict[int, Copy] = {}

        def bring(value: Any) -> Any:
            if not isinstance(value, Tensor) or self.device in (None, value.device):
                return value
            if id(value) not in copies:
                assert self.device is not None
                copies[id(value)] = Copy(value, functools.partial(peer_copies.send, device=self.device))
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
    """Returns the device that holds most of the bytes.

    The host counts only for weights, which are there to save memory.
    """
    held: Counter[torch.device] = Counter()
    for tensor in operands:
        counts = is_accelerator(tensor.device) or (isinstance(tensor, nn.Parameter) and not is_host_scalar(tensor))
        held[tensor.device] += 1 + tensor.numel() * tensor.element_size() if counts else 0
    return max(held, key=held.__getitem__)


class RetryMode(TorchFunctionMode):
    """Runs each operation as written, and again on one device if that fails. What worked before is unchanged."""

    def __init__(self, state: Placement, slots: Sequence[Slot] = (), home: torch.device | None = None) -> None:
        self.state, self._home = state, home
        self._loader = PlaceholderLoader(state, slots, not policy.may_act()) if slots else None

    def over(self, method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Calls `method` with this mode active, and returns its result."""
        torch_internals.push_mode(self)
        try:
            return method(*args, **kwargs)
        finally:
            torch_internals.pop_mode()

    @dynamo.only_inlined(callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        if self._loader is not None and is_concerned(args, kwargs):
            result = self._loader.call(self._run, func, args, kwargs)
        elif func in peer_copies.COPIES:
            result = self._run(func, args, kwargs)
        else:
            try:  # This is `_run` inlined, to save a frame on every operation.
                result = func(*args, **kwargs)
            except (RuntimeError, ValueError) as error:
                result = self._recover(error, func, args, kwargs)
        return aliases.after_operation(func, args, kwargs, result) if aliases.thread.links else result

    def _run(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        try:
            is_copy = function in peer_copies.COPIES
            return peer_copies.call_copy(function, args, kwargs) if is_copy else function(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            return self._recover(error, function, args, kwargs)

    def _recover(self, error: Exception, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        plan = None
        if may_be_mismatch(error):
            with contained("the repair of an operation"):
                plan = self._plan(error, function, args, kwargs)
        if plan is None:
            raise  # Re-raise, unchanged, the error that the caller is handling.
        result, lost = plan.run()
        state, name, where = self.state, name_of(function), messages.name_devices(plan.devices)
        if lost:
            summary = f"{name} in {state.name} has operands on {where}, and its write to one of them cannot be kept."
            messages.refuse(state, summary, messages.keep_together(state, plan.devices), plan.devices)
        state.needed_repair = True
        messages.operands_moved(state, name, plan.devices)
        return result

    def _plan(self, error: Exception, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Retry | None:
        plan = Retry(function, args, kwargs, self._home)
        if len(plan.devices) < 2:
            return None
        if plan.device is not None and policy.may_act():
            backward.cover_custom_function(self)
            return plan
        if not is_mismatch(error):
            return None
        where = messages.name_devices(plan.devices)
        summary = f"{name_of(function)} in {self.state.name} has operands on {where}: {first_line(error)}"
        messages.refuse(self.state, summary, messages.keep_together(self.state, plan.devices), plan.devices)
        return None


def current() -> RetryMode | None:
    mode = torch_internals.top_mode()
    return mode if type(mode) is RetryMode else None


@dynamo.only_inlined()
def without(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with the caller's retry mode paused, because the compiler would otherwise trace the mode too."""
    # `current()` is inlined here, because dynamo would take that call for a frame to compile.
    paused = (count := torch_internals.mode_count()) and torch_internals.mode_at(count - 1)
    if type(paused) is not RetryMode:
        return function(*args, **kwargs)
    torch_internals.pop_mode()
    try:
        return function(*args, **kwargs)
    finally:
        torch_internals.push_mode(paused)


def for_recomputation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that checkpointing will run again."""
    mode = current()
    if mode is None or not policy.may_act():
        return function
    devices = mode.state.devices or frozenset()
    return backward.recomputation(function, mode, devices if len(devices) > 1 else ())
