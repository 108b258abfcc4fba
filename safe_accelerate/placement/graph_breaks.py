"""A compiled module with a graph break in it. No one graph sees its whole call, so Python settles what is left."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import settings
from . import findings, handover, rebuilt
from .copies import Copy
from .nested import Arguments, tensors_in
from .operands import first_line, is_mismatch
from .peers import host_bytes
from .state import TRIAL_CALLS, Placement


@contextlib.contextmanager
def passing_on(state: Placement, pairs: rebuilt.Pairs, received: Arguments) -> Iterator[None]:
    """Apply to the caller's objects what the module does to the copies that accelerate's hook made."""
    containers = rebuilt.mutable(pairs)
    before = rebuilt.snapshot(containers)
    moved = [] if settings.current.observe else [pair for pair in pairs if _was_moved(*pair)]
    copies = [Copy(original, lambda _, twin=twin: twin) for original, twin in moved]  # type: ignore[misc]
    # A tensor made in inference mode does not count the writes to it, so the first calls compare its values.
    on_trial = state.shares_inputs or state.copied_calls < TRIAL_CALLS
    values = {copy: host_bytes(copy.twin) for copy in copies if on_trial and copy.twin.is_inference()}
    state.copied_calls += bool(values)
    yield
    rebuilt.pass_on(containers, before)
    for copy in copies:
        differs = copy in values and not torch.equal(host_bytes(copy.twin), values[copy])
        state.shares_inputs |= differs
        if (differs or copy.is_written()) and (handover.is_entangled(copy, copies, received) or not copy.pass_on()):
            findings.lost_write(state, copy.original.device)


def _was_moved(original: object, twin: Any) -> bool:
    return type(twin) is Tensor and isinstance(original, Tensor) and original.device != twin.device


def explained(state: Placement, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Report a device error in code that dynamo left to Python. A watch there would change how healthy jobs compile."""
    try:
        return method(*args, **kwargs)
    except RuntimeError as error:
        if is_mismatch(error):
            state.needed_repair = not settings.current.observe
            devices = {*(state.devices or ()), *(tensor.device for tensor in tensors_in((args, kwargs)))}
            where = findings.name_devices(devices)
            summary = f"{state.name} failed between compiled graphs with tensors on {where}: {first_line(error)}"
            again = "Or call the model again, or once before torch.compile: this module will then run uncompiled."
            findings.refuse(state, summary, f"{findings.keep_together(state, devices)} {again}", devices)
        raise
