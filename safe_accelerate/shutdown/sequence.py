"""The phases that a rank goes through once `failure.fail` has reported its job's failure.

A rank that is stopped goes through all of them, driven by `stop.py`. A rank that only learns of a failure, or whose
script has raised, goes through RESCUING and ALERTING and is then RUNNING again, until it exits or its launcher ends it.
"""

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ..runtime import state

IsRunning = Callable[[], bool]


class Phase(enum.IntEnum):
    """The phases, in the order in which they occur."""

    RUNNING = 0  # No stop has begun, and training is not paused.
    REPORTED = 1  # The watchdog has its verdict. Unless OBSERVE is on, guarded calls now wait for UNWINDING.
    RESCUING = 2  # A rank saves a checkpoint, and training is paused.
    ALERTING = 3  # The script's `on_failure` callbacks run, and training stays paused.
    UNWINDING = 4  # Waits raise our error, and the script's `finally` blocks and exit handlers run.
    EXITING = 5  # Files are flushed, and the process ends with the report's exit code.


@dataclass
class Alerts:
    """The side threads that have been started, by the id of their report. Each value tells whether one still runs."""

    rescues: dict[str, IsRunning] = field(default_factory=dict)
    callbacks: dict[str, IsRunning] = field(default_factory=dict)
    commands: dict[str, IsRunning] = field(default_factory=dict)  # These do not pause training.


def is_any_running(started: dict[str, IsRunning]) -> bool:
    return bool(started) and any(is_running() for is_running in list(started.values()))


class Sequence:
    """Tracks which phase this rank is in. Any thread may use it."""

    def __init__(self, alerts: Alerts | None = None) -> None:
        self.alerts = alerts or Alerts()
        self._latest = Phase.RUNNING
        self._reached = {phase: threading.Event() for phase in (Phase.REPORTED, Phase.UNWINDING, Phase.EXITING)}

    @property
    def phase(self) -> Phase:
        """The current phase. RESCUING and ALERTING last while their threads run, and `advance` begins the others."""
        if self._latest is Phase.EXITING:
            return Phase.EXITING
        if is_any_running(self.alerts.rescues):
            return Phase.RESCUING
        return Phase.ALERTING if is_any_running(self.alerts.callbacks) else self._latest

    @property
    def holds_training(self) -> bool:
        """Whether training must pause, because a rescue or a callback may be saving the weights."""
        return self.phase in (Phase.RESCUING, Phase.ALERTING)

    def advance(self, phase: Phase) -> None:
        """Moves forward to `phase`, never back, and wakes the threads that wait for it or for an earlier phase."""
        self._latest = max(self._latest, phase)
        for each, event in self._reached.items():
            if each <= phase:
                event.set()

    def wait_for(self, phase: Phase, seconds: float) -> bool:
        """Blocks until `advance` has reached `phase`, and returns False if time runs out.

        `phase` must be REPORTED, UNWINDING or EXITING.
        """
        return self._reached[phase].wait(seconds)


def current() -> Sequence:
    return state.current[Sequence]


def start_over() -> None:
    """Goes back to RUNNING, once the script has caught a stop's error and gone on. No alert runs a second time."""
    state.current[Sequence] = Sequence(current().alerts)
