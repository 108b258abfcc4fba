"""The model check: the ranks must hold the same model. It runs before DDP sends anything."""

from itertools import zip_longest
from typing import Any, NamedTuple

from torch import Tensor

from ..compat import ddp
from ..hooks import lifecycle
from ..patching.call import Call
from ..report.schema import Report, Row, minority
from ..runtime import stacks
from ..system import signals
from ..watchdog import backend_errors, compare
from ..watchdog.compare import About, Comparison


class TensorInfo(NamedTuple):
    """The properties of one tensor that must be equal on all ranks."""

    kind: str  # "parameter" or "buffer"
    name: str
    shape: str
    dtype: str
    requires_grad: bool

    def __str__(self) -> str:
        frozen = " frozen" if self.kind == "parameter" and not self.requires_grad else ""
        return f"{self.kind} {self.name} {self.shape} {self.dtype}{frozen}"


_ADVICE = {
    "name": "The ranks hold different tensors here, or the same ones in another order, and DDP pairs them by "
    "position.\nBuild the model in the same way on every rank: look for a layer or an adapter added under "
    "`if is_main_process`, or a loop over a set.",
    "shape": "The ranks built this tensor in different sizes, often from a number that each worked out from its own "
    "data (labels, vocabulary).\nWork it out from the whole data, or once and broadcast it.",
    "dtype": "The ranks hold this tensor in different dtypes.\nLoad and cast the model in the same way on every rank.",
    "requires_grad": "This parameter is frozen on some ranks only.\n"
    "Freeze the same parameters on every rank, before prepare().",
}  # fmt: skip


def verify_shapes(call: Call) -> Any:
    """Guards the shape check in DDP's constructor: compares the models across ranks, and then makes upstream's call.

    It blocks the constructing thread until all ranks of the group arrive, and raises SafeAccelerateError if the models
    differ. Under OBSERVE it only compares in the background.
    """
    # The constructor itself is not patched, because its warnings would then point at our code.
    wrapper, job = ddp.being_constructed(call.caller()), lifecycle.current_job()
    if wrapper is None or job is None or not (channels := job.groups.of(wrapper.process_group)):
        return call()
    module, channel = wrapper.module, channels[0]
    tensors: list[tuple[str, str, Tensor]] = [("parameter", name, each) for name, each in module.named_parameters()]
    if ddp.sends_buffers_at_start(call.caller()):
        tensors += [("buffer", name, each) for name, each in module.named_buffers()]
    tensors = [entry for entry in tensors if entry[1] not in wrapper.parameters_to_ignore]
    count = sum(tensor.numel() for kind, _, tensor in tensors if kind == "parameter")
    topic = f"model {channel.group} {job.nth(f'model {channel.group}')}"
    about = stacks.about_this_rank(stacks.call_site(1), parameters=count)
    comparison = Comparison(topic, channel.ranks, [_describe(*entry) for entry in tensors], about, explain)
    with signals.deferred():  # DDP's own check would also defer signals until the last rank arrives.
        compare.raise_if_different(job, comparison, "model check", channel.timeout, channel.has_user_timeout, "prepare")
        try:
            return call()
        except RuntimeError as error:
            backend_errors.raise_if_peer_lost(error)
            raise


def _describe(kind: str, name: str, tensor: Tensor) -> TensorInfo:
    """Describes one tensor. Wrapper prefixes are left out of the name, because one rank may compile alone."""
    dtype, trained = str(tensor.dtype).removeprefix("torch."), kind == "parameter" and tensor.requires_grad
    return TensorInfo(kind, ddp.WRAPPER_PREFIX.sub("", name), str(list(tensor.shape)), dtype, trained)


def explain(models: dict[int, list[list[Any]]], about: About) -> Report | None:
    """Returns a report on the first tensor that differs between the ranks' models, or None if DDP is safe."""
    distinct = {id(model): [TensorInfo(*entry) for entry in model] for model in models.values()}
    if _differ_only_in_names(list(distinct.values())):
        return None
    for position in zip_longest(*distinct.values()):
        if len(set(position)) > 1:
            at_position = dict(zip(distinct, position, strict=True))
            return _report({rank: at_position[id(model)] for rank, model in models.items()}, models, about)
    return None


def _differ_only_in_names(models: list[list[TensorInfo]]) -> bool:
    """Returns whether only the names differ, and not their order. That is safe, since DDP pairs tensors by position."""
    placed = {(tensor.name, position) for model in models for position, tensor in enumerate(model)}
    unnamed = {tuple(tensor._replace(name="") for tensor in model) for model in models}
    return len(unnamed) == 1 and len(placed) == len({name for name, _ in placed})


def _report(tensors: dict[int, TensorInfo | None], models: dict[int, list[list[Any]]], about: About) -> Report:
    differing = (name for name in _ADVICE if len({getattr(each, name, None) for each in tensors.values()}) > 1)
    aspect = next(differing, "requires_grad")
    suspects = minority({rank: id(model) for rank, model in models.items()}) or minority(tensors)
    # If one rank has an extra tensor, name that tensor, and not what the others have at the same position.
    names = [{entry[1] for entry in model} for model in {id(model): model for model in models.values()}.values()]
    present = [tensor for rank in [*suspects, *tensors] if (tensor := tensors[rank])]
    first = next((tensor for tensor in present if not all(tensor.name in each for each in names)), present[0])
    counts = {rank: about[rank]["parameters"] for rank in tensors}
    rows = [Row.of(rank, str(tensor or "no more tensors"), about[rank]) for rank, tensor in tensors.items()]
    summary = f"ranks prepared different models; the first difference is at {first.name}"
    if len(set(counts.values())) > 1:
        summary += f" ({min(counts.values()):,} to {max(counts.values()):,} parameters)"
    return Report.of("model_mismatch", summary, _ADVICE[aspect], rows, suspects, tensor=first.name)
