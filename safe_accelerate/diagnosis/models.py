"""Do the ranks hold the same model?"""

from itertools import zip_longest
from typing import Any, NamedTuple

from .report import Report, Row, minority


class TensorInfo(NamedTuple):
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


def judge(models: dict[int, list[list[Any]]], about: dict[int, dict[str, Any]]) -> Report | None:
    distinct = {id(model): [TensorInfo(*entry) for entry in model] for model in models.values()}
    if _differ_only_in_names(list(distinct.values())):
        return None
    for position in zip_longest(*distinct.values()):
        if len(set(position)) > 1:
            at_position = dict(zip(distinct, position, strict=True))
            return _report({rank: at_position[id(model)] for rank, model in models.items()}, models, about)
    return None


def _differ_only_in_names(models: list[list[TensorInfo]]) -> bool:
    """DDP pairs tensors by position, so names do not matter, unless they show that the order differs."""
    placed = {(tensor.name, position) for model in models for position, tensor in enumerate(model)}
    unnamed = {tuple(tensor._replace(name="") for tensor in model) for model in models}
    return len(unnamed) == 1 and len(placed) == len({name for name, _ in placed})


def _report(
    tensors: dict[int, TensorInfo | None], models: dict[int, list[list[Any]]], about: dict[int, dict[str, Any]]
) -> Report:
    aspect = next(
        name
        for name in _ADVICE
        if len({getattr(each, name, None) for each in tensors.values()}) > 1 or name == "requires_grad"
    )
    suspects = minority({rank: id(model) for rank, model in models.items()}) or minority(tensors)
    # Where one rank has a tensor more, that one is the news, and not the next one that the others have.
    names = [{entry[1] for entry in model} for model in {id(model): model for model in models.values()}.values()]
    present = [tensor for rank in [*suspects, *tensors] if (tensor := tensors[rank])]
    first = next((tensor for tensor in present if not all(tensor.name in each for each in names)), present[0])
    counts = {rank: about[rank]["parameters"] for rank in tensors}
    rows = [Row.of_voter(rank, str(tensor or "no more tensors"), about[rank]) for rank, tensor in tensors.items()]
    summary = f"ranks prepared different models; the first difference is at {first.name}"
    if len(set(counts.values())) > 1:
        summary += f" ({min(counts.values()):,} to {max(counts.values()):,} parameters)"
    return Report.of("model_mismatch", summary, _ADVICE[aspect], rows, suspects, tensor=first.name)
