"""Tracks this rank's process groups. Each backend of each group is one `Channel`."""

from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from ..compat import c10d, flight_recorder
from ..compat.call_log import CallLog
from ..report.text import runs
from ..system import signals
from .records import Wait


class RefusedCall(NamedTuple):
    """A collective that the recorder listed, and that the backend then refused."""

    thread: int
    op: str
    time_ns: int


@dataclass(eq=False)
class Channel:
    """One backend of one group. Its collectives are numbered from 1, alike on all members."""

    group: str
    kind: str  # "nccl" for each of torch's NCCL backends
    backend: Any
    ranks: list[int]  # in the group's own order
    timeout: float  # as the script asked, or torch's default
    default_timeout: float
    recorder: str | None  # None for a backend that is not torch's own
    why_unrecorded: str | None
    counts_collectives: bool  # `number()` can be trusted
    errors_are_fatal: bool  # torch aborts the process, and the script cannot catch them
    connects_late: bool  # NCCL connects only in the first collective
    has_user_timeout: bool = False  # the script gave this subgroup a timeout, and may catch its error
    inherits_timeout: bool = False  # from the default group
    why_unnumbered: str | None = None  # not even the recorder numbers collectives alike on all members
    why_own_timeout: str | None = None  # some operations cannot be followed, so the backend has to time them
    log: CallLog | None = None
    extended_to: float | None = None
    in_force: float | None = None  # what we last gave the backend
    was_extended: bool = False  # so a collective in flight may still have the long timeout
    p2p_calls: int = 0
    sends: int = 0  # sends and receives, which gloo counts along with collectives
    last_barrier: int = 0  # the number of the latest barrier
    refused_calls: deque[RefusedCall] = field(default_factory=lambda: deque(maxlen=64))

    def __post_init__(self) -> None:
        self.name, self.members = f"{self.group}/{self.kind}", runs(self.ranks)

    @property
    def recorded(self) -> bool:
        return self.why_unrecorded is None

    @property
    def may_be_connecting(self) -> bool:
        """Whether NCCL may still be connecting.

        ProcessGroupNCCL counts its first collective before it connects, and nccl2 counts it afterwards.
        """
        return self.connects_late and self.count() <= 1

    @property
    def has_connected(self) -> bool:
        return self.kind == "gloo" or self.count() > 1 or (self.recorder is not None and not self.connects_late)

    def count(self) -> int:
        """Returns the backend's sequence number, which grows with every collective, or 0 if it cannot be read."""
        try:
            return c10d.sequence_number(self.backend)
        except RuntimeError as error:
            signals.reraise_from_handler(error)
            self.counts_collectives = False
            return 0

    def number(self) -> int:
        """Returns the number of the latest collective, or 0 if the backend's count cannot be trusted."""
        return self.count() - self.sends if self.counts_collectives else 0

    def wait(self, number: int, op: str, **rest: Any) -> Wait:
        """Returns a `Wait` that describes an operation on this channel. It does not block."""
        rest["has_user_timeout"] = self.has_user_timeout
        rest["may_be_survived"] = self.kind == "nccl" and not self.errors_are_fatal
        return Wait.of(self.name, number, op, self.members, self.timeout, **rest)

    def stop_numbering(self, why: str) -> None:
        """Records that the members may no longer number this channel's collectives alike."""
        self.counts_collectives, self.why_unnumbered = False, self.why_unnumbered or why

    def stop_recording(self, why: str) -> None:
        """Stops relying on the flight recorder for this channel, and restores the script's timeout."""
        self.why_unrecorded = self.why_unrecorded or why
        self.give_timeout_back(why)

    def give_timeout_back(self, why: str) -> None:
        """Restores the script's timeout, and keeps it from being extended again."""
        self.why_own_timeout = why
        if self.extended_to:
            self.set_timeout(None)

    def set_timeout(self, seconds: float | None) -> None:
        """Sets the backend's timeout. None restores the script's own."""
        c10d.set_timeout(self.backend, seconds or self.timeout)
        self.in_force = seconds or self.timeout
        self.extended_to, self.was_extended = seconds, self.was_extended or bool(seconds)


