"""Summaries of a dataset, its sampler and its batches, from what is already in memory."""

import bisect
import functools
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from ...compat import huggingface
from ...system import signals
from ...tensors import nested, weights
from ...tensors.readback import Readback

SHARDED_TWICE = (
    "Each rank has its own share already, and prepare() takes a share of that, so the rest is never seen.\n"
    "Leave the sharding to prepare() and drop the DistributedSampler or your own split, or do not prepare this loader."
)
_ABOUT_RANKS = re.compile(r"(\w+_)?(rank|num_replicas|shard_id|process_index)")
_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)
_MOST_PARTS = 12
_MOST_ITEMS = 100_000  # only this many items of a longer sequence are read
_MOST_RECORDS = 10_000  # the same for items that are slow to read, such as dicts and tensors
_ROW_PREFIX = 8
_MIX = np.uint64(0x9E3779B97F4A7C15)
_SAMPLE_SIZE = 64
_MOST_REPEATS = 8  # If the average item repeats more often than this, the sequence holds labels and not samples.
_MOST_LEAVES, _MOST_TENSORS, _MOST_VALUES = 256, 16, 4096  # per batch, per batch, and per tensor


class Items(NamedTuple):
    """A summary of one sequence that decides which sample an index means."""

    name: str
    are_indices: bool  # True if it holds indices into other data, and not the data itself
    in_order: str
    in_any_order: str
    lowest: list[int]  # the lowest hashes, which overlap between ranks if the sequences do
    are_distinct: bool = False  # False if the items repeat as often as labels do
    # True if the sequence is an attribute of the script's dataset, and indexes that dataset's own samples.
    are_positions: bool = False
    # The names of the sequences with one item per sample, out of this sequence and the datasets that contain it.
    columns: Any = ()


class Fingerprint(NamedTuple):
    """A summary of a loader's dataset and sampler."""

    length: int
    parts: list[Items]


