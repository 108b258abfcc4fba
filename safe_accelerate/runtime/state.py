"""This rank's state, in one object. Access it as `state.current` and do not keep it, since a fork replaces it."""

import contextlib
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from ..report.causes import Cause
from ..report.schema import Report, Row
from ..system import interpreter
from .between_features import MonitorMemory
from .epochs import Epoch
from .records import STEP_BYTES, Membership, Raised, Wait

T = TypeVar("T")

if TYPE_CHECKING:  # it needs torch
    from .job import Job


class RunningCall:
    """A guarded call that the watchdog is timing, such as `set_seed` or a backward pass."""

    def __init__(self, name: str, limit: float | None, collectives_before: int) -> None:
        self.name, self.limit, self.collectives_before = name, limit, collectives_before


class OnceCallback(functools.partial[object]):
    """A failure callback that one rank runs for the whole job."""

    name = ""  # the same on each rank that has registered it


@dataclass(eq=False)
class StopStatus:
    """Whether this rank is being stopped. `shutdown/sequence.py` tells how far that has come."""

    # Written by stop.py.
    report: Report | None = None  # None while nothing stops the job
    is_final: bool = False  # the process will end, whatever the script catches
    # Written by policy.py: how often the stop was raised in the script, and when last.
    errors: int = 0
    error_at: float = -math.inf


@dataclass(eq=False)
class RankState(dict[type, Any]):
    """This rank's state. Any module may read a field, but only the file named above the field writes it.

    A module's private state is kept here too: `state.current[SomeClass]` is that class's instance, made on first use.
    """

    # api.py
    callbacks: list[Callable[[Report], object]] = field(default_factory=list)
    savers: dict[Hashable, Callable[[], object]] = field(default_factory=dict)  # from `on_rescue`
    # state.py
    inherited_a_group: bool = False
    patience: dict[object, float] = field(default_factory=dict)  # deadlines on the monotonic clock
    declared_waits: dict[int, Wait] = field(default_factory=dict)  # by thread, like `running` and `saving`
    heartbeats: int = 0  # the watchdog thread's
    # lifecycle.py
    job: "Job | None" = None
    joined_on: threading.Thread | None = None
    last_membership: Membership | None = None  # for when there is no job
    has_been_a_rank: bool = False
    is_exiting: bool = False
    # accelerate_guards.py
    running: dict[int, RunningCall] = field(default_factory=dict)
    saving: set[int] = field(default_factory=set)
    backwards: int = 0
    is_in_backward: bool = False
    steps: int = 0
    resumed_at: int = 0  # added to the count to give `step`
    resumed: dict[str, str] = field(default_factory=dict)  # in words, by the call that tells of it
    swallowed: Raised | None = None  # the latest error that has passed through a step
    errors_swallowed: int = 0
    # loader_guards.py
    fetching: dict[int, Epoch | None] = field(default_factory=dict)  # by thread that is inside a loader
    epochs: list[Epoch] = field(default_factory=list)  # the latest, and the earlier ones that were live as it began
    # seeds.py
    wants_barrier_event: bool = False
    # c10d_guards.py
    is_capturing: bool = False  # a CUDA graph is being captured
    ddp_models: WeakSet[Any] = field(default_factory=WeakSet)  # not including copies of them
    # backend_errors.py
    failed_wait: Wait | None = None  # the backend has raised, and a guard waits for the diagnosis
    # stop.py
    stop: StopStatus = field(default_factory=StopStatus)
    # policy.py
    hang_so_far: Report | None = None  # to be given if the job is now ended from outside
    # cleanup.py
    cleanup_threads: set[int] = field(default_factory=set)  # that run the script's callbacks or exit handlers for us
    # explained.py
    explained: dict[Hashable, tuple[Cause, Row | None]] = field(default_factory=dict)
    # alerts.py
    given_to_callbacks: Report | None = None

    def __missing__(self, kind: type) -> Any:
        return self.setdefault(kind, kind())

    if TYPE_CHECKING:

        def __getitem__(self, kind: type[T]) -> T: ...

    @property
    def training_thread(self) -> int:
        """The id of the thread that joined the job, or of the main thread if there is none or it has ended."""
        thread = self.joined_on or threading.main_thread()  # The id of a finished thread may be reused.
        return (
            thread if interpreter.listed_threads.get(thread.ident) is thread else threading.main_thread()
        ).ident or 0

    @property
    def membership(self) -> Membership | None:
        return job.membership if (job := self.job) else self.last_membership

    @property
    def step(self) -> int:
        """The step that reports show. It includes the steps of a checkpoint that the job has resumed from."""
        return self.resumed_at + (self.steps or self.backwards - self.is_in_backward)

    @property
    def own_step(self) -> int:
        """This process's optimizer steps so far, or its finished backward passes if there are none."""
        return self.step - self.resumed_at

    @property
    def training_calls(self) -> int:
        """A number that grows whenever the script trains, whether or not it calls `Accelerator.backward`."""
        return self.backwards + self.steps

    def share_with_monitor(self, memory: memoryview) -> None:
        """Sets the shared memory from which the monitor reads this rank's step and RNG states after its death."""
        self[MonitorMemory] = MonitorMemory(memory[:STEP_BYTES].cast("q"), memory[STEP_BYTES:])
        self.share_step()

    def share_step(self) -> None:
        """Writes the current step to the monitor's shared memory, if there is a monitor."""
        if (view := self[MonitorMemory].step) is not None:
            view[0] = self.step

    def heartbeat(self) -> None:
        self.heartbeats += 1

    def patience_left(self) -> float:
        """Returns the seconds until the last open `patience()` block expires, or 0."""
        return max(max(list(self.patience.values()), default=0) - time.monotonic(), 0)

    @contextlib.contextmanager
    def patient(self, seconds: float) -> Iterator[None]:
        """Counts this rank as working inside the block, for at most `seconds`."""
        token = object()
        try:
            self.patience[token] = time.monotonic() + seconds
            yield
        finally:
            self.patience.pop(token, None)

    @contextlib.contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        """Tells the watchdog that this thread is in `wait`, which neither the flight recorder nor the stack shows."""
        outer = self.declared_waits.get(thread := threading.get_ident())
        self.declared_waits[thread] = wait
        try:
            yield
        finally:
            self.declared_waits.pop(thread, None)
            if outer:
                self.declared_waits[thread] = outer


current = RankState()
_parents: list[RankState] = []  # destroying a parent's groups in a child would join threads that it does not have


def _replace_after_fork() -> None:
    global current
    _parents.append(current)
    if current.job:
        current.job.close_files()
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)
    current = RankState(current.callbacks, current.savers, inherited_a_group=is_initialized())


os.register_at_fork(after_in_child=_replace_after_fork)
