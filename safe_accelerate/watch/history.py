"""Reads one channel's flight recorder entries: which operations are unfinished, and what each rank meant by them."""

import bisect
import itertools
import math
import re
from dataclasses import dataclass, field
from typing import Any

from ..diagnosis.snapshot import Collective

Entry = dict[str, Any]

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


@dataclass
class History:
    group_id: str | None = None  # the recorder's own
    latest: list[Collective] = field(default_factory=list)
    entries: dict[int, Entry] = field(default_factory=dict)  # of those, by number
    unfinished: list[Entry] = field(default_factory=list)  # collectives, oldest first
    unfinished_p2p: list[Entry] = field(default_factory=list)
    threads: set[int] = field(default_factory=set)
    entered: int | None = 0  # None if more may have been begun since
    numbered: bool = True


def read(kind: str, entries: list[Entry]) -> History:
    """A state also reads "completed" while the host is blocked inside NCCL, so the last one's is not trusted."""
    history = History(str(entries[-1]["pg_id"]), threads=set(filter(None, map(thread_of, entries))))
    collectives: list[Entry] = []
    for parts in _operations(kind, entries):
        last = parts[-1]
        if parts[0]["is_p2p"]:  # each pair may have its own stream, so a later end says nothing about these
            history.unfinished_p2p += [] if last["retired"] else [part for part in parts if part["is_p2p"]]
            continue
        # After an error torch retires nothing more, not even what had finished.
        if kind == "nccl" and [each["state"] for each in history.unfinished[:2]] == ["completed"]:
            history.unfinished.clear()
        collectives.append(last if len(parts) == 1 else last | {"profiling_name": "nccl:coalesced"})
        if not last["retired"]:
            history.unfinished.append(collectives[-1])
        elif kind == "nccl":
            history.unfinished.clear()  # a communicator runs its collectives in order
    if collectives:
        history.entered = collectives[-1]["collective_seq_id"]
        # NCCL's host runs far ahead, so what matters lies round the oldest unfinished entry and not at the end.
        oldest = (history.unfinished or collectives[-1:])[0]["collective_seq_id"]
        near = (entry for entry in collectives if abs(entry["collective_seq_id"] - oldest) <= _HISTORY // 2)
        history.entries = {entry["collective_seq_id"]: entry for entry in near}
        history.latest = [_collective(kind, entry) for entry in history.entries.values()]
    else:
        history.entered = entries[-1]["collective_seq_id"]
    return history


def _operations(kind: str, entries: list[Entry]) -> list[list[Entry]]:
    """ProcessGroupNCCL lists the parts of a coalesced call, which never retire, and then the call itself."""
    if kind != "nccl":
        return [[entry] for entry in entries]
    groups = itertools.groupby(entries, lambda entry: (entry["collective_seq_id"], entry["p2p_seq_id"]))
    return [list(parts) for _, parts in groups]


def number_apart(gloo: list[Entry], nccl: list[Entry]) -> None:
    """Gives each backend of a group numbers of its own, since two threads interleave differently on each rank."""
    taken = sorted(entry["collective_seq_id"] for entry in gloo if not entry["is_p2p"])
    for entry in gloo:
        entry["collective_seq_id"] = bisect.bisect(taken, entry["collective_seq_id"])
    for entry in nccl:
        entry["collective_seq_id"] -= bisect.bisect(taken, entry["collective_seq_id"])


def thread_of(entry: Entry) -> int | None:
    return int(entry["thread_id"]) if str(entry.get("thread_id")).isdigit() else None


def is_from_autograd(entry: Entry) -> bool:
    """CUDA's backward runs on threads of its own, whose stacks do not lead to the script."""
    return str(entry.get("thread_name")).startswith("pt_autograd")


def op_named(name: str) -> str | None:
    """One spelling for a collective, from the recorder's name for it or from a function's."""
    squeezed = name.replace("_", "")
    return next((_SPELLINGS.get(op, op) for op in _OPS if op in squeezed), None)


def op_of(entry: Entry) -> str:
    title = str(entry["profiling_name"]).partition(":")[2]
    return op_named(title) or title.partition(" ")[0]


def peer_of(entry: Entry) -> int | None:
    """Of a send or a recv, as a rank of its group."""
    found = re.search(r"(?:->|<-)(\d+)$", entry["profiling_name"])
    return int(found[1]) if found else None


def _collective(kind: str, entry: Entry) -> Collective:
    name, number = entry["profiling_name"], entry["collective_seq_id"]
    op = op_named(name)
    if kind == "nccl" and op == "barrier":  # which is only this, so it pairs with any other
        return Collective(number, "all_reduce", "float32", (1,))
    plain = op in _SAME_SIZE_EVERYWHERE and len(entry["input_sizes"]) == 1
    uneven = len({math.prod(size) for size in entry["output_sizes"]}) > 1
    if not plain or uneven or any(special in name for special in ("coalesced", "oop", "sparse")):
        return Collective(number, None if "oop" in name else op)
    return Collective(number, op, _DTYPES.get(entry["input_dtypes"][0]), tuple(entry["input_sizes"][0]))
