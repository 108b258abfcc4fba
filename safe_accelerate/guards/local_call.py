"""Shows the watchdog a call that should simply return."""

import threading
from typing import Any

from .. import settings
from ..patching.call import Call
from ..watch import alarm, rank
from ..watch.activity import Running, activity
from . import transport  # noqa: F401  (it adds the machine's known faults to the report of a stuck call)


def watched(call: Call, name: str, limit: float | None, count_before: int = 0, use_alarm: bool = True) -> Any:
    """`limit` is how long the call may go without working; None only gives notices."""
    thread = threading.get_ident()
    if thread in activity.running:
        return call()
    rank.watchdog()
    try:
        activity.running[thread] = Running(name, limit, count_before)
        if use_alarm and limit and not settings.current.observe and not activity.patience:
            alarm.arm(limit)
        return call()
    except RuntimeError as error:
        rank.explain_backend_error(error)
        raise
    finally:
        activity.running.pop(thread, None)
        if limit:
            alarm.disarm()
