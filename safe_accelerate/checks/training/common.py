"""What the checks on training share: the list of the script's optimizers, and the way to report a bug."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ...compat import names
from ...patching.call import Call
from ...report.schema import Report
from ...runtime import stacks, state
from ...runtime.user_code import Line, as_place
from ...shutdown import findings
from ...system import signals

_MOST_OPTIMIZERS = 1024  # A script may make one for each step, as in meta-learning.


class Optimizers(WeakKeyDictionary[Any, tuple[Line, ...]]):
    """All of torch's optimizers in this process, prepared or not, each with the script's line that built it."""

    count = 0  # including those that are gone

    @property
    def is_complete(self) -> bool:
        return self.count <= _MOST_OPTIMIZERS


def note_optimizer(call: Call) -> Any:
    """Guards a method that every optimizer calls as it is built or loaded, and remembers a new optimizer."""
    optimizers = state.current[Optimizers]
    with signals.suppress(TypeError):  # It may be unhashable.
        if optimizers.is_complete and call.args[0] not in optimizers:
            optimizers.count += 1
            optimizers[call.args[0]] = stacks.call_site(1)
    return call()


def can_see_gradients(accelerator: Any) -> bool:
    """Returns False for the backends that keep gradients and weights in buffers of their own."""
    return accelerator.distributed_type not in ("DEEPSPEED", "MEGATRON_LM", "XLA")


def has_gradient(tensor: Tensor) -> bool:
    """Returns whether the tensor has a `.grad`. Asking one that is no leaf would make torch warn."""
    return tensor.is_leaf and tensor.grad is not None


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
