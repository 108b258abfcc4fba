"""Records what the flight recorder lacks on NCCL, using the process group hooks that torch has from 2.14.

It records the stream on which each collective was queued, and before torch 2.16 all of nccl2's entries. The hooks run
inside every collective, so they are attached only where needed, and do little.
"""

import copy
import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch

from ..system import interpreter
from ..system.interpreter import outwards
from .recorder_entry import Entry

HOOK_ID = int.from_bytes(b"safeacc", "big")
_KEPT = 2000
_P2P = {"SEND": "->", "RECV": "<-"}
_NO_OPERATION = ("SPLIT", "NEW_WINDOW", "RECONFIGURE")
_SUCCESS = 0  # a value of torch's WorkResult
# Bound here, since dynamo would try to compile a hook that names the torch module.
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class Queued(NamedTuple):
    """How one collective was queued."""

    number: int
    turn: int  # its position among the collectives of all groups
    stream: int
    blocks_stream: bool  # it runs on `stream` itself, so all later work on that stream waits for it


@dataclass(slots=True)
class _Record:
    """An entry, together with the stack that issued it and its outcome."""

    entry: Entry
    frames: list[tuple[CodeType, int]]
    is_listed: bool = False
    outcome: Any = None  # a future, once the backend has taken the call

    @property
    def is_finished(self) -> bool:
        return self.outcome is not None and self.outcome.done() and self.outcome.value() == _SUCCESS


# This state is global to the process, like the flight recorder that it stands in for.
_turns = itertools.count()
_records: deque[_Record] = deque(maxlen=_KEPT)
_unfinished: dict[str, deque[_Record]] = {}  # by group; only the watchdog thread removes records
streams: dict[int, int] = {}  # maps each stream that has queued a collective to its device


def can_attach(group: object) -> bool:
    return hasattr(group, "register_pre_hook")


class CallLog:
    """The hooks on one group's NCCL backend."""

    def __init__(self, group: Any, backend: Any, keeps_entries: bool, rank: Any, on_unseen_end: Callable[[], None]):
        """Attaches the hooks, which run on whichever thread issues a collective.

        Nothing is recorded while `rank.is_capturing`. `on_unseen_end` is called during an operation whose completion
        cannot be observed.
        """
        self.queued: deque[Queued] = deque(maxlen=_KEPT)
        self._group, self._name, self._keeps_entries = group, str(group.group_name), keeps_entries
        self._count, self._rank, self._on_unseen_end = backend._get_sequence_number_for_group, rank, on_unseen_end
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
        tensors, is_p2p = inputs or call.output_tensors, name in _P2P
        if self._rank.is_capturing or name in _NO_OPERATION or (tensors and not tensors[0].is_cuda):
            return
        count, turn = self._count(), next(_turns)
        # A barrier has no tensor, and asking for the current device might start CUDA on the wrong one.
        device = tensors[0].get_device() if tensors else next(iter(streams.values()), None)
        if not is_p2p and device is not None:
            streams[stream := _current_stream(device)] = device
            self.queued.append(Queued(count + 1, turn, stream, not call.async_op))
        if self._keeps_entries:
            self._sends += is_p2p
            entry = Entry(
                turn, self._name, name.lower() + (f" {_P2P[name]}{call.root}" if is_p2p else ""), is_p2p,
                count + (not is_p2p), self._sends, str(inputs[0].dtype).removeprefix("torch.") if inputs else None,
                [each.shape for each in inputs], [each.shape for each in call.output_tensors],
                threading.get_ident(), False, time.time_ns(),
            )  # fmt: skip
            frames = [(frame.f_code, frame.f_lineno) for frame in outwards(sys._getframe().f_back)]
            self._issuing[threading.get_ident()] = record = _Record(entry, frames)
            # The first call only connects, and a barrier may go to the group's gloo backend, so `_after` lists those.
            if count and name != "BARRIER":
                _list(record)

    def _after(self, call: Any) -> None:
        record = self._issuing.pop(threading.get_ident(), None)
        if record is None or self._count() < record.entry.number:
            return
        try:
            record.outcome = call.work.get_future_result()
        except (AttributeError, RuntimeError):  # An operation inside a batch has no future of its own.
            record.outcome = torch.futures.Future()
            record.outcome.set_result(_SUCCESS)
            self._on_unseen_end()
        if not record.is_listed:
            _list(record)


def _list(record: _Record) -> None:
    record.is_listed = True
    _records.append(record)
    _unfinished.setdefault(record.entry.group_id, deque(maxlen=_KEPT)).append(record)


def status() -> dict[str, tuple[str, str]]:
    """Returns a pair of labels for each group, as `flight_recorder.status` does.

    They are equal if nothing is pending.
    """
    found = {}
    for group, records in list(_unfinished.items()):
        while len(records) > 1 and records[0].is_finished:
            records.popleft()
        latest = str(records[-1].entry.id) if records else ""
        found[group] = latest, latest if not records or records[0].is_finished else f"before {records[0].entry.id}"
    return found


def entries() -> Iterator[Entry]:
    known = interpreter.python_threads()
    for record in list(_records):
        entry = copy.copy(record.entry)
        entry.is_from_autograd = entry.thread not in known
        entry.is_retired = entry.is_completed = record.is_finished
        yield entry


def origins(ids: set[int]) -> dict[int, list[tuple[str, int, str]]]:
    found = {record.entry.id: record.frames for record in list(_records) if record.entry.id in ids}
    return {each: [(code.co_filename, line or 0, code.co_name) for code, line in found[each]] for each in found}


def clear() -> None:
    _records.clear()
    _unfinished.clear()
    streams.clear()
