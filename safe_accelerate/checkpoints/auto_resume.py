"""Makes a plain `Trainer.train()` resume from the newest checkpoint of the same run.

With RESUME, it picks the newest checkpoint that is complete, has no NaN weights, and is visible to all ranks. With
RESCUE alone, it resumes only if a rescue wrote the newest checkpoint. It refuses a checkpoint from a run with other
settings.
"""

import contextlib
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import settings
from ..compat import checkpoint_files, huggingface
from ..hooks import lifecycle
from ..log import say
from ..patching.call import Call
from ..report.schema import Report
from ..report.text import digest, runs
from ..runtime import stacks, state
from ..runtime.between_features import RescueStatus
from ..runtime.job import Job
from ..runtime.records import Wait
from ..shutdown import explained, policy
from ..store.all_gather import AllGather, Cancelled
from ..system import pickles, signals
from ..watchdog.peers import PeerWait
from . import judging, listing, record, recovery, torn

KEY = "safe_accelerate_run"  # in each RNG file, beside upstream's keys
_NAME = re.compile(r"checkpoint-\d+")
_SETTINGS = (
    "learning_rate",
    "seed",
    "max_steps",
    "num_train_epochs",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)
# Options of the command line that may differ between two attempts of one run.
_MAY_DIFFER = re.compile(
    r"-(run-name|log|logging|logs|report|tqdm|workers?|proc|processes|prefetch|pin|save|eval|port|local-rank|node|nodes"
    r"|gpus?|ddp|resume|batch|accumulation|timeout|hub|output|cache|checkpoints?|checkpointing|wandb|job|attempt"
    r"|restart|(hf-)?token$)(-|$)"
)
_NEWEST = 8  # The ranks compare at most this many of the newest checkpoints.
_ELSEWHERE = "To start a new run, give it another output_dir. To go on from that one, pass resume_from_checkpoint."


@dataclass
class _Runs:
    """The calls of `train` in this process."""

    calls: Counter[str] = field(default_factory=Counter)  # by output folder, which the folds of one script may share
    identity: dict[str, Any] | None = None  # of the latest call
    finished: Any = None  # a Trainer whose run has already finished, and which is patched to get no batches


def _options() -> dict[str, str]:
    """Returns a digest of the value of each `--option` of the script. Of a path, only the last part counts."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in sys.argv[1:]:
        if word.startswith("--"):
            name, _, word = word.partition("=")
            values = found.setdefault(name.replace("_", "-"), [])
        values += [os.path.basename(word.rstrip("/"))] if word else []
    return {name: digest(each) for name, each in found.items() if not _MAY_DIFFER.search(name)}


def _identity(trainer: Any, call_number: int) -> dict[str, Any]:
    """Returns the settings that identify a run. Call this before the model is wrapped or sharded."""
    model, args = trainer.model, trainer.args
    rows = len(trainer.train_dataset) if isinstance(trainer.train_dataset, Sized) else None
    sizes = (getattr(each, "ds_numel", each.numel()) for each in model.parameters() if each.requires_grad)
    ranks = 1 if getattr(args.accelerator_config, "split_batches", False) else args.world_size
    kinds = {name: getattr(args, name) for name in ("lr_scheduler_type", "optim")}
    return (
        {name: getattr(args, name, None) for name in _SETTINGS}
        | {name: str(getattr(kind, "value", kind)) for name, kind in kinds.items()}
        | {
            "call": call_number,
            "the model": os.path.basename(str(getattr(model, "name_or_path", "")).rstrip("/")) or type(model).__name__,
            "the number of trained weights": sum(sizes),
            "the dataset's length": rows,
            "the number of samples in a step": args.train_batch_size * args.gradient_accumulation_steps * ranks,
            "options": _options(),
        }
    )


def _difference(now: dict[str, Any], saved: dict[str, Any]) -> str | None:
    """Describes the first setting that differs between this run and a checkpoint's run, or returns None."""
    for name in (each for each in now if each in saved and now[each] != saved[each] and each != "origin"):
        if name != "options":
            return f"{name} was {saved[name]}, and is now {now[name]}"
        return f"the option {min(option for option, _ in now[name].items() ^ saved[name].items())} has changed"
    return None


