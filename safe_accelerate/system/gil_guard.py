"""Kills this process if a call holds the GIL and does no work, like a CUDA call that waits for the driver's lock.

No Python thread can run then. A kernel timer could end the process too, but could not tell such a call from a large
write that holds the GIL. So a child process decides, from this process's heartbeats and its activity.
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
    """Kills this process if it freezes for 6 s inside the block, which `what` names in the message.

    If no child process can be started, the block runs unguarded.
    """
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
