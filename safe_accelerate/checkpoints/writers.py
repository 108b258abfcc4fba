"""While a save runs, wraps the functions that open and change files. They are put back when it ends."""

import builtins
import contextlib
import functools
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..compat import patch_targets
from ..patching.temporary import replaced
from .staging import Staging

_OS_FUNCTIONS = dict.fromkeys(["stat", "chmod", "utime", "mkdir", "remove", "unlink", "listdir", "listxattr"], 1)
_OS_FUNCTIONS |= {"setxattr": 1, "rename": 2, "replace": 2}  # and how many paths each takes


class Writers:
    """Keeps the old files whole, notes the new ones, and serves a hook that uses a path other than the one it got."""

    def __init__(self, staging: Staging) -> None:
        self.written: list[Path] = []
        self._staging, self._thread, self._is_paused = staging, threading.get_ident(), False

    @contextlib.contextmanager
    def wrapped(self) -> Iterator[None]:
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [(each, "open", self._open) for each in (builtins, io)]
        if sys.version_info < (3, 11):  # its pathlib has bound `io.open` already
            wrappers.append((Path, "open", self._open))
        for module, name, position in patch_targets.NATIVE_WRITERS:
            wrappers.append((sys.modules.get(module), name, functools.partial(self._write, position)))
        for name, paths in _OS_FUNCTIONS.items() if self._staging.was_absent else ():
            wrappers.append((os, name, functools.partial(self._use, paths)))
        with contextlib.ExitStack() as stack:
            for owner, name, wrapper in [*wrappers, (logging.Logger, "makeRecord", self._make_record)]:
                if hasattr(owner, name):
                    stack.enter_context(replaced(owner, name, wrapper))
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Paths lead where they say."""
        was_paused, is_ours = self._is_paused, threading.get_ident() == self._thread
        try:
            self._is_paused |= is_ours
            yield
        finally:
            self._is_paused = was_paused if is_ours else self._is_paused

    def as_given(self, text: str) -> str:
        """With the script's own paths in place of ours."""
        staging, given = self._staging, self._staging.destination.path
        return text.replace(str(staging.folder), str(given)).replace(str(staging.parent), str(given.parent))

    def _into_staging(self, path: Any) -> Any:
        """Upstream would have made the folder by now, so a hook may use it by the script's own path."""
        staging = self._staging
        if not isinstance(path, str | os.PathLike) or self._is_paused or threading.get_ident() != self._thread:
            return path
        if not staging.was_absent or not (whole := _absolute(path)).is_relative_to(staging.given):
            return path
        with self.paused():
            if whole != staging.given and whole.exists():  # another rank has put it there
                return path
        return typed_like(path, staging.folder / whole.relative_to(staging.given))

    def _prepare(self, path: Any, mode: str) -> Any:
        staging = self._staging
        if not isinstance(path := self._into_staging(path), str | os.PathLike):
            return path
        if (whole := _absolute(path)).is_relative_to(staging.folder):
            if not set(mode).isdisjoint("wax+"):
                self.written.append(whole)
            if "w" in mode:
                staging.detach(whole)
        elif whole.is_relative_to(staging.project) and "w" not in mode and not whole.exists():
            real = Path(os.path.normpath(staging.given.parent / os.path.relpath(whole, staging.parent)))
            return typed_like(path, real) if real.exists() else path  # a file beside the checkpoint
        return path

    def _open(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(mode := args[1] if len(args) > 1 else kwargs.get("mode", "r"), str):
            args = self._prepare(args[0], mode), *args[1:]
        return original(*args, **kwargs)

    def _write(self, position: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(self._prepare(each, "w") if at == position else each for at, each in enumerate(args))
        return original(*args, **kwargs)

    def _use(self, paths: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items()):
            args = *map(self._into_staging, args[:paths]), *args[paths:]
        return original(*args, **kwargs)

    def _make_record(self, original: Callable[..., logging.LogRecord], /, *args: Any, **kwargs: Any) -> Any:
        record = original(*args, **kwargs)
        if isinstance(record.msg, str):
            record.msg = self.as_given(record.msg)
        return record


def _absolute(path: str | os.PathLike[Any]) -> Path:
    return Path(os.path.abspath(os.fsdecode(path)))


def typed_like(given: Any, path: Path) -> Any:
    """A Path if the script has given one, and else a string."""
    return path if isinstance(given, Path) else str(path)
