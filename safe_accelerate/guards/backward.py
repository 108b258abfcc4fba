"""`Accelerator.backward`."""

from typing import Any

from .. import settings
from ..patching.call import Call
from ..watch import rank
from ..watch.activity import activity
from . import drift
from .local_call import watched


def backward(call: Call) -> Any:
    if activity.capturing_graph:
        return call()
    activity.raise_if_stopped()
    activity.backwards += 1
    job = rank.current_job()
    before = job.groups.total_count() if job else 0
    now = settings.current
    result = call() if "hangs" in now.disable else watched(call, "backward", now.timeout, before)
    if job:
        drift.note_backward(synced=job.groups.total_count() > before)
    return result
