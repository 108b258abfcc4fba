"""Runs one rank's part of a probe: starts a child process, waits for all ranks' children, and gathers the results."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import settings
from ..store.client import Address
from ..system import signals
from ..system.clock import Deadline
from . import workarounds
from .rank_group import RankGroup
from .workarounds import CORRUPT, CRASH, CUT_SHORT, INCONCLUSIVE, PASSED, TIMEOUT, NcclEnv, ProbeResult, RankResult

_READY, _CONNECTING = "ready", "connecting"
_LEAST_SECONDS_TO_START = 90.0  # importing torch and starting CUDA, on a cold machine
_MOST_STEPS = 10
_SLACK_SECONDS = 30.0
_POLL = 0.1
_CHILD = str(Path(__file__).with_name("probe_child.py"))
_SECONDS_TO_DIE = 10.0  # a process inside a stuck driver cannot even be killed

# This runs before any site code can. It has the child killed when its parent dies (PR_SET_PDEATHSIG) and turns off core
# dumps. Both settings survive the exec.
_DIE_WITH_PARENT = """\
import ctypes, os, resource, sys
getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)(1, ctypes.c_ulong(9))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""
# With these the probe would write into the job's files, or wait for its peers where it should not.
_NOT_INHERITED = (
    "NCCL_BLOCKING_WAIT", "TORCH_NCCL_BLOCKING_WAIT", "TORCH_DIST_INIT_BARRIER", "TORCH_DISTRIBUTED_DEBUG",
    "NCCL_DEBUG_FILE", "NCCL_GRAPH_DUMP_FILE", "NCCL_TOPO_DUMP_FILE", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE",
    "TORCHELASTIC_ERROR_FILE",
)  # fmt: skip
_TURNED_OFF = dict.fromkeys(["SAFE_ACCELERATE", "TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"], "0")


def step_seconds(ranks: int) -> float:
    """Returns the time limit for one step of the probe.

    The default grows with the number of ranks, because NCCL connects each algorithm at its first use.
    """
    return settings.current.probe_timeout or round(settings.DEFAULT_PROBE_TIMEOUT + 15 * math.log2(max(ranks / 8, 1)))


