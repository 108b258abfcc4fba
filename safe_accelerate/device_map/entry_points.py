"""Intercepts a module's methods by shadowing them with instance attributes."""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

_LIBRARIES = ("torch", "transformers", "diffusers", "peft", "accelerate")
_COMPUTING_WORDS = frozenset({"encode", "decode", "features", "forward"})


def install(module: nn.Module, name: str, runner: Callable[..., Any]) -> None:
    """Sends calls of a method to `runner(module, name, shadowed, ...)`.

    It uses a partial, which a deep copy of the module rebinds to the copy.
    """
    shadowed = module.__dict__.get(name)
    entry = functools.partial(runner, module, name, shadowed)
    module.__dict__[name] = functools.update_wrapper(entry, shadowed or getattr(module, name))


def install_bound(module: nn.Module, name: str, runner: Callable[..., Any]) -> None:
    """Sends calls of a method to `runner(module, ...)`, through a bound method that looks like the class's own.

    Scripts read the method's `__func__`, and call its `__wrapped__` to bypass a decorator.
    """
    method = getattr(type(module), name)
    function = functools.update_wrapper(FunctionType(runner.__code__, runner.__globals__), method)
    vars(function).update(vars(method), stands_in_front=True)
    module.__dict__[name] = MethodType(function, module)


def remove_bound(module: nn.Module, name: str) -> None:
    entry = module.__dict__.get(name)
    if isinstance(entry, MethodType) and hasattr(entry, "stands_in_front"):
        del module.__dict__[name]


def behind(module: nn.Module, name: str, shadowed: Callable[..., Any] | None) -> Callable[..., Any]:
    """Returns the method that we shadow. It is looked up on each call, since libraries patch classes after a load."""
    return shadowed or MethodType(getattr(type(module), name), module)


def leads_to(method: Any, runner: Callable[..., Any]) -> bool:
    """Returns whether an instance attribute reaches `runner`, perhaps through other libraries' wrappers."""
    while method is not None and getattr(method, "func", None) is not runner:
        method = getattr(method, "__wrapped__", None)
    return method is not None


def remove(module: nn.Module, runner: Callable[..., Any], names: Iterable[str]) -> None:
    """Undoes `install` for each of `names` that goes directly to `runner`."""
    for name in list(names):
        entry = module.__dict__.get(name)
        if type(entry) is functools.partial and entry.func is runner:
            if entry.args[2] is None:
                del module.__dict__[name]
            else:
                module.__dict__[name] = entry.args[2]


@functools.lru_cache(512)
def computing_methods(kind: type) -> list[str]:
    """Returns the methods that may compute: `forward`, the user's public methods, and library methods like `encode`."""
    names = {name: None for base in kind.__mro__ for name in vars(base) if not name.startswith("_")}
    libraries = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in _LIBRARIES]
    return [
        name
        for name in names
        if inspect.isfunction(method := inspect.getattr_static(kind, name))
        and method is not nn.Module.forward
        and (
            not _COMPUTING_WORDS.isdisjoint(name.split("_")[:1] + name.split("_")[-1:])
            or not any(name in vars(base) for base in libraries)
        )
        and not name.startswith(("enable_", "disable_"))
    ]
