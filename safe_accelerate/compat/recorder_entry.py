"""One entry of a flight recorder, converted to the field names that this package uses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_DTYPES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64",
    "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
}  # fmt: skip
_OPS = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
_PARTS_OF_THOSE = ("gather", "scatter", "reduce")


def op_named(name: str) -> str | None:
    """Returns our name for a collective, given the recorder's name for it or a function's name, or None."""
    return next((op for op in _OPS + _PARTS_OF_THOSE if op.replace("_", "") in name.replace("_", "")), None)


@dataclass(slots=True)
class Entry:
    """One collective, send or recv."""

    id: int  # counts the operations of all groups
    group_id: str  # the recorder's own id for the group
    title: str  # such as "all_reduce", "send 0->1" or "coalesced"
    is_p2p: bool
    number: int  # the sequence number of the latest collective on the group
    p2p_number: int
    dtype: str | None
    input_sizes: Sequence[Sequence[int]]
    output_sizes: Sequence[Sequence[int]]
    thread: int | None
    is_from_autograd: bool  # CUDA's backward runs on threads of its own, whose stacks do not lead to the script
    time_ns: int
    is_retired: bool = False
    is_completed: bool = False  # also reads true while the host is blocked inside NCCL

    @classmethod
    def parse(cls, raw: dict[str, Any]) -> "Entry":
        thread = int(raw["thread_id"]) if str(raw.get("thread_id")).isdigit() else None
        return cls(
            raw["record_id"], str(raw["pg_id"]), raw["profiling_name"].partition(":")[2], raw["is_p2p"],
            raw["collective_seq_id"], raw["p2p_seq_id"], _DTYPES.get(next(iter(raw["input_dtypes"]), "")),
            raw["input_sizes"], raw["output_sizes"], thread, str(raw.get("thread_name")).startswith("pt_autograd"),
            raw["time_created_ns"], raw["retired"], raw["state"] == "completed",
        )  # fmt: skip

    @property
    def op(self) -> str:
        return op_named(self.title) or self.title.partition(" ")[0]

    @property
    def peer(self) -> int | None:
        """The other end of a send or a recv, as a rank of its group."""
        found = re.search(r"(?:->|<-)(\d+)$", self.title)
        return int(found[1]) if found else None

    @property
    def comparable_op(self) -> str | None:
        """The op, or None if other ranks may correctly list another, as an uneven call is made of out-of-place ops."""
        return None if "oop" in self.title else op_named(self.title)

    @property
    def has_one_dense_input(self) -> bool:
        return len(self.input_sizes) == 1 and not any(word in self.title for word in ("coalesced", "oop", "sparse"))
