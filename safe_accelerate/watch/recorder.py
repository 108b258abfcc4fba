"""PyTorch's flight recorders, which list every collective, DDP's and FSDP's hidden ones included.

There is one for each backend, and it is named here as that backend is. `call_log` stands in where torch has none.
"""

import contextlib
import functools
import json
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from . import call_log
from .history import Entry
from .stacks import Line

Status = tuple[str, str]  # the last operation begun, and the last ended

CALL_LOG = "call log"
_BY_BACKEND_CLASS = {
    "ProcessGroupGloo": "gloo",
    "ProcessGroupNCCL": "nccl",
    "ProcessGroupNCCL2": "nccl2",
    "ProcessGroupNCCLLazy": "nccl-lazy",
}
_SHORT_NAME_FROM = "2.8"
_ON_BY_DEFAULT_FROM = "2.11"
_HOOK_FROM = "2.16"  # from here one hook on the group records all its backends
_SIZE = "2000"

_used: set[str] = set()
_forgotten: set[tuple[str, str]] = set()


def name_for(backend: object) -> str | None:
    name = _BY_BACKEND_CLASS.get(type(backend).__name__)
    return CALL_LOG if name in ("nccl2", "nccl-lazy") and torch.__version__ < _HOOK_FROM else name


def numbers_backends_together() -> bool:
    """A group with two backends then has one sequence of numbers."""
    return bool(torch.__version__ >= _HOOK_FROM)


def lists_calls_first(name: str | None) -> bool:
    """Before the backend has checked all their arguments."""
    return name is not None and (name != "gloo" or torch.__version__ >= _HOOK_FROM)


def queries_the_gpu(name: str) -> bool:
    return name == "nccl"


def _dump_function(name: str, suffix: str = "_json") -> Callable[..., Any] | None:
    function = getattr(torch._C._distributed_c10d, f"_dump_{'nccl' if name == 'nccl' else 'fr'}_trace{suffix}", None)
    return function and (function if name in ("gloo", "nccl") else functools.partial(function, backend=name))


def _dump(name: str, suffix: str = "_json", **options: bool) -> Any:
    function = _dump_function(name, suffix)
    assert function
    return function(**options)


def _size() -> str | None:
    short = os.environ.get("TORCH_FR_BUFFER_SIZE") if torch.__version__ >= _SHORT_NAME_FROM else None
    return short or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")


def turn_on() -> None:
    """Before the first process group, which is when torch reads the size."""
    if torch.__version__ < _ON_BY_DEFAULT_FROM and _size() is None:
        os.environ[_size_variable()] = _SIZE


def _size_variable() -> str:
    return "TORCH_FR_BUFFER_SIZE" if torch.__version__ >= _SHORT_NAME_FROM else "TORCH_NCCL_TRACE_BUFFER_SIZE"


def why_off(name: str) -> str | None:
    if _dump_function(name) is None:
        return f"torch {torch.__version__} has no flight recorder for {name}"
    size = _size()
    if size is None and torch.__version__ < _ON_BY_DEFAULT_FROM and dist.is_initialized():
        return (
            f"the group was made before the import, and torch {torch.__version__} then needs {_size_variable()}={_SIZE}"
        )
    if size is not None and size.strip() in ("0", ""):
        return "the flight recorder's buffer size is set to 0"
    blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT") or "0"
    if name != "gloo" and blocking.lower() in ("1", "y", "yes", "t", "true"):
        return "the flight recorder never sees a collective end under TORCH_NCCL_BLOCKING_WAIT"
    return None


def status(name: str) -> dict[str, Status]:
    """By the recorder's own group ids. Takes microseconds."""
    if name == CALL_LOG:
        return call_log.status()
    _used.add(name)
    groups = json.loads(_dump(name, includeCollectives=False)).get("pg_status", {})
    return {
        group: (each["last_enqueued_collective"], each["last_completed_collective"])
        for group, each in groups.items()
        if (name, group) not in _forgotten
    }


def forget_groups() -> None:
    """All groups have been destroyed, and the next ones will have their names."""
    _forgotten.update([(name, group) for name in list(_used) for group in status(name)])
    call_log.clear()


def entries(name: str) -> tuple[dict[str, list[Entry]], bool]:
    """By group name, and whether none has been overwritten yet. Takes tens of milliseconds, with the GIL held."""
    listed = call_log.entries() if name == CALL_LOG else json.loads(_dump(name)).get("entries", [])
    found: dict[str, list[Entry]] = {}
    for entry in listed:
        if (name, str(entry["pg_id"])) not in _forgotten:
            found.setdefault(entry["process_group"][0], []).append(entry)
    return found, not listed or listed[0]["record_id"] == 0


def origins(name: str, record_ids: set[int]) -> dict[int, list[Line]]:
    """The stacks that began these entries. Slower still."""
    if name == CALL_LOG:
        return call_log.origins(record_ids)
    # Only this form has frames. The bytes come straight from this process's own torch.
    with _no_lazy_imports():
        dump = pickle.loads(_dump(name, "", includeStackTraces=True))
    return {
        entry["record_id"]: [Line(at["filename"], at["line"], at["name"]) for at in entry.get("frames", [])]
        for entry in dump.get("entries", [])
        if entry["record_id"] in record_ids
    }


@contextlib.contextmanager
def _no_lazy_imports() -> Iterator[None]:
    """To name frames torch asks for `torch._inductor`, and so imports it. That takes seconds, and adds nothing."""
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
