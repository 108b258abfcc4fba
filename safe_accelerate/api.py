"""The names that users call. Most of the runtime needs torch, so it is imported only once it is in use."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from os import PathLike
from typing import TypeVar

from . import settings
from .patching.installer import Installer
from .patching.table import PATCHES
from .report.schema import Report
from .runtime import state

Duration = float | str | timedelta
Callback = TypeVar("Callback", bound=Callable[..., object])

_installer = Installer(PATCHES)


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
    if "torch" in sys.modules:
        from .runtime import lifecycle

        lifecycle.shut_down()


def configure(**changes: Duration | bool | Iterable[str] | PathLike[str] | None) -> None:
    """Override settings: timeout, max_wait, transport, probe_timeout, strict, observe, disable and report_dir.

    None goes back to the environment's value or the default. A bad value raises ValueError and changes nothing.
    """
    settings.load(**changes)
    if _installer.is_installed:
        _installer.install(settings.current.disable)
    if job := state.current.job:
        from .runtime import timeouts

        timeouts.update(job.groups)


def status() -> dict[str, str]:
    """Each guard's state: "on", "on once <module> is imported", or "off: <why>"."""
    states = _installer.status()
    if states["job"] == "on" and "hangs" not in settings.current.disable:
        from .hangs.coverage import coverage

        states |= coverage()
    return states


@contextlib.contextmanager
def patience(duration: Duration) -> Iterator[None]:
    """Count this rank as working inside the block, for at most `duration` and never beyond MAX_WAIT."""
    try:
        with state.current.patient(settings.duration("patience()", duration)):
            _check_in(wait=0.5)
            yield
    finally:
        _check_in(wait=0)


def _check_in(wait: float) -> None:
    if state.current.job or state.current.running:
        from .runtime import watchdog_thread

        watchdog_thread.current().check_in(wait)


def on_failure(callback: Callback) -> Callback:
    """Have `callback(report)` run on this rank before the job is stopped. Works as a decorator."""
    if not callable(callback):
        raise TypeError(f"on_failure takes a function, not {callback!r}")
    state.current.callbacks.append(callback if _takes_an_argument(callback) else lambda _report: callback())
    return callback


def _takes_an_argument(callback: Callable[..., object]) -> bool:
    try:
        inspect.signature(callback).bind(Report())
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        pass
    return True
