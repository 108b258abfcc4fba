"""The names that users call. Most of the runtime needs torch, so it is imported only once it is in use."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from os import PathLike
from typing import Any, TypeVar, overload

from . import settings
from .checkpoints import startup
from .log import contained
from .patching.installer import Installer
from .patching.table import PATCHES
from .report.schema import Report
from .runtime import state
from .runtime.state import OnceCallback
from .system import supervisor_link

Duration = float | str | timedelta
Callback = TypeVar("Callback", bound=Callable[..., object])

_MISSING = object()
_installer = Installer(PATCHES)


def install() -> None:
    """Applies the patches. Importing the package does this, so call it only after `uninstall()`."""
    settings.load()
    if settings.switched_on():
        _installer.install(settings.current.disable)
        with contained("the recovery of checkpoints"):
            startup.recover_after_last_run()
        _watch_early_errors()
    else:
        _installer.uninstall("SAFE_ACCELERATE=0")


def _watch_early_errors() -> None:
    if (settings.current.commands or supervisor_link.is_supervised()) and "failures" not in settings.current.disable:
        from .failures import early

        early.watch()


def uninstall() -> None:
    """Undoes every patch, ends the watchdog, and restores the process groups' own timeouts."""
    _installer.uninstall("uninstall() was called")
    if "torch" in sys.modules:
        from .hooks import lifecycle

        lifecycle.shut_down()


def configure(**changes: Duration | bool | Iterable[str] | PathLike[str] | None) -> None:
    """Overrides settings, such as timeout, max_wait, transport, probe_timeout, strict, observe and disable.

    None restores the environment's value or the default. A bad value raises ValueError and changes nothing.
    """
    settings.load(**changes)
    if _installer.is_installed:
        _installer.install(settings.current.disable)
        _watch_early_errors()
    if job := state.current.job:
        from .watchdog import timeouts

        timeouts.update(job.groups)


def status() -> dict[str, str]:
    """Returns each guard's state: "on", "on once <module> is imported", or "off: <why>"."""
    states = _installer.status()
    if states["job"] == "on" and "hangs" not in settings.current.disable:
        from .hangs.coverage import coverage

        states |= coverage()
    states["failures"] = states["job.launch"]
    if "failures" in settings.current.disable:
        states["failures"] = "off: left out by the DISABLE setting"
    elif state.current.membership:
        from .failures import monitor

        if why := monitor.why_off():
            states["failures.monitor"] = f"off: {why}; a kill or a crash may go unreported"
    return states


@contextlib.contextmanager
def patience(duration: Duration) -> Iterator[None]:
    """Counts this rank as working inside the block, for at most `duration` and never beyond MAX_WAIT."""
    try:
        with state.current.patient(settings.duration("patience()", duration)):
            _check_in(wait=0.5)
            yield
    finally:
        _check_in(wait=0)


def _check_in(wait: float) -> None:
    if state.current.job or state.current.running:
        from .watchdog import watchdog_thread

        watchdog_thread.current().check_in(wait)


@overload
def on_failure(callback: Callback, once: bool = False) -> Callback: ...
@overload
def on_failure(*, once: bool) -> Callable[[Callback], Callback]: ...
def on_failure(callback: Any = _MISSING, once: bool = False) -> Any:
    """Registers `callback(report)` to run on this rank when the job fails. Works as a decorator.

    The callback may also take no argument. It runs on a side thread, after any rescue, while training is paused. All
    callbacks together get 60 s, and an error in one is logged. With `once`, the callback runs on only one of the ranks
    that have registered it.
    """
    if callback is _MISSING:
        return functools.partial(on_failure, once=once)
    if not callable(callback):
        raise TypeError(f"on_failure takes a function, not {callback!r}")
    function = callback if _takes(callback, Report()) else lambda _report: callback()
    if once:
        line = getattr(getattr(callback, "__code__", None), "co_firstlineno", "")
        name = f"{getattr(callback, '__qualname__', type(callback).__name__)} {line} "
        earlier = sum(
            getattr(each, "name", "").startswith(name) for each in state.current.callbacks if type(each) is OnceCallback
        )
        function = OnceCallback(function)
        function.name = f"{name}{earlier}"
    state.current.callbacks.append(function)
    _check_in(wait=0.5)
    return callback


def on_rescue(save: Callback) -> Callback:
    """Registers `save()`, the script's own checkpoint code, to run before the job dies. Works as a decorator.

    After SIGTERM, all ranks call it at the same step. After a hang or a rank's death, one rank calls it on a side
    thread, acting as the main process.
    """
    if not callable(save) or not _takes(save):
        raise TypeError(f"on_rescue takes a function with no arguments, such as lambda: save(step), not {save!r}")
    # A function that is redefined in each epoch replaces its earlier definition, whose variables are stale.
    state.current.savers[getattr(save, "__code__", id(save)), id(getattr(save, "__self__", None))] = save
    if _installer.is_installed:
        from .rescue import guards

        guards.turn_on()
    return save


def _takes(callback: Callable[..., object], *arguments: object) -> bool:
    try:
        inspect.signature(callback).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        pass
    return True
