"""Lets one thread save as if it were the main rank of a single-process job. Other threads see no change."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist

from ..patching.temporary import attribute_here, replaced_here
from ..runtime import state
from ..runtime.between_features import RescueStatus

_NEED_NO_ANSWER = ("all_reduce", "reduce", "broadcast", "broadcast_object_list", "monitored_barrier")
_NEED_THE_PEERS = ("all_gather", "all_gather_into_tensor", "all_gather_object", "gather", "gather_object")


@contextlib.contextmanager
def only_process(trainer: Any) -> Iterator[None]:
    """Makes accelerate, Trainer and torch.distributed report rank 0 of 1 to this thread, inside the block.

    They then write every file themselves. Reductions, broadcasts and barriers do nothing, and gathers raise
    RuntimeError.
    """
    states = sys.modules["accelerate.state"]
    alone = {"process_index": 0, "local_process_index": 0, "num_processes": 1}
    alone["distributed_type"] = states.DistributedType.NO
    wrappers: dict[str, Any] = {"get_rank": lambda *_, **__: 0, "get_world_size": lambda *_, **__: 1}
    wrappers |= dict.fromkeys(_NEED_NO_ANSWER, lambda *_, **__: None)
    wrappers |= {name: partial(_refuse, name) for name in _NEED_THE_PEERS}
    with contextlib.ExitStack() as patches:
        for name, value in alone.items():
            for kind in (states.PartialState, states.AcceleratorState):
                patches.enter_context(attribute_here(kind, name, value))
        for name in ("is_world_process_zero", "is_local_process_zero") if trainer else ():
            patches.enter_context(attribute_here(type(trainer.state), name, True))
        for name, wrapper in wrappers.items() if dist.is_available() else ():
            patches.enter_context(replaced_here(dist, name, wrapper))
        try:
            state.current[RescueStatus].saves_alone_on = threading.get_ident()
            yield
        finally:
            state.current[RescueStatus].saves_alone_on = 0


def _refuse(name: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError(f"{name} needs the other ranks, and this one saves alone because the job has failed")
