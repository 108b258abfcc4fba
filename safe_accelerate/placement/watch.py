"""The torch function mode under which a module that spans devices runs its own code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .. import settings
from ..messages import contained
from . import aliases, backward, dynamo, findings, peers, private
from .offload import Reader, Slot, is_concerned
from .operands import Retry, first_line, is_mismatch, may_be_mismatch
from .state import Placement
from .writes import name_of


class Watch(TorchFunctionMode):
    """Each operation is first tried as written, so whatever worked before does exactly what it did."""

    def __init__(self, state: Placement, slots: Sequence[Slot] = (), home: torch.device | None = None) -> None:
        self.state = state
        self._home = home
        self._reader = Reader(state, slots, settings.current.observe) if slots else None

    def over(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        private.push_mode(self)
        try:
            return method(*args, **kwargs)
        finally:
            private.pop_mode()

    @dynamo.only_inlined(callees=True)
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        if self._reader is not None and is_concerned(args, kwargs):
            result = self._reader.call(self._run, func, args, kwargs)
        elif func in peers.COPIES:
            result = self._run(func, args, kwargs)
        else:
            try:  # as `_run`, less a frame for every operation
                result = func(*args, **kwargs)
            except (RuntimeError, ValueError) as error:
                result = self._recover(error, func, args, kwargs)
        return aliases.after_operation(func, args, kwargs, result) if aliases.thread.links else result

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return peers.call_copy(function, args, kwargs) if function in peers.COPIES else function(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            return self._recover(error, function, args, kwargs)

    def _recover(
        self, error: Exception, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        retry = None
        if may_be_mismatch(error):
            with contained("the repair of an operation"):
                retry = self._plan(error, function, args, kwargs)
        if retry is None:
            raise  # the caller's, untouched
        result, lost = retry.run()
        state, name, where = self.state, name_of(function), findings.name_devices(retry.devices)
        if lost:
            summary = f"{name} in {state.name} has operands on {where}, and its write to one of them cannot be kept."
            findings.refuse(state, summary, findings.keep_together(state, retry.devices), retry.devices)
        state.needed_repair = True
        findings.operands_moved(state, name, retry.devices)
        return result

    def _plan(
        self, error: Exception, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Retry | None:
        retry = Retry(function, args, kwargs, self._home)
        if len(retry.devices) < 2:
            return None
        if retry.device is not None and not settings.current.observe:
            backward.cover_custom_function(self)
            return retry
        if not is_mismatch(error):
            return None
        where = findings.name_devices(retry.devices)
        summary = f"{name_of(function)} in {self.state.name} has operands on {where}: {first_line(error)}"
        findings.refuse(self.state, summary, findings.keep_together(self.state, retry.devices), retry.devices)
        return None


def current() -> Watch | None:
    mode = private.top_mode()
    return mode if type(mode) is Watch else None


@dynamo.only_inlined()
def without(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Pause the caller's watch for a call that the compiler takes: it would trace the watch too."""
    # Not `current()`: dynamo would take that call for a frame to compile.
    paused = (count := private.mode_count()) and private.mode_at(count - 1)
    if type(paused) is not Watch:
        return function(*args, **kwargs)
    private.pop_mode()
    try:
        return function(*args, **kwargs)
    finally:
        private.push_mode(paused)


def carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that checkpointing will run again."""
    watch = current()
    if watch is None or settings.current.observe:
        return function
    devices = watch.state.devices or frozenset()
    return backward.recomputation(function, watch, devices if len(devices) > 1 else ())
