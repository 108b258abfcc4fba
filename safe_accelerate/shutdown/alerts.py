"""Runs the rescue, then the `on_failure` callbacks and the ON_FAILURE command, while training stands still."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import log, settings
from ..compat import frames
from ..report import files
from ..report.schema import Report
from ..runtime import events, stacks, state
from ..runtime.state import OnceCallback
from ..store import keys
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system.clock import wait_until
from . import cleanup, reporting

_STEP_SECONDS = 5.0  # for an optimizer step to end before the callbacks

IsRunning = Callable[[], bool]


@dataclass
class _Alerts:
    """What has been started, by report."""

    rescues: dict[str, IsRunning] = field(default_factory=dict)
    commands: dict[str, IsRunning] = field(default_factory=dict)
    callbacks: dict[str, IsRunning] = field(default_factory=dict)
    outcomes: dict[str, dict[str, object]] = field(default_factory=dict)  # what each rescue has added to its report


def start(report: Report, store: JobStore | None, with_callbacks: bool = True, with_rescue: bool = True) -> IsRunning:
    """Starts whatever has not been started for this report."""
    own, rank = state.current[_Alerts], state.current
    if report.get("interrupted"):
        return lambda: False
    if with_callbacks and with_rescue and rank.is_rescue_on and "rescue" not in report:
        _once(own.rescues, report, lambda: _start(lambda: _rescue(report, store), store, math.inf))

    def start_after_rescue(function: Callable[[Report], None]) -> IsRunning:
        def run() -> None:
            report.update(own.outcomes.get(report.id, {}))  # the rescue may have had another copy
            function(report)

        return _start(run, store, settings.CALLBACK_SECONDS, lambda: own.rescues.get(report.id, bool)())

    if reporting.has_command_for(report):
        own.commands[report.id] = start_after_rescue(reporting.run_command)
    if with_callbacks and rank.callbacks and report.id not in own.callbacks:
        rank.given_to_callbacks = report
        _pause_optimizers()
        _once(own.callbacks, report, lambda: start_after_rescue(functools.partial(_run_callbacks, store=store)))
    return lambda: any(each.get(report.id, bool)() for each in (own.rescues, own.commands, own.callbacks))


def _once(started: dict[str, IsRunning], report: Report, begin: Callable[[], IsRunning]) -> None:
    """Two threads may hear of one report."""
    if started.setdefault(report.id, mine := lambda: True) is mine:
        try:
            started[report.id] = begin()
        except BaseException:
            del started[report.id]
            raise


def _rescue(report: Report, store: JobStore | None) -> None:
    events.RESCUE.emit(report, store)
    state.current[_Alerts].outcomes[report.id] = {key: report[key] for key in report.keys() & {"rescue"}}


def _start(function: Callable[[], None], store: JobStore | None, seconds: float, after: IsRunning = bool) -> IsRunning:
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
    return cleanup.start(run, seconds, after)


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
    return holds_training() or any(is_running() for is_running in list(own.commands.values()))


def holds_training() -> bool:
    own = state.current[_Alerts]
    return bool(own.rescues or own.callbacks) and any(it() for it in [*own.rescues.values(), *own.callbacks.values()])


def wait_for_callbacks() -> None:
    """Blocks training until the rescue and the callbacks are done, since they may save."""
    if not cleanup.is_cleanup_thread():
        if (status := state.current.stop).report is not None:
            status.callbacks_done.wait(2 * settings.CALLBACK_SECONDS)
        while holds_training():
            time.sleep(0.02)


@functools.cache
def _pause_optimizers() -> None:
    """Blocks every optimizer while callbacks run. The hook stays: torch may be looping over its hooks."""
    register_optimizer_step_pre_hook(lambda *_: wait_for_callbacks())
