"""One backend of one process group, and what is known of it."""

import contextlib
from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from .. import signals
from .call_log import CallLog


class FailedCall(NamedTuple):
    thread: int
    op: str
    time_ns: int


@dataclass(eq=False)
class Channel:
    """Its collectives are numbered from 1, alike on all members."""

    group: str
    kind: str  # "nccl" for each of torch's NCCL backends
    backend: Any
    ranks: list[int]  # in the group's own order
    members: list[tuple[int, int]]
    timeout: float  # as the script asked, or torch's default
    scripts_own: bool  # the script gave this subgroup a timeout, and may catch it
    recorder: str | None  # None for a backend that is not torch's own
    why_unrecorded: str | None
    counts_collectives: bool  # `number()` can be trusted
    usual_timeout: float = 0.0  # torch's default
    errors_are_fatal: bool = False  # torch aborts the process, and the script cannot catch them
    connects_late: bool = False  # in its first collective
    why_unnumbered: str | None = None  # not even the recorder numbers collectives alike on all members
    why_own_timeout: str | None = None  # some operations cannot be followed, so the backend has to time them
    log: CallLog | None = None
    inherits_timeout: bool = False  # from the default group
    extended_to: float | None = None
    in_force: float | None = None  # what we last gave the backend
    was_extended: bool = False  # so a collective in flight may still have the long timeout
    p2p_calls: int = 0
    sends: int = 0  # and receives, which gloo counts along with collectives
    last_barrier: int = 0  # its number
    failed_calls: deque[FailedCall] = field(default_factory=lambda: deque(maxlen=64))

    def __post_init__(self) -> None:
        self.name = f"{self.group}/{self.kind}"

    @property
    def recorded(self) -> bool:
        return self.why_unrecorded is None

    @property
    def may_be_connecting(self) -> bool:
        """ProcessGroupNCCL counts its first collective before it connects, and nccl2 after."""
        return self.connects_late and self.count() <= 1

    @property
    def has_connected(self) -> bool:
        return self.kind == "gloo" or self.count() > 1 or (self.recorder is not None and not self.connects_late)

    def count(self) -> int:
        """Grows with every collective."""
        try:
            return int(self.backend._get_sequence_number_for_group())
        except RuntimeError as error:
            signals.let_through(error)
            self.counts_collectives = False
            return 0

    def number(self) -> int:
        """Of the latest collective, or 0 if the count cannot tell."""
        return self.count() - self.sends if self.counts_collectives else 0

    def stop_numbering(self, why: str) -> None:
        self.counts_collectives, self.why_unnumbered = False, self.why_unnumbered or why

    def step_down(self, why: str) -> None:
        self.why_unrecorded = self.why_unrecorded or why
        self.give_timeout_back(why)

    def give_timeout_back(self, why: str) -> None:
        self.why_own_timeout = why
        if self.extended_to:
            self.set_timeout(None)

    def set_timeout(self, seconds: float | None) -> None:
        """None gives the script's own timeout back."""
        setter = getattr(self.backend, "set_timeout", None) or self.backend._set_default_timeout
        setter(timedelta(seconds=seconds or self.timeout))
        self.in_force = seconds or self.timeout
        self.extended_to, self.was_extended = seconds, self.was_extended or bool(seconds)


def backend_timeout(backend: Any) -> float | None:
    with contextlib.suppress(AttributeError):
        return float(backend.options._timeout.total_seconds())
    return None
