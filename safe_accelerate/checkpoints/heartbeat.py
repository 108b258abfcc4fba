"""Lets another host or container see that a folder is still being written, which a process id cannot tell it."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..system import background, signals

SECONDS = 2.0
MARGIN_SECONDS = 5.0  # A file that is written this much later than the last beat is not the work of that save.
# After so long without a change, a save counts as dead. A writer without us has no heartbeat, a native call may keep
# the GIL from ours, and NFS may show a change that much later.
SILENCE_SECONDS = 60.0


@contextlib.contextmanager
def touching(paths: Sequence[Path]) -> Iterator[None]:
    """Updates their modification times now, and every two seconds while the block runs."""
    has_ended = threading.Event()

    def touch() -> None:
        for path in paths:
            with signals.suppress(OSError):
                os.utime(path)

    def beat() -> None:
        while not has_ended.wait(SECONDS):
            touch()

    try:
        if paths:
            touch()
            background.Task(beat, is_loop=True)
        yield
    finally:
        has_ended.set()