class Contents:
    """A digest of a batch, or of a model's inputs. It reads a bounded part, and does not wait for a GPU."""

    def __init__(self, value: Any) -> None:
        leaves = list(islice(_leaves(value, depth=0), _MOST_LEAVES))
        tensors = [each for each in leaves if type(each) is torch.Tensor and not each.is_nested][:_MOST_TENSORS]
        readable = [it for each in tensors if (it := weights.local_values(each)) is not None and not it.is_complex()]
        self._plain = [text for each in leaves if not isinstance(each, torch.Tensor) and (text := _label(each))]
        self._values = Readback([_some_rows(each).double().reshape(-1) for each in readable])

    def read(self) -> str | None:
        """Returns the digest, None until the values have reached the host, or "" if nothing was readable."""
        if (values := self._values.read()) is None:
            return None
        return str(zlib.crc32(np.array(values).tobytes() + repr(self._plain).encode())) if values or self._plain else ""


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        value = value.flat[:: value.size // _MOST_LEAVES + 1].tolist()
    elif nested.is_dataclass(value):
        value = nested.children(value)
    if not isinstance(value, tuple | list | Mapping):
        yield value
    elif depth < 5:
        for each in islice(value.values() if isinstance(value, Mapping) else value, _MOST_LEAVES):
            yield from _leaves(each, depth + 1)


def _some_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Subsamples a tensor by whole rows where possible, since batches may share their first columns (a prompt)."""
    while tensor.numel() > _MOST_VALUES:
        tensor = tensor[0] if len(tensor) == 1 else tensor[:: tensor.numel() // _MOST_VALUES + 1]
    return tensor


def fingerprint(loader: Any) -> Fingerprint:
    """Summarizes a loader's dataset and sampler. It reads a bounded part of what is in memory, and loads no sample."""
    _mapped_files.cache_clear()
    return Fingerprint(len(loader.dataset), list(islice(_parts(loader), _MOST_PARTS)))


def of_dataset(dataset: Any) -> list[Items]:
    _mapped_files.cache_clear()
    return list(islice(_parts_of_dataset("dataset", dataset, depth=0), _MOST_PARTS))


def knows_its_rank(holder: object) -> bool:
    """Returns whether a sampler or dataset seems to store its rank, or to ask for its rank in `__iter__`."""
    code = getattr(getattr(type(holder), "__iter__", None), "__code__", None)
    kept = _attributes_of(holder)
    names = [name for name in (*kept, *getattr(code, "co_names", ())) if type(kept.get(name, 0)) is int]
    return any(_ABOUT_RANKS.fullmatch(str(name)) for name in names)


def _attributes_of(holder: object) -> dict[str, Any]:
    """Returns the object's stored attributes. It avoids reading them by name, since a property may load data."""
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
        elif isinstance(dataset, Subset) and attribute == "indices":
            yield from _summary(path, value, are_indices=True)
        elif isinstance(dataset, Subset) and attribute == "dataset":
            yield from _parts_of_dataset(path, value, depth + 1)
        elif isinstance(dataset, ConcatDataset):
            for number, inner in enumerate(value) if attribute == "datasets" else ():
                yield from _parts_of_dataset(f"{path}[{number}]", inner, depth + 1)
        # TensorDataset and StackDataset keep their columns in these attributes.
        elif attribute in ("tensors", "datasets") and type(value) in (tuple, dict):
            for number, inner in enumerate(value.values() if isinstance(value, dict) else value):
                yield from _parts_of_column(f"{path}[{number}]", inner, dataset, depth, may_point=len(value) > 1)
        else:
            yield from _parts_of_column(path, value, dataset, depth, may_point=True)


def _parts_of_column(path: str, value: Any, dataset: Any, depth: int, may_point: bool) -> Iterator[Items]:
    """Yields the summaries of one attribute of a dataset, whose purpose only the script knows."""
    is_dataset = isinstance(value, Dataset) or huggingface.DATASET_INDICES in _attributes_of(value)
    if not (is_dataset or (type(value) in _SEQUENCES and getattr(value, "ndim", None) != 0)):
        return
    is_column = isinstance(value, Sized) and isinstance(dataset, Sized) and len(value) == len(dataset)
    columns, are_indices = [path] if is_column else [], path.endswith(".indices")
    if is_dataset:
        for part in _parts_of_dataset(path, value, depth + 1):
            yield part._replace(columns=[*columns, *part.columns])
    elif is_column or are_indices or depth:
        for part in _summary(path, value, are_indices):
            yield part._replace(columns=columns, are_positions=may_point and is_column and _are_positions(value))


def _are_positions(sequence: Any) -> bool:
    """Returns whether the sequence's first items are all valid indices into a sequence of the same length."""
    first = sequence[:_MOST_RECORDS]
    if getattr(first, "ndim", 1) != 1:
        return False
    items = first.tolist() if hasattr(first, "tolist") else first
    return all(isinstance(each, int | np.integer) and 0 <= each < len(sequence) for each in items)


def _summary(name: str, sequence: Any, are_indices: bool) -> Iterator[Items]:
    hashes = _hashes(sequence)
    if hashes is not None and len(hashes):
        hashes = (hashes ^ (hashes >> np.uint64(29))) * _MIX
        ordered = np.sort(hashes)
        # Partly read sequences overlap less, so more of their hashes are kept.
        size = _SAMPLE_SIZE * (1 if len(hashes) == len(sequence) else 8)
        firsts = np.flatnonzero(np.diff(ordered, prepend=~ordered[0]))
        digests = str(zlib.crc32(hashes.data)), str(zlib.crc32(ordered.data))
        are_distinct = len(firsts) > max(len(hashes) // _MOST_REPEATS, 1)
        yield Items(name, are_indices, *digests, ordered[firsts[:size]].tolist(), are_distinct)


def _hashes(sequence: Any) -> np.ndarray[Any, Any] | None:
    """Returns a hash for each item that is read, or None if `sequence` is not a plain sequence in memory."""
    kind = type(sequence)
    if kind not in _SEQUENCES or not getattr(sequence, "ndim", 1):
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
    """Returns whether the array is in ordinary host memory. Reading each row of a mapped file would load all of it."""
    if isinstance(array, np.ndarray):
        address = array.size and array.ctypes.data
    else:
        address = array.is_cpu and array.layout is torch.strided and array.numel() and array.data_ptr()
    return bool(address) and bisect.bisect(_mapped_files(), address) % 2 == 0


@functools.cache
def _mapped_files() -> list[int]:
    """Returns the start and end address of each mapped file, in order."""
    with signals.suppress(OSError):
        fields = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
        return [int(edge, 16) for span, _, _, _, inode, *_ in fields if int(inode) for edge in span.split(b"-")]
    return []


def _middle_of_rows(array: Any) -> Any:
    """Returns a few numbers from the middle of each row, because the edges are often padding or background."""
    while array.ndim > 2:
        array = array[:, array.shape[1] // 2]
    return array[:, None] if array.ndim == 1 else array[:, :: max(array.shape[1] // _ROW_PREFIX, 1)][:, :_ROW_PREFIX]


def _row_hashes(rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    hashes = np.zeros(len(rows), np.uint64)
    for column in np.ascontiguousarray(rows).view(np.uint64).T:
        hashes = ((hashes ^ (hashes >> np.uint64(31))) + (column ^ (column >> np.uint64(32)))) * _MIX
    return hashes


def _label(item: object, depth: int = 0) -> str:
    """Returns the plain values in an item as text.

    Other values are ignored, which can hide a difference but never invents one.
    """
    if isinstance(item, str | bytes):
        return ascii(item[-200:])
    if isinstance(item, int | float | np.number | os.PathLike):
        return str(item)
    if type(item) is torch.Tensor and _is_in_memory(item) and item.is_contiguous():
        return str(item.detach().view(-1)[:_ROW_PREFIX].tolist())
    inner: Any
    inner = item.values() if type(item) is dict else item if type(item) in (list, tuple) else ()
    return ",".join(_label(each, depth + 1) for each in islice(inner, 0 if depth > 1 else 8))
