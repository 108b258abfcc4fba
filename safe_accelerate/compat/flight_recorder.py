"""Reads PyTorch's flight recorders, which list every collective, including those inside DDP and FSDP.

Each backend has its own recorder, which this module names after the backend. `call_log` stands in where torch has no
recorder.
"""

import contextlib
import functools
import json
import os
import pickle
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from . import call_log
from .recorder_entry import Entry

Status = tuple[str, str]  # the last operation that was enqueued, and the last that completed

CALL_LOG = "call log"
_BY_BACKEND_CLASS = {
    "ProcessGroupGloo": "gloo",
    "ProcessGroupNCCL": "nccl",
    "ProcessGroupNCCL2": "nccl2",
    "ProcessGroupNCCLLazy": "nccl-lazy",
}
_IS_ON_BY_DEFAULT = torch.__version__ >= "2.11"
_SIZE_VARIABLE, _SIZE = "TORCH_FR_BUFFER_SIZE" if torch.__version__ >= "2.8" else "TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"
NUMBERS_BACKENDS_TOGETHER = torch.__version__ >= "2.16"  # one hook on the group then records all its backends
QUERIES_THE_GPU = "nccl"  # the recorder whose dump queries the GPU

_used: set[str] = set()
_forgotten: set[tuple[str, str]] = set()


def name_for(backend: object) -> str | None:
    name = _BY_BACKEND_CLASS.get(type(backend).__name__)
    return CALL_LOG if name in ("nccl2", "nccl-lazy") and not NUMBERS_BACKENDS_TOGETHER else name


def lists_calls_first(name: str | None) -> bool:
    """Returns whether the recorder lists a call before the backend has checked all of the call's arguments."""
    return name is not None and (name != "gloo" or NUMBERS_BACKENDS_TOGETHER)


def _dump_function(name: str, suffix: str = "_json") -> Any:
    prefix = "_dump_nccl_trace" if name == "nccl" else "_dump_fr_trace"
    function = getattr(torch._C._distributed_c10d, prefix + suffix, None)
    return function and (function if name in ("gloo", "nccl") else functools.partial(function, backend=name))


def _size() -> str | None:
    return os.environ.get(_SIZE_VARIABLE) or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")


def turn_on() -> None:
    """Enables the recorder by setting its buffer size, which torch reads when it makes the first process group."""
    if not _IS_ON_BY_DEFAULT and _size() is None:
        os.environ[_SIZE_VARIABLE] = _SIZE


def why_off(name: str) -> str | None:
    """Returns why the recorder cannot be used, or None if it can."""
    if _dump_function(name) is None:
        return f"torch {torch.__version__} has no flight recorder for {name}"
    size, wanted = _size(), f"{_SIZE_VARIABLE}={_SIZE}"
    if size is None and not _IS_ON_BY_DEFAULT and dist.is_initialized():
        return f"the group was made before the import, and torch {torch.__version__} then needs {wanted}"
    if size is not None and size.strip() in ("0", ""):
        return "the flight recorder's buffer size is set to 0"
    blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT") or "0"
    if name != "gloo" and blocking.lower() in ("1", "y", "yes", "t", "true"):
        return "the flight recorder never sees a collective end under TORCH_NCCL_BLOCKING_WAIT"
    return None


def status(name: str) -> dict[str, Status]:
    """Returns each group's counters, keyed by the recorder's own group ids. This takes microseconds."""
    if name == CALL_LOG:
        return call_log.status()
    _used.add(name)
    groups = json.loads(_dump_function(name)(includeCollectives=False)).get("pg_status", {})
    return {
        group: (each["last_enqueued_collective"], each["last_completed_collective"])
        for group, each in groups.items()
        if (name, group) not in _forgotten
    }


def forget_groups() -> None:
    """Hides the recorded groups once all groups are destroyed, because the next groups will reuse their names."""
    _forgotten.update([(name, group) for name in list(_used) for group in status(name)])
    call_log.clear()


def entries(name: str) -> tuple[dict[str, list[Entry]], bool]:
    """Returns the entries by group name, and whether the ring buffer still holds its first entry.

    This holds the GIL for tens of milliseconds.
    """
    if name == CALL_LOG:
        listed = [(entry.group_id, entry) for entry in call_log.entries()]
    else:
        dump = json.loads(_dump_function(name)())
        listed = [(raw["process_group"][0], Entry.parse(raw)) for raw in dump.get("entries", [])]
    found: dict[str, list[Entry]] = {}
    for group, entry in listed:
        if (name, entry.group_id) not in _forgotten:
            found.setdefault(group, []).append(entry)
    return found, not listed or listed[0][1].id == 0


def origins(name: str, ids: set[int]) -> dict[int, list[tuple[str, int, str]]]:
    """Returns the stack that issued each entry in `ids`, as (file, line, function). This is slower than `entries`."""
    if name == CALL_LOG:
        return call_log.origins(ids)
    # Only the pickled dump has frames. Unpickling is safe, since the bytes come from this process's own torch.
    with _no_lazy_imports():
        dump = pickle.loads(_dump_function(name, "")(includeStackTraces=True))
    return {
        entry["record_id"]: [(at["filename"], at["line"], at["name"]) for at in entry.get("frames", [])]
        for entry in dump.get("entries", [])
        if entry["record_id"] in ids
    }


@contextlib.contextmanager
def _no_lazy_imports() -> Iterator[None]:
    """Keeps torch from importing `torch._inductor` to name frames. That takes seconds, and adds nothing."""
    names, thread = vars(torch), threading.get_ident()
    original = names["__getattr__"]

    def on_other_threads(name: str) -> Any:
        if threading.get_ident() == thread:
            raise AttributeError(name)
        return original(name)

    names["__getattr__"] = on_other_threads
    try:
        yield
    finally:
        names["__getattr__"] = original