def _is_finished(folder: str) -> bool:
    """Returns whether the checkpoint is of the run's last step, or of the one at which it was stopped early."""
    saved = json.loads(Path(folder, checkpoint_files.TRAINER_STATE).read_bytes())
    stopping = (saved.get("stateful_callbacks") or {}).get("EarlyStoppingCallback")
    is_out_of_patience = isinstance(stopping, dict) and (
        stopping["attributes"]["early_stopping_patience_counter"] >= max(stopping["args"]["early_stopping_patience"], 1)
    )
    return bool(is_out_of_patience or saved["global_step"] >= saved["max_steps"] > 0)


def on_write(call: Call) -> None:
    """Handles WRITE by adding the run's identity to Trainer's RNG file. It does not make the call itself."""
    identity = state.current[_Runs].identity
    if identity and checkpoint_files.is_rng_file(call.argument("f")) and huggingface.saver_of_rng(call.caller())[1]:
        is_rescued = state.current[RescueStatus].epochs_at_save is not None
        text = json.dumps(identity | {"is_rescued": is_rescued}, default=str)
        call.replace_argument("obj", call.argument("obj") | {KEY: text})


def _identity_in(folder: Path) -> dict[str, Any]:
    """Returns the identity of the run that wrote a checkpoint, or else as much of it as Trainer's own files show."""
    for name in sorted(filter(checkpoint_files.is_rng_state, listing.names_in(folder)))[:1]:
        with signals.suppress(TypeError, ValueError):
            return dict(json.loads(pickles.value_after(folder / name, KEY)))
    found = {name: pickles.value_after(folder / checkpoint_files.TRAINER_ARGUMENTS, name) for name in _SETTINGS}
    numbers = {name: value for name, value in found.items() if isinstance(value, int | float)}
    return numbers | {"call": 0, "is_rescued": record.is_rescued(folder)}


def on_train(call: Call) -> None:
    """Handles TRAIN by setting `resume_from_checkpoint`, if the run has a checkpoint. It does not make the call itself.

    A rank that has checkpoints waits for the other ranks, up to `settings.current.longest_wait`. If the output folder
    holds a run that cannot be resumed, it raises SafeAccelerateError with RESUME, and warns with RESCUE alone.
    """
    own, trainer, now = state.current[_Runs], call.args[0], settings.current
    on_trained()
    own.identity = None
    if not (now.resume or now.rescue) or not policy.may_act() or call.argument("trial") is not None:
        return
    output = Path(os.path.realpath(trainer.args.output_dir))
    own.identity = _identity(trainer, own.calls[str(output)])
    own.calls[str(output)] += 1
    given = call.argument("resume_from_checkpoint")
    if given is False or (given is True and not now.resume):
        return
    # A run started from an explicit checkpoint path resumes from the later checkpoints that it wrote itself.
    own.identity["origin"] = os.path.realpath(given) if isinstance(given, str | os.PathLike) else None
    recovery.in_output_folder(output, is_training=True)
    chosen, problem = _choose(trainer, output, own.identity)
    if problem:
        _refuse(*problem)
    elif chosen:
        folder = os.path.join(trainer.args.output_dir, chosen)
        call.replace_argument("resume_from_checkpoint", folder)
        if is_finished := _is_finished(folder):
            # Give Trainer no batches, or it would take one more step before checking its step count.
            trainer.get_batch_samples, own.finished = lambda *_: ([], None), trainer
        if trainer.args.process_index == 0:
            say(
                f"the run has finished in {folder}, and is not trained again." if is_finished else f"resuming {folder}."
            )


def on_trained() -> None:
    """Handles TRAINED by removing the patch that kept a finished run from training."""
    own = state.current[_Runs]
    if own.finished is not None:
        del own.finished.get_batch_samples
        own.finished = None


def _refuse(summary: str, advice: str) -> None:
    row = stacks.own_row("is about to train", stacks.here())
    if settings.current.resume:
        policy.raise_alone(Report.of("checkpoint_fault", summary, advice, [row]))
    explained.warn("checkpoint_fault", summary, advice, row, suspects=[])


