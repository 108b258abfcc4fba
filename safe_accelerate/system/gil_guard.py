"""Ends this process if a call keeps the GIL and does no work, as a CUDA call does that waits for the driver's lock.

No thread of this process can run then. A kernel timer could end it too, but not tell it from a large write that keeps
the GIL. So a child process decides, from this one's heartbeats and its activity.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator

from . import activity, background, signals

_FROZEN_SECONDS = 6.0
_HEARTBEAT_SECONDS = 0.25


@contextlib.contextmanager
def killed_if_frozen(what: str) -> Iterator[None]:
    """Guards the block, which `what` names in the message. Where no process can start, the block runs unguarded."""
    text = f"{what} has been frozen for {_FROZEN_SECONDS:g} s in a call that keeps the GIL, so the process is killed."
    command = [sys.executable, "-I", "-S", activity.__file__, str(os.getpid()), str(_FROZEN_SECONDS), text]
    ended = threading.Event()

    def beat(child: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(OSError), child:
            while child.stdin and not ended.wait(_HEARTBEAT_SECONDS):
                child.stdin.write(b".")
            child.kill()  # A process that was forked meanwhile would keep the pipe open.

    with signals.suppress(OSError):
        # A session of its own keeps it from the SIGTERM that a launcher sends to the rank's process group.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        child = subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes)  # type: ignore[call-overload]
        if not background.Task(lambda: beat(child), is_loop=True).is_running:
            child.kill()
    try:
        yield
    finally:
        ended.set()
