"""Lets a rank see the stacks of its DataLoader workers. Each writes its stack to an in-memory file once a second."""

import contextlib
import json
import threading
import time

from ..compat import data_loader
from ..runtime import stacks, user_code
from ..runtime.user_code import Line
from ..system import background, interpreter
from ..system.memory_file import MemoryFile
from .diagnosis.snapshot import LoaderWorker

_NAME = "safe_accelerate_worker"
_SECONDS = 1.0


def on_worker() -> None:
    """Starts a background thread that publishes this worker's stack once a second.

    Handles the `WORKER` event, in a DataLoader worker as it starts, and does not block. A signal could fetch the stack
    on demand instead, but it would interrupt a read that is only slow.
    """
    thread = threading.get_ident()

    def publish() -> None:
        time.sleep(_SECONDS)  # most workers of a short epoch are gone by then
        with contextlib.suppress(OSError), contextlib.closing(MemoryFile(_NAME)) as file:
            while thread in interpreter.listed_threads:
                file.write(json.dumps(stacks.lines(interpreter.current_frames().get(thread))))
                time.sleep(_SECONDS)

    background.Task(publish, is_loop=True)


def waited_for(thread: int) -> LoaderWorker | None:
    """Returns the DataLoader worker whose batch `thread` is waiting for, with its last published stack, or None."""
    if (worker := data_loader.worker_waited_for(interpreter.current_frames().get(thread))) is None:
        return None
    stack: list[Line] = []
    with contextlib.suppress(OSError, ValueError):
        stack = [Line(*line) for line in json.loads(MemoryFile.read_from(worker.pid, _NAME))]
    own = stack[: next((at for at, line in enumerate(stack) if data_loader.is_worker_loop(line.function)), None)]
    return LoaderWorker(*worker, user_code.place(own), user_code.format_stack(own))
