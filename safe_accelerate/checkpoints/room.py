"""Decides whether the old copy must be deleted early, which is only when the new copy cannot fit otherwise."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ..compat import huggingface
from ..system import disk
from ..tensors import nested, weights

_ROOM_TO_SPARE = 1.02


def bytes_in(thing: Any) -> int:
    """Returns the size of this rank's part of the tensors in a nested value. Tensors that share memory count once."""
    values = [weights.local_values(each) for each in nested.tensors_in(thing)]
    return sum({each.data_ptr(): each.nbytes for each in values if isinstance(each, Tensor)}.values())


def least_bytes(accelerator: Any, with_optimizer: bool = True) -> int:
    """Returns a lower bound on a checkpoint's size. The weights are left out if a hook may save them in its own way."""
    optimizers = huggingface.prepared(accelerator, "optimizers")
    trained = [each for optimizer in optimizers for each in weights.parameters_of(optimizer) if each.requires_grad]
    states = [list(getattr(each, "state", {}).values()) for each in optimizers if with_optimizer]
    return bytes_in([states, [] if huggingface.save_hooks(accelerator) else trained])


def would_fit(target: Path, old_size: int, still_to_write: int) -> bool:
    """Returns whether the rest of the save would fit if the old copy were deleted."""
    return disk.free_bytes(target) + old_size >= still_to_write


def must_delete_first(target: Path, old_size: int, least: int) -> bool:
    """Returns whether the new checkpoint fits only if the old copy is deleted first.

    It is assumed to be as large as the old copy, or `least` bytes if that is more.
    """
    expected = int(max(old_size, least) * _ROOM_TO_SPARE)
    return not disk.has_room(target.parent, expected) and would_fit(target, old_size, least)
