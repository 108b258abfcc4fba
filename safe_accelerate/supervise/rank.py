"""Tells the supervisor which processes are ranks, and their current step. The handlers run only under `supervise`."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from typing import Any

from .. import settings
from ..compat import huggingface
from ..log import say
from ..patching.table import NO_STEP_TOLD
from ..runtime import events, state
from ..runtime.between_features import LoadedStep
from ..system import supervisor_link

_SECONDS_BETWEEN_MESSAGES = 1.0


@dataclass
class _Told:
    """What this rank has sent to the supervisor so far."""

    member: object = None
    offset: int | None = None  # added to this process's step to give the job's; None before the first step
    is_heard: bool = False  # The supervisor is on this host, and was alive at the last check.
    looked_at: float = 0.0
    step: int = -1
    at: float = 0.0


def read_settings_again(*_event: object) -> None:
    """Handles INIT and LAUNCH by reloading the settings.

    `sitecustomize` imported the package before the script ran, and the script may have set environment variables since.
    """
    try:
        settings.load()
    except ValueError as error:
        say(f"{error}. The settings stay as they were.")


def on_launch(*_event: object) -> None:
    """Handles LAUNCH and GROUPS_CHANGED, after which this process is known to be a rank."""
    told, member = state.current[_Told], state.current.membership
    if member and member != told.member:
        told.member = member
        told.is_heard = supervisor_link.send("rank", member=member)
        events.switch(NO_STEP_TOLD, told.offset is None)


def on_first_step(optimizer: Any) -> None:
    """Handles the first AFTER_STEP by telling the supervisor from which step of the job this attempt started."""
    rank, loaded = state.current, state.current[LoadedStep].step
    events.switch(NO_STEP_TOLD, False)
    if rank.resumed_at or loaded is not None:
        began: int | None = rank.step - 1 if rank.resumed_at else loaded
    else:  # The script may have restored its state by itself.
        began = (counted := huggingface.steps_counted_by(optimizer)) and counted - 1
    rank[_Told].offset = (began or 0) + 1 - rank.step
    supervisor_link.send("first step", began=began, offset=rank[_Told].offset)
    _tell_step()


def on_tick(_job: object) -> None:
    on_launch()  # The store's address is known only once the watchdog has connected.
    told, now = state.current[_Told], time.monotonic()
    if now - told.at >= _SECONDS_BETWEEN_MESSAGES:
        _tell_step()
    if told.is_heard and now - told.looked_at >= _SECONDS_BETWEEN_MESSAGES:
        told.looked_at, told.is_heard = now, not supervisor_link.has_gone()
        if not told.is_heard:  # The supervisor was killed. Stop, or a restarted job would write the same checkpoints.
            os.kill(os.getpid(), signal.SIGTERM)


def _tell_step() -> None:
    told, step = state.current[_Told], state.current.step
    if told.offset is not None and step != told.step:
        told.step, told.at = step, time.monotonic()
        supervisor_link.send("step", step=step + told.offset)


def on_shut_down() -> None:
    _tell_step()
    if getattr(sys, "last_value", None) is None and state.current.stop.report is None:
        supervisor_link.send("left")
