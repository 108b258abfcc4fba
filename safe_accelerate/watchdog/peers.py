"""The one way in which a guard waits for other ranks outside the backend.

Such a wait is safe only while the watchdog can end it. So it gives up if the watchdog stops working or the job ends,
and the script then goes on as it would without us.
"""

import math
import time
from collections.abc import Callable

from ..runtime import state
from ..shutdown import policy
from ..system.clock import Deadline
from . import watchdog_thread

_OVERSHOOT = 0.01  # A wait ends at most this much later than it could have, as a share of its length.
_LONGEST_PAUSE = 0.02


class PeerWait:
    """One wait for other ranks, on a thread of the script.

    If the job is being stopped, its methods raise the stop's error. With `raises=False` they give up instead.
    """

    def __init__(self, seconds: float = math.inf, raises: bool = True) -> None:
        self._deadline, self._raises, self._job = Deadline(seconds), raises, state.current.job

    def gives_up(self) -> bool:
        """Returns whether to stop waiting. A caller with its own polling loop calls this in every iteration."""
        if self._raises:
            policy.raise_stop_error()
        if state.current.stop.report is not None or state.current.job is not self._job:
            return True
        return self._deadline.is_over() or not watchdog_thread.current().is_working

    def until(self, condition: Callable[[], object]) -> bool:
        """Polls until the condition holds and returns True, or returns False once `gives_up` is true."""
        began, ranks = time.monotonic(), self._job.world_size if self._job else 1
        while not condition():
            if self.gives_up():
                return False
            # The more ranks poll the store, the longer each has to pause.
            time.sleep(max(min((time.monotonic() - began) * _OVERSHOOT, _LONGEST_PAUSE), ranks / 4000))
        return True
