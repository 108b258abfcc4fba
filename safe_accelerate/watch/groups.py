"""This rank's process groups, and their timeouts."""

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .. import settings
from ..diagnosis.wording import runs
from . import call_log, nccl_errors, recorder
from .channel import Channel, backend_timeout

_BACKEND_MARGIN = 60.0  # so that our report comes before the backend's own error
_LOCK_SECONDS = 1.0
_FILLED_IN = (600.0, 1800.0)  # by accelerate and Trainer, where the script gave no timeout
_UNSEEN_BATCH = f"on torch {torch.__version__} the end of a batch of sends cannot be seen"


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
        self.splits: Counter[str] = Counter()  # begun, by the name of the channel on which ranks meet for them
        self._store_timeouts: tuple[Any, timedelta, timedelta] | None = None  # the store, its own and ours
        self.why_suspended: str | None = None  # for now, every backend has the script's own timeout
        self._trained: set[int] = set()  # the groups that DDP uses, by id
        self._lock = threading.RLock()
        self._by_id: dict[int, list[Channel]] = {}  # asking a group for its name is slow for so hot a path

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """A watchdog that has blocked with the lock held must not keep the rank from going on."""
        is_held = self._lock.acquire(timeout=_LOCK_SECONDS)
        try:
            yield
        finally:
            if is_held:
                self._lock.release()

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

    def note_ddp(self, group: Any) -> None:
        self._trained = self._trained | {id(group)}

    def training_count(self) -> int:
        """On the default group and DDP's. It is asked on every step, so it leaves out the rest."""
        groups = {id(c10d._world.default_pg), *self._trained}
        return sum([channel.count() for group in groups for channel in self._by_id.get(group, ())])

    def errors(self) -> dict[str, str]:
        """By channel, those for which torch is about to abort the process."""
        fatal = [channel for channel in self.channels.values() if channel.errors_are_fatal]
        return {channel.name: error for channel in fatal if (error := nccl_errors.current(channel.backend))}

    def refresh(self, given_timeout: timedelta | None = None, made: Any = None) -> None:
        """Follow torch's own list. `given_timeout` is what the script gave to the group that it has just made."""
        self.default, all_ranks = name_of(None), c10d._world.pg_group_ranks
        # A non-member's group is an int, which is much quicker to tell than a ProcessGroup.
        existing = {id(group): group for group in list(all_ranks) if not isinstance(group, int)}
        by_id, channels, new = dict(self._by_id), dict(self.channels), []
        for gone in by_id.keys() - existing.keys():
            self.former |= {channels.pop(channel.name).name for channel in by_id[gone]}
            _detach(by_id.pop(gone))
        for group in sorted((existing[each] for each in existing.keys() - by_id.keys()), key=self._is_subgroup):
            given = given_timeout if group is (made or dist.group.WORLD) else None
            by_id[id(group)] = self._describe(str(group.group_name), group, list(all_ranks[group]), given)
            new += by_id[id(group)]
        self.channels, self._by_id = channels | {channel.name: channel for channel in new}, by_id
        self._attach_logs(existing)
        self.own_the_timeouts(new)

    def _is_subgroup(self, group: Any) -> bool:
        return bool(group.group_name != self.default)

    def _describe(self, name: str, group: Any, ranks: list[int], given: timedelta | None) -> list[Channel]:
        backends = {type(backend): backend for backend in map(group._get_backend, group._device_types)}
        backend_name = str(dist.get_backend(group))
        usual = default_timeout(backend_name)
        channels = []
        for backend in backends.values() or [group]:  # a backend written in Python is its own group
            name_of_recorder = recorder.name_for(backend)
            kind = backend_name if name_of_recorder is None else "gloo" if name_of_recorder == "gloo" else "nccl"
            is_nccl = name_of_recorder not in (None, "gloo")
            timeout = given.total_seconds() if given else backend_timeout(backend) or usual
            if not given and any(timeout == each.extended_to for each in self.channels.values()):
                timeout = usual  # a split group copies its parent's options, and so what we put there
            why_off = f"the flight recorder does not see this {kind} backend"
            why_unrecorded = recorder.why_off(name_of_recorder) if name_of_recorder else why_off
            is_fatal = is_nccl and nccl_errors.are_fatal(backend)
            channel = Channel(
                name,
                kind,
                backend,
                ranks,
                runs(ranks),
                timeout,
                scripts_own=name != self.default and (given is not None or timeout != usual) and not is_fatal,
                recorder=name_of_recorder,
                why_unrecorded=why_unrecorded,
                counts_collectives=name_of_recorder is not None or backend is group,
                usual_timeout=usual,
                errors_are_fatal=is_fatal,
                connects_late=is_nccl and not getattr(group, "bound_device_id", None),
            )
            channel.inherits_timeout = name != self.default and given is None and timeout == usual
            if _has_abort_hook(channel):
                backend.register_abort_hook(call_log.HOOK_ID, nccl_errors.before_abort)
            channels.append(channel)
        return channels

    def _attach_logs(self, groups: dict[int, Any]) -> None:
        """With one NCCL group there is no order between groups to get wrong."""
        on_nccl = {
            channel: groups[group]
            for group, channels in self._by_id.items()
            for channel in channels
            if channel.kind == "nccl" and channel.recorded
        }
        for channel in [each for each in on_nccl if each.log is None]:
            keeps_entries, group = channel.recorder == recorder.CALL_LOG, on_nccl[channel]
            is_wanted = "hangs" not in settings.current.disable and (keeps_entries or len(on_nccl) > 1)
            if is_wanted and call_log.can_attach(group):
                on_unseen_end = functools.partial(channel.give_timeout_back, _UNSEEN_BATCH)
                channel.log = call_log.CallLog(group, channel.backend, keeps_entries, on_unseen_end)
            elif keeps_entries:
                channel.step_down("this nccl2 backend has no flight recorder, and no hook of ours is attached")

    def own_the_timeouts(self, channels: Iterable[Channel] | None = None) -> None:
        """A collective in flight cannot be given more time, so the backend gets the longest and we keep the rest."""
        now = settings.current
        may_act = not now.observe and "hangs" not in now.disable
        with self._locked():
            inherited = self.scripts_default_timeout() if may_act else None
            for channel in self.channels.values() if channels is None else channels:
                in_force = backend_timeout(channel.backend)
                if in_force and abs(in_force - (channel.in_force or in_force)) > 1:
                    channel.timeout, channel.extended_to = in_force, None  # the script has set a new one
                    channel.in_force, channel.inherits_timeout = in_force, False
                    channel.scripts_own = channel.group != self.default and not channel.errors_are_fatal
                wanted = None
                is_watched = channel.recorded and not channel.why_own_timeout and not channel.scripts_own
                is_changed = bool(inherited and channel.inherits_timeout and channel.timeout != inherited)
                channel.timeout = inherited if inherited and is_changed else channel.timeout
                if is_watched and may_act and not self.why_suspended:
                    wanted = max(now.longest_wait(channel.timeout), channel.timeout) + _BACKEND_MARGIN
                if wanted != channel.extended_to or (is_changed and channel.recorder):
                    channel.set_timeout(wanted)
            self.own_the_store_timeout()

    def scripts_default_timeout(self) -> float | None:
        """What it gave to the default group, if anything."""
        for channel in self.of():
            if channel.timeout != channel.usual_timeout:
                return channel.timeout
        return None

    def longest_limit_on_nccl(self) -> float | None:
        """Of the waits that we time in the backend's place."""
        extended = [each for each in self.channels.values() if each.extended_to and each.kind == "nccl"]
        return max((settings.current.limit(each.timeout) for each in extended), default=None)

    def suspend(self, why: str | None) -> None:
        """Give the timeouts back for now, or with None take them again."""
        self.why_suspended = why
        self.own_the_timeouts()

    def own_the_store_timeout(self) -> None:
        """A new communicator's ranks wait in the store for its first. Scripts use it too, so it is soon given back."""
        with self._locked():
            unused = [each for each in self.channels.values() if each.connects_late and not each.count()]
            wanted = int(max((each.extended_to or 0 for each in unused), default=0))
            store: Any
            store, own, ours = self._store_timeouts or (None, timedelta(), timedelta())
            if wanted == ours.total_seconds():
                return
            if store is not None and store.timeout == ours:  # otherwise the script has set a new one
                store.set_timeout(own)
            self._store_timeouts = None
            if wanted and dist.is_initialized():
                store, ours = c10d._get_default_store(), timedelta(seconds=wanted)
                if timedelta() < store.timeout < ours:
                    self._store_timeouts = store, store.timeout, ours
                    store.set_timeout(ours)

    def give_timeouts_back(self) -> None:
        for channel in self.channels.values():
            channel.step_down("uninstall() was called")
        self.own_the_store_timeout()

    def lengthen_timeout(self, timeout: timedelta) -> None:
        if timeout.total_seconds() in _FILLED_IN:
            return
        for channel in self.of():
            channel.timeout = max(channel.timeout, timeout.total_seconds())
        self.own_the_timeouts()

    def clear(self) -> None:
        with self._locked():
            channels, self.channels, self._by_id = self.channels, {}, {}
        for channel in channels.values():
            channel.give_timeout_back("the group is no longer watched")
        _detach(channels.values())
        self.own_the_store_timeout()


def _has_abort_hook(channel: Channel) -> bool:
    return channel.errors_are_fatal and channel.recorder != "nccl" and hasattr(channel.backend, "register_abort_hook")


def _detach(channels: Iterable[Channel]) -> None:
    """torch might otherwise free a hook after the interpreter has gone."""
    for channel in channels:
        if channel.log:
            channel.log.detach()
            channel.log = None
        if _has_abort_hook(channel):
            channel.backend.unregister_abort_hook(call_log.HOOK_ID)


def device_name() -> str:
    """Asks CUDA nothing: it may be the thing that is stuck."""
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    device = state and state._shared_state.get("device")
    return str(device or ("cuda" if torch.cuda.is_initialized() else "cpu"))
