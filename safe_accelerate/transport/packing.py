"""Cuts tensors into parcels of bounded size. The cuts depend on shapes and dtypes alone, so all ranks make the same."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

PARCEL_BYTES = 16 * 2**20
_ALIGNMENT = 16  # the widest element
_SHARED_BYTES = 4 * 2**20  # a parcel that is copied in and out should stay in the processor's cache
_SENT_ALONE = 2**20  # from this size on, sharing a parcel saves less than copying into it costs
_ROW_BYTES = 8 * 1021  # a prime number of words, so that no damage at a power-of-two stride cancels out
_ROW_HEAD = 32  # words; the columns cover every byte, so this need only show rows that have changed places
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(tensor: Tensor) -> bool:
    """Its content is its elements' bytes, and nothing else."""
    dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    return type(tensor) is Tensor and dense


class Parcel:
    def __init__(self) -> None:
        self.size = 0
        self._pieces: list[tuple[int, Tensor]] = []

    def add(self, piece: Tensor) -> None:
        start = -(-self.size // _ALIGNMENT) * _ALIGNMENT
        self._pieces.append((start, piece))
        self.size = start + piece.nbytes

    def in_place(self) -> Tensor | None:
        """The parcel's bytes, if they already lie together in host memory."""
        piece = self._pieces[0][1]
        if len(self._pieces) > 1 or not piece.is_cpu or not piece.is_contiguous() or piece.is_conj() or piece.is_neg():
            return None
        return piece.as_strided([piece.numel()], [1]).view(torch.uint8)

    def pack(self, buffer: Tensor) -> None:
        for piece, slot in self._slots(buffer):
            slot.copy_(piece)

    def unpack(self, buffer: Tensor) -> None:
        """Leaves in the buffer what the tensors now hold, since the copy to a GPU may be what is broken."""
        for piece, slot in self._slots(buffer):
            piece.copy_(slot)
            if not piece.is_cpu:
                slot.copy_(piece)

    def _slots(self, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for start, piece in self._pieces:
            yield piece, buffer[start : start + piece.nbytes].view(piece.dtype).view(piece.shape)


def parcels(tensors: Iterable[Tensor]) -> Iterator[Parcel]:
    shared = Parcel()
    for piece in (piece for tensor in tensors if tensor.numel() for piece in _pieces(_as_bits(tensor))):
        if piece.nbytes >= _SENT_ALONE:
            (alone := Parcel()).add(piece)
            yield alone
            continue
        if shared.size + _ALIGNMENT + piece.nbytes > _SHARED_BYTES:
            yield shared
            shared = Parcel()
        shared.add(piece)
    if shared.size:
        yield shared


def checksum_of(wire: Tensor, so_far: int) -> int:
    """A CRC of the bytes' column sums and of each row's head. A CRC of them all would take longer than sending them."""
    data = wire.numpy()
    whole_rows = len(data) - len(data) % _ROW_BYTES
    table = data[:whole_rows].view(np.uint64).reshape(-1, _ROW_BYTES // 8)
    for part in (table[:, :_ROW_HEAD].sum(axis=1), table.sum(axis=0), data[whole_rows:]):
        so_far = zlib.crc32(part.data, so_far)
    return so_far


def _as_bits(tensor: Tensor) -> Tensor:
    """Not every dtype can be copied on every device, but integers can."""
    return tensor if tensor.is_complex() or tensor.is_neg() else tensor.view(_SAME_WIDTH[tensor.element_size()])


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views, so that a tensor with any strides is never copied whole."""
    if tensor.nbytes <= PARCEL_BYTES:
        yield tensor
    elif rows := PARCEL_BYTES // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row)
