"""One rank's part in a trial: start a probe, let all of them go together, and pool what they saw."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from .. import settings, signals
from ..watch.store import Address
from . import process
from .council import Council
from .ladder import GLOO, Cure
from .process import ProbeProcess
from .trial import CORRUPT, CRASH, CUT_SHORT, ERROR, INCONCLUSIVE, PASSED, TIMEOUT, UNCONNECTED, Result, Trial

_READY, _CONNECTING = "ready", "connecting"
_LEAST_SECONDS_TO_START = 90.0  # importing torch and starting CUDA, on a cold machine
_MOST_STEPS = 10
_SLACK_SECONDS = 30.0


def step_seconds(ranks: int) -> float:
    """NCCL connects each algorithm at its first use, which takes longer the more ranks there are."""
    return settings.current.probe_timeout or round(settings.DEFAULT_PROBE_TIMEOUT + 15 * math.log2(max(ranks / 8, 1)))


@dataclass
class Prober:
    council: Council
    address: Address  # of the store
    seconds: float  # for one step
    local_rank: int
    device: str = ""  # if the job has named one
    variables: Mapping[str, str] = field(default_factory=dict)
    started_too_slowly: bool = False  # this rank's probe did, in any trial

    def __call__(self, cure: Cure, patience: float = 1) -> Trial:
        council = self.council
        order = {
            "backend": "gloo" if cure == GLOO else "nccl",
            "rank": council.rank,
            "size": len(council.members),
            "local_rank": self.local_rank,
            "device": self.device,
            "address": self.address,
            "prefix": council.board.key(council.key("probe")),
        }
        to_start, for_a_step = max(_LEAST_SECONDS_TO_START, 2 * self.seconds), self.seconds * patience
        with contextlib.ExitStack() as cleanup:
            try:
                probe = cleanup.enter_context(process.started(order, {**self.variables, **cure}))
            except OSError as error:
                signals.let_through(error)
                kind, text = INCONCLUSIVE, f"the probe could not start: {error}"
            else:
                kind, text = probe.listen(to_start, self._a_peer_has_failed)
            self.started_too_slowly |= kind == TIMEOUT
            # No link has been used yet, so no failure so far says anything about one.
            own = Result(
                {_READY: PASSED, CUT_SHORT: CUT_SHORT}.get(kind, INCONCLUSIVE), _about("the probe", kind, text)
            )
            if (start := self._pool(own, to_start)).kind != PASSED:
                return start
            probe.tell("go")
            to_connect = for_a_step * (1 if cure == GLOO else settings.CONNECT_FACTOR)
            own = self._follow(probe, to_connect, for_a_step)._replace(device=text)
            return self._pool(own, to_connect + _MOST_STEPS * for_a_step)

    def _follow(self, probe: ProbeProcess, to_connect: float, for_a_step: float) -> Result:
        step, corruption = _CONNECTING, None
        while True:
            kind, text = probe.listen(to_connect if step == _CONNECTING else for_a_step, self._a_peer_has_failed)
            if kind == "step":
                step = text
            elif kind == CORRUPT:
                corruption = corruption or Result(kind, text)
            else:
                unconnected = (step, kind) == (_CONNECTING, TIMEOUT)
                return corruption or Result(UNCONNECTED if unconnected else kind, _about(step, kind, text))

    def _a_peer_has_failed(self) -> bool:
        return self.council.board.get(self.council.key("failed")) is not None

    def _pool(self, own: Result, seconds: float) -> Trial:
        if own.kind in (INCONCLUSIVE, CRASH, ERROR):
            self.council.board.set(self.council.key("failed"), "1")
        answers = self.council.gather(own, seconds + _SLACK_SECONDS)
        return Trial({rank: Result(*answer) for rank, answer in answers.items()})


def _about(subject: str, kind: str, text: str) -> str:
    """The probe's own messages are whole sentences; what its parent observes lacks a subject."""
    return f"{subject} {text}" if kind in (CRASH, TIMEOUT, CUT_SHORT) else text
