"""Summarises the data behind a loader. Reads only what is already in memory, and loads no sample."""

import os
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from ..diagnosis import datasets

_MOST_PARTS = 12
_MOST_OBJECTS = 100_000  # a longer list would take a noticeable time to hash
_MOST_NUMBERS = 5_000_000
_ROW_PREFIX = 8
_MIX = np.uint64(0x9E3779B97F4A7C15)


def fingerprint(loader: Any) -> datasets.Fingerprint:
    return datasets.Fingerprint(len(loader.dataset), list(islice(_parts(loader), _MOST_PARTS)))


def attributes_of(holder: object) -> dict[str, Any]:
    """Never through getattr, since a property may load anything."""
    return getattr(holder, "__dict__", {})


def _parts(loader: Any) -> Iterator[datasets.Items]:
    sampler = loader.sampler
    yield from _summary("sampler indices", attributes_of(sampler).get("indices", sampler), are_indices=True)
    yield from _parts_of_dataset("dataset", loader.dataset, depth=0)


def _parts_of_dataset(name: str, dataset: Any, depth: int) -> Iterator[datasets.Items]:
    yield from _summary(name, dataset, are_indices=False)
    for attribute, value in attributes_of(dataset).items() if depth < 4 else ():
        path = f"{name}.{attribute}"
        if attribute == "_indices" and hasattr(value, "column"):  # the Hugging Face datasets library
            yield from _summary(path, value.column(0).to_numpy(), are_indices=True)
        elif attribute == "tensors" and isinstance(value, tuple):
            yield from _summary(path, value[0], are_indices=False)
        elif isinstance(dataset, ConcatDataset) and attribute == "datasets":
            for number, inner in enumerate(value):
                yield from _parts_of_dataset(f"{path}[{number}]", inner, depth + 1)
        elif isinstance(value, Dataset) or "_indices" in attributes_of(value):
            yield from _parts_of_dataset(path, value, depth + 1)
        elif type(value) in (list, tuple, range, np.ndarray, torch.Tensor) and getattr(value, "ndim", None) != 0:
            are_indices = attribute == "indices"
            if are_indices or depth or len(value) == len(dataset):
                yield from _summary(path, value, are_indices)


def _summary(name: str, sequence: Any, are_indices: bool) -> Iterator[datasets.Items]:
    hashes = _hashes(sequence)
    if hashes is not None and len(hashes):
        hashes = (hashes ^ (hashes >> np.uint64(29))) * _MIX
        ordered = np.sort(hashes)
        lowest = ordered[np.flatnonzero(np.diff(ordered, prepend=~ordered[0]))[: datasets.SAMPLE_SIZE]].tolist()
        yield datasets.Items(name, are_indices, str(zlib.crc32(hashes.data)), str(zlib.crc32(ordered.data)), lowest)


def _hashes(sequence: Any) -> np.ndarray[Any, Any] | None:
    """One number for each item, or None if it is not a plain sequence in memory."""
    kind = type(sequence)
    if kind not in (list, tuple, range, np.ndarray, torch.Tensor) or not getattr(sequence, "ndim", 1):
        return None
    if not 0 < len(sequence) <= _MOST_NUMBERS:
        return None
    if kind is torch.Tensor:
        is_plain = (
            sequence.is_cpu
            and sequence.layout is torch.strided
            and not (sequence.is_complex() or sequence.is_quantized)
        )
        return (
            _row_hashes(_middle_of_rows(sequence.detach()).double().numpy()) if is_plain and sequence.numel() else None
        )
    if kind is np.ndarray and sequence.dtype.kind in "biuf":
        in_memory = sequence.size and not isinstance(sequence.base, np.memmap)
        return _row_hashes(_middle_of_rows(sequence).astype(np.float64)) if in_memory else None
    if all(type(item) is int and abs(item) < 2**53 for item in sequence):
        return _row_hashes(np.array(sequence, np.float64)[:, None])
    if len(sequence) > _MOST_OBJECTS:
        return None
    return np.array([zlib.crc32(_label(item).encode(errors="replace")) for item in sequence], np.uint64)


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
    if type(item) is torch.Tensor and item.is_cpu and item.layout is torch.strided and item.is_contiguous():
        return str(item.detach().view(-1)[:_ROW_PREFIX].tolist())
    inner: Any
    inner = item.values() if type(item) is dict else item if type(item) in (list, tuple) else ()
    return ",".join(_label(each, depth + 1) for each in islice(inner, 0 if depth > 1 else 8))
