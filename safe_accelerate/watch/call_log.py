"""What the flight recorder lacks on NCCL, taken from a process group's hooks, which torch has from 2.14.

That is the stream on which each collective was queued, and before torch 2.16 all of nccl2's entries. The hooks run
inside every collective, so they are attached only where they are needed, and do little.
"""

import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch

from . import stacks
from .activity import activity
from .stacks import Line

HOOK_ID = int.from_bytes(b"safeacc", "big")
_KEPT = 2000
_P2P = {"SEND": "->", "RECV": "<-"}
_NO_OPERATION = ("SPLIT", "NEW_WINDOW", "RECONFIGURE")
_SUCCESS = 0  # of WorkResult
_DTYPES = {torch.float32: "Float", torch.float64: "Double", torch.float16: "Half", torch.bfloat16: "BFloat16"}
_DTYPES |= {torch.int64: "Long", torch.int32: "Int", torch.int16: "Short", torch.int8: "Char", torch.uint8: "Byte"}
_DTYPES |= {torch.bool: "Bool"}
# Bound here, since dynamo would try to compile a hook that names the torch module.
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class Queued(NamedTuple):
    """How one collective was queued."""

    number: int
    turn: int  # among those of all groups
    stream: int
    blocks_stream: bool  # it runs on that stream, so everything later there waits for it


@dataclass(slots=True)
class _Record:
    id: int
    group: str
    name: str
    number: int
    p2p_number: int
    peer: int
    inputs: list[tuple[torch.dtype, torch.Size]]
    outputs: list[torch.Size]
    thread: int
    time_ns: int
    frames: list[tuple[CodeType, int]]
    is_listed: bool = False
    outcome: Any = None  # a future, once the backend has taken the call

    @property
    def is_finished(self) -> bool:
        return self.outcome is not None and self.outcome.done() and self.outcome.value() == _SUCCESS


_turns = itertools.count()
_records: deque[_Record] = deque(maxlen=_KEPT)
_unfinished: dict[str, deque[_Record]] = {}  # by group; only the watchdog takes from these
streams: dict[int, int] = {}  # each from which a collective has been queued, and its device


def can_attach(group: object) -> bool:
    return hasattr(group, "register_pre_hook")


class CallLog:
    """Of one group's NCCL backend."""

    def __init__(self, group: Any, backend: Any, keeps_entries: bool, on_unseen_end: Callable[[], None]) -> None:
        """`on_unseen_end` is called inside an operation whose end cannot be followed."""
        self.queued: deque[Queued] = deque(maxlen=_KEPT)
        self._on_unseen_end = on_unseen_end
        self._group, self._name, self._rank = group, str(group.group_name), group.rank()
        self._count = backend._get_sequence_number_for_group
        self._keeps_entries = keeps_entries
        self._issuing: dict[int, _Record] = {}  # by thread
        self._sends = 0
        group.register_pre_hook(HOOK_ID, self._before)
        if keeps_entries:
            group.register_post_hook(HOOK_ID, self._after)

    def detach(self) -> None:
        self._group.unregister_pre_hook(HOOK_ID)
        self._group.unregister_post_hook(HOOK_ID)
        _unfinished.pop(self._name, None)

    def _before(self, call: Any) -> None:
        name, inputs = call.name.name, call.input_tensors
        tensors = inputs or call.output_tensors
        if activity.capturing_graph or name in _NO_OPERATION or (tensors and not tensors[0].is_cuda):
            return
        count, turn = self._count(), next(_turns)
        # A barrier has no tensor, and asking for the current device might start CUDA on the wrong one.
        device = tensors[0].get_device() if tensors else next(iter(streams.values()), None)
        if name not in _P2P and device is not None:
            streams[stream := _current_stream(device)] = device
            self.queued.append(Queued(count + 1, turn, stream, not call.async_op))
        if self._keeps_entries:
            self._sends += name in _P2P
            self._issuing[threading.get_ident()] = record = _Record(
                turn, self._name, name, count + (name not in _P2P), self._sends, call.root,
                [(each.dtype, each.shape) for each in inputs], [each.shape for each in call.output_tensors],
                threading.get_ident(), time.time_ns(),
                [(frame.f_code, frame.f_lineno) for frame in stacks.frames(sys._getframe().f_back)],
            )  # fmt: skip
            if count and name != "BARRIER":  # the first call connects, and a barrier may be for the group's gloo half
                _list(record)

    def _after(self, call: Any) -> None:
        record = self._issuing.pop(threading.get_ident(), None)
        if record is None or self._count() < record.number:
            return
        try:
            record.outcome = call.work.get_future_result()
        except (AttributeError, RuntimeError):  # a part of a batch
            record.outcome = _finished()
            self._on_unseen_end()
        if not record.is_listed:
            _list(record)


def _finished() -> Any:
    future: torch.futures.Future[int] = torch.futures.Future()
    future.set_result(_SUCCESS)
    return future


def _list(record: _Record) -> None:
    record.is_listed = True
    _records.append(record)
    _unfinished.setdefault(record.group, deque(maxlen=_KEPT)).append(record)


def status() -> dict[str, tuple[str, str]]:
    found = {}
    for group, records in list(_unfinished.items()):
        while len(records) > 1 and records[0].is_finished:
            records.popleft()
        latest = str(records[-1].id) if records else ""
        found[group] = latest, latest if not records or records[0].is_finished else f"before {records[0].id}"
    return found


def entries() -> list[dict[str, Any]]:
    """In the flight recorder's own form."""
    known = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
    return [
        {
            "record_id": record.id,
            "pg_id": record.group,
            "process_group": [record.group],
            "profiling_name": f"nccl2:{record.name.lower()}"
            + (f" {_P2P[record.name]}{record.peer}" if record.name in _P2P else ""),
            "is_p2p": record.name in _P2P,
            "collective_seq_id": record.number,
            "p2p_seq_id": record.p2p_number,
            "input_dtypes": [_DTYPES.get(dtype) for dtype, _ in record.inputs],
            "input_sizes": [shape for _, shape in record.inputs],
            "output_sizes": record.outputs,
            "thread_id": record.thread,
            "thread_name": "python" if record.thread in known else "pt_autograd",
            "time_created_ns": record.time_ns,
            "retired": record.is_finished,
            "state": "completed" if record.is_finished else "scheduled",
        }
        for record in list(_records)
    ]


def origins(record_ids: set[int]) -> dict[int, list[Line]]:
    return {
        record.id: [Line(code.co_filename, number or 0, code.co_name) for code, number in record.frames]
        for record in list(_records)
        if record.id in record_ids
    }


def clear() -> None:
    _records.clear()
    _unfinished.clear()
    streams.clear()
