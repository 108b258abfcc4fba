"""Runs a failed job's alerts: first the rescue, then the `on_failure` callbacks and the ON_FAILURE command.

Each runs on its own side thread. Training is paused during the rescue and the callbacks, since both may save weights.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable

from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import log, settings
from ..compat import frames
from ..report.schema import Report
from ..runtime import events, stacks, state
from ..runtime.between_features import RescueStatus
from ..runtime.state import OnceCallback
from ..store import keys, once
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system.clock import wait_until
from . import cleanup, reporting, sequence
from .sequence import IsRunning, Phase

_STEP_SECONDS = 5.0  # for an optimizer step to end before the callbacks


class _RescueOutcomes(dict[str, dict[str, object]]):
    """What each rescue has added to its report, by the report's id."""


def start(report: Report, store: JobStore | None, with_callbacks: bool = True, with_rescue: bool = True) -> IsRunning:
    """Starts each alert that has not yet been started for this report. Any thread may call this.

    It does not wait for the alerts, and returns a function that tells whether any is still running.
    `with_callbacks=False` leaves out the rescue too. The command runs only in the process that announced the report. An
    interrupted job gets no alerts.
    """
    own, rank = sequence.current().alerts, state.current
    if report.get("interrupted"):
        return lambda: False
    reporting.tell_supervisor(report)  # Another node may have announced it.
    if with_callbacks and with_rescue and rank[RescueStatus].is_on and "rescue" not in report:
        _start_unless_started(own.rescues, report, lambda: _start(lambda: _rescue(report, store), store, math.inf))

    def start_after_rescue(function: Callable[[Report], None]) -> IsRunning:
        def run() -> None:
            # The rescue may have updated a different copy of the report.
            report.update(rank[_RescueOutcomes].get(report.id, {}))
            function(report)

        return _start(run, store, settings.CALLBACK_SECONDS, lambda: own.rescues.get(report.id, bool)())

    if reporting.has_command_for(report):
        own.commands[report.id] = start_after_rescue(reporting.run_command)
    if with_callbacks and rank.callbacks and report.id not in own.callbacks:
        rank.given_to_callbacks = report
        _pause_optimizers()
        _start_unless_started(
            own.callbacks, report, lambda: start_after_rescue(functools.partial(_run_callbacks, store=store))
        )
    return lambda: any(each.get(report.id, bool)() for each in (own.rescues, own.commands, own.callbacks))


def _start_unless_started(started: dict[str, IsRunning], report: Report, begin: Callable[[], IsRunning]) -> None:
    """Calls `begin` once for each report, even if two threads learn of that report at the same time."""
    if started.setdefault(report.id, mine := lambda: True) is mine:
        try:
            started[report.id] = begin()
        except BaseException:
            del started[report.id]
            raise


def _rescue(report: Report, store: JobStore | None) -> None:
    events.RESCUE.emit(report, store)
    state.current[_RescueOutcomes][report.id] = {key: report[key] for key in report.keys() & {"rescue"}}


def _start(function: Callable[[], None], store: JobStore | None, seconds: float, after: IsRunning = bool) -> IsRunning:
    """Runs `function` on a side thread, and counts it in the store's ALERTS_RUNNING until it ends.

    A failed rank delays its exit while that count is above zero, since the launcher would then end all ranks.
    """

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
    """Returns whether this rank is the one to run a `once` callback.

    The report folder is checked as well as the store, since another rank may have lost the store and used only the
    folder.
    """
    return once.claim(topic, store, None if report.get("world_size") == 1 else settings.current.report_dir)


def _is_in_a_step() -> bool:
    """Returns whether the training thread is inside an optimizer step, and not just paused at its start."""
    stack = stacks.stack_of(state.current.training_thread)
    is_inside = any(frames.is_optimizer_step(line.file, line.function) for line in stack)
    return is_inside and not any(line.function == wait_for_callbacks.__name__ for line in stack)


def are_running() -> bool:
    """Returns whether a rescue, a callback or the ON_FAILURE command is running in this process."""
    return sequence.current().holds_training or sequence.is_any_running(sequence.current().alerts.commands)


def wait_for_callbacks() -> None:
    """Blocks until the rescue and the callbacks have ended, since they may be saving the weights.

    It returns at once on the side threads that run them.
    """
    if not cleanup.is_cleanup_thread():
        if state.current.stop.report is not None:
            sequence.current().wait_for(Phase.UNWINDING, 2 * settings.CALLBACK_SECONDS)
        while sequence.current().holds_training:
            time.sleep(0.02)


@functools.cache
def _pause_optimizers() -> None:
    """Makes every optimizer step wait for the callbacks.

    The hook is never removed, because torch may be iterating over its hooks on another thread.
    """
    register_optimizer_step_pre_hook(lambda *_: wait_for_callbacks())
