"""What the guards tell the watchdog. Writing here must stay cheap: it happens on every step."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ..diagnosis.report import Report
from ..diagnosis.snapshot import Collective, Raised, Wait
from ..errors import also_a
from .stacks import Line, PlainSite

if TYPE_CHECKING:
    from .job import Job

CALLBACK_SECONDS = 60.0
CLOSED_BY_US = "Application timeout caused pair closure"  # gloo's error for a wait that we have ended


@dataclass(eq=False, slots=True)
class Running:
    """A call that should simply return."""

    name: str
    limit: float | None
    count_before: int = 0  # of operations on all channels


class Intent(NamedTuple):
    """The collectives that a guarded call is about to make."""

    channel: str
    first_number: int
    op: str
    root: int | None
    tensors: tuple[tuple[Any, tuple[int, ...]], ...]  # dtype and shape

    def collectives(self) -> list[Collective]:
        is_gather = self.op == "all_gather"
        return [
            Collective(number, self.op, str(dtype).removeprefix("torch."), tuple(shape) or (1,), is_gather, self.root)
            for number, (dtype, shape) in enumerate(self.tensors, self.first_number)
        ]


class Activity:
    def __init__(self) -> None:
        self.callbacks: list[Callable[[Report], object]] = []
        self.reset()

    def reset(self) -> None:
        """A forked child is not the rank that its parent was."""
        self.job: Job | None = None
        self.main_thread = threading.main_thread().ident or 0  # the one that trains
        # By thread:
        self.running: dict[int, Running] = {}
        self.declared: dict[int, Wait] = {}
        self.intents: dict[int, Intent] = {}
        self.saving: set[int] = set()

        self.patience: dict[object, float] = {}  # deadlines on the monotonic clock
        self.barriers: dict[PlainSite, list[int]] = {}  # as in BarrierSite
        self.barrier_count = 0
        self.backwards = 0
        self.steps = 0
        self.used_async_p2p = False
        self.capturing_graph = False
        self.captures: deque[range] = deque(maxlen=256)  # when graphs with sends were captured, in time_ns
        self.backward_sites: deque[tuple[int, tuple[Line, ...]]] = deque(maxlen=2048)  # each from that time_ns on
        self.abort_deadline: float | None = None  # until when nccl2's abort is held back
        self.failure: Wait | None = None  # the backend has raised, and a guard waits for the diagnosis
        self.unguarded_failure: tuple[Wait, int] | None = None  # the same elsewhere, and the operations up to it
        self.fatal: Raised | None = None  # what the script is leaving with
        self.heartbeats = 0  # the watchdog's
        self.cleanup_threads: set[int] = set()  # that run the script's callbacks or exit handlers for us
        self.given_to_callbacks: Report | None = None
        self.exiting = False
        self.forget_verdict()

    def forget_verdict(self) -> None:
        self.verdict: Report | None = None
        self.verdict_given = threading.Event()
        self.callbacks_done = threading.Event()
        self.stopping = False  # the process will end, whatever the script catches
        self.errors = 0  # how often the verdict was raised
        self.error_at = -float("inf")

    def patience_left(self) -> float:
        return max(max(list(self.patience.values()), default=0) - time.monotonic(), 0)

    def wait_for_callbacks(self) -> None:
        """A callback may save, so training must not go on."""
        if self.verdict is not None and threading.get_ident() not in self.cleanup_threads:
            self.callbacks_done.wait(2 * CALLBACK_SECONDS)

    def raise_if_stopped(self) -> None:
        """At the start of a guarded call."""
        if self.verdict is not None:
            self.wait_for_callbacks()
            if self.stopping or threading.get_ident() in self.cleanup_threads:
                self.raise_verdict()

    def raise_verdict(self, cause: BaseException | None = None) -> None:
        """If there is one: in a wait of our own, or in place of the backend's error."""
        if (verdict := self.verdict) is None:
            return
        self.wait_for_callbacks()
        if threading.get_ident() not in self.cleanup_threads:
            self.errors, self.error_at = self.errors + 1, time.monotonic()
        text = str(cause or "").partition("\n")[0]
        is_timeout = CLOSED_BY_US in text or (cause is None and verdict.kind in ("rank_late", "rank_frozen"))
        if is_timeout:  # scripts look for upstream's words
            text, cause = "" if self.stopping else "Timed out waiting for the other ranks", None
        kind: type = type(cause) if cause else RuntimeError
        raise also_a(kind)(verdict, text) from cause

    @contextlib.contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        """For a wait that neither the flight recorder nor the stack shows."""
        thread = threading.get_ident()
        outer = self.declared.get(thread)
        self.declared[thread] = wait
        try:
            yield
        finally:
            self.declared.pop(thread, None)
            if outer:
                self.declared[thread] = outer


activity = Activity()
