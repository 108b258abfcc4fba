"""While a save runs, wraps the functions that open files for writing. They are put back when it ends."""

import builtins
import contextlib
import functools
import io
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..compat import patch_targets
from ..system import signals
from .staging import Staging


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[Callable[[], None]]:
    """Calls go to `wrapper`, with the original first. Yields a function that ends this early."""
    original, own, is_active = getattr(owner, name), vars(owner).get(name), True

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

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


class Writers:
    """Keeps the old files whole, notes the new ones, and serves a hook that uses a path other than the one it got."""

    def __init__(self, staging: Staging) -> None:
        self.written: list[Path] = []
        self._staging, self._thread = staging, threading.get_ident()

    @contextlib.contextmanager
    def wrapped(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner in (builtins, io):
                stack.enter_context(replaced(owner, "open", self._open))
            if sys.version_info < (3, 11):  # its pathlib has bound `io.open` already
                stack.enter_context(replaced(Path, "open", self._open))
            for module, name, position in patch_targets.NATIVE_WRITERS:
                if hasattr(sys.modules.get(module), name):
                    stack.enter_context(replaced(sys.modules[module], name, functools.partial(self._write, position)))
            stack.enter_context(replaced(logging.Logger, "makeRecord", self._make_record))
            yield

    def in_staging(self, path: Any) -> Any:
        """Where a path leads while the save runs."""
        if not isinstance(path, str | os.PathLike) or threading.get_ident() != self._thread:
            return path
        staging, whole = self._staging, _absolute(path)
        if whole.is_relative_to(staging.folder):
            return path
        if whole.is_relative_to(staging.parent):
            other = staging.given.parent / whole.relative_to(staging.parent)
        elif whole.is_relative_to(staging.given) and not whole.is_relative_to(staging.root):
            other = staging.folder / whole.relative_to(staging.given)
        else:
            return path
        is_better = other.exists() or (other.parent.is_dir() and not whole.exists())
        return (other if isinstance(path, Path) else str(other)) if is_better else path

    def as_given(self, text: str) -> str:
        """With the script's own paths in place of ours."""
        staging, given = self._staging, self._staging.destination.path
        return text.replace(str(staging.folder), str(given)).replace(str(staging.parent), str(given.parent))

    def _prepare(self, path: Any, mode: str) -> Any:
        path = self.in_staging(path)
        if isinstance(path, str | os.PathLike) and not set(mode).isdisjoint("wax+"):
            staging, whole = self._staging, _absolute(path)
            if whole.is_relative_to(staging.folder):
                self.written.append(whole)
                old = staging.target / whole.relative_to(staging.folder)
                with signals.suppress(OSError):
                    # Through a symbolic link it is the old file itself.
                    if "w" in mode and whole.samefile(old) and whole.resolve() == whole and os.access(old, os.W_OK):
                        whole.unlink()
                        whole.touch()
                        shutil.copymode(old, whole)
        return path

    def _open(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(mode := args[1] if len(args) > 1 else kwargs.get("mode", "r"), str):
            args = self._prepare(args[0], mode), *args[1:]
        return original(*args, **kwargs)

    def _write(self, position: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(self._prepare(each, "w") if at == position else each for at, each in enumerate(args))
        return original(*args, **kwargs)

    def _make_record(self, original: Callable[..., logging.LogRecord], /, *args: Any, **kwargs: Any) -> Any:
        record = original(*args, **kwargs)
        if isinstance(record.msg, str):
            record.msg = self.as_given(record.msg)
        return record


def _absolute(path: str | os.PathLike[Any]) -> Path:
    return Path(os.path.abspath(os.fsdecode(path)))
