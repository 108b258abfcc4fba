"""What the checks on training share: the list of the script's optimizers, and the way to report a bug."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ...compat import huggingface, names
from ...patching import table
from ...patching.call import Call
from ...report.schema import Report
from ...runtime import events, stacks, state
from ...runtime.user_code import Line, as_place
from ...shutdown import findings
from ...system import signals

_MOST_OPTIMIZERS = 1024  # A script may make one for each step, as in meta-learning.


class Optimizers(WeakKeyDictionary[Any, tuple[Line, ...]]):
    """All of torch's optimizers in this process, prepared or not, each with the script's line that built it."""

    count = 0  # including those that are gone


def note_optimizer(call: Call) -> Any:
    """Guards the last step of an optimizer's constructor, and remembers the optimizer."""
    optimizers = state.current[Optimizers]
    optimizers.count += 1
    if optimizers.count > _MOST_OPTIMIZERS:  # With an incomplete list, the checks that need it cannot decide.
        optimizers.clear()
    else:
        with signals.suppress(TypeError):  # It may be unhashable.
            optimizers.setdefault(call.args[0], stacks.call_site(1))
    return call()


def on_prepared(accelerator: Any) -> None:
    """Handles PREPARED by starting the checks again, since a new model or optimizer may begin a new stage."""
    # These backends keep gradients and weights in buffers of their own, where the checks cannot see them.
    if accelerator.distributed_type not in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        events.switch(table.CHECKING_OPTIMIZERS, True)
        events.switch(table.CHECKING_ZERO_GRAD, bool(huggingface.prepared(accelerator, "optimizers")))


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Returns the model's parameters by the names that they have without DDP's and torch.compile's wrappers."""
    return {names.without_wrappers(name): each for name, each in model.named_parameters()}


def name_of(parameter: Tensor, models: Iterable[nn.Module]) -> str | None:
    """Returns the parameter's name in the first of the models that holds it, or None."""
    return next((name for it in models for name, each in named_parameters(it).items() if each is parameter), None)


def and_more(name: str, count: int) -> str:
    """Names the first of `count` parameters, and counts the rest."""
    return f"{name} and {count - 1:,} more parameter{'s' * (count > 2)}" if count > 1 else name


def report(
    bug: str, summary: str, advice: str, doing: str, site: Sequence[Line], is_certain: bool = True, **details: Any
) -> None:
    """Warns of a `training_bug` once for the job and line. Under STRICT, one that `is_certain` raises instead."""
    row = stacks.own_row(doing, as_place(site[0]) if site else None)
    found = Report.of("training_bug", summary, advice, [row], bug=bug, **details)
    findings.warn_once(found, f"{bug} {stacks.site_name(site[:1])}", is_certain)
