"""Finds the operands that a function writes to, and writes a twin's values back to its original."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat import torch_internals
from ..compat.torch_internals import PLAIN
from ..system import signals
from ..tensors.nested import tensors_in
from . import peer_copies

_OPERATORS = "setitem iadd isub imul idiv itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift".split()  # noqa: SIM905
_IN_PLACE = frozenset([*_OPERATORS, *(f"__{name}__" for name in _OPERATORS)])  # a traced graph has the bare names
# Normalization layers write to these, although neither their names nor their schemas say so.
_STATISTICS = ("running_mean", "running_var")


class Copy:
    """A tensor and its twin on another device, with both their versions from when the twin was made."""

    __slots__ = ("_versions", "original", "twin")

    def __init__(self, original: Tensor, make: Tensor | Callable[[Tensor], Tensor]) -> None:
        """Makes the twin with `make(original)`. `make` may instead be a twin that already exists."""
        if not callable(make):
            twin = make
        elif torch.is_inference_mode_enabled():
            # In inference mode the twin would have no version counter.
            with torch.inference_mode(False), torch.no_grad():
                twin = make(original)
        else:
            twin = make(original)
        self.original, self.twin = original, twin
        self._versions = torch_internals.version(original), torch_internals.version(twin)

    def is_written(self) -> bool:
        """Returns whether the twin has been written to."""
        return torch_internals.version(self.twin) != self._versions[1]

    def is_changed(self) -> bool:
        """Returns whether the original or the twin has been written to."""
        return (torch_internals.version(self.original), torch_internals.version(self.twin)) != self._versions

    def pass_on(self) -> bool:
        """Writes the twin back, and returns whether it could.

        It does not if autograd has saved the original, because that would fail a job that runs under upstream.
        """
        return not torch_internals.is_saved_by_its_maker(self.original) and write_into(self.original, self.twin)


def write_into(target: Tensor, source: Tensor) -> bool:
    """Copies `source` into `target` across devices, and returns whether that was possible."""
    if target.is_meta or target.shape != source.shape:
        return False
    # A write that autograd did not see, like an update of statistics, must stay unseen.
    recorded = source.grad_fn is not None and not source.grad_fn.name().startswith("ToCopy")
    try:
        with torch.set_grad_enabled(recorded and torch.is_grad_enabled()):
            target.copy_(peer_copies.send(source, target.device))
    except RuntimeError as error:
        signals.reraise_from_handler(error)
        # The target is a leaf that needs a gradient, or an expanded view. The write would fail on one device too.
        return False
    return True


def memory_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Returns the storage object that all views of a tensor share, or None unless it is a plain strided tensor."""
    if type(tensor) not in PLAIN or tensor.is_meta or tensor.is_nested:
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError as error:
        signals.reraise_from_handler(error)
        return None


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", function)).partition(".")[0]


def written_by(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors among the arguments that the function writes to, judging by its schema or its name."""
    name = name_of(function)
    targets = [kwargs.get("out")]
    schemas = torch_internals.schemas(function)
    for schema in schemas:
        for position, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                by_position = position < len(args) and not argument.kwarg_only
                targets.append(args[position] if by_position else kwargs.get(argument.name))
    underscored = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    in_place = name in _IN_PLACE or underscored or kwargs.get("inplace")
    if in_place and not schemas:
        targets.append(args[0] if args else next(iter(kwargs.values()), None))
    if name in torch_internals.UPDATES_STATISTICS:
        functional = getattr(function, "__module__", None) == "torch.nn.functional"
        targets += [*(args[1:3] if functional else args[3:5]), *map(kwargs.get, _STATISTICS)]
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        targets.append(args[1])
    return tensors_in(targets)


def writes_in_steps(function: Callable[..., Any]) -> bool:
    """Returns whether the function may have done some of its writes before it failed, so that it cannot be retried."""
    name = name_of(function)
    return name.startswith(torch_internals.TAKES_LISTS) and name.endswith("_")
