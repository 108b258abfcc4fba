"""Lists the values that some functions and objects can read, so that two moments or two ranks can be compared.

It follows closures, globals and attributes, and calls none of the script's code. Even a `state_dict` may hold a
collective. It reads a fixed number of values at most.
"""

import contextlib
import enum
import functools
import inspect
import logging
import random
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat import data_loader, torch_internals
from ..runtime import user_code

_MOST_VALUES = 2000
_MOST_ITEMS = 32  # from each end of a sequence
_PLAIN = (type(None), bool, int, str, bytes, range)
_HOLD_NO_STATE = (ModuleType, logging.Logger, torch.optim.Optimizer)


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def _package_of(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def is_frameworks(function: Any) -> bool:
    """Whether it belongs to torch, a Hugging Face framework, Python or us, and so keeps none of the script's state."""
    if not (code := getattr(function, "__code__", None)):
        return True
    is_users = user_code.owner(code.co_filename) in (user_code.USER, user_code.INSTALLED)
    return not (is_users or user_code.is_generated(code.co_filename))


def own_methods(thing: object, names: Collection[str] | None = None) -> dict[str, MethodType]:
    """The methods of an object that no framework has defined, by qualified name. `names` chooses among them."""
    found = {name: each for kind in type(thing).__mro__[::-1] for name, each in vars(kind).items()}
    chosen = [each for name, each in found.items() if name != "__init__" and (names is None or name in names)]
    functions = [inspect.unwrap(each) for each in chosen if type(each) is FunctionType]
    return {
        each.__qualname__: MethodType(each, thing)
        for each in functions
        if type(each) is FunctionType and not is_frameworks(each)
    }


class Reachable:
    """What was found at one moment.

    `functions` are followed to the variables and attributes that their code names. `objects` are read whole. Both are
    given by name. Nothing is read from the objects in `leave_out`, unless one of the functions is their method.
    """

    def __init__(self, functions: dict[str, Any], objects: dict[str, Any], leave_out: Iterable[object]) -> None:
        self.values: dict[str, object] = {}  # by path, such as `self.step`; a tensor has its id and its version
        self.tensors: dict[str, Tensor] = {}
        self.is_complete = True  # False if there was too much, or something that cannot be read, such as a generator
        self.is_truncated = False  # Of some long sequence, only the ends were read.
        self._seen: set[object] = set(map(id, leave_out))
        self._names: set[str] = set()  # that the code which we have followed uses
        self._holders: list[tuple[str, Any]] = []  # the objects of which only those attributes are read
        self._owners: set[int] = set()  # the ids of the objects whose methods were given
        self._packages: set[str] = set()  # whose code is followed, beside the user's own
        self._visits = 0
        for name, each in objects.items():
            self._visit(name, each, is_whole=True)
        for name, each in functions.items():
            self._visit_root(name, each)
        while attributes := self._named_attributes():
            for path, each in attributes:
                self._visit(path, each)

    def _visit_root(self, name: str, function: Any) -> None:
        if isinstance(function, functools.partial):
            self._visit(name, [*function.args, *function.keywords.values()])
            return self._visit_root(name, function.func)
        if type(function) is MethodType:
            self._holders.append((type(function.__self__).__name__, function.__self__))
            self._owners.add(id(function.__self__))
            function = function.__func__
        if type(function) is FunctionType and not is_frameworks(function := inspect.unwrap(function)):
            self._packages.add(_package_of(function))
        self._names.add("__call__")
        return self._visit(name, function)

    def _is_followed(self, code_owner: Any) -> bool:
        """Whether that function or class is the user's. A library's code, such as a logger's, would lead too far."""
        file = getattr(sys.modules.get(code_owner.__module__), "__file__", None) or ""
        return _package_of(code_owner) in self._packages or bool(file and user_code.owner(file) == user_code.USER)

    def _visit(self, path: str, value: Any, is_whole: bool = False) -> None:
        self._visits += 1
        if self._visits > _MOST_VALUES:
            self.is_complete = False
        elif (kind := type(value)) in _PLAIN:
            self.values[path] = value
        elif issubclass(kind, float | np.generic | enum.Enum | PurePath):
            self.values[path] = repr(value)  # A NaN is then equal to itself.
        elif id(value) in self._seen or issubclass(kind, _HOLD_NO_STATE) or _package_of(kind) == "accelerate":
            return
        elif issubclass(kind, torch.utils.data.DataLoader):
            if hasattr(kind, "state_dict"):
                self.values[path] = data_loader.position_of_stateful(value)
        elif issubclass(kind, Tensor):
            self.values[path], self.tensors[path] = (id(value), torch_internals.version(value)), value
        elif (state := _state_of_native(value)) is not None:
            self.values[path] = state
            self.is_truncated |= kind is np.ndarray and value.size > _MOST_ITEMS
        else:
            self._seen.add(id(value))
            for inner_path, inner in self._parts(path, value, is_whole):
                self._visit(inner_path, inner, is_whole)

    def _parts(self, path: str, value: Any, is_whole: bool) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, dict):
            yield f"len({path})", dict.__len__(value)
            self.is_truncated |= dict.__len__(value) > 2 * _MOST_ITEMS
            items = list(islice(dict.items(value), 2 * _MOST_ITEMS))
            yield from ((f"{path}[{key if type(key) in _PLAIN else at!r}]", it) for at, (key, it) in enumerate(items))
        elif kind in (list, tuple, deque):
            yield f"len({path})", len(value)
            self.is_truncated |= len(value) > 2 * _MOST_ITEMS
            first, last = list(islice(value, _MOST_ITEMS)), list(islice(reversed(value), _MOST_ITEMS))
            yield from ((f"{path}[{at}]", each) for at, each in enumerate(first))
            yield from ((f"{path}[-{at}]", each) for at, each in enumerate(last[: len(value) - len(first)], 1))
        elif kind is set:
            yield f"len({path})", len(value)
        elif kind is FunctionType:
            yield from self._variables_of(value)
        elif kind is MethodType:
            yield from ((path, value.__func__), (path, value.__self__))
        elif kind is functools.partial:
            yield from ((path, value.func), (path, value.args), (f"{path}.keywords", value.keywords))
        elif kind is GeneratorType or (hasattr(kind, "__next__") and not hasattr(kind, "write")):
            self.is_complete = False
        elif issubclass(kind, nn.Module):
            yield f"{path}.parameters", list(islice(nn.Module.parameters(value), _MOST_ITEMS))
            yield f"{path}.buffers", list(islice(nn.Module.buffers(value), _MOST_ITEMS))
            self._holders.append((path, value))
        elif is_whole or hasattr(kind, "state_dict"):
            yield from ((f"{path}.{name}", each) for name, each in _attributes_of(value).items())
        else:
            self._holders.append((path, value))

    def _variables_of(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        if type(function := inspect.unwrap(function)) is not FunctionType or not self._is_followed(function):
            return
        self._names |= (names := _names_in(function.__code__))
        yield from ((name, function.__globals__[name]) for name in sorted(names & function.__globals__.keys()))
        yield from ((f"a default of {function.__name__}", each) for each in [function.__defaults__] if each)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                yield name, cell.cell_contents

    def _named_attributes(self) -> list[tuple[str, Any]]:
        """Those that have not been visited yet. Each function that is followed may name more."""
        found = []
        for path, holder in self._holders:
            classes = holder.__mro__ if issubclass(type(holder), type) else type(holder).__mro__
            tables = [*(vars(each) for each in classes[::-1] if self._is_followed(each)), _attributes_of(holder)]
            named = {name: table[name] for table in tables for name in sorted(self._names & table.keys())}
            is_handed_on = not (named or id(holder) in self._owners or issubclass(type(holder), nn.Module))
            if is_handed_on and self._is_followed(type(holder)):
                named = _attributes_of(holder)  # The code hands the whole object on, as to `torch.save`.
            for name, each in named.items():
                if (id(holder), name) not in self._seen:
                    self._seen.add((id(holder), name))
                    found.append((f"{path}.{name}", each.fget if type(each) is property else each))
        return found


def _attributes_of(value: Any) -> dict[str, Any]:
    """Those that are stored, so that no property and no `__getattr__` runs."""
    found: dict[str, Any] = {}
    if issubclass(type(value), type):
        return found
    for name in ("__dict__", *getattr(type(value), "__slots__", ())):
        with contextlib.suppress(AttributeError):
            stored = object.__getattribute__(value, name)
            found |= stored if name == "__dict__" else {name: stored}
    return found


def _state_of_native(value: Any) -> object:
    """A summary of an array or of a random generator. None for anything else."""
    if (kind := type(value)) is np.ndarray:
        return value.shape, value.flat[:_MOST_ITEMS].tobytes() if value.dtype != object else b""
    if kind is torch.Generator:
        return value.get_state().numpy().tobytes()
    if kind is random.Random:
        return value.getstate()
    if kind is np.random.RandomState:
        _, words, *rest = value.get_state()
        return words.tobytes(), *rest
    return repr(value.bit_generator.state) if kind is np.random.Generator else None


def changed(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """The paths whose values differ, the shortest first."""
    paths = [path for path in before.keys() | after.keys() if before.get(path, ...) != after.get(path, ...)]
    return sorted(paths, key=lambda path: (len(path), path))
