"""Which operands a torch function writes to."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import private
from .nested import tensors_in

_OPERATORS = "setitem iadd isub imul idiv itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift".split()  # noqa: SIM905
_IN_PLACE = frozenset([*_OPERATORS, *(f"__{name}__" for name in _OPERATORS)])  # a traced graph has the bare names
# These update running statistics, and neither their names nor their schemas say so.
_STATISTICS = ("running_mean", "running_var")
_NORMS = ("batch_norm", "instance_norm", "native_batch_norm", "cudnn_batch_norm", "_batch_norm_impl_index")


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", function)).partition(".")[0]


def written_by(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    name = name_of(function)
    targets = [kwargs.get("out")]
    schemas = private.schemas(function)
    for schema in schemas:
        for position, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                by_position = position < len(args) and not argument.kwarg_only
                targets.append(args[position] if by_position else kwargs.get(argument.name))
    underscored = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    in_place = name in _IN_PLACE or underscored or kwargs.get("inplace")
    if in_place and not schemas:
        targets.append(args[0] if args else next(iter(kwargs.values()), None))
    if name in _NORMS:
        functional = getattr(function, "__module__", None) == "torch.nn.functional"
        targets += [*(args[1:3] if functional else args[3:5]), *map(kwargs.get, _STATISTICS)]
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        targets.append(args[1])
    return list(tensors_in(targets))


def writes_in_steps(function: Callable[..., Any]) -> bool:
    """Such a function may have done part of its work before it failed, so it cannot be run again."""
    name = name_of(function)
    return name.startswith(("_foreach_", "_fused_")) and name.endswith("_")
