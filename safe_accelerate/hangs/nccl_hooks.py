"""Attaches two hooks to NCCL groups: the call log, and a hook that delays nccl2's abort until there is a diagnosis."""

import time
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from .. import settings
from ..compat import c10d, call_log, flight_recorder
from ..compat.call_log import CallLog
from ..log import contained
from ..runtime import state
from ..runtime.groups import Channel
from ..runtime.job import Job
from ..shutdown import policy, sequence
from ..shutdown.sequence import Phase

_DIAGNOSIS_SECONDS = 8.0
_UNSEEN_BATCH = f"on torch {torch.__version__} the end of a batch of sends cannot be seen"


class _Hooked(WeakSet[Channel]):
    """The channels that have the abort hook."""

    # The `time.monotonic()` until which aborts wait for a report. The first abort sets it.
    abort_at: float | None = None


def on_groups_changed(job: Job, gone: list[Channel]) -> None:
    """Removes our hooks from the channels in `gone`, and attaches them to each NCCL channel that needs them.

    Handles the `GROUPS_CHANGED` event, on the thread that created or destroyed a process group.
    """
    hooked = state.current[_Hooked]
    for channel in gone:  # torch might otherwise free a hook after the interpreter has gone
        if channel.log:
            channel.log.detach()
            channel.log = None
        if channel in hooked:
            channel.backend.unregister_abort_hook(call_log.HOOK_ID)
    on_nccl = {each: group for group in c10d.all_groups() for each in job.groups.of(group) if each.kind == "nccl"}
    # A single group cannot be out of order with another.
    are_several = sum(channel.recorded for channel in on_nccl) > 1
    for channel, group in on_nccl.items():
        aborts_at_once = channel.errors_are_fatal and channel.recorder != "nccl"
        with contained("the hooks on a group"):
            if aborts_at_once and channel not in hooked and hasattr(channel.backend, "register_abort_hook"):
                channel.backend.register_abort_hook(call_log.HOOK_ID, _before_abort)
                hooked.add(channel)
            if channel.recorded and channel.log is None:
                _attach_log(channel, group, are_several)
        if channel.recorder == flight_recorder.CALL_LOG and channel.log is None:
            channel.stop_recording("this nccl2 backend has no flight recorder, and no hook of ours is attached")


def _attach_log(channel: Channel, group: Any, needs_stream_order: bool) -> None:
    keeps_entries = channel.recorder == flight_recorder.CALL_LOG
    if "hangs" not in settings.current.disable and (keeps_entries or needs_stream_order) and call_log.can_attach(group):
        on_unseen_end = partial(channel.give_timeout_back, _UNSEEN_BATCH)
        channel.log = CallLog(group, channel.backend, keeps_entries, state.current, on_unseen_end)


def _before_abort() -> None:
    """Delays nccl2's abort after a fatal error for up to 8 s, so that the watchdog can report the error.

    torch calls this hook on the thread that aborts. If the job is then stopped for good, this never returns.
    """
    rank = state.current
    # Without a fatal error, the script itself is ending the group.
    if policy.may_stop_hangs() and rank.job and rank.job.groups.fatal_errors():
        rank[_Hooked].abort_at = abort_at = rank[_Hooked].abort_at or time.monotonic() + _DIAGNOSIS_SECONDS
        sequence.current().wait_for(Phase.REPORTED, abort_at - time.monotonic())
        while rank.stop.is_final:
            time.sleep(1)  # the watchdog ends the process, with the report's exit code
