"""A tensor's copy on another device, and passing a write to it on to the original."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import signals
from . import peers, private


class Copy:
    __slots__ = ("_versions", "original", "twin")

    def __init__(self, original: Tensor, make: Tensor | Callable[[Tensor], Tensor]) -> None:
        """`make` may be a twin that something else has made."""
        if not callable(make):
            twin = make
        elif torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # or the twin would not count the writes to it
                twin = make(original)
        else:
            twin = make(original)
        self.original, self.twin = original, twin
        self._versions = private.version(original), private.version(twin)

    def is_written(self) -> bool:
        return private.version(self.twin) != self._versions[1]

    def is_changed(self) -> bool:
        """Either of the two."""
        return (private.version(self.original), private.version(self.twin)) != self._versions

    def pass_on(self) -> bool:
        """A write to a result that autograd has saved would end, at backward, a job that upstream lets run."""
        return not private.is_saved_by_its_maker(self.original) and write_into(self.original, self.twin)


def write_into(target: Tensor, source: Tensor) -> bool:
    if target.is_meta or target.shape != source.shape:
        return False
    # A write that autograd did not see, like an update of statistics, must stay unseen.
    recorded = source.grad_fn is not None and not source.grad_fn.name().startswith("ToCopy")
    try:
        with torch.set_grad_enabled(recorded and torch.is_grad_enabled()):
            target.copy_(peers.send(source, target.device))
    except RuntimeError as error:
        signals.let_through(error)
        return False  # a leaf that needs a gradient, or an expanded view: one device would have refused the write
    return True


def memory_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """The same object for all views of a tensor. None for one that is more than a strided block of values."""
    if type(tensor) not in private.PLAIN or tensor.is_meta or tensor.is_nested:
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError as error:
        signals.let_through(error)
        return None
