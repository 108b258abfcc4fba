"""PyTorch's flight recorders, which list every collective, DDP's and FSDP's hidden ones included.

There is one for each backend, and it is named here as that backend is. `call_log` stands in where torch has none.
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

Status = tuple[str, str]  # the last operation begun, and the last ended

CALL_LOG = "call log"
_BY_BACKEND_CLASS = {
    "ProcessGroupGloo": "gloo",
    "ProcessGroupNCCL": "nccl",
    "ProcessGroupNCCL2": "nccl2",
    "ProcessGroupNCCLLazy": "nccl-lazy",
}
_IS_ON_BY_DEFAULT = torch.__version__ >= "2.11"
_SIZE_VARIABLE, _SIZE = "TORCH_FR_BUFFER_SIZE" if torch.__version__ >= "2.8" else "TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"
NUMBERS_BACKENDS_TOGETHER = torch.__version__ >= "2.16"  # one hook on the group then records them all
QUERIES_THE_GPU = "nccl"  # the recorder whose dump does

_used: set[str] = set()
_forgotten: set[tuple[str, str]] = set()


def name_for(backend: object) -> str | None:
    name = _BY_BACKEND_CLASS.get(type(backend).__name__)
    return CALL_LOG if name in ("nccl2", "nccl-lazy") and not NUMBERS_BACKENDS_TOGETHER else name


def lists_calls_first(name: str | None) -> bool:
    """Whether it lists calls before the backend has checked all their arguments."""
    return name is not None and (name != "gloo" or NUMBERS_BACKENDS_TOGETHER)


def _dump_function(name: str, suffix: str = "_json") -> Any:
    prefix = "_dump_nccl_trace" if name == "nccl" else "_dump_fr_trace"
    function = getattr(torch._C._distributed_c10d, prefix + suffix, None)
    return function and (function if name in ("gloo", "nccl") else functools.partial(function, backend=name))


def _size() -> str | None:
    return os.environ.get(_SIZE_VARIABLE) or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")


def turn_on() -> None:
    """Gives the recorder a size. torch reads that as it makes the first process group."""
    if not _IS_ON_BY_DEFAULT and _size() is None:
        os.environ[_SIZE_VARIABLE] = _SIZE


def why_off(name: str) -> str | None:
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
    """Each group's counters, by the recorder's own group ids. Takes microseconds."""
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
    """Forgets what was read, once all groups are destroyed: the next ones will have their names."""
    _forgotten.update([(name, group) for name in list(_used) for group in status(name)])
    call_log.clear()


def entries(name: str) -> tuple[dict[str, list[Entry]], bool]:
    """The entries by group name, and whether none is overwritten yet. Holds the GIL for tens of milliseconds."""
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
    """The stacks that began these entries, as files, lines and functions. Slower still."""
    if name == CALL_LOG:
        return call_log.origins(ids)
    # Only this form has frames. The bytes come straight from this process's own torch.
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
