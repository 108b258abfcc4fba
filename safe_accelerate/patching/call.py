"""The function that stands in for a patched one, and the `Call` that it hands to a guard."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..log import contain

_NOT_RUN: Any = object()
_NO_PARAMETER = sys.maxsize, None
_PREFIX = "guarded_"
# The conditions of the table that hold now. Only `runtime/events.py` changes them. The empty one always holds.
conditions = {""}


class AppliedPatch:
    """One wrapper on one function. A stand-in that someone still holds after `uninstall` finds it inactive."""

    def __init__(
        self,
        original: Callable[..., Any],
        wrapper: Callable[["Call"], Any],
        sees_compiler: bool = False,
        only_while: str = "",
    ) -> None:
        self.original, self.wrapper, self.active = original, wrapper, True
        self.sees_compiler = sees_compiler  # any other wrapper is hidden from torch.compile
        self.only_while = only_while  # While this condition does not hold, calls are only passed on.
        self.handle: Any = None  # the stand-in, once it is in place
        self.signature = inspect.signature(original)
        self.parameters = {  # the position and default of each
            name: (position, None if each.default is each.empty else each.default)
            for position, (name, each) in enumerate(self.signature.parameters.items())
        }


class Call:
    """One call of a patched function. Calling it runs the original with `args` and `kwargs`."""

    __slots__ = ("args", "error", "hook", "kwargs", "original", "result")

    def __init__(
        self, hook: AppliedPatch, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.hook = hook
        self.original = original
        self.args = args
        self.kwargs = kwargs
        self.result = _NOT_RUN
        self.error: BaseException | None = None

    def __call__(self) -> Any:
        try:
            self.result = self.original(*self.args, **self.kwargs)
        except BaseException as error:
            self.error = error
            raise
        return self.result

    @property
    def is_made(self) -> bool:
        """Whether the original has been called and has returned."""
        return self.result is not _NOT_RUN

    def argument(self, name: str) -> Any:
        """Returns the named argument, whether passed by position or by keyword, or else its default, or else None."""
        position, default = self.hook.parameters.get(name, _NO_PARAMETER)
        return self.kwargs.get(name, self.args[position] if position < len(self.args) else default)

    def replace_argument(self, name: str, value: Any) -> None:
        position, _ = self.hook.parameters[name]
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs = {**self.kwargs, name: value}

    def caller(self) -> FrameType:
        """Returns the frame that called the patched function."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("safe_accelerate."):
            frame = frame.f_back
        return frame


def stand_in(hook: AppliedPatch) -> Callable[..., Any]:
    """Returns the function that replaces the original and calls the guard.

    If the guard has a bug, that is logged and the original still runs exactly once. The original's own errors
    propagate. The replacement is a plain function because, unlike wrapt's proxy, that can be pickled, copied and
    compiled.
    """
    from torch.compiler import is_dynamo_compiling

    from ..compat.dynamo import call_under, may_be_compiling, set_evaluator

    original, only_while = hook.original, hook.only_while

    def patched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or only_while not in conditions or not hook.active:
            return original(*args, **kwargs)
        # After a graph break, dynamo would try to compile each function that the guard calls.
        compiler = None if hook.sees_compiler or not may_be_compiling() else set_evaluator(None)
        call = Call(hook, functools.partial(call_under, compiler, original) if compiler else original, args, kwargs)
        try:
            return hook.wrapper(call)
        except Exception as error:
            if error is call.error:
                raise
            contain(error, f"the guard on {original.__qualname__}")
            if call.error is not None:
                raise call.error from None
        finally:
            call.error = None  # its traceback holds this frame, and the cycle would keep the user's tensors alive
            if compiler is not None:
                set_evaluator(compiler)
        return original(*args, **kwargs) if call.result is _NOT_RUN else call.result

    # torch.compile counts recompilations per code object, so each stand-in gets its own.
    patched.__code__ = patched.__code__.replace(co_name=_PREFIX + original.__name__)
    functools.update_wrapper(patched, original)
    patched.__signature__ = hook.signature  # type: ignore[attr-defined]
    return patched


def is_stand_in(file: str, function: str) -> bool:
    """Returns whether a frame with this file and function name belongs to a function that `stand_in` made."""
    return file == __file__ and function.startswith(_PREFIX)
