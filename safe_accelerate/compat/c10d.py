"""torch.distributed's process groups and their backends. A build of torch without them can still import this."""

import contextlib
import operator
import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

TIMED_OUT_BY_US = "Application timeout caused pair closure"  # gloo's error once `end_gloo_waits` has run
LOST_CONTACT = re.compile(
    rf"gloo/transport/.*(closed|reset|broken pipe|timed out|timeout|read error|socket)|{TIMED_OUT_BY_US}"
    r"|nccl(Remote|System)Error|NCCL communicator was aborted|Watchdog caught collective operation timeout",
    re.IGNORECASE,
)
STORE_FAILED = re.compile(
    r"wait timeout after|Socket Timeout|Timed out after \d+ seconds waiting for clients|client socket has timed out"
    r"|Failed to recv, got 0 bytes|(^|got error: )(Broken pipe|Connection reset by peer)",
    re.IGNORECASE,
)
_NCCL_ERRORS = {
    "COMM_ERROR": "NCCL reported an asynchronous error",
    "REMOTE_ERROR": "NCCL reported an error on another rank",
    "TIMEOUT": "torch's watchdog timed out",
}
_UNUSED_TAG = 2**30 + 2**20

# Takes a backend, and returns a number that grows with every collective.
sequence_number: Callable[[Any], int] = operator.methodcaller("_get_sequence_number_for_group")


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def all_groups() -> list[Any]:
    """Returns the groups of which this rank is a member. torch represents any other group by an int."""
    return [group for group in list(dist.distributed_c10d._world.pg_group_ranks) if not isinstance(group, int)]


def name_of(group: Any) -> str | None:
    """Returns the name of `group`, or of the default group if it is None. Returns None if this rank is not a member."""
    group = group or dist.group.WORLD
    return str(group.group_name) if isinstance(group, dist.ProcessGroup) else None


def backends_of(group: Any) -> list[Any]:
    """Returns a group's backends. A group that is implemented in Python is its own backend."""
    return list({type(each): each for each in map(group._get_backend, group._device_types)}.values()) or [group]


def timeout_in_seconds(given: timedelta | None, backend_name: str | None) -> float:
    """Returns the given timeout, or else torch's default for the backend."""
    default = dist.distributed_c10d.default_pg_nccl_timeout if backend_name == "nccl" else None
    return (given or default or dist.distributed_c10d.default_pg_timeout).total_seconds()


def timeout_of(backend: Any) -> float | None:
    with contextlib.suppress(AttributeError):
        return float(backend.options._timeout.total_seconds())
    return None


def set_timeout(backend: Any, seconds: float) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timedelta(seconds=seconds))


def end_gloo_waits(backend: Any) -> None:
    """Makes all of a gloo backend's pending waits fail.

    It lets a receive time out on each interface, upon which gloo closes that interface's connections.
    """
    for interface in range(len(backend.options._devices)):
        with contextlib.suppress(RuntimeError):
            buffer = torch.zeros(1, device="cpu")
            backend.recv_anysource([buffer], _UNUSED_TAG + interface).wait(timedelta(milliseconds=1))


def nccl_errors_are_fatal(backend: Any) -> bool:
    """Returns whether torch aborts the process on an NCCL error. The script may have asked to survive such errors."""
    handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") or os.environ.get("NCCL_ASYNC_ERROR_HANDLING") or "3"
    return handling.strip() in ("1", "3") and not getattr(backend.options, "enable_reconfigure", False)


def nccl_error(backend: Any) -> str | None:
    """Describes the backend's NCCL error, or returns None if there is none or this torch cannot tell."""
    return _NCCL_ERRORS.get(backend.get_error().name) if hasattr(backend, "get_error") else None


def names_nccl(backend_name: object) -> bool:
    return "nccl" in (part.rpartition(":")[2] for part in str(backend_name).lower().split(","))


def will_use_nccl(backend_name: object) -> bool:
    """Returns whether `init_process_group` will use NCCL for this `backend` argument. It does not start CUDA."""
    is_default = str(backend_name or "undefined").lower() == "undefined"
    return dist.is_nccl_available() and (torch.cuda.device_count() > 0 if is_default else names_nccl(backend_name))
