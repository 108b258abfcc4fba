"""Summaries of a dataset and its sampler, from what is already in memory."""

import bisect
import functools
import os
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from ..compat import huggingface
from ..system import signals

SHARDED_TWICE = (
    "Each rank has its own share already, and prepare() takes a share of that, so the rest is never seen.\n"
    "Leave the sharding to prepare() and drop the DistributedSampler or your own split, or do not prepare this loader."
)
_ABOUT_RANKS = re.compile(r"(\w+_)?(rank|num_replicas|shard_id|process_index)")
_MOST_PARTS = 12
_MOST_ITEMS = 100_000  # of a longer sequence only the first are read
_MOST_RECORDS = 10_000  # the same for items that are slow to read, such as dicts and tensors
_ROW_PREFIX = 8
_MIX = np.uint64(0x9E3779B97F4A7C15)
_SAMPLE_SIZE = 64


class Items(NamedTuple):
    """A summary of one sequence that decides which sample an index means."""

    name: str
    are_indices: bool  # into other data, as opposed to the data itself
    in_order: str
    in_any_order: str
    lowest: list[int]  # the lowest hashes, which overlap between ranks if the sequences do


class Fingerprint(NamedTuple):
    """A summary of a loader's dataset and sampler."""

    length: int
    parts: list[Items]


def fingerprint(loader: Any) -> Fingerprint:
    """Reads a bounded part of what is already in memory, and loads no sample."""
    _mapped_files.cache_clear()
    return Fingerprint(len(loader.dataset), list(islice(_parts(loader), _MOST_PARTS)))


def of_dataset(dataset: Any) -> list[Items]:
    _mapped_files.cache_clear()
    return list(islice(_parts_of_dataset("dataset", dataset, depth=0), _MOST_PARTS))


def knows_its_rank(holder: object) -> bool:
    """Whether a sampler or a dataset keeps its rank, or asks for it as it is iterated."""
    code = getattr(getattr(type(holder), "__iter__", None), "__code__", None)
    return any(_ABOUT_RANKS.fullmatch(str(name)) for name in [*_attributes_of(holder), *getattr(code, "co_names", ())])


def _attributes_of(holder: object) -> dict[str, Any]:
    """Its stored attributes. Never through getattr, since a property may load anything."""
    return getattr(holder, "__dict__", {})


def _parts(loader: Any) -> Iterator[Items]:
    sampler = loader.sampler
    yield from _summary("sampler indices", _attributes_of(sampler).get("indices", sampler), are_indices=True)
    yield from _parts_of_dataset("dataset", loader.dataset, depth=0)


def _parts_of_dataset(name: str, dataset: Any, depth: int) -> Iterator[Items]:
    yield from _summary(name, dataset, are_indices=False)
    for attribute, value in _attributes_of(dataset).items() if depth < 4 else ():
        path = f"{name}.{attribute}"
        if attribute == huggingface.DATASET_INDICES and hasattr(value, "column"):  # the Hugging Face datasets library
            yield from _summary(path, value.column(0).slice(0, _MOST_ITEMS + 1).to_numpy(), are_indices=True)
        elif attribute == "tensors" and isinstance(value, tuple):
            yield from _summary(path, value[0], are_indices=False)
        elif isinstance(dataset, ConcatDataset) and attribute == "datasets":
            for number, inner in enumerate(value):
                yield from _parts_of_dataset(f"{path}[{number}]", inner, depth + 1)
        elif isinstance(value, Dataset) or huggingface.DATASET_INDICES in _attributes_of(value):
            yield from _parts_of_dataset(path, value, depth + 1)
        elif type(value) in (list, tuple, range, np.ndarray, torch.Tensor) and getattr(value, "ndim", None) != 0:
            are_indices = attribute == "indices"
            if are_indices or depth or len(value) == len(dataset):
                yield from _summary(path, value, are_indices)


