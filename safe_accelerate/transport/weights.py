"""Sends DDP's initial weights through host memory and gloo, and proves by checksum that they arrived."""

import atexit
import itertools
import math
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import background, settings, signals
from ..diagnosis.report import Row
from ..diagnosis.wording import digest, shorten
from ..messages import say
from ..watch import stacks
from ..watch.groups import device_name
from ..watch.job import Job
from ..watch.store import StoreLost
from . import findings
from .council import ROUND_SECONDS, CalledOff, Council
from .packing import PARCEL_BYTES, Parcel, checksum_of, parcels
from .waiting import without_harm

_ARRIVAL_SECONDS = 10.0  # the ranks have just left a collective together, so one that is missing is not coming
_LEAST_STEP_SECONDS = 60.0
_IN_FLIGHT, _BUFFERS = 8, 2  # parcels, so that sending overlaps with copying and checking
_ATTEMPTS = 2
_PROGRESS_SECONDS = 5.0


def send(job: Job, group: Any, source: int, tensors: Sequence[Tensor]) -> bool:
    """False, on all members alike, if DDP has to send them after all. `source` is a rank within `group`."""
    members, topic = dist.get_process_group_ranks(group), f"weights {group.group_name}"
    topic += f" {job.nth(topic)}"
    if len(members) < 2 or (board := job.board_once_joined()) is None:
        return False
    council = Council(board, topic, job.rank, members)
    try:
        with council.sitting():
            layout = digest([(str(tensor.dtype), list(tensor.shape)) for tensor in tensors])
            timeout = min((channel.timeout for channel in job.groups.of(group)), default=math.inf)
            with without_harm(_ARRIVAL_SECONDS, timeout) as seconds:
                alike = len(set(council.gather(layout, seconds).values())) == 1
            return alike and _send_until_intact(job, council, source, tensors)
    except (CalledOff, StoreLost):
        return False


def _send_until_intact(job: Job, council: Council, source: int, tensors: Sequence[Tensor]) -> bool:
    seconds = max(settings.current.timeout or 0, _LEAST_STEP_SECONDS)
    for _ in range(_ATTEMPTS):
        held, own = [], {"host": socket.gethostname(), "device": device_name(), "checksum": "", "error": ""}
        try:
            held.append(_side_group(job, council, seconds))
            own["checksum"] = f"{broadcast(held[0], source, tensors):08x}"
        except RuntimeError as error:
            signals.let_through(error)
            own["error"] = shorten(" ".join(str(error).split()), 200)
            held.clear()  # closing the group frees the peers
        answers = council.gather(own, seconds + ROUND_SECONDS)
        # Only now, when no peer still reads from it. gloo takes 20 ms to close, which only the exit need wait for.
        atexit.register(background.Task(held.clear).wait, 2.0)
        if errors := [answer["error"] for answer in answers.values() if answer["error"]]:
            if job.rank == council.members[0]:
                say(f"the initial weights could not go over gloo, so DDP sends them itself: {errors[0]}")
            return False
        sent = answers[council.members[source]]["checksum"]
        if not (damaged := [rank for rank, answer in answers.items() if answer["checksum"] != sent]):
            return True
    place = stacks.here()
    rows = [Row(rank, f"checksum {a['checksum']}", place, a["host"], a["device"]) for rank, a in answers.items()]
    return council.stop(findings.wrong_weights(rows, damaged))


def _side_group(job: Job, council: Council, seconds: float) -> Any:
    """Not through new_group, which needs every rank of the job and would renumber the script's own groups."""
    timeout, place = timedelta(seconds=seconds), job.meeting
    store = dist.TCPStore(*place.address, timeout=timeout) if place.address else place.store
    store = dist.PrefixStore(council.board.key(council.key("gloo")), store)
    return dist.ProcessGroupGloo(store, council.members.index(job.rank), len(council.members), timeout)


def broadcast(group: Any, source: int, tensors: Sequence[Tensor]) -> int:
    """Returns the checksum of what the tensors hold afterwards."""
    is_source = group.rank() == source
    progress, checksum = _Progress(sum(tensor.nbytes for tensor in tensors)), 0
    for parcel, wire, staged in _transfers(group, source, tensors):
        if staged and not is_source:
            parcel.unpack(wire)
        checksum = checksum_of(wire, checksum)
        if is_source:
            progress.advance(parcel.size)
    return checksum


def _transfers(group: Any, source: int, tensors: Sequence[Tensor]) -> Iterator[tuple[Parcel, Tensor, bool]]:
    """Each parcel once it has arrived, with its bytes, and whether those are a copy."""
    # numpy's zeros take no memory until they are used.
    buffers = itertools.cycle(torch.from_numpy(np.zeros((_BUFFERS, PARCEL_BYTES), np.uint8)))
    options = dist.BroadcastOptions()
    options.rootRank = source
    in_flight: deque[tuple[Any, tuple[Parcel, Tensor, bool]]] = deque()

    def oldest() -> tuple[Parcel, Tensor, bool]:
        work, transfer = in_flight.popleft()
        work.wait()
        return transfer

    for parcel in parcels(tensors):
        own_bytes = parcel.in_place()
        while len(in_flight) == _IN_FLIGHT or sum(staged for _, (_, _, staged) in in_flight) == _BUFFERS:
            yield oldest()
        wire = next(buffers)[: parcel.size] if own_bytes is None else own_bytes
        if own_bytes is None and group.rank() == source:
            parcel.pack(wire)
        in_flight.append((group.broadcast([wire], options), (parcel, wire, own_bytes is None)))
    while in_flight:
        yield oldest()


class _Progress:
    """Silent on a short transfer, and ever less talkative on a long one."""

    def __init__(self, total: int) -> None:
        self._total, self._sent = total, 0
        self._began, self._due = time.monotonic(), _PROGRESS_SECONDS

    def advance(self, size: int) -> None:
        self._sent = min(self._sent + size, self._total)
        if (elapsed := time.monotonic() - self._began) >= self._due:
            self._due = elapsed + min(elapsed, 60)
            amounts = f"{self._sent / 1e6:,.0f} of {self._total / 1e6:,.0f} MB ({self._sent / self._total:.0%})"
            say(f"sending the initial weights over gloo: {amounts} after {elapsed:.0f} s")
