"""Warns once for the job of a fault that any rank can find by itself, with no comparison between ranks."""

from contextlib import nullcontext

from ..report.schema import Report
from ..runtime import state
from ..store import once
from . import policy


def warn_once(report: Report, topic: str, is_certain: bool = False) -> None:
    """Announces the report, unless some rank has already announced one with this topic.

    It runs on the script's thread, and asks the store once. Under STRICT, a finding that `is_certain` raises
    SafeAccelerateError instead.
    """
    if is_certain and policy.raises_on_warnings():
        policy.raise_alone(report)
    job, is_first = state.current.job, False
    with job.tolerating_loss() if job else nullcontext():
        is_first = once.claim(topic, job.store_once_joined() if job else None)
    if is_first:
        policy.announce(report)