class ProbeProcess:
    """Exchanges lines of JSON with the probe's child process."""

    def __init__(self, channel: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        self._channel, self._process, self._received = channel, process, b""

    def send(self, message: object) -> None:
        with signals.suppress(OSError):  # `receive` will report what happened to the child.
            self._channel.sendall(json.dumps(message).encode() + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self, seconds: float, is_pointless: Callable[[], bool]) -> tuple[str, str]:
        """Waits up to `seconds` for the child's next message, and returns its kind and text.

        If the child ends, time runs out or `is_pointless()` becomes true, the kind and text say so instead.
        """
        deadline = Deadline(seconds)
        while b"\n" not in self._received:
            code = self._process.poll()  # Poll before reading, so that the child's last message is not missed.
            with signals.suppress(TimeoutError, ConnectionError):
                self._received += self._channel.recv(4096)
            if b"\n" in self._received:
                break
            if code == -signal.SIGKILL:
                return INCONCLUSIVE, "the probe was killed, perhaps for want of memory"
            if code is not None:
                return CRASH, f"crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
            if deadline.is_over():
                return TIMEOUT, f"did not finish in {seconds:g} s"
            if is_pointless():
                return CUT_SHORT, "was cut short"
        line, _, self._received = self._received.partition(b"\n")
        kind, text = json.loads(line)
        return kind, text


@dataclass
class Prober:
    """Runs this rank's part of one probe each time that it is called. All ranks must make the same calls."""

    ranks: RankGroup
    address: Address  # of the store
    seconds: float  # the time limit for one step
    local_rank: int
    device: str = ""  # if the job has named one
    variables: Mapping[str, str] = field(default_factory=dict)
    started_too_slowly: bool = False  # whether this rank's child has ever timed out while starting

    def __call__(self, env: NcclEnv, time_factor: float = 1) -> ProbeResult:
        """Probes the link with the variables in `env`, and returns all ranks' results.

        `time_factor` multiplies the time limits of the steps. This blocks until every rank has a result, and raises
        Cancelled if some rank does not answer in time.
        """
        ranks = self.ranks
        job = {
            "backend": "gloo" if env == workarounds.GLOO else "nccl",
            "rank": ranks.rank,
            "size": len(ranks.members),
            "local_rank": self.local_rank,
            "device": self.device,
            "address": self.address,
            "prefix": ranks.store.key(ranks.round.key("probe")),
        }
        to_start, for_a_step = max(_LEAST_SECONDS_TO_START, 2 * self.seconds), self.seconds * time_factor
        with contextlib.ExitStack() as cleanup:
            try:
                probe = cleanup.enter_context(started(job, {**self.variables, **env}))
            except OSError as error:
                signals.reraise_from_handler(error)
                kind, text = INCONCLUSIVE, f"the probe could not start: {error}"
            else:
                kind, text = probe.receive(to_start, self._a_peer_has_failed)
            self.started_too_slowly |= kind == TIMEOUT
            # No link has been used yet, so a failure up to here says nothing about the links.
            outcome = {_READY: PASSED, CUT_SHORT: CUT_SHORT}.get(kind, INCONCLUSIVE)
            own = RankResult(outcome, _about("the probe", kind, text))
            if (start := self._all_gather(own, to_start)).kind != PASSED:
                return start
            probe.send("go")
            to_connect = for_a_step * (1 if env == workarounds.GLOO else settings.CONNECT_FACTOR)
            own = self._follow(probe, to_connect, for_a_step)._replace(device=text)
            return self._all_gather(own, to_connect + _MOST_STEPS * for_a_step)

    def _follow(self, probe: ProbeProcess, to_connect: float, for_a_step: float) -> RankResult:
        """Reads the child's messages until it passes, fails or times out, and returns this rank's result."""
        step, corruption = _CONNECTING, None
        while True:
            kind, text = probe.receive(to_connect if step == _CONNECTING else for_a_step, self._a_peer_has_failed)
            if kind == "step":
                step = text
            elif kind == CORRUPT:
                corruption = corruption or RankResult(kind, text)
            else:
                unconnected = (step, kind) == (_CONNECTING, TIMEOUT)
                return corruption or RankResult(
                    workarounds.UNCONNECTED if unconnected else kind, _about(step, kind, text)
                )

    def _a_peer_has_failed(self) -> bool:
        return self.ranks.store.get(self.ranks.round.key("failed")) is not None

    def _all_gather(self, own: RankResult, seconds: float) -> ProbeResult:
        """Exchanges results with the other ranks. After an error here, it first tells them to stop waiting."""
        if own.kind in (INCONCLUSIVE, CRASH, workarounds.ERROR):
            self.ranks.store.set(self.ranks.round.key("failed"), "1")
        answers = self.ranks.gather(own, seconds + _SLACK_SECONDS)
        return ProbeResult({rank: RankResult(*answer) for rank, answer in answers.items()})


def _about(subject: str, kind: str, text: str) -> str:
    """Puts `subject` before a text that `receive` has made. The child's own messages are already full sentences."""
    return f"{subject} {text}" if kind in (CRASH, TIMEOUT, CUT_SHORT) else text


@contextlib.contextmanager
def started(job: Mapping[str, Any], variables: Mapping[str, str]) -> Iterator[ProbeProcess]:
    """Starts the child process with these extra variables, sends it `job`, and kills it when the block ends.

    Raises OSError if the child cannot be started.
    """
    if not sys.executable or getattr(sys, "frozen", False):  # a bundled program would start its own job again
        raise OSError("there is no Python interpreter to run it")
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    ours, theirs = socket.socketpair()
    with ours, theirs:  # Keeping both ends open means that `receive` never busy-loops on an end of file.
        ours.settimeout(_POLL)
        theirs.setblocking(True)  # The script may have set a default timeout for sockets.
        script = [sys.executable, _CHILD, str(theirs.fileno()), *map(str, sys.path)]
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, str(os.getpid()), *script],
            env={**environment, **_TURNED_OFF, "OMP_NUM_THREADS": "1", **variables},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            probe = ProbeProcess(ours, process)
            probe.send(job)
            yield probe
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_DIE)  # The child's GPU memory is free only once it has exited.
