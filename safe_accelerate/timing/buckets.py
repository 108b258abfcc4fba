"""Times DDP's waits on nccl2, which makes the training stream wait for each bucket as soon as that is sent."""

from collections.abc import Callable
from typing import Any

import torch

from ..runtime import state
from ..runtime.job import Job

_SETTLED_AFTER = 3  # steps; DDP has rebuilt its buckets by then


class BucketHooks:
    """Hooks around the gradients that complete a bucket. All gradients are hooked for one timed pass, to find those."""

    def __init__(self, begin: Callable[[], Any], end: Callable[[Any], None]) -> None:
        self._begin, self._end = begin, end
        self._handles: dict[int, list[Any]] = {}  # by parameter
        self._have_sent: set[int] = set()
        self._models: set[int] = set()
        self._start: tuple[Any, int] = None, 0

    def attach(self, job: Job) -> None:
        """Hooks the parameters of each new DDP model on nccl2, once DDP has rebuilt its buckets."""
        for model in list(state.current.ddp_models) if state.current.own_step >= _SETTLED_AFTER else ():
            channel = job.groups.for_device("cuda", model.process_group)
            if id(model) not in self._models and channel and channel.kind == "nccl" and channel.recorder != "nccl":
                for parameter in (each for each in model.parameters() if each.requires_grad):
                    self._hook(parameter, channel.group)
            self._models.add(id(model))

    def _hook(self, parameter: torch.Tensor, group: str) -> None:
        key = id(parameter)

        def count() -> int:
            return sum(each.count() for each in job.groups.of(group)) if (job := state.current.job) else 0

        def before(*_: object) -> None:
            self._start = (start, count()) if (start := self._begin()) is not None else (None, 0)

        def after(*_: object) -> None:
            if self._start[0] is not None and count() > self._start[1]:
                self._have_sent.add(key)
                self._end(self._start[0])

        # DDP's own hook on this node runs before `after`.
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        self._handles[key] = [node.register_prehook(before), node.register_hook(after)]

    def keep_those_that_send(self) -> None:
        """Removes the hooks of the parameters whose gradients did not trigger a collective."""
        if self._have_sent and len(self._handles) > len(self._have_sent):
            self._remove(self._handles.keys() - self._have_sent)

    def remove(self) -> None:
        self._remove(set(self._handles))

    def _remove(self, keys: set[int]) -> None:
        for handle in (each for key in keys for each in self._handles.pop(key)):
            handle.remove()
