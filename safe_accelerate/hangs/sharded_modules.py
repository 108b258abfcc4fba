"""Logs which modules FSDP2 has gathered, because the flight recorder shows only the sizes of their shards."""

from collections import deque
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ..compat import c10d, frames
from ..runtime import state
from .diagnosis.snapshot import Gathered

_KEPT = 512  # With NCCL the CPU may be several steps past the mistake by the time it blocks.


@dataclass
class _Log:
    """The all-gathers of one process group."""

    count: int = 0
    names: deque[str] = field(default_factory=lambda: deque(maxlen=_KEPT))


class _Logs(dict[str, _Log]):
    """The logs of one job, by the name of the process group."""

    job_id: object = None


def note(group: Any, caller: FrameType) -> None:
    """Logs the all-gather that `caller` is about to make on `group`."""
    logs, job = state.current[_Logs], state.current.job
    if job and (name := c10d.name_of(group)):
        if logs.job_id is not job.id:
            logs.clear()
            logs.job_id = job.id
        log = logs.get(name) or logs.setdefault(name, _Log())
        log.names.append(frames.module_being_gathered(caller))
        log.count += 1


def latest() -> dict[str, Gathered]:
    """Returns the modules that were gathered last, by the name of the process group."""
    return {name: Gathered(log.count, list(log.names)) for name, log in list(state.current[_Logs].items())}
