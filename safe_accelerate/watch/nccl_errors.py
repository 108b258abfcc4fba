"""NCCL's errors are found on a thread of torch's, which then aborts the process. No exception reaches Python."""

import os
import time
from typing import Any

from .. import settings
from .activity import activity

_DIAGNOSIS_SECONDS = 8.0
_TEXTS = {
    "COMM_ERROR": "NCCL reported an asynchronous error",
    "REMOTE_ERROR": "NCCL reported an error on another rank",
    "TIMEOUT": "torch's watchdog timed out",
}


def are_fatal(backend: Any) -> bool:
    """Unless the script has asked to survive them, as a fault-tolerant one does."""
    handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") or os.environ.get("NCCL_ASYNC_ERROR_HANDLING") or "3"
    return handling.strip() in ("1", "3") and not getattr(backend.options, "enable_reconfigure", False)


def current(backend: Any) -> str | None:
    return _TEXTS.get(backend.get_error().name) if hasattr(backend, "get_error") else None


def before_abort() -> None:
    """nccl2's abort hook. Unlike ProcessGroupNCCL it would abort before the watchdog had seen the error."""
    if settings.current.observe or "hangs" in settings.current.disable or (job := activity.job) is None:
        return
    if not job.groups.errors():
        return  # the script itself is ending the group
    if activity.abort_deadline is None:
        activity.abort_deadline = time.monotonic() + _DIAGNOSIS_SECONDS
    activity.verdict_given.wait(activity.abort_deadline - time.monotonic())
    while activity.stopping:
        time.sleep(1)  # the watchdog ends the process, with the verdict's exit code
