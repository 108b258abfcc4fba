"""Calls the script's own save, and says what it has written and whether the resume will be exact."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import ref

import torch

from ..compat import checkpoint_files, data_loader, huggingface
from ..log import say
from ..patching.temporary import replaced_here
from ..report.text import name_ranks
from ..runtime import events, rescues, stacks, state
from ..runtime.rescues import Outcome
from .progress import Point, Progress
from .rng import States


class Training:
    """The Trainer whose `train` runs, or has raised."""

    reference: "ref[Any] | None" = None
    global_step = 0  # as the latest optimizer step began

    @property
    def trainer(self) -> Any:
        return self.reference and self.reference()


class Saved(NamedTuple):
    """What one rank's save came to."""

    step: int
    paths: list[str]
    rng_ranks: list[int]  # whose RNG states it has written
    caveats: list[str]  # why the resume will not be exact
    error: str | None = None
    is_ruined: bool = False


def step_at(point: Point | None) -> int:
    trainer = state.current[Training].trainer
    return int(trainer.state.global_step) if trainer else point.step if point else state.current.step


def save(point: Point, rng_by_rank: Mapping[int, States], world_size: int) -> Saved:
    """Saves as of that point. Each of these ranks gets an RNG file, if the script's save writes one."""
    rank, trainer, step = state.current, state.current[Training].trainer, step_at(point)
    began, files, rng_ranks, error = time.monotonic(), list[str](), set[int](), None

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
        if path and threading.get_ident() not in rank.saving:
            files.append(str(path))

    try:
        events.BEFORE_SAVE.emit(True)
        if rank.are_weights_ruined:  # the restart would take it for the best that there is
            return Saved(step, [], [], [], is_ruined=True)
        with ExitStack() as patches:
            patches.enter_context(replaced_here(torch, "save", torch_save))
            for loader, then in point.loader_states:
                patches.enter_context(replaced_here(loader, "state_dict", partial(lambda it, _: it, then)))
            if trainer:
                huggingface.save_checkpoint_of(trainer)
            for function in list(rank.savers.values()):
                function()
    except BaseException as raised:
        error = stacks.text_and_lines(raised)[0]
        say("the rescue's save raised", logging.ERROR, raised)
    paths = [path for returned_at, path in list(rank.saved_paths) if returned_at > began]
    paths += [each for each in files if os.path.exists(each) and not any(map(Path(each).is_relative_to, paths))]
    return Saved(step, list(dict.fromkeys(map(os.path.abspath, paths))), sorted(rng_ranks), _caveats(point), error)


def _caveats(point: Point) -> list[str]:
    progress, trainer = state.current[Progress], state.current[Training].trainer
    loaders = huggingface.prepared(progress.accelerator, "dataloaders") if progress.accelerator and not trainer else []
    is_order_lost = any(
        not hasattr(sampler, "epoch") and not huggingface.is_stateful(loader)
        for loader in loaders
        if (sampler := data_loader.shuffling_sampler(loader)) is not None
    )
    is_unseeded = any(loader.generator is None for loader in loaders)
    found = {
        "some optimizers have stepped, and others have yet to": point.is_between_optimizers,
        "the loader draws random numbers for its batches, which a resume does not restore": progress.loader_draws,
        "the steps draw from the CPU's generator, as a resumed loader with no generator of its own will": is_unseeded
        and not progress.is_epoch_over
        and progress.steps_draw_on_cpu(),
        "the work between two steps, such as an evaluation, was cut short": not point.is_training,
        "the loop has no data loader, so the save came after the next forward pass": point.is_after_forward,
        "the loader's shuffle is neither seedable nor stateful": is_order_lost,
        "save_only_model leaves the optimizer out": trainer and trainer.args.save_only_model,
        "ignore_data_skip begins the epoch again": trainer and trainer.args.ignore_data_skip,
    }
    return [text for text, is_so in found.items() if is_so]


def outcome(by_rank: Mapping[int, Saved], world_size: int) -> Outcome:
    """For the report. Either all ranks have saved, or one has."""
    if any(each.is_ruined for each in by_rank.values()):
        return rescues.nothing_saved("the weights hold a NaN or an infinity")
    if failed := [rank for rank, each in by_rank.items() if each.error]:
        error = by_rank[failed[0]].error
        return rescues.nothing_saved(f"the save raised on {name_ranks(failed)}: {error}", "The rescue failed")
    first = by_rank[min(by_rank)]
    paths = list(dict.fromkeys(path for each in by_rank.values() for path in each.paths))
    caveats = list(dict.fromkeys(text for each in by_rank.values() for text in each.caveats))
    with_rng = {rank for each in by_rank.values() for rank in each.rng_ranks}
    if not with_rng:
        caveats.append("save() did not call save_state, so it may lack the RNG states")
    elif missing := set(range(world_size)) - with_rng:
        caveats.append(f"it lacks the RNG state of {name_ranks(missing)}")
    who = "all ranks" if len(by_rank) > 1 else f"rank {min(by_rank)}"
    if not paths:
        summary = f"save() ran on {who} at step {first.step:,}, and wrote no file that we could see."
        return {"summary": summary, "saved": None, "paths": [], "step": first.step, "exact": False}
    where = f"to {', '.join(paths[:3])}"
    rounding = ", up to the order in which the first step's gradients are summed" * (world_size > 2)
    resume = f"may not be exact: {'; '.join(caveats)}" if caveats else f"will be exact{rounding}"
    found = {"saved": True, "paths": paths, "step": first.step, "exact": not caveats, "ranks": sorted(by_rank)}
    return {"summary": f"Rescued: {who} saved step {first.step:,} {where}. The resume {resume}."} | found