def _summary(name: str, sequence: Any, are_indices: bool) -> Iterator[Items]:
    hashes = _hashes(sequence)
    if hashes is not None and len(hashes):
        hashes = (hashes ^ (hashes >> np.uint64(29))) * _MIX
        ordered = np.sort(hashes)
        size = _SAMPLE_SIZE * (1 if len(hashes) == len(sequence) else 8)  # mere parts overlap less
        lowest = ordered[np.flatnonzero(np.diff(ordered, prepend=~ordered[0]))[:size]].tolist()
        yield Items(name, are_indices, str(zlib.crc32(hashes.data)), str(zlib.crc32(ordered.data)), lowest)


def _hashes(sequence: Any) -> np.ndarray[Any, Any] | None:
    """One number for each item, or None if it is not a plain sequence in memory."""
    kind = type(sequence)
    if kind not in (list, tuple, range, np.ndarray, torch.Tensor) or not getattr(sequence, "ndim", 1):
        return None
    if not len(sequence := sequence[:_MOST_ITEMS]):
        return None
    if kind is torch.Tensor:
        is_plain = _is_in_memory(sequence) and not (sequence.is_complex() or sequence.is_quantized)
        return _row_hashes(_middle_of_rows(sequence.detach()).double().numpy()) if is_plain else None
    if kind is np.ndarray and not _is_in_memory(sequence):
        return None
    if kind is np.ndarray and sequence.dtype.kind in "biuf":
        return _row_hashes(_middle_of_rows(sequence).astype(np.float64))
    if all(type(item) is int and abs(item) < 2**53 for item in sequence):
        return _row_hashes(np.array(sequence, np.float64)[:, None])
    items = sequence if isinstance(sequence[0], str | bytes | float) else sequence[:_MOST_RECORDS]
    return np.array([zlib.crc32(_label(item).encode(errors="replace")) for item in items], np.uint64)


def _is_in_memory(array: Any) -> bool:
    """Whether it is not a mapped file, which one read from each row would load whole."""
    if isinstance(array, np.ndarray):
        address = array.size and array.ctypes.data
    else:
        address = array.is_cpu and array.layout is torch.strided and array.numel() and array.data_ptr()
    return bool(address) and bisect.bisect(_mapped_files(), address) % 2 == 0


@functools.cache
def _mapped_files() -> list[int]:
    """The start and end address of each mapped file, in order."""
    with signals.suppress(OSError):
        fields = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
        return [int(edge, 16) for span, _, _, _, inode, *_ in fields if int(inode) for edge in span.split(b"-")]
    return []


def _middle_of_rows(array: Any) -> Any:
    """A few numbers from each row. Its edges are often padding or background."""
    while array.ndim > 2:
        array = array[:, array.shape[1] // 2]
    return array[:, None] if array.ndim == 1 else array[:, :: max(array.shape[1] // _ROW_PREFIX, 1)][:, :_ROW_PREFIX]


def _row_hashes(rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    hashes = np.zeros(len(rows), np.uint64)
    for column in np.ascontiguousarray(rows).view(np.uint64).T:
        hashes = ((hashes ^ (hashes >> np.uint64(31))) + (column ^ (column >> np.uint64(32)))) * _MIX
    return hashes


def _label(item: object, depth: int = 0) -> str:
    """What is plain in an item. Anything else counts as equal, which can hide a difference but never invents one."""
    if isinstance(item, str | bytes):
        return ascii(item[-200:])
    if isinstance(item, int | float | np.number | os.PathLike):
        return str(item)
    if type(item) is torch.Tensor and _is_in_memory(item) and item.is_contiguous():
        return str(item.detach().view(-1)[:_ROW_PREFIX].tolist())
    inner: Any
    inner = item.values() if type(item) is dict else item if type(item) in (list, tuple) else ()
    return ",".join(_label(each, depth + 1) for each in islice(inner, 0 if depth > 1 else 8))
