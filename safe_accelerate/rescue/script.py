"""Calls the script's own save, and says what it has written."""

import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import settings
from ..compat import checkpoint_files, huggingface, torch_internals
from ..log import say
from ..patching.temporary import replaced_here
from ..report.text import name_ranks
from ..runtime import events, stacks, state
from ..runtime.between_features import RescueStatus, WeightsStatus
from ..runtime.records import RescueSave
from ..shutdown import rescues
from ..shutdown.rescues import Outcome, SaveEnded
from ..tensors import weights
from ..tensors.rng import States
from . import doubts, own_saves
from .progress import Point, Progress
from .script_state import Training


class Saved(NamedTuple):
    """What one rank's save came to."""

    step: int
    paths: list[str]
    rng_ranks: list[int]  # whose RNG states it has written
    caveats: list[str]  # what has been seen to differ from a regular checkpoint, in sentences
    is_resume_proved: bool = False
    spared: str | None = None  # the checkpoint that it was kept from replacing
    error: str | None = None
    is_nonfinite: bool = False
    is_unknown: bool = False  # The script has registered no save, and its own have not shown how to make one.
    is_regular: bool = False  # the script had just saved that step, so the rescue has written nothing


def can_save() -> bool:
    """Returns whether this rank knows of a way to save, without asking the others."""
    rank = state.current
    return bool(rank.savers or rank[Training].trainer or rank[own_saves.OwnSaves].naming)


def step_at(point: Point | None) -> int:
    trainer = state.current[Training].trainer
    return int(trainer.state.global_step) if trainer else point.step if point else state.current.step


def save(point: Point, rng_by_rank: Mapping[int, States], world_size: int, state_doubts: list[str]) -> Saved:
    """Saves as of that point. Each of these ranks gets an RNG file, if the script's save writes one.

    With any doubt about the state, the save replaces no checkpoint. An error is logged, and is part of the result.
    """
    rank, trainer, step = state.current, state.current[Training].trainer, step_at(point)
    rng_ranks, error = set[int](), None
    this_save, is_proved = RescueSave(state_doubts), False
    naming = None if trainer or rank.savers else own_saves.naming()
    if not (trainer or rank.savers or naming):
        return Saved(step, [], [], [], is_unknown=True)

    def torch_save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        path = Path(f) if isinstance(f, str | os.PathLike) else None
        if path and isinstance(obj, dict) and checkpoint_files.is_rng_state(path.name):
            whole = checkpoint_files.rng_state_of_job(obj, point.accumulation_step, world_size)
            for number, rng in rng_by_rank.items():
                name = checkpoint_files.rng_state_name(path.name, number, world_size)
                original(rng.put_into(whole), path.with_name(name), *args, **kwargs)
                rng_ranks.add(number)
            return
        original(obj, f, *args, **kwargs)

    try:
        events.BEFORE_SAVE.emit(True)
        if (
            rank[WeightsStatus].are_nonfinite or _has_nan_that_no_check_has_seen()
        ):  # the restart would take it for the best that there is
            return Saved(step, [], [], [], is_nonfinite=True)
        is_proved = not state_doubts and doubts.is_resume_proved(world_size)
        with suppress(SaveEnded), ExitStack() as patches:
            events.RESCUE_SAVE.emit(this_save, patches)
            patches.enter_context(_as_of(point))
            patches.enter_context(replaced_here(torch, "save", torch_save))
            for loader, then in point.loader_states:
                patches.enter_context(replaced_here(loader, "state_dict", partial(lambda it, _: it, then)))
            if trainer:
                huggingface.save_checkpoint_of(trainer)
            for function in list(rank.savers.values()):
                function()
            if naming:
                own_saves.save(rank[Progress].accelerator, naming, point.optimizer_steps)
    except BaseException as raised:
        error = stacks.text_and_lines(raised)[0]
        say("the rescue's save raised", logging.ERROR, raised)
    paths = list(filter(os.path.exists, this_save.paths))
    if not paths and this_save.spared and this_save.is_spared_ours and _has_just_saved():
        return Saved(step, [this_save.spared], [], [], is_regular=True)
    return Saved(step, paths, sorted(rng_ranks), state_doubts, is_proved, this_save.spared, error)


