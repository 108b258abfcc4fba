"""PyTorch's flight recorder, which lists every collective, DDP's and FSDP's hidden ones included."""

import json
import os
import pickle
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from ..diagnosis.snapshot import Collective

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_ON_BY_DEFAULT_FROM = "2.11"
_SHORT_NAME_FROM = "2.8"
_HISTORY = 32
_DTYPES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64",
    "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
}  # fmt: skip
_OPS = ("barrier", "allreduce", "allgather", "reducescatter", "alltoall", "broadcast", "gather", "scatter", "reduce")
_SPELLINGS = {
    "allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter", "alltoall": "all_to_all",
}  # fmt: skip
_SAME_SIZE_EVERYWHERE = ("all_reduce", "all_gather", "broadcast", "reduce")

_forgotten: set[tuple[str, str]] = set()


@dataclass
class History:
    """What the recorder holds of one channel."""

    latest: list[Collective] = field(default_factory=list)
    unfinished: list[dict[str, Any]] = field(default_factory=list)
    threads: set[int] = field(default_factory=set)
    entered: int = 0
    has_p2p: bool = False


def _dump_function(kind: str, suffix: str = "_json") -> Any:
    return getattr(torch._C._distributed_c10d, _DUMPS[kind] + suffix, None)


def why_off(kind: str) -> str | None:
    if _dump_function(kind) is None:
        return f"torch {torch.__version__} has no flight recorder for {kind}"
    short = os.environ.get("TORCH_FR_BUFFER_SIZE") if torch.__version__ >= _SHORT_NAME_FROM else None
    size = short or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    if size is None and torch.__version__ < _ON_BY_DEFAULT_FROM:
        return f"torch {torch.__version__} records only with TORCH_NCCL_TRACE_BUFFER_SIZE=2000"
    if size is not None and size.strip() in ("0", ""):
        return "the flight recorder's buffer size is set to 0"
    blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT") or "0"
    if kind == "nccl" and blocking.lower() in ("1", "y", "yes", "t", "true"):
        return "the flight recorder never sees a collective end under TORCH_NCCL_BLOCKING_WAIT"
    return None


def status(kind: str) -> dict[str, tuple[str, str]]:
    """The last collective begun and the last ended, by the recorder's own group ids. Takes microseconds."""
    groups = json.loads(_dump_function(kind)(includeCollectives=False)).get("pg_status", {})
    return {
        name: (each["last_enqueued_collective"], each["last_completed_collective"])
        for name, each in groups.items()
        if (kind, name) not in _forgotten
    }


def forget_groups() -> None:
    """All groups have been destroyed, and the next ones will have their names."""
    _forgotten.update([(kind, name) for kind in _DUMPS if why_off(kind) is None for name in status(kind)])


def histories(kind: str, groups: Collection[str]) -> dict[str, History]:
    """Of those groups that it can speak for. Takes tens of milliseconds, and on NCCL queries CUDA events."""
    dump = json.loads(_dump_function(kind)(includeCollectives=True))
    entries: dict[str, list[dict[str, Any]]] = {}
    for entry in dump.get("entries", []):
        if (kind, str(entry["pg_id"])) not in _forgotten:
            entries.setdefault(entry["process_group"][0], []).append(entry)
    found = {name: read_history(kind, entries[name], dump.get("pg_status", {})) for name in groups if name in entries}
    # NCCL lists a group's first collective only once it has connected, so there an empty list proves nothing.
    holds_everything = kind == "gloo" and all(entry["record_id"] == 0 for entry in dump.get("entries", [])[:1])
    return {name: History() for name in groups if holds_everything} | found


def read_history(kind: str, entries: list[dict[str, Any]], statuses: dict[str, dict[str, str]]) -> History:
    status = statuses.get(str(entries[-1]["pg_id"]), {})
    history = History(threads=set(filter(None, map(thread_of, entries))))
    for entry in entries:
        if not (entry["retired"] or entry["state"] == "completed"):
            history.unfinished.append(entry)
        elif kind == "nccl":
            history.unfinished.clear()  # its stream runs in order, and the parts of a coalesced call never retire
        history.has_p2p |= entry["is_p2p"]
    if kind == "nccl" and status and status["last_enqueued_collective"] == status["last_completed_collective"]:
        history.unfinished.clear()
    collectives = [entry for entry in entries if not entry["is_p2p"]]
    if collectives:
        history.entered = collectives[-1]["collective_seq_id"]
        # NCCL's host runs far ahead, so what matters lies round the oldest unfinished entry and not at the end.
        oldest = history.unfinished[0]["collective_seq_id"] if history.unfinished else history.entered
        near = (entry for entry in collectives if abs(entry["collective_seq_id"] - oldest) <= _HISTORY // 2)
        history.latest = list({entry["collective_seq_id"]: _collective(kind, entry) for entry in near}.values())
    return history


def thread_of(entry: dict[str, Any]) -> int | None:
    return int(entry["thread_id"]) if str(entry.get("thread_id")).isdigit() else None


def op_named(name: str) -> str | None:
    """One spelling for a collective, from the recorder's name for it or from a function's."""
    squeezed = name.replace("_", "")
    return next((_SPELLINGS.get(op, op) for op in _OPS if op in squeezed), None)


def _collective(kind: str, entry: dict[str, Any]) -> Collective:
    name, number = entry["profiling_name"], entry["collective_seq_id"]
    op = op_named(name)
    if kind == "nccl" and op == "barrier":
        op = "all_reduce"  # which is all that it is, so it pairs with any other of its size
    plain = op in _SAME_SIZE_EVERYWHERE and len(entry["input_sizes"]) == 1
    if not plain or any(special in name for special in ("coalesced", "oop", "sparse")):
        return Collective(number, None if "oop" in name else op)
    return Collective(number, op, _DTYPES.get(entry["input_dtypes"][0]), tuple(entry["input_sizes"][0]))


def origins(kind: str) -> dict[int, list[tuple[str, int, str]]]:
    """The stack that began each unfinished entry, innermost first. The first call takes seconds."""
    # Only this form has frames. The bytes come straight from this process's own torch.
    dump = pickle.loads(_dump_function(kind, "")(includeCollectives=True, includeStackTraces=True, onlyActive=True))
    return {
        entry["record_id"]: [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", [])]
        for entry in dump.get("entries", [])
        if not entry["retired"]
    }
