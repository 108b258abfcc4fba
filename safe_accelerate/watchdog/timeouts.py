"""Extends the backends' timeouts while the watchdog enforces the script's, and restores them when it cannot.

A collective in flight cannot be given more time, so its backend gets the longest wait that we would ever allow.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import settings
from ..compat import c10d
from ..runtime import state
from ..runtime.groups import Channel, Groups
from ..runtime.job import Job
from ..shutdown import policy

_BACKEND_MARGIN = 60.0  # so that our report comes before the backend's own error
_LOCK_SECONDS = 1.0
_FILLED_IN = (600.0, 1800.0)  # by accelerate and Trainer, where the script gave no timeout


@dataclass
class Timeouts:
    """The timeouts' state that all process groups share."""

    lock: Any = field(default_factory=threading.RLock)
    why_suspended: str | None = None  # for now, every backend has the script's own timeout
    store: tuple[Any, timedelta, timedelta] | None = None  # torch's store, its own timeout and ours


@contextlib.contextmanager
def _locked() -> Iterator[Timeouts]:
    """Takes the lock, or proceeds without it after 1 s, so that a stuck watchdog cannot block the rank."""
    is_held = (own := state.current[Timeouts]).lock.acquire(timeout=_LOCK_SECONDS)
    try:
        yield own
    finally:
        if is_held:
            own.lock.release()


def update(groups: Groups, channels: Iterable[Channel] | None = None) -> None:
    """Gives each channel, by default all, the backend timeout that the settings call for. Any thread may call this.

    A timeout that the script has set in the meantime is adopted as the channel's own.
    """
    with _locked() as own:
        may_extend = policy.may_stop_hangs()
        inherited = groups.users_default_timeout() if may_extend else None
        for channel in groups.channels.values() if channels is None else channels:
            in_force = c10d.timeout_of(channel.backend)
            if in_force and abs(in_force - (channel.in_force or in_force)) > 1:
                channel.timeout, channel.extended_to = in_force, None  # the script has set a new one
                channel.in_force, channel.inherits_timeout = in_force, False
                channel.has_user_timeout = channel not in groups.default and not channel.errors_are_fatal
            wanted = None
            is_watched = channel.recorded and not channel.why_own_timeout and not channel.has_user_timeout
            is_changed = bool(inherited and channel.inherits_timeout and channel.timeout != inherited)
            channel.timeout = inherited if inherited and is_changed else channel.timeout
            if is_watched and may_extend and not own.why_suspended:
                wanted = max(settings.current.longest_wait(channel.timeout), channel.timeout) + _BACKEND_MARGIN
            if wanted != channel.extended_to or (is_changed and channel.recorder):
                channel.set_timeout(wanted)
        update_store(groups)


def update_store(groups: Groups) -> None:
    """Extends the store's timeout while ranks may wait there to set up a new NCCL communicator.

    The timeout is restored afterwards, since scripts use the store too.
    """
    with _locked() as own:
        unused = [each for each in groups.channels.values() if each.connects_late and not each.count()]
        wanted = int(max((each.extended_to or 0 for each in unused), default=0))
        store: Any
        store, theirs, ours = own.store or (None, timedelta(), timedelta())
        if wanted == ours.total_seconds():
            return
        if store is not None and store.timeout == ours:  # otherwise the script has set a new one
            store.set_timeout(theirs)
        own.store = None
        if wanted and dist.is_initialized():
            store, ours = c10d.default_store(), timedelta(seconds=wanted)
            if timedelta() < store.timeout < ours:
                own.store = store, store.timeout, ours
                store.set_timeout(ours)


def suspend(job: Job | None, why: str | None) -> None:
    """Restores the script's timeouts for the reason `why`, or extends them again if `why` is None."""
    state.current[Timeouts].why_suspended = why
    if job:
        update(job.groups)


def lengthen(groups: Groups, timeout: timedelta | None) -> None:
    """Applies a longer timeout that the script gave to accelerate, which ignores it if the group already exists."""
    if timeout and timeout.total_seconds() not in _FILLED_IN:
        for channel in groups.default:
            channel.timeout = max(channel.timeout, timeout.total_seconds())
        update(groups)


def restore_for_good(groups: Groups) -> list[Channel]:
    """Restores the script's timeouts permanently, and stops tracking the groups. Returns their channels."""
    with _locked():
        channels = groups.clear()
    for channel in channels:
        channel.give_timeout_back("the group is no longer watched")
    update_store(groups)
    return channels
