"""Runs the `on_failure` callbacks and the ON_FAILURE command, once for each report, while training stands still."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import log, settings
from ..compat import frames
from ..report import files
from ..report.schema import Report
from ..store import keys
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system.clock import wait_until
from . import cleanup, reporting, stacks, state
from .state import OnceCallback

_STEP_SECONDS = 5.0  # for an optimizer step to end before the callbacks

IsRunning = Callable[[], bool]


@dataclass
class _Alerts:
    """What has been started, by report."""

    commands: dict[str, IsRunning] = field(default_factory=dict)
    callbacks: dict[str, IsRunning] = field(default_factory=dict)


def start(report: Report, store: JobStore | None, with_callbacks: bool = True) -> IsRunning:
    """Starts whatever has not been started for this report."""
    own, rank = state.current[_Alerts], state.current
    if report.get("interrupted"):
        return lambda: False
    if reporting.has_command_for(report):
        own.commands[report.id] = _start(lambda: reporting.run_command(report), store)
    if with_callbacks and rank.callbacks and own.callbacks.setdefault(report.id, mine := lambda: True) is mine:
        rank.given_to_callbacks = report
        _pause_optimizers()
        try:
            own.callbacks[report.id] = _start(lambda: _run_callbacks(report, store), store)
        except BaseException:
            del own.callbacks[report.id]
            raise
    return lambda: any(each.get(report.id, bool)() for each in (own.commands, own.callbacks))


def _start(function: Callable[[], None], store: JobStore | None) -> IsRunning:
    """A rank that has failed stays while any rank's alert runs, or its launcher would end them all."""

    def count(amount: int) -> None:
        with contextlib.suppress(StoreLost):
            if store:
                store.add(keys.ALERTS_RUNNING, amount)

    def run() -> None:
        try:
            function()
        finally:
            count(-1)

    count(1)
    return cleanup.start(run, settings.CALLBACK_SECONDS)


def _run_callbacks(report: Report, store: JobStore | None) -> None:
    wait_until(lambda: not _is_in_a_step(), _STEP_SECONDS)
    for callback in list(state.current.callbacks):
        try:
            if not isinstance(callback, OnceCallback) or _is_first(f"{report.id} {callback.name}", report, store):
                callback(report)
        except BaseException as error:
            log.say("an on_failure callback raised", logging.ERROR, error)


def _is_first(topic: str, report: Report, store: JobStore | None) -> bool:
    """Asks the folder too, since another rank may have lost the store and asked only that."""
    with contextlib.suppress(StoreLost):
        if store and not store.is_first(topic):
            return False
    return report.get("world_size") == 1 or files.is_first(settings.current.report_dir, topic)


def _is_in_a_step() -> bool:
    stack = stacks.stack_of(state.current.training_thread)
    is_inside = any(frames.is_optimizer_step(line.file, line.function) for line in stack)
    return is_inside and not any(line.function == wait_for_callbacks.__name__ for line in stack)


def are_running() -> bool:
    own = state.current[_Alerts]
    return any(is_running() for is_running in [*own.callbacks.values(), *own.commands.values()])


def wait_for_callbacks() -> None:
    """Blocks training until the callbacks are done, since one may save."""
    if not cleanup.is_cleanup_thread():
        if (status := state.current.stop).report is not None:
            status.callbacks_done.wait(2 * settings.CALLBACK_SECONDS)
        while any(is_running() for is_running in list(state.current[_Alerts].callbacks.values())):
            time.sleep(0.02)


@functools.cache
def _pause_optimizers() -> None:
    """Blocks every optimizer while callbacks run. The hook stays: torch may be looping over its hooks."""
    register_optimizer_step_pre_hook(lambda *_: wait_for_callbacks())