class Groups:
    """The channels of all of this rank's process groups, kept in step with torch's own list by `refresh`."""

    def __init__(self) -> None:
        self.channels: dict[str, Channel] = {}  # replaced and never mutated, since two threads read it
        self.default: list[Channel] = []
        self.former: set[str] = set()
        self.splits: Counter[str] = Counter()  # begun, by the name of the channel on which ranks wait for them
        self.used_async_p2p = False
        self.captures: deque[range] = deque(maxlen=256)  # when graphs with sends were captured, in time_ns
        self._trained: set[int] = set()  # the groups that DDP uses, by id
        self._training: set[Channel] = set()  # their channels and the default group's
        self._by_id: dict[int, list[Channel]] = {}  # asking a group for its name is slow for so hot a path

    def of(self, group: Any = None) -> list[Channel]:
        """Returns the channels of a group, which may be given by name. None means the default group."""
        if isinstance(group, str):
            return [channel for channel in self.channels.values() if channel.group == group]
        return self._by_id.get(id(dist.group.WORLD if group is None else group), [])

    def for_device(self, device_type: str, group: Any = None) -> Channel | None:
        """Returns the group's channel that carries tensors of this device type, or None."""
        channels = self.of(group)
        if len(channels) > 1:
            channels = [channel for channel in channels if (channel.kind == "gloo") == (device_type == "cpu")]
        return channels[0] if channels else None

    def python_backends(self) -> list[type]:
        """Returns the classes of the backends that are themselves ProcessGroups, as those written in Python are."""
        return [type(each.backend) for each in self.channels.values() if isinstance(each.backend, dist.ProcessGroup)]

    def total_count(self) -> int:
        return sum(channel.count() for channel in self.channels.values())

    def note_ddp(self, group: Any) -> None:
        self._trained = self._trained | {id(group)}
        self._find_training()

    def _find_training(self) -> None:
        self._training = {*self.default, *(each for group in self._trained for each in self._by_id.get(group, ()))}

    def training_count(self) -> int:
        """Returns the number of collectives on the default group and DDP's groups.

        It is called in every step, so other groups are left out for speed.
        """
        return sum(map(Channel.count, self._training))

    def fatal_errors(self) -> dict[str, str]:
        """Returns, by channel name, the errors for which torch is about to abort the process."""
        fatal = [channel for channel in self.channels.values() if channel.errors_are_fatal]
        return {channel.name: error for channel in fatal if (error := c10d.nccl_error(channel.backend))}

    def users_default_timeout(self) -> float | None:
        """Returns the default group's timeout in seconds, or None if that is torch's default."""
        return next((each.timeout for each in self.default if each.timeout != each.default_timeout), None)

    def refresh(self, given_timeout: timedelta | None, made: Any) -> tuple[list[Channel], list[Channel]]:
        """Reads torch's list of groups, and returns the new channels and the removed ones.

        `given_timeout` is the timeout that the script passed for `made`, the group just created. If `made` is None, it
        applies to the default group.
        """
        existing, world = {id(group): group for group in c10d.all_groups()}, dist.group.WORLD
        by_id, new = dict(self._by_id), []
        gone = [channel for group in by_id.keys() - existing.keys() for channel in by_id.pop(group)]
        for group in map(existing.get, existing.keys() - by_id.keys()):
            by_id[id(group)] = self._describe(group, given_timeout if group is (made or world) else None)
            new += by_id[id(group)]
        channels = {name: channel for name, channel in self.channels.items() if channel not in gone}
        self.former |= {channel.name for channel in gone}
        self.channels, self._by_id = channels | {channel.name: channel for channel in new}, by_id
        self.default = self.of()
        self._find_training()
        return new, gone

    def _describe(self, group: Any, given: timedelta | None) -> list[Channel]:
        backend_name, is_subgroup = str(dist.get_backend(group)), group is not dist.group.WORLD
        default, channels = c10d.timeout_in_seconds(None, backend_name), []
        for backend in c10d.backends_of(group):
            recorder = flight_recorder.name_for(backend)
            kind = backend_name if recorder is None else "gloo" if recorder == "gloo" else "nccl"
            is_nccl = recorder not in (None, "gloo")
            timeout = given.total_seconds() if given else c10d.timeout_of(backend) or default
            if not given and any(timeout == each.extended_to for each in self.channels.values()):
                timeout = default  # a split group copies its parent's options, and so what we put there
            unseen = f"the flight recorder does not see this {kind} backend"
            why = flight_recorder.why_off(recorder) if recorder else unseen
            channel = Channel(
                str(group.group_name), kind, backend, dist.get_process_group_ranks(group), timeout, default,
                recorder, why, counts_collectives=recorder is not None or backend is group,
                errors_are_fatal=is_nccl and c10d.nccl_errors_are_fatal(backend),
                connects_late=is_nccl and not getattr(group, "bound_device_id", None),
            )  # fmt: skip
            channel.inherits_timeout = is_subgroup and given is None and timeout == default
            channel.has_user_timeout = is_subgroup and not channel.inherits_timeout and not channel.errors_are_fatal
            channels.append(channel)
        return channels

    def clear(self) -> list[Channel]:
        """Forgets all groups, and returns their channels."""
        channels, self.channels, self._by_id, self.default = self.channels, {}, {}, []
        self._find_training()
        return list(channels.values())
