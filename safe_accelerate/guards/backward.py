"""`Accelerator.backward`, and the autograd engine beneath any backward pass."""

import time
from typing import Any

import torch

from .. import settings
from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.activity import activity
from . import drift
from .local_call import watched


def backward(call: Call) -> Any:
    if activity.capturing_graph:
        return call()
    activity.raise_if_stopped()
    activity.backwards += 1
    job = rank.current_job()
    before = job.groups.training_count() if job else 0
    now = settings.current
    result = call() if "hangs" in now.disable else watched(call, "backward", now.timeout, before)
    if job:
        drift.note_backward(synced=job.groups.training_count() > before)
    return result


def engine(call: Call) -> Any:
    """On CUDA the pass runs on another thread, so the recorder does not know which line its collectives come from."""
    sites = activity.backward_sites
    on_cuda = activity.job and torch.cuda.is_initialized() and torch._C._current_graph_task_id() == -1  # and not nested
    if on_cuda and (site := stacks.call_site()) and not (sites and sites[-1][1] == site):
        sites.append((time.time_ns(), site))
    try:
        return call()
    except RuntimeError as error:
        rank.note_backend_error(error)
        raise
