"""Finds gradients that are clipped while they still carry the loss scale, and are divided by it afterwards.

The check runs on the training thread, during the first steps of each GradScaler.
"""

from dataclasses import dataclass
from typing import Any
from weakref import ref

from torch import Tensor

from ...compat import torch_internals
from ...patching.call import Call
from ...patching.table import CHECKING_CLIPPING
from ...runtime import events, stacks, state
from ...runtime.user_code import Line
from ...tensors import weights
from . import common

_MOST_CALLS = 16
_LEAST_FACTOR = 64  # A limit that is less than this far below the scale may have been chosen for scaled gradients.
_ADVICE = {
    True: "torch's clipping does not know of accelerate's loss scaler.\n"
    "Use accelerator.{0}(...) in its place, which unscales the gradients first.",
    False: "Call scaler.unscale_(optimizer) before {0}(...). scaler.step() then knows not to unscale again.",
}


@dataclass
class _Check:
    """The latest clipping since a scaler's last step."""

    calls: int = 0  # of clipping functions and of steps
    scaler: "ref[Any] | None" = None
    unscaled: frozenset[int] = frozenset()  # the ids of the optimizers that had been unscaled by then
    parameters: frozenset[int] = frozenset()  # their ids
    limit: float = 0.0
    function: str = ""
    site: tuple[Line, ...] = ()


def start(call: Call) -> Any:
    """Guards a scaler's set-up at its first use, and starts the check."""
    state.current[_Check] = _Check(scaler=ref(call.args[0]))
    events.switch(CHECKING_CLIPPING, True)
    return call()


def clip_by_norm(call: Call) -> Any:
    """Guards the function to which `clip_grad_norm_` passes the norm."""
    return _clip(call, "clip_grad_norm_", call.argument("max_norm"))


def clip_by_value(call: Call) -> Any:
    """Guards `clip_grad_value_`."""
    return _clip(call, "clip_grad_value_", call.argument("clip_value"))


def _count_call() -> _Check:
    """Retires the check after its first calls, and returns its state."""
    check = state.current[_Check]
    check.calls += 1
    events.switch(CHECKING_CLIPPING, check.calls < _MOST_CALLS)
    return check


def _clip(call: Call, function: str, limit: Any) -> Any:
    check = _count_call()
    # A limit that is a tensor has been computed, perhaps from the scale.
    if isinstance(limit, int | float) and (scaler := check.scaler and check.scaler()):
        check.unscaled = torch_internals.unscaled_optimizers(scaler)
        given = call.argument("parameters")
        call.replace_argument("parameters", parameters := [given] if isinstance(given, Tensor) else list(given))
        check.parameters, check.limit = frozenset(map(id, parameters)), limit
        check.function, check.site = function, stacks.call_site(1)
    return call()


def step(call: Call) -> Any:
    """Guards `GradScaler.step`, and reports if it is about to unscale gradients that have been clipped."""
    check, scaler, optimizer = _count_call(), call.args[0], call.argument("optimizer")
    held = set(map(id, filter(common.has_gradient, weights.parameters_of(optimizer))))
    clipped, check.parameters = check.parameters & held, check.parameters - held
    was_scaled = id(optimizer) not in check.unscaled and check.scaler is not None and check.scaler() is scaler
    if clipped and was_scaled and not state.current.is_capturing:
        scale = scaler.get_scale()  # This waits for the GPU, as the step itself is about to.
        if 0 < check.limit * _LEAST_FACTOR <= scale and not _is_scaled(check.limit, scale):
            events.switch(CHECKING_CLIPPING, False)
            _report(check, scale, len(clipped), call.caller().f_globals.get("__name__") == "accelerate.optimizer")
    return call()


def _is_scaled(limit: float, scale: float) -> bool:
    """Returns whether the limit is a round number times the scale, as 65.536 is for 65,536."""

    def digits(number: float) -> int:
        return len(f"{number:.9e}".partition("e")[0].rstrip("0"))

    return digits(limit / scale) < digits(limit)


def _report(check: _Check, scale: float, count: int, is_accelerates: bool) -> None:
    summary = (
        f"the gradients of {count:,} parameter{'s' * (count > 1)} are clipped while they carry the loss scale of "
        f"{scale:,.0f}, so a limit of {check.limit:g} acts as a limit of {check.limit / scale:.2g}"
    )
    advice = _ADVICE[is_accelerates].format(check.function)
    common.report("scaled_clipping", summary, advice, "clipped scaled gradients", check.site)
