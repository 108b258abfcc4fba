"""Sends DDP's initial weights through host memory and gloo, and verifies them with a checksum."""

import atexit
import itertools
import math
import socket
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import settings
from ..compat.torch_internals import SAME_WIDTH_INTEGER
from ..log import say
from ..report.schema import Row
from ..report.text import digest, shorten
from ..runtime import stacks
from ..runtime.job import Job
from ..store.all_gather import Cancelled
from ..store.client import StoreLost
from ..system import background, signals
from . import messages
from .rank_group import ROUND_SECONDS, RankGroup, waiting_briefly

_ARRIVAL_SECONDS = 10.0  # The ranks have just left a collective together, so a missing rank is not coming.
_LEAST_STEP_SECONDS = 60.0
_IN_FLIGHT, _BUFFERS = 8, 2  # buckets, so that sending overlaps with copying and checking
_ATTEMPTS = 2
_PROGRESS_SECONDS = 5.0
BUCKET_BYTES = 16 * 2**20
_ALIGNMENT = 16  # the size in bytes of the widest dtype
_SHARED_BYTES = 4 * 2**20  # a bucket that is copied in and out should stay in the processor's cache
_SENT_ALONE = 2**20  # from this size on, sharing a bucket saves less than copying into it costs
_ROW_BYTES = 8 * 1021  # a prime number of words, so that no damage at a power-of-two stride cancels out
# A number of 8-byte words. The column sums cover every byte, so the head only has to reveal swapped rows.
_ROW_HEAD = 32


