"""Builds the report on where a NaN began, from what each rank saw in that step."""

from typing import Any, NamedTuple

from ...report.schema import Report, Row
from ...report.text import name_hosts, name_ranks, shorten
from .history import Seen

_MOST_INDICES_SHOWN = 32
_ADVICE = {
    "loss": "Look at those samples, and at what the forward pass does with them: an infinity in the data, a log or a "
    "division at zero, labels that are all masked, or an overflow in fp16.",
    "loss everywhere": "With every rank's loss bad at once, the weights may have grown too large or been damaged just "
    "before. Look at the learning rate and the clipping, and at overflows in fp16.",
    "gradients": "The loss was finite, so a derivative is not: sqrt, norm, log or pow at zero, or the branch that a "
    "torch.where leaves out. torch.autograd.detect_anomaly() on that step names the operation.",
    "optimizer": "The loss and the sampled gradients were finite. Look at the learning rate, and at the optimizer's "
    "state: Adam on fp16 weights divides by zero, since its eps rounds to 0.",
    "weights": "They were not finite when loaded or initialised. Look at the checkpoint, and at layers that it does "
    "not fill.",
    "unknown": "No loss or sampled gradient showed it. Look at the optimizer, and at code that edits the weights.",
}
_OR_THE_OPTIMIZER = "The weights were not looked at after the step before, so that step's optimizer may be the cause."
_OR_ANOTHER_LOSS = (
    "Some ranks have not reported their loss for that step, so the loss of another rank may be the cause."
)
_SKIP = "To survive such a batch, skip the step on every rank when clip_grad_norm_ returns a value that is not finite."


class Question(NamedTuple):
    """What one rank found in its weights, which it sends to all ranks to ask what they saw."""

    began: int | None  # the step in which it began, if the rank's history shows that
    clean_at: int
    found_at: int
    tensor: str
    nonfinite: int  # how many parameters are non-finite
    parameters: int
    is_from_the_start: bool
    has_scaler: bool
    is_step_before_unseen: bool  # the weights were not probed after the step before `began`


class Answer(NamedTuple):
    """What one rank saw in the step asked about, and in the step before if its shard was already non-finite then."""

    seen: list[Seen]
    about: dict[str, Any]
    last_finite: str | None  # the path of the last finite checkpoint


def explain(question: Question, answers: dict[int, Answer], world_size: int) -> Report:
    step = min((each.step for answer in answers.values() for each in answer.seen), default=None)
    seen = {rank: each for rank, answer in answers.items() for each in answer.seen if each.step == step}
    where, origins = _origin(question, seen)
    suspects = origins if len(origins) < world_size or world_size == 1 else []
    rows = [
        Row.of(rank, _state(seen.get(rank), where, rank in origins), seen[rank].about if rank in seen else each.about)
        for rank, each in answers.items()
    ]
    hosts = name_hosts(row.host for row in rows if row.rank in suspects)
    who = f" on {name_ranks(suspects)} ({hosts})" if suspects else " on every rank" if origins else ""
    began = f"it began in the {where}{who} at optimizer step {step or 0:,}"
    if where == "weights":
        began = f"they were not finite even before optimizer step {question.clean_at + 1:,}"
    elif where == "unknown" and question.found_at <= question.clean_at:
        began = "no step has shown where it began"
    elif where == "unknown":
        began = f"it began between optimizer steps {question.clean_at + 1:,} and {question.found_at:,}"
    indices = {rank: seen[rank].indices for rank in origins or seen if where in ("loss", "gradients")}
    indices = {rank: each for rank, each in indices.items() if each}
    last = next((answers[rank].last_finite for rank in sorted(answers) if answers[rank].last_finite), None)
    lines = [f"Rank {rank} had the dataset indices {_listed(each)}." for rank, each in sorted(indices.items())[:4]]
    if any(seen[rank].is_batch_unsure for rank in indices):
        lines.append("That is more than one batch, since the loop fetches ahead or from several loaders.")
    lines.append(_ADVICE["loss everywhere" if where == "loss" and not suspects else where])
    lines += [_OR_THE_OPTIMIZER] * (where == "loss" and len(origins) == world_size and question.is_step_before_unseen)
    lines += [_OR_ANOTHER_LOSS] * (where == "gradients" and len(seen) < world_size)
    lines += [_SKIP] if where in ("loss", "gradients") and not question.has_scaler else []
    lines.append(
        f"The last finite checkpoint is {last}. Resume from that."
        if last
        else "This job has saved or loaded no finite checkpoint."
    )
    more = (
        f" and {question.nonfinite - 1:,} more of {question.parameters:,} parameters" if question.nonfinite > 1 else ""
    )
    summary = f"a NaN or infinity has reached the weights ({question.tensor}{more}): {began}"
    details: dict[str, Any] = {"origin": where, "tensor": question.tensor, "last_finite_checkpoint": last}
    details |= {"step": question.found_at if step is None else step}
    report = Report.of("nonfinite", summary, "\n".join(lines), rows, suspects, **details)
    for entry in report.ranks:
        entry |= {"indices": indices[entry["rank"]]} if entry["rank"] in indices else {}
    return report


def _origin(question: Question, seen: dict[int, Seen]) -> tuple[str, list[int]]:
    """Returns where the NaN first showed, as a key of `_ADVICE`, and on which ranks if that is known."""
    if question.is_from_the_start or not seen:
        return "weights" if question.is_from_the_start else "unknown", []
    if ranks := [rank for rank, each in seen.items() if each.in_loss]:
        return "loss", ranks
    ranks = [rank for rank, each in seen.items() if each.in_own_gradient]
    return ("gradients", ranks) if ranks or any(each.in_gradients for each in seen.values()) else ("optimizer", [])


def _state(seen: Seen | None, where: str, is_origin: bool) -> str:
    if is_origin:
        return "its loss was not finite" if where == "loss" else "its own gradients were not finite"
    return "its loss was finite" if seen and not seen.in_loss else "its loss in that step is not known"


def _listed(indices: list[Any]) -> str:
    hidden = len(indices) - _MOST_INDICES_SHOWN
    shown = shorten(", ".join(map(str, indices[:_MOST_INDICES_SHOWN])), 400)
    return shown + (f" and {hidden} more (see the report's file)" if hidden > 0 else "")
