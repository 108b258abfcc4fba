"""Access to the private state of torch's DataLoader."""

import operator
import re
import traceback
from collections.abc import Sized
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..system.interpreter import locals_of, outwards

_FILE = "torch/utils/data/dataloader.py"
_WRAPPED = re.compile(r"Caught \w+ in (?:DataLoader worker|pin memory|replica) .*?\nOriginal Traceback", re.DOTALL)
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_LAST_TRACEBACK = "Traceback (most recent call last):\n"


class Worker(NamedTuple):
    """A loader's worker process."""

    number: int
    pid: int


def worker_waited_for(innermost: FrameType | None) -> Worker | None:
    """Returns the worker whose batch a thread is waiting for, given the thread's innermost frame, or None."""
    for frame in outwards(innermost):
        if frame.f_code.co_name == "_next_data" and frame.f_code.co_filename.endswith(_FILE):
            known = vars(locals_of(frame)["self"])
            if task := known.get("_task_info", {}).get(known.get("_rcvd_idx")):
                return Worker(task[0], known["_workers"][task[0]].pid)
    return None


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


sampler_iterator = operator.attrgetter("_sampler_iter")  # of a loader's iterator


def batches_given(iterator: Any) -> int:
    return int(iterator._num_yielded)


def position_of_stateful(loader: Any) -> int:
    """Returns how many batches torchdata's stateful loader has given in its epoch."""
    return int(getattr(vars(loader).get("_iterator"), "_num_yielded", 0))


def gives_indices_in_order(iterator: Any) -> bool:
    """Returns whether batches come in the sampler's order.

    That is never so for an iterable dataset, which has no indices.
    """
    return not isinstance(dataset_of(iterator), IterableDataset) and getattr(iterator, "_in_order", True)


def plain_keys(indices: Any) -> list[int | str]:
    """Converts a sampler's keys for one batch, of any type, to ints and strings. It never reads from a GPU."""
    if indices is None or getattr(indices, "is_cuda", False):
        return []
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    items = indices if isinstance(indices, tuple | list | range) else [indices]
    keys = (
        each.tolist() if hasattr(each, "tolist") and not getattr(each, "is_cuda", False) else each for each in items
    )
    return [each if type(each) is int else "on a GPU" if hasattr(each, "is_cuda") else str(each)[:80] for each in keys]


def length_of(dataset: Any) -> int | None:
    """Returns the dataset's length, or None. Asking is safe, because torch's samplers have already done so."""
    return len(dataset) if isinstance(dataset, Sized) else None


def is_starting_workers(frame: FrameType) -> bool:
    """Returns whether the innermost call of `Process.start` on this stack was made by a loader."""
    start = next((each for each in outwards(frame) if each.f_code is BaseProcess.start.__code__), None)
    return bool(start and start.f_back and start.f_back.f_code.co_filename.endswith(_FILE))


def is_worker_loop(function: str) -> bool:
    return function == "_worker_loop"


def is_about_a_worker(error: BaseException) -> bool:
    """Returns whether the error says how a worker died. torch may raise a vaguer error from it."""
    return str(error).startswith("DataLoader worker (pid ")


def has_lost_a_worker(error: BaseException) -> bool:
    """Returns whether a worker died while a batch's shared memory was being fetched from it."""
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_cut_off = isinstance(error, ConnectionError | EOFError | FileNotFoundError)
    return is_cut_off and "_next_data" in functions and "rebuild_storage_fd" in functions


def original_error(error: BaseException) -> tuple[str, list[tuple[str, int, str]]] | None:
    """Returns the first line and the stack of a worker's own error, or None if `error` does not wrap one.

    torch passes the worker's error on only as the text of a new error.
    """
    message = getattr(error, "message", None) or next(iter(error.args), None)
    if not isinstance(message, str) or not _WRAPPED.match(message):
        return None
    last = message.rpartition(_LAST_TRACEBACK)[2]
    text = next((line for line in last.splitlines() if line and not line.startswith(" ")), type(error).__name__)
    return text, [(file, int(number), function) for file, number, function in reversed(_FRAME.findall(last))]


def samplers_of(source: Any) -> list[Any]:
    """Returns the samplers of a loader or its iterator, outermost first, without accelerate's wrappers."""
    found = [getattr(source, "_index_sampler", source)]
    for each in found:
        if len(found) < 32:
            found += [it for name in ("batch_sampler", "sampler") if (it := getattr(each, name, None)) is not None]
    return [each for each in found if type(each).__name__ not in ("BatchSamplerShard", "SkipBatchSampler")]


def shuffling_sampler(loader: Any) -> Any:
    kinds = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
    return next((each for each in samplers_of(loader) if isinstance(each, kinds)), None)
