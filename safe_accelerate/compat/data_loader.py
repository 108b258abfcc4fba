"""What torch's DataLoader keeps to itself."""

import re
import traceback
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..system.interpreter import outwards

_FILE = "torch/utils/data/dataloader.py"
_WRAPPED = re.compile(r"Caught \w+ in (?:DataLoader worker|pin memory|replica) .*?\nOriginal Traceback", re.DOTALL)
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_LAST_TRACEBACK = "Traceback (most recent call last):\n"


class Worker(NamedTuple):
    """A loader's worker process."""

    number: int
    pid: int


def worker_waited_for(innermost: FrameType | None) -> Worker | None:
    """The worker that owes the batch for which a thread waits."""
    for frame in outwards(innermost):
        if frame.f_code.co_name == "_next_data" and frame.f_code.co_filename.endswith(_FILE):
            known = vars(frame.f_locals["self"])
            if task := known.get("_task_info", {}).get(known.get("_rcvd_idx")):
                return Worker(task[0], known["_workers"][task[0]].pid)
    return None


def dataset_of(iterator: Any) -> Any:
    return getattr(iterator, "_dataset", None)


def is_worker_loop(function: str) -> bool:
    return function == "_worker_loop"


def is_about_a_worker(error: BaseException) -> bool:
    """Whether it says how a worker has died. torch may raise a vaguer one from it."""
    return str(error).startswith("DataLoader worker (pid ")


def has_lost_a_worker(error: BaseException) -> bool:
    """Whether a worker has died while a batch's shared memory was being fetched from it."""
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_cut_off = isinstance(error, ConnectionError | EOFError | FileNotFoundError)
    return is_cut_off and "_next_data" in functions and "rebuild_storage_fd" in functions


def original_error(error: BaseException) -> tuple[str, list[tuple[str, int, str]]] | None:
    """The first line and the stack of a worker's own error, which torch passes on as the text of a new one."""
    message = getattr(error, "message", None) or next(iter(error.args), None)
    if not isinstance(message, str) or not _WRAPPED.match(message):
        return None
    last = message.rpartition(_LAST_TRACEBACK)[2]
    text = next((line for line in last.splitlines() if line and not line.startswith(" ")), type(error).__name__)
    return text, [(file, int(number), function) for file, number, function in reversed(_FRAME.findall(last))]


def shuffling_sampler(loader: Any) -> Any:
    """The one under accelerate's wrappers, if there is one."""
    found = [loader]
    for each in found:
        if isinstance(each, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
            return each
        if len(found) < 32:
            found += [it for name in ("batch_sampler", "sampler") if (it := getattr(each, name, None)) is not None]
    return None