class Bucket:
    """Pieces of tensors that are sent as one message."""

    def __init__(self) -> None:
        self.size = 0
        self._pieces: list[tuple[int, Tensor]] = []

    def add(self, piece: Tensor) -> None:
        start = -(-self.size // _ALIGNMENT) * _ALIGNMENT
        self._pieces.append((start, piece))
        self.size = start + piece.nbytes

    def in_place(self) -> Tensor | None:
        """Returns the bucket's bytes as a view if they are already contiguous in host memory, or else None."""
        piece = self._pieces[0][1]
        if len(self._pieces) > 1 or not piece.is_cpu or not piece.is_contiguous() or piece.is_conj() or piece.is_neg():
            return None
        return piece.as_strided([piece.numel()], [1]).view(torch.uint8)

    def pack(self, buffer: Tensor) -> None:
        for piece, slot in self._slots(buffer):
            slot.copy_(piece)

    def unpack(self, buffer: Tensor) -> None:
        """Copies the buffer into the tensors, and copies each GPU tensor back into the buffer.

        The checksum then covers the copy to the GPU, which may be what is broken.
        """
        for piece, slot in self._slots(buffer):
            piece.copy_(slot)
            if not piece.is_cpu:
                slot.copy_(piece)

    def _slots(self, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for start, piece in self._pieces:
            yield piece, buffer[start : start + piece.nbytes].view(piece.dtype).view(piece.shape)


def is_plain(tensor: Tensor) -> bool:
    """Returns whether this is an ordinary dense tensor, which can be sent as the bytes of its elements."""
    dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    return type(tensor) is Tensor and dense


def send(job: Job, group: Any, source: int, tensors: Sequence[Tensor]) -> bool:
    """Broadcasts the tensors in place over gloo from `source`, which is a rank within `group`.

    Every member must call this, and it blocks during the transfer. Returns False on all members if DDP has to send the
    tensors itself. Raises SafeAccelerateError on all members if the tensors arrive damaged twice.
    """
    members, topic = dist.get_process_group_ranks(group), f"weights {group.group_name}"
    topic += f" {job.nth(topic)}"
    if len(members) < 2 or (store := job.store_once_joined()) is None:
        return False
    ranks = RankGroup(store, topic, job.rank, members)
    try:
        with ranks.cancelling_on_error():
            layout = digest([(str(tensor.dtype), list(tensor.shape)) for tensor in tensors])
            timeout = min((channel.timeout for channel in job.groups.of(group)), default=math.inf)
            with waiting_briefly(_ARRIVAL_SECONDS, timeout) as seconds:
                alike = len(set(ranks.gather(layout, seconds).values())) == 1
            return alike and _send_until_intact(job, ranks, source, tensors)
    except (Cancelled, StoreLost):
        return False


def _send_until_intact(job: Job, ranks: RankGroup, source: int, tensors: Sequence[Tensor]) -> bool:
    seconds = max(settings.current.timeout or 0, _LEAST_STEP_SECONDS)
    for _ in range(_ATTEMPTS):
        held, own = [], {"host": socket.gethostname(), "device": stacks.device_name(), "checksum": "", "error": ""}
        try:
            held.append(_side_group(job, ranks, seconds))
            own["checksum"] = f"{broadcast(held[0], source, tensors):08x}"
        except RuntimeError as error:
            signals.reraise_from_handler(error)
            own["error"] = shorten(" ".join(str(error).split()), 200)
            held.clear()  # Closing the group unblocks the peers.
        answers = ranks.gather(own, seconds + ROUND_SECONDS)
        # Close the group only now, when no peer still reads from it. gloo takes 20 ms to close, so do that in the
        # background, and wait for it only at exit.
        atexit.register(background.Task(held.clear).wait, 2.0)
        if errors := [answer["error"] for answer in answers.values() if answer["error"]]:
            if job.rank == ranks.members[0]:
                say(f"the initial weights could not go over gloo, so DDP sends them itself: {errors[0]}")
            return False
        sent = answers[ranks.members[source]]["checksum"]
        if not (damaged := [rank for rank, answer in answers.items() if answer["checksum"] != sent]):
            return True
    place = stacks.here()
    rows = [Row(rank, f"checksum {a['checksum']}", place, a["host"], a["device"]) for rank, a in answers.items()]
    return ranks.raise_together(messages.wrong_weights(rows, damaged))


def _side_group(job: Job, ranks: RankGroup, seconds: float) -> Any:
    """Returns a temporary gloo group of these ranks.

    It avoids `new_group`, which needs every rank of the job and would renumber the script's groups.
    """
    timeout, place = timedelta(seconds=seconds), job.rendezvous
    store = dist.TCPStore(*place.address, timeout=timeout) if place.address else place.store
    store = dist.PrefixStore(ranks.store.key(ranks.round.key("gloo")), store)
    return dist.ProcessGroupGloo(store, ranks.members.index(job.rank), len(ranks.members), timeout)


def broadcast(group: Any, source: int, tensors: Sequence[Tensor]) -> int:
    """Broadcasts the tensors in place, and returns the checksum of what they hold afterwards."""
    is_source = group.rank() == source
    progress, checksum = _Progress(sum(tensor.nbytes for tensor in tensors)), 0
    for bucket, wire, staged in _transfers(group, source, tensors):
        if staged and not is_source:
            bucket.unpack(wire)
        checksum = checksum_of(wire, checksum)
        if is_source:
            progress.advance(bucket.size)
    return checksum


def _transfers(group: Any, source: int, tensors: Sequence[Tensor]) -> Iterator[tuple[Bucket, Tensor, bool]]:
    """Broadcasts the buckets, and yields each once it has arrived, with its bytes and whether those are a copy."""
    # numpy's zeros take no memory until they are used.
    buffers = itertools.cycle(torch.from_numpy(np.zeros((_BUFFERS, BUCKET_BYTES), np.uint8)))
    options = dist.BroadcastOptions()
    options.rootRank = source
    in_flight: deque[tuple[Any, tuple[Bucket, Tensor, bool]]] = deque()

    def oldest() -> tuple[Bucket, Tensor, bool]:
        work, transfer = in_flight.popleft()
        work.wait()
        return transfer

    for bucket in cut_into_buckets(tensors):
        own_bytes = bucket.in_place()
        while len(in_flight) == _IN_FLIGHT or sum(staged for _, (_, _, staged) in in_flight) == _BUFFERS:
            yield oldest()
        wire = next(buffers)[: bucket.size] if own_bytes is None else own_bytes
        if own_bytes is None and group.rank() == source:
            bucket.pack(wire)
        in_flight.append((group.broadcast([wire], options), (bucket, wire, own_bytes is None)))
    while in_flight:
        yield oldest()


class _Progress:
    """Prints how far a long transfer has come, at growing intervals."""

    def __init__(self, total: int) -> None:
        self._total, self._sent = total, 0
        self._began, self._due = time.monotonic(), _PROGRESS_SECONDS

    def advance(self, size: int) -> None:
        self._sent = min(self._sent + size, self._total)
        if (elapsed := time.monotonic() - self._began) >= self._due:
            self._due = elapsed + min(elapsed, 60)
            amounts = f"{self._sent / 1e6:,.0f} of {self._total / 1e6:,.0f} MB ({self._sent / self._total:.0%})"
            say(f"sending the initial weights over gloo: {amounts} after {elapsed:.0f} s")


def cut_into_buckets(tensors: Iterable[Tensor]) -> Iterator[Bucket]:
    """Yields buckets that depend only on the tensors' shapes and dtypes, so that all ranks make the same buckets."""
    shared = Bucket()
    for piece in (piece for tensor in tensors if tensor.numel() for piece in _pieces(_as_bits(tensor))):
        if piece.nbytes >= _SENT_ALONE:
            (alone := Bucket()).add(piece)
            yield alone
            continue
        if shared.size + _ALIGNMENT + piece.nbytes > _SHARED_BYTES:
            yield shared
            shared = Bucket()
        shared.add(piece)
    if shared.size:
        yield shared


def checksum_of(wire: Tensor, so_far: int) -> int:
    """Returns the checksum `so_far`, extended by the bytes in `wire`.

    A CRC of every byte would take longer than sending them. So the bytes are viewed as a table, and the CRC covers the
    sum of each column, the sum of each row's head, and the bytes left over.
    """
    data = wire.numpy()
    whole_rows = len(data) - len(data) % _ROW_BYTES
    table = data[:whole_rows].view(np.uint64).reshape(-1, _ROW_BYTES // 8)
    for part in (table[:, :_ROW_HEAD].sum(axis=1), table.sum(axis=0), data[whole_rows:]):
        so_far = zlib.crc32(part.data, so_far)
    return so_far


def _as_bits(tensor: Tensor) -> Tensor:
    """Returns a view as integers where possible, because some dtypes cannot be copied on every device."""
    return tensor if tensor.is_complex() or tensor.is_neg() else tensor.view(SAME_WIDTH_INTEGER[tensor.element_size()])


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Splits a tensor into views of at most BUCKET_BYTES, so that a non-contiguous tensor is never copied whole."""
    if tensor.nbytes <= BUCKET_BYTES:
        yield tensor
    elif rows := BUCKET_BYTES // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row)