@contextmanager
def _as_of(point: Point) -> Iterator[None]:
    """Has the record of the loaders describe that point, although the script may have fetched more batches since."""
    try:
        state.current[RescueStatus].epochs_at_save = point.epochs
        yield
    finally:
        state.current[RescueStatus].epochs_at_save = None


def _has_nan_that_no_check_has_seen() -> bool:
    """With the NaN check disabled, the rescue has to look for itself. It waits for the GPU."""
    optimizers = list(state.current[Progress].optimizers) if "nonfinite" in settings.current.disable else []
    trained = (weights.local_values(each) for it in optimizers for each in weights.parameters_of(it))
    readable = (each for each in trained if each is not None and each.is_floating_point() and each.itemsize > 1)
    return any(torch_internals.nonfinite_witnesses([each])[0].isnan() for each in readable)


def _has_just_saved() -> bool:
    """Whether the script itself has saved this very step."""
    is_main = not ((member := state.current.membership) and member.rank)  # No other rank writes the weights.
    return is_main and state.current[Progress].has_saved_this_step


def outcome(by_rank: Mapping[int, Saved], world_size: int) -> Outcome:
    """Words the result for the report. Either all ranks have saved, or this one has."""
    if any(each.is_nonfinite for each in by_rank.values()):
        return rescues.nothing_saved("the weights hold a NaN or an infinity")
    if all(each.is_unknown for each in by_rank.values()):
        return rescues.nothing_saved(own_saves.why_not())
    if failed := [rank for rank, each in by_rank.items() if each.error]:
        error = by_rank[failed[0]].error
        return rescues.nothing_saved(f"the save raised on {name_ranks(failed)}: {error}", "The rescue failed")
    first = by_rank[min(by_rank)]
    paths = list(dict.fromkeys(path for each in by_rank.values() for path in each.paths))
    caveats = list(dict.fromkeys(text for each in by_rank.values() for text in each.caveats))
    spared = next((each.spared for each in by_rank.values() if each.spared), None)
    who = "all ranks" if len(by_rank) > 1 else f"rank {min(by_rank)}"
    if first.is_regular:
        summary = f"Rescued: the job had just saved step {first.step:,} to {first.paths[0]}."
        return rescues.nothing_saved("") | {"summary": summary, "saved": True, "paths": first.paths, "step": first.step}
    if not paths and spared:
        why = f"the save would have replaced {spared} with state that may be inconsistent"
        return rescues.nothing_saved(why) | {"caveats": caveats}
    if not paths:
        summary = f"save() ran on {who} at step {first.step:,}, and wrote no file that we could see."
        return rescues.nothing_saved("") | {"summary": summary, "saved": None, "step": first.step, "caveats": caveats}
    with_rng = {rank for each in by_rank.values() for rank in each.rng_ranks}
    if with_rng and (missing := set(range(world_size)) - with_rng):
        caveats.append(f"It lacks the RNG state of {name_ranks(missing)}.")
    if spared:
        caveats.append(f"So {spared} is left as it was. To resume from the rescue, load it from its own path.")
    host = f" on {socket.gethostname()}" * (len(by_rank) < world_size and huggingface.has_several_nodes())
    return {
        "summary": f"Rescued: {who} saved step {first.step:,} to {', '.join(paths[:3])}{host}.",
        "saved": True,
        "paths": paths,
        "step": first.step,
        "exact": bool(with_rng) and not caveats and all(each.is_resume_proved for each in by_rank.values()),
        "caveats": caveats,
        "ranks": sorted(by_rank),
    }
