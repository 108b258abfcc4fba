"""Judges a rescue's checkpoint: whether it holds the state of one moment, and whether its resume is provably exact."""

from collections.abc import Sized

from torch.utils.data import IterableDataset

from .. import settings
from ..compat import huggingface
from ..runtime import state
from ..runtime.between_features import RescueStatus
from . import reachable, script_state
from .progress import Point, Progress
from .script_state import Training


def about_the_state(point: Point, is_alone: bool) -> list[str]:
    """Returns a sentence for each reason why a save now may differ from one that the script makes at that point.

    With any such doubt, the rescue replaces no checkpoint. It waits for the GPU.
    """
    progress = state.current[Progress]
    found = {
        "Some optimizers have stepped, and others have yet to.": point.is_between_optimizers,
        "The work between two steps, such as an evaluation, was cut short.": not point.is_training,
        "The loop has no data loader, so the save came after the next forward pass.": point.is_after_forward,
        "The loop fetches a batch before it steps its scheduler, which is one step behind.": progress.fetches_early,
    }
    doubts = [text for text, is_so in found.items() if is_so]
    if point.values is not None:
        now = script_state.read_by_the_save(progress.accelerator)
        if moved := reachable.changed(point.values, now.values):
            doubts.append(f"The save reads `{moved[0]}`, which has changed since that step ended.")
        elif is_alone and not now.is_complete:
            doubts.append("The save reads state that we cannot follow, and that may belong to the lost step.")
    elif is_alone and point.is_training:
        doubts.append("The steps are too short for us to follow the state that the save reads.")
    return doubts + (_about_saving_alone(point) if is_alone else [])


def _about_saving_alone(point: Point) -> list[str]:
    progress, trainer = state.current[Progress], state.current[Training].trainer
    buffers = progress.swaps.moving_buffers(progress.accelerator)
    is_behind = point is progress.point and not progress.has_device_reached_point()
    found = {
        f"The model's buffer `{''.join(buffers[:1])}` is from one rank only, and the lost step may have updated it.": (
            buffers
        ),
        "The scheduler may have counted the batches of the lost step.": progress.backwards > 1 and not trainer,
        "The GPU had not done all that the script queued after the step.": is_behind,
        "Each node keeps its own checkpoints, and only this rank's node has this one.": _saves_on_each_node(),
    }
    return [text for text, is_so in found.items() if is_so]


def _saves_on_each_node() -> bool:
    trainer, accelerator = state.current[Training].trainer, state.current[Progress].accelerator
    config = trainer.args if trainer else accelerator and accelerator.project_configuration
    return bool(config and config.save_on_each_node and huggingface.has_several_nodes())


def is_resume_proved(world_size: int) -> bool:
    """Whether a complete checkpoint with no doubts resumes to the bits of a job that never stopped.

    That takes a Trainer, since nobody can tell how a loop resumes, and no state that its checkpoint lacks.
    """
    progress, training = state.current[Progress], state.current[Training]
    if not (trainer := training.trainer) or training.unsaved_at_start is None or state.current.savers:
        return False
    args, data = trainer.args, trainer.train_dataset
    # Workers' random draws cannot be seen. On three ranks, DDP sums a restart's first gradients in another order.
    if args.save_only_model or args.ignore_data_skip or args.dataloader_num_workers or world_size > 2:
        return False
    if isinstance(data, IterableDataset) or not isinstance(data, Sized):
        return False
    # Only a rank's own record restores what its fetches draw.
    has_all_records = world_size == 1 or not state.current[RescueStatus].is_saving_alone
    if progress.loader_draws and ("resume" in settings.current.disable or not has_all_records):
        return False
    is_unchanged = script_state.outside_the_checkpoint(trainer) == training.unsaved_at_start
    return is_unchanged and not progress.swaps.moving_buffers(progress.accelerator)
