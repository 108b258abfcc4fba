"""Patches that last for one block, such as a save."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[Callable[[], None]]:
    """Calls go to `wrapper`, with the original first. Yields a function that ends this early."""
    original, own, is_active = getattr(owner, name), vars(owner).get(name), True

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    # Like a built-in function it must not bind, should a module that is imported meanwhile put it in a class.
    stand_in = function if isinstance(owner, type) else staticmethod(function)

    def undo() -> None:
        nonlocal is_active
        is_active = False
        if vars(owner).get(name) is stand_in:
            setattr(owner, name, own) if own else delattr(owner, name)

    try:
        setattr(owner, name, stand_in)
        yield undo
    finally:
        undo()


def replaced_here(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Callable[[], None]]:
    """The same for this thread's calls alone."""
    thread = threading.get_ident()

    def choose(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    return replaced(owner, name, choose)


@contextlib.contextmanager
def attribute_here(kind: type, name: str, value: Any) -> Iterator[None]:
    """This thread reads that value from all instances of the class. Others read the instance's own."""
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
