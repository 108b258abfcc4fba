"""Decides when the old copy has to go before the new one is complete: only if the new one fits then, and not before."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ..compat import huggingface
from ..system import disk
from ..tensors import nested, weights

_ROOM_TO_SPARE = 1.02


def bytes_in(thing: Any) -> int:
    """The size of this rank's part of the tensors in a nested value. Tensors that share memory count once."""
    values = [weights.local_values(each) for each in nested.tensors_in(thing)]
    return sum({each.data_ptr(): each.nbytes for each in values if isinstance(each, Tensor)}.values())


def least_bytes(accelerator: Any, with_optimizer: bool = True) -> int:
    """What a checkpoint is sure to hold. The weights do not count if a hook may save them in its own way."""
    optimizers = huggingface.prepared(accelerator, "optimizers")
    trained = [each for optimizer in optimizers for each in weights.parameters_of(optimizer) if each.requires_grad]
    states = [list(getattr(each, "state", {}).values()) for each in optimizers if with_optimizer]
    return bytes_in([states, [] if huggingface.save_hooks(accelerator) else trained])


def would_fit(target: Path, old_size: int, still_to_write: int) -> bool:
    """Whether the rest of the save can fit once the old copy has gone."""
    return disk.free_bytes(target) + old_size >= still_to_write


def must_delete_first(target: Path, old_size: int, least: int) -> bool:
    """Takes the new checkpoint to be as large as the old one, or larger if the state is known to have grown."""
    expected = int(max(old_size, least) * _ROOM_TO_SPARE)
    return not disk.has_room(target.parent, expected) and would_fit(target, old_size, least)
