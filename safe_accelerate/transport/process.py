"""A probe's process, seen from the rank that started it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import signals
from .trial import CRASH, CUT_SHORT, INCONCLUSIVE, TIMEOUT
from .waiting import Countdown

_POLL = 0.1
_SECONDS_TO_DIE = 10.0  # a process inside a stuck driver cannot even be killed

# Runs before any site code can, and survives exec: be killed with the parent (PR_SET_PDEATHSIG), and dump no core.
_TETHER = """\
import ctypes, os, resource, sys
getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)(1, ctypes.c_ulong(9))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""
# With these the probe would write into the job's files, or wait for its peers where it should not.
_NOT_INHERITED = (
    "NCCL_BLOCKING_WAIT",
    "NCCL_DEBUG_FILE",
    "NCCL_GRAPH_DUMP_FILE",
    "NCCL_TOPO_DUMP_FILE",
    "TORCHELASTIC_ERROR_FILE",
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCH_DIST_INIT_BARRIER",
    "TORCH_NCCL_BLOCKING_WAIT",
    "TORCH_NCCL_DEBUG_INFO_PIPE_FILE",
)
_OVERRIDES = {
    "SAFE_ACCELERATE": "0",
    "TORCH_FR_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "OMP_NUM_THREADS": "1",
}


class ProbeProcess:
    def __init__(self, channel: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        self._channel = channel
        self._process = process
        self._received = b""

    def tell(self, message: object) -> None:
        with signals.suppress(OSError):  # listening will show what became of it
            self._channel.sendall(json.dumps(message).encode() + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))

    def listen(self, seconds: float, is_pointless: Callable[[], bool]) -> tuple[str, str]:
        """Its next message, or else why there is none."""
        countdown = Countdown(seconds)
        while b"\n" not in self._received:
            code = self._process.poll()  # before reading, so that its last words are not missed
            with signals.suppress(TimeoutError, ConnectionError):
                self._received += self._channel.recv(4096)
            if b"\n" in self._received:
                break
            if code == -signal.SIGKILL:
                return INCONCLUSIVE, "the probe was killed, perhaps for want of memory"
            if code is not None:
                return CRASH, f"crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
            if countdown.is_over():
                return TIMEOUT, f"did not finish in {seconds:g} s"
            if is_pointless():
                return CUT_SHORT, "was cut short"
        line, _, self._received = self._received.partition(b"\n")
        kind, text = json.loads(line)
        return kind, text


@contextlib.contextmanager
def started(order: Mapping[str, Any], variables: Mapping[str, str]) -> Iterator[ProbeProcess]:
    if not sys.executable or getattr(sys, "frozen", False):  # a bundled program would start its own job again
        raise OSError("there is no Python interpreter to run it")
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    ours, theirs = socket.socketpair()
    with ours, theirs:  # holding both ends, we never read an end of file and spin on it
        ours.settimeout(_POLL)
        theirs.setblocking(True)  # whatever default timeout the script has set
        script = [sys.executable, str(Path(__file__).with_name("child.py")), str(theirs.fileno())]
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _TETHER, str(os.getpid()), *script],
            env={**environment, **_OVERRIDES, **variables},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            probe = ProbeProcess(ours, process)
            probe.tell({**order, "path": [str(entry) for entry in sys.path]})
            yield probe
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_DIE)  # its GPU memory is free only then
