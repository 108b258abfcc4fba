"""Access to the private state of torch's DataLoader."""

import itertools
import operator
import re
import traceback
from collections import deque
from collections.abc import Iterator, Sized
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from torch.utils.data._utils import fetch

from ..system import signals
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
    """Returns the dataset's length, or None. A dataset with a sampler of its own may have none, and raise."""
    with signals.suppress(Exception):
        return len(dataset) if isinstance(dataset, Sized) else None
    return None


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


def set_sampler_iterator(iterator: Any, indices: Iterator[Any]) -> None:
    iterator._sampler_iter = indices


def indices_drawn(iterator: Any) -> int:
    """Returns for how many batches the iterator has asked its sampler. A stateful one includes those before a load."""
    known = vars(iterator)
    return int(known.get("_sampler_iter_yielded", known.get("_send_idx", known.get("_num_yielded", 0))))


def exhaust_sampler(loader: Any) -> None:
    deque(loader._index_sampler, maxlen=0)


def fetches_skipped(loader: Any) -> int:
    """Returns how many batches a loader from `skip_first_batches` leaves out without fetching them."""
    sampler, count = loader._index_sampler, 0
    while type(sampler).__name__ == "SkipBatchSampler":
        sampler, count = sampler.batch_sampler, count + sampler.skip_batches
    return count


def set_fetches_skipped(loader: Any, count: int) -> None:
    loader._index_sampler.skip_batches += count - fetches_skipped(loader)


def _state_to_restore(loader: Any) -> dict[str, Any]:
    return getattr(loader, "next_iter_state", None) or {}


def has_state_to_restore(loader: Any) -> bool:
    """Returns whether torchdata's stateful loader has been given a state, which its next epoch will use."""
    return bool(_state_to_restore(loader))


def position_to_restore(loader: Any) -> int:
    """Returns how many batches torchdata's stateful loader is about to skip because of a state that it was given."""
    if (found := _state_to_restore(loader)).get("_iterator_finished"):
        return 0
    at_snapshot = found.get("_snapshot", {}).get("_snapshot_step", 0)
    return int(found.get("_num_yielded", at_snapshot + found.get("_steps_since_snapshot", 0)))


def restore_pending_state(loader: Any) -> None:
    """Has a stateful loader make the iterator for the state that it was given, which it otherwise does lazily."""
    getattr(loader, "base_dataloader", loader).state_dict()


def has_live_workers(loader: Any) -> bool:
    """Returns whether the loader's next epoch will use the persistent workers of an earlier one."""
    is_unused = getattr(loader, "_initial_iter_for_state_dict", False)
    return bool(loader.persistent_workers and loader._iterator is not None and not is_unused)


def worker_pids(iterator: Any) -> list[int]:
    return [each.pid for each in vars(iterator).get("_workers", ())]


def begin_with_worker(iterator: Any, number: int) -> int:
    """Gives an epoch's first batch to the worker that has batch `number` in a whole epoch, and returns that worker."""
    workers = range(iterator._num_workers)
    iterator._worker_queue_idx_cycle = itertools.islice(itertools.cycle(workers), number % len(workers), None)
    return number % len(workers)


def fetcher_classes() -> tuple[type, type]:
    """Returns the classes whose `fetch` makes a batch from its indices."""
    return fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher
