"""Changes that last for one block, and that concern only one thread or one object."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from .call import is_stand_in


@contextlib.contextmanager
def replaced_here(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends this thread's calls of `owner.name` to `wrapper`, which gets the original as its first argument."""
    original, own, thread, is_active = getattr(owner, name), vars(owner).get(name), threading.get_ident(), True

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        is_ours = is_active and threading.get_ident() == thread
        return wrapper(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

    # Like a built-in function it must not bind, should a module that is imported meanwhile put it in a class.
    stand_in = staticmethod(function)
    try:
        setattr(owner, name, stand_in)
        yield
    finally:
        is_active = False
        if vars(owner).get(name) is stand_in:
            setattr(owner, name, own) if own else delattr(owner, name)


@contextlib.contextmanager
def attribute_here(kind: type, name: str, value: Any) -> Iterator[None]:
    """Makes this thread read `value` for the attribute on all instances of `kind`. Other threads see no change."""
    thread = threading.get_ident()

    def read(instance: Any) -> Any:
        if name not in vars(instance):
            raise AttributeError(name)
        return value if threading.get_ident() == thread else vars(instance)[name]

    defaults = {name: vars(kind)[name]} if name in vars(kind) else {}
    setattr(kind, name, property(read, lambda instance, new: vars(instance).update({name: new})))
    try:
        yield
    finally:
        setattr(kind, name, defaults[name]) if defaults else delattr(kind, name)


@contextlib.contextmanager
def unguarded(instance: Any) -> Iterator[None]:
    """Lets this one object call the originals of its patched methods, by changing its class to a subclass."""
    own = type(instance)
    if bare := _subclass_with_originals(own):
        instance.__class__ = bare
    try:
        yield
    finally:
        if bare:
            instance.__class__ = own


def _subclass_with_originals(kind: type) -> type | None:
    originals = {
        name: vars(method)["__wrapped__"]
        for name, method in inspect.getmembers(kind, lambda member: type(member) is FunctionType)  # and not a proxy
        if is_stand_in(method.__code__.co_filename, method.__code__.co_name)
    }
    return type(kind.__name__, (kind,), originals | {"__module__": kind.__module__}) if originals else None
