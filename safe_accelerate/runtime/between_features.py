"""The state that features share with each other, apart from events. Access each class as `state.current[TheClass]`.

Features never import each other. A feature that uses one of these classes imports this module, so import-linter sees
the dependency. Each class's defaults have to be valid when the feature that writes it is disabled.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .epochs import Epoch
from .records import Pace


@dataclass(slots=True)
class WeightsStatus:
    """What is known about NaN in the trained weights."""

    are_nonfinite: bool = False  # The NaN check writes this. Checkpoints and rescue then keep the finite checkpoint.
    last_finite_checkpoint: Path | None = None  # Checkpoints write this, and the NaN check names it in its report.


@dataclass(slots=True)
class RescueStatus:
    """The rescue feature's status. The guards, the alerts, the monitor and the checkpoints read it."""

    is_on: bool = False
    saves_alone_on: int = 0  # the id of the thread on which this rank saves for a failed job, or 0
    epochs_at_save: dict[Epoch, int] | None = None  # During a rescue's save: the batches given at its safe point.

    @property
    def is_saving_alone(self) -> bool:
        """Whether the calling thread is saving alone for a failed job.

        Guards then act as if there were no job or stop.
        """
        return self.saves_alone_on == threading.get_ident()


@dataclass(slots=True)
class StepTimes:
    """Where a step's time goes. The timing feature and the hang detector each know a part."""

    # The timing feature writes these three.
    pace: Pace | None = None
    stepped_at: float = -math.inf  # on the monotonic clock
    wait_timer: Callable[..., Any] | None = None  # While it is set, a guard on a collective calls itself through it.
    # The hang detector counts how often it has looked at this rank, and how often that waited for a peer.
    samples: tuple[int, int] = (0, 0)


@dataclass(slots=True)
class MonitorMemory:
    """Memory that this rank's monitor can still read once the rank has died. Both are None if it has no monitor."""

    step: memoryview | None = None  # The guards keep this up to date.
    rng: memoryview | None = None  # Rescue keeps its latest RNG states here.


@dataclass(slots=True)
class LoadedStep:
    """What the latest checkpoint that was loaded says of itself. The resume feature writes this."""

    step: int | None = None  # None if there has been no load, or the checkpoint has no record
    is_same_command: bool = False  # A process with this one's arguments has saved it.
