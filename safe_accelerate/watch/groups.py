"""This rank's process groups, and their timeouts."""

import contextlib
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .. import settings
from ..diagnosis.wording import runs
from . import recorder

_BACKEND_MARGIN = 60.0  # so that our report comes before the backend's own error
_NATIVE_BACKENDS = {"ProcessGroupGloo": "gloo", "ProcessGroupNCCL": "nccl"}


@dataclass(eq=False)
class Channel:
    """One backend of one process group. Its collectives are numbered from 1, alike on all members."""

    group: str
    kind: str
    backend: Any
    members: list[tuple[int, int]]
    timeout: float  # as the script asked, or torch's default
    scripts_own: bool  # the script gave this subgroup a timeout, and may catch it
    recorded: bool
    counts_collectives: bool  # `number()` can be trusted
    extended_to: float | None = None
    sends: int = 0  # and receives, which gloo counts along with collectives
    last_barrier: int = 0  # its number

    def __post_init__(self) -> None:
        self.name = f"{self.group}/{self.kind}"

    def count(self) -> int:
        """Grows with every operation."""
        try:
            return int(self.backend._get_sequence_number_for_group())
        except RuntimeError:
            self.counts_collectives = False
            return 0

    def number(self) -> int:
        """Of the latest collective, or 0 if the count cannot tell."""
        return self.count() - self.sends if self.counts_collectives else 0

    def set_timeout(self, seconds: float | None) -> None:
        """None gives the script's own timeout back."""
        setter = getattr(self.backend, "set_timeout", None) or self.backend._set_default_timeout
        setter(timedelta(seconds=seconds or self.timeout))
        self.extended_to = seconds


def _backend_timeout(backend: Any) -> float | None:
    with contextlib.suppress(AttributeError):
        return float(backend.options._timeout.total_seconds())
    return None


def default_timeout(backend: str | None) -> float:
    timeout = c10d.default_pg_nccl_timeout if backend == "nccl" else None
    return (timeout or c10d.default_pg_timeout).total_seconds()


def name_of(group: Any) -> str | None:
    """None if this rank is not a member."""
    group = group or dist.group.WORLD
    return str(group.group_name) if isinstance(group, dist.ProcessGroup) else None


class Groups:
    def __init__(self) -> None:
        self.channels: dict[str, Channel] = {}  # replaced whole on a change, since two threads read it
        self.former: set[str] = set()
        self.default: str | None = None
        self._by_id: dict[int, list[Channel]] = {}  # asking a group for its name is slow for so hot a path

    def of(self, group: Any = None) -> list[Channel]:
        """Of a group, of its name, or else of the default group."""
        if isinstance(group, str):
            return [channel for channel in self.channels.values() if channel.group == group]
        return self._by_id.get(id(c10d._world.default_pg if group is None else group), [])

    def for_device(self, device_type: str, group: Any = None) -> Channel | None:
        channels = self.of(group)
        if len(channels) > 1:
            channels = [channel for channel in channels if (channel.kind == "gloo") == (device_type == "cpu")]
        return channels[0] if channels else None

    def python_backends(self) -> list[type]:
        return [type(each.backend) for each in self.channels.values() if isinstance(each.backend, dist.ProcessGroup)]

    def total_count(self) -> int:
        return sum(channel.count() for channel in self.channels.values())

    def refresh(self, given_timeout: timedelta | None = None, made: Any = None) -> None:
        """Follow torch's own list. `given_timeout` is what the script gave to the group that it has just made."""
        self.default = name_of(None)
        existing = {name_of(group): (group, list(ranks)) for group, ranks in list(c10d._world.pg_group_ranks.items())}
        channels = {name: channel for name, channel in self.channels.items() if channel.group in existing}
        known = {channel.group for channel in channels.values()}
        for name, (group, ranks) in existing.items():
            if name is not None and name not in known:
                given = given_timeout if name == name_of(made) else None
                channels |= {each.name: each for each in self._describe(name, group, ranks, given)}
        self.former |= self.channels.keys() - channels.keys()
        self.channels = channels
        self._by_id = {id(group): self.of(str(name)) for name, (group, _) in existing.items()}
        self.own_the_timeouts()

    def _describe(self, name: str, group: Any, ranks: list[int], given: timedelta | None) -> list[Channel]:
        backends = {type(backend): backend for backend in map(group._get_backend, group._device_types)}
        backend_name = str(dist.get_backend(group))
        usual = default_timeout(backend_name)
        channels = []
        for backend in backends.values() or [group]:  # a backend written in Python is its own group
            native = _NATIVE_BACKENDS.get(type(backend).__name__)
            timeout = given.total_seconds() if given else _backend_timeout(backend) or usual
            if not given and any(timeout == each.extended_to for each in self.channels.values()):
                timeout = usual  # a split group copies its parent's options, and so what we put there
            scripts_own = name != self.default and (given is not None or timeout != usual)
            recorded = native is not None and recorder.why_off(native) is None
            counts = native is not None or backend is group
            channels.append(
                Channel(name, native or backend_name, backend, runs(ranks), timeout, scripts_own, recorded, counts)
            )
        return channels

    def own_the_timeouts(self) -> None:
        """A collective in flight cannot be given more time, so the backend gets the longest and we keep the rest."""
        now = settings.current
        for channel in self.channels.values():
            in_force = _backend_timeout(channel.backend)
            if channel.extended_to and in_force and abs(in_force - channel.extended_to) > 1:
                channel.timeout, channel.extended_to = in_force, None  # the script has set a new one
                channel.scripts_own = channel.group != self.default
            wanted = None
            if channel.recorded and not channel.scripts_own and not now.observe and "hangs" not in now.disable:
                wanted = max(now.longest_wait(channel.timeout), channel.timeout) + _BACKEND_MARGIN
            if wanted != channel.extended_to:
                channel.set_timeout(wanted)

    def give_timeouts_back(self) -> None:
        for channel in self.channels.values():
            channel.recorded = False
        self.own_the_timeouts()

    def lengthen_timeout(self, timeout: timedelta) -> None:
        for channel in self.of():
            channel.timeout = max(channel.timeout, timeout.total_seconds())
        self.own_the_timeouts()

    def clear(self) -> None:
        self.channels, self._by_id = {}, {}


def device_name() -> str:
    """Asks CUDA nothing: it may be the thing that is stuck."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    device = state and state._shared_state.get("device")
    return str(device or ("cuda" if torch.cuda.is_initialized() else "cpu"))
