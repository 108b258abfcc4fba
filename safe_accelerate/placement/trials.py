"""A call with a new kind of arguments can take new paths, so the model's blocks go on trial again."""

from typing import Any

from torch import Tensor

from .layout import Layout
from .nested import ATOMS
from .reach import tensors_behind
from .state import TRIAL_CALLS, placement_of

_MOST_KINDS = 16  # arguments that never repeat must not keep a model under watch


def note_call(layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    seen = layout.kinds_of_call
    if len(seen) < _MOST_KINDS and (kind := (*map(_kind, args), *kwargs, *map(_kind, kwargs.values()))) not in seen:
        for state in filter(None, map(placement_of, layout.modules())) if seen else ():
            state.trial_calls, state.copied_calls, state.routine_hook = TRIAL_CALLS, 0, None
        seen.add(kind)


def _kind(value: Any) -> object:
    kind = type(value)
    if kind is Tensor:
        return value.device, value.ndim
    if kind in ATOMS:
        return value if kind is bool or kind is str else kind
    return kind, *[tensor.device for tensor in tensors_behind((value,))]
