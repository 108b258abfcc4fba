"""What the watchdog can see in this process, for `status()`."""

import sys

from . import recorder
from .activity import activity

_FALLBACK = "only the guards' calls and the threads' stacks are seen, and the backend keeps its own timeout"


def coverage() -> dict[str, str]:
    job = activity.job
    channels = job.groups.of() if job else []
    unseen = [channel.kind for channel in channels if not channel.recorded]
    if not channels:
        why = recorder.why_off("gloo")
    elif unseen:
        why = recorder.why_off(unseen[0]) if unseen[0] in ("gloo", "nccl") else None
        why = why or f"the flight recorder does not see this {unseen[0]} backend"
    else:
        why = None
    states = {"hangs.recorder": f"off: {why}; {_FALLBACK}" if why else "on"}
    if job and job.lost:
        states["hangs.store"] = f"off: the job's store is gone ({job.lost}); TIMEOUT is still enforced"
    if (engine := _engine_in_use()) is not None:
        reason = f"off: {engine} does not wrap the model in DDP; the hangs, seed and data guards apply"
        states |= {"model": reason, "drift": reason}
    return states


def _engine_in_use() -> str | None:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    kind = getattr(state and state._shared_state.get("distributed_type"), "value", None)
    return {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}.get(str(kind))
