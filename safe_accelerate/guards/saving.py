"""A save may hold the GIL from start to end, so the other ranks are told of it beforehand."""

import threading
from typing import Any

from ..errors import SafeAccelerateError
from ..patching.call import Call
from ..watch import rank
from ..watch.activity import activity


def save_state(call: Call) -> Any:
    """With automatic naming accelerate deletes old checkpoints first, and only then waits for the other ranks."""
    accelerator = call.args[0]
    if accelerator.project_configuration.automatic_checkpoint_naming:
        is_callback = threading.get_ident() in activity.cleanup_threads
        if is_callback or activity.stopping or accelerator.num_processes > 1:
            activity.raise_verdict()
        if is_callback and (report := activity.given_to_callbacks):
            raise SafeAccelerateError(report)
    return save(call)


def save(call: Call) -> Any:
    thread = threading.get_ident()
    if thread in activity.saving or rank.current_job() is None:
        return call()
    activity.saving.add(thread)
    try:
        rank.check_in()
        return call()
    finally:
        activity.saving.discard(thread)
        rank.check_in(wait=0)
