"""Tells `status()` which parts of hang detection work in this process."""

import torch

from ..compat import flight_recorder, huggingface
from ..runtime import state
from ..runtime.groups import Channel
from ..watchdog.timeouts import Timeouts
from .shape_check import ShapeChecker
from .work_meter import GpuMeter

_FALLBACK = "only the guards' calls and the threads' stacks are seen, and the backend keeps its own timeout"
_AT_TIMEOUT = "is named only at the timeout"


def coverage() -> dict[str, str]:
    """Returns the watchdog's entries for `status()`.

    `hangs.recorder` is always present. Every other key is present only while that part is off, and its value says why.
    """
    job = state.current.job
    channels = list(job.groups.channels.values()) if job else []
    likely = "nccl" if torch.version.cuda else "gloo"
    why = _first(channels, "why_unrecorded") if channels else flight_recorder.why_off(likely)
    states = {"hangs.recorder": f"off: {why}; {_FALLBACK}" if why else "on"}
    recorded = [channel for channel in channels if channel.recorded]
    if why := _first(recorded, "why_own_timeout") or (state.current[Timeouts].why_suspended if job else None):
        states["hangs.patience"] = f"off: {why}; the backend keeps its own timeout"
    if why := _first(channels, "why_unnumbered"):
        states["hangs.numbering"] = f"off: {why}; shapes are not checked there, and a mismatch {_AT_TIMEOUT}"
    on_nccl = [channel for channel in recorded if channel.kind == "nccl"]
    if len(on_nccl) > 1 and not all(channel.log for channel in on_nccl):
        why = f"torch {torch.__version__} has no hooks on groups"
        states["hangs.streams"] = f"off: {why}; a ring on a stream {_AT_TIMEOUT}"
    if why := state.current[GpuMeter].why_blind:
        states["hangs.gpu"] = f"off: {why}; only what the host does counts as work"
    if job and (checker := state.current[ShapeChecker]).job_id is job.id and checker.why_off:
        states["hangs.operations"] = f"off: {checker.why_off}"
    if job and job.lost:
        states["hangs.store"] = f"off: the job's store is gone ({job.lost}); TIMEOUT is still enforced"
    if (engine := _engine_in_use()) is not None:
        reason = f"off: {engine} does not wrap the model in DDP; the hangs, seed and data guards apply"
        states |= {"model": reason, "drift": reason}
    return states


def _first(channels: list[Channel], reason: str) -> str | None:
    """Returns the first value that any channel has in the attribute named `reason`, with that channel's group."""
    return next((f"{why} (group {each.group})" for each in channels if (why := getattr(each, reason))), None)


def _engine_in_use() -> str | None:
    kind = getattr(huggingface.shared_state("AcceleratorState").get("distributed_type"), "value", None)
    return {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}.get(str(kind))
