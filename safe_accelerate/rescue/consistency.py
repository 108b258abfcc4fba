"""Decides whether this rank holds a complete and consistent training state, so that it can save for all ranks."""

import sys

from ..compat import ddp, huggingface
from ..runtime import state
from ..system import interpreter
from . import stand_in
from .progress import Point, Progress
from .script_state import Training

NO_STEP = "has taken no optimizer step"
_AHEAD = (
    "had queued a step that its GPU could not finish. Read a value, as with loss.item(), between backward and "
    "optimizer.step(), so that each step waits for its gradients"
)


def latest_point() -> Point | None:
    """Returns the safe point that this rank has reached since its last optimizer step, or None.

    Under Trainer the state is consistent as soon as Trainer has counted the step, so no fetch is needed.
    """
    progress, training = state.current[Progress], state.current[Training]
    is_counted = (trainer := training.trainer) and trainer.state.global_step > training.global_step
    if progress.point is None and is_counted and not progress.stepping:
        return progress.point_with(progress.rng_of_this_step(), is_training=False)
    return progress.point


def why_not_full_replica(rank: int, world_size: int) -> str | None:
    """Returns why this rank can never save the complete state alone, or None if it can.

    The text is worded to follow the rank's name in a message.
    """
    progress = state.current[Progress]
    optimizers = list(progress.optimizers)
    parameters = [each for it in optimizers for group in it.param_groups for each in group["params"]]
    kind = huggingface.shared_state("AcceleratorState").get("distributed_type", "NO")
    is_sharded = not kind.startswith(("NO", "MULTI")) or any(map(huggingface.is_sharded, [*optimizers, *parameters]))
    if is_sharded:
        return "holds only a shard of the state, and a sharded save needs every rank"
    if progress.is_captured:
        return "steps its optimizer in a CUDA graph, whose replays cannot be seen"
    if world_size > 1 and progress.device.type not in ("cpu", "cuda"):
        return f"trains on {progress.device.type}, where the end of a step cannot be seen"
    if rank and not _replicated(world_size).issuperset(id(each) for each in parameters if each.requires_grad):
        return "trains weights that DDP does not keep equal to the main rank's"
    return stand_in.why_not() if rank else None


def _replicated(world_size: int) -> set[int]:
    """Returns the ids of the parameters that DDP keeps equal on all ranks."""
    local_sgd = getattr(sys.modules.get("accelerate.local_sgd"), "LocalSGD", None)
    if any(each.enabled for each in interpreter.instances_of([local_sgd])):
        return set()
    return {
        id(parameter)
        for model in list(state.current.ddp_models)
        if model.process_group.size() == world_size and ddp.averages_gradients(model)
        for name, parameter in model.module.named_parameters()
        if name not in model.parameters_to_ignore
    }


def why_not_now(point: Point | None) -> str | None:
    """Returns why this rank cannot save a consistent checkpoint now, or None. May block on CUDA."""
    progress = state.current[Progress]
    if not progress.steps:
        return NO_STEP
    if progress.stepping:
        return "is inside an optimizer step"
    if point is None and not progress.has_step_finished():
        return _AHEAD
    if point is None:
        return "has not fetched a batch since its last optimizer step, so its scheduler and counters may lag behind"
    if not progress.has_step_finished():
        return _AHEAD
    if not progress.optimizers or (progress.accelerator and huggingface.has_been_freed(progress.accelerator)):
        return "has freed its model or its optimizer"
    if progress.have_weights_changed(point):
        return "has changed its weights since its last step, as when an EMA is swapped in or an adapter is merged"
    return None
