"""Shows other hosts and containers that a save is still running, since they cannot check its process id."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import background, signals

SECONDS = 2.0
MARGIN_SECONDS = 5.0  # A file written this long after the last heartbeat was not written by that save.
# After this long without a change, a save counts as dead. The limit is generous because a job without this library has
# no heartbeat, a native call may hold the GIL and delay ours, and NFS may show a change late.
SILENCE_SECONDS = 60.0


@contextlib.contextmanager
def touching(paths: Sequence[Path]) -> Iterator[None]:
    """Updates the modification times of `paths` now, and every two seconds from a thread while the block runs."""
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
