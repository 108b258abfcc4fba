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

# Takes a backend. It grows with every collective.
sequence_number: Callable[[Any], int] = operator.methodcaller("_get_sequence_number_for_group")


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def all_groups() -> list[Any]:
    """The groups of which this rank is a member. A non-member's group is an int, which is quick to tell."""
    return [group for group in list(dist.distributed_c10d._world.pg_group_ranks) if not isinstance(group, int)]


def name_of(group: Any) -> str | None:
    """The name of a group, or else of the default one. None if this rank is not a member."""
    group = group or dist.group.WORLD
    return str(group.group_name) if isinstance(group, dist.ProcessGroup) else None


def backends_of(group: Any) -> list[Any]:
    """A group's backends. One that is written in Python is its own group."""
    return list({type(each): each for each in map(group._get_backend, group._device_types)}.values()) or [group]


def timeout_in_seconds(given: timedelta | None, backend_name: str | None) -> float:
    """The timeout that is given, or else torch's default."""
    default = dist.distributed_c10d.default_pg_nccl_timeout if backend_name == "nccl" else None
    return (given or default or dist.distributed_c10d.default_pg_timeout).total_seconds()


def timeout_of(backend: Any) -> float | None:
    with contextlib.suppress(AttributeError):
        return float(backend.options._timeout.total_seconds())
    return None


def set_timeout(backend: Any, seconds: float) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timedelta(seconds=seconds))


def end_gloo_waits(backend: Any) -> None:
    """Fails all pending waits by timing one out, on which gloo closes the connections of that interface."""
    for interface in range(len(backend.options._devices)):
        with contextlib.suppress(RuntimeError):
            buffer = torch.zeros(1, device="cpu")
            backend.recv_anysource([buffer], _UNUSED_TAG + interface).wait(timedelta(milliseconds=1))


def nccl_errors_are_fatal(backend: Any) -> bool:
    """Whether a thread of torch's aborts the process on one. The script may have asked to survive them."""
    handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") or os.environ.get("NCCL_ASYNC_ERROR_HANDLING") or "3"
    return handling.strip() in ("1", "3") and not getattr(backend.options, "enable_reconfigure", False)


def nccl_error(backend: Any) -> str | None:
    return _NCCL_ERRORS.get(backend.get_error().name) if hasattr(backend, "get_error") else None


def names_nccl(backend_name: object) -> bool:
    return "nccl" in (part.rpartition(":")[2] for part in str(backend_name).lower().split(","))


def will_use_nccl(backend_name: object) -> bool:
    """Whether `init_process_group` takes this argument for NCCL. GPUs are counted without starting CUDA."""
    is_default = str(backend_name or "undefined").lower() == "undefined"
    return dist.is_nccl_available() and (torch.cuda.device_count() > 0 if is_default else names_nccl(backend_name))