def _choose(trainer: Any, output: Path, identity: dict[str, Any]) -> tuple[str | None, tuple[str, str] | None]:
    """Returns `(name, problem)`: the checkpoint to resume from, or a summary and advice on why resuming is refused.

    Both are None if training is to start without a chosen checkpoint.
    """
    folders = [output / name for name in listing.names_in(output) if _NAME.fullmatch(name)]
    folders.sort(key=lambda each: listing.number_of(each.name), reverse=True)
    usable = (each for each in folders if _can_be_resumed(each, trainer.is_deepspeed_enabled))
    found = {each: saved for each in usable if (saved := _identity_in(each))["call"] == identity["call"]}
    if identity["origin"]:
        found = {
            each: saved
            for each, saved in found.items()
            if saved.get("origin") == identity["origin"] and not _difference(identity, saved)
        }
    if not settings.current.resume and found and not next(iter(found.values()))["is_rescued"]:
        found = {}
    names, problem = list[str](), None
    for folder, saved in list(found.items())[:_NEWEST]:
        if (differing := _difference(identity, saved)) and not names:
            problem = f"{folder} is of another run: {differing}", _ELSEWHERE
            break
        # The NaN check reads all weights, so only ranks that save run it, and only until a checkpoint passes.
        if not differing and (names or not trainer.args.should_save or not _holds_nan(folder)):
            names.append(folder.name)
    if found and not names and not problem and not identity["origin"]:
        problem = f"the weights of each checkpoint in {output} hold a NaN", "Move them away to start the run anew."
    job = lifecycle.current_job() if trainer.args.world_size > 1 else None
    return _agree(job, names, problem, output) if job else (next(iter(names), None), problem)


def _can_be_resumed(folder: Path, is_deepspeed: bool) -> bool:
    needed = ["global_step*"] if is_deepspeed else checkpoint_files.TRAINER_OPTIMIZER
    has_optimizer = all(any(folder.glob(each)) for each in needed)
    is_whole = (folder / checkpoint_files.TRAINER_STATE).exists() and torn.is_complete(folder)
    return has_optimizer and is_whole and not judging.damage_of(folder)


def _holds_nan(folder: Path) -> bool:
    """Returns whether the checkpoint's weights contain a NaN, reading one tensor at a time.

    For formats other than safetensors, it returns whether the last two logged gradient norms are both NaN.
    """
    from safetensors import safe_open

    for file in (files := sorted(folder.glob("*.safetensors"))):
        with state.current.patient(600), safe_open(file, "pt") as tensors:
            each_tensor = (tensors.get_tensor(name) for name in tensors.keys())  # noqa: SIM118  (It is no mapping.)
            if any(
                it.is_floating_point() and it.itemsize > 1 and it.numel() and it.max().isnan() for it in each_tensor
            ):
                return True
    logged = [] if files else json.loads((folder / checkpoint_files.TRAINER_STATE).read_bytes())["log_history"]
    norms = [each["grad_norm"] for each in logged if isinstance(each.get("grad_norm"), float)]
    return len(norms) >= 2 and all(map(math.isnan, norms[-2:]))


def _agree(job: Job, names: list[str], problem: tuple[str, str] | None, output: Path) -> tuple[str | None, Any]:
    """Returns the newest checkpoint that all ranks can use, or the first problem that any rank has found."""
    topic, everyone = f"auto resume {job.nth('auto resume')}", range(job.world_size)
    timeout = max((each.timeout for each in job.groups.default), default=settings.DEFAULT_MAX_WAIT)
    wait = Wait.of(f"compare {topic}", 1, "Trainer.train", runs(everyone), timeout, place=stacks.here())
    wait.all_gather, for_peers = topic, PeerWait(wait.longest)
    with signals.deferred(), job.tolerating_loss(), contextlib.suppress(Cancelled):
        if store := job.store_once_joined():
            gather = AllGather(store, topic, everyone)
            if gathered := gather.put(job.rank, [names, problem]):
                gather.post(_common(gathered[0], output))
            if not (names or problem):  # Whatever the others have, this rank cannot resume.
                return None, None
            with state.current.waiting(wait):
                gather.wait(lambda _: for_peers.gives_up())
            chosen, found = gather.result()
            return chosen, found
    return None, (f"the ranks could not agree on a checkpoint in {output}", _ELSEWHERE) if names else problem


def _common(by_rank: dict[int, Any], output: Path) -> tuple[str | None, Any]:
    if problem := next((found for _, found in by_rank.values() if found), None):
        return None, problem
    lists = [names for names, _ in by_rank.values()]
    if (chosen := next((name for name in lists[0] if all(name in each for each in lists)), None)) or not any(lists):
        return chosen, None
    advice = "Put output_dir on a disk that all nodes share, or pass save_on_each_node=True from the run's start."
    return None, (f"no checkpoint in {output} is complete on all ranks", advice)
