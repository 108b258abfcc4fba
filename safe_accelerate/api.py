"""The names that users call. The watchdog's modules need torch, so they are reached only once it is in use."""

import contextlib
import inspect
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from os import PathLike
from typing import Any, TypeVar

from . import settings
from .diagnosis.report import Report
from .patching.installer import Installer
from .patching.table import PATCHES
from .watch.activity import activity

Duration = float | str | timedelta
Callback = TypeVar("Callback", bound=Callable[..., object])

_installer = Installer(PATCHES)


def _rank() -> Any:
    return sys.modules.get("safe_accelerate.watch.rank")


def install() -> None:
    """Apply the patches. The import does this; call it again only after `uninstall()`."""
    settings.load()
    if settings.switched_on():
        _installer.install(settings.current.disable)
    else:
        _installer.uninstall("SAFE_ACCELERATE=0")


def uninstall() -> None:
    """Undo every patch, end the watchdog, and give the process groups their own timeouts back."""
    _installer.uninstall("uninstall() was called")
    if rank := _rank():
        rank.shut_down()


def configure(**changes: Duration | bool | Iterable[str] | PathLike[str] | None) -> None:
    """Override settings: timeout, max_wait, transport, probe_timeout, strict, observe, disable and report_dir.

    None goes back to the environment's value or the default. A bad value raises ValueError and changes nothing.
    """
    settings.load(**changes)
    if _installer.is_installed:
        _installer.install(settings.current.disable)
    if job := activity.job:
        job.groups.own_the_timeouts()


def status() -> dict[str, str]:
    """Each guard's state: "on", "on once <module> is imported", or "off: <why>"."""
    states = _installer.status()
    if states["job"] == "on" and "hangs" not in settings.current.disable:
        from .watch.coverage import coverage

        states |= coverage()
    return states


@contextlib.contextmanager
def patience(duration: Duration) -> Iterator[None]:
    """Count this rank as working inside the block, for at most `duration` and never beyond MAX_WAIT."""
    token = object()
    activity.patience[token] = time.monotonic() + settings.duration("patience()", duration)
    try:
        if rank := _rank():
            rank.check_in()
        yield
    finally:
        activity.patience.pop(token, None)
        if rank := _rank():
            rank.check_in(wait=0)


def on_failure(callback: Callback) -> Callback:
    """Have `callback(report)` run on this rank before the job is stopped. Works as a decorator."""
    if not callable(callback):
        raise TypeError(f"on_failure takes a function, not {callback!r}")
    activity.callbacks.append(callback if _takes_an_argument(callback) else lambda _report: callback())
    return callback


def _takes_an_argument(callback: Callable[..., object]) -> bool:
    try:
        inspect.signature(callback).bind(Report())
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        pass
    return True
