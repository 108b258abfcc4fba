"""The event handlers for a resume. They note the load, set up each epoch's replay, and report the outcome once.

`patching/table.py` subscribes the `on_` functions. They run on the thread that loads, reads the loader or trains.
"""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakSet, ref

from ..compat import checkpoint_files, huggingface, patch_targets
from ..hooks import accelerate_guards, lifecycle
from ..log import say
from ..patching.call import Call
from ..patching.table import NO_STEP_YET, RESUMING
from ..report.schema import Row
from ..runtime import events, stacks, state
from ..runtime.between_features import LoadedStep
from ..runtime.epochs import Epoch
from ..runtime.job import Job
from ..shutdown import explained, policy
from ..system import signals
from ..tensors import rng
from . import buckets, choice, extra_seeds, findings, loaders, record, schedulers, steps
from .choice import Choice, Load
from .findings import Finding, FirstEpoch
from .recorder import Histories, Recorder
from .replay import LoadedRng
from .saving import Runs, accumulation_of


@dataclass
class _Resume:
    """One load, and what has happened since."""

    load: Load
    row: Row  # with the script's line that loads
    first_epochs: dict[int, FirstEpoch] = field(default_factory=dict)  # by the id of the loader's history
    findings: list[Finding] = field(default_factory=list)
    was_too_early_for: str = ""  # "model" or "optimizer"
    has_trained: bool = False
    has_stepped: bool = False


@dataclass
class _State:
    resume: _Resume | None = None  # the latest
    accelerator: "ref[Any] | None" = None  # the accelerator of the latest `prepare` or load
    with_own_epoch: WeakSet[Any] = field(default_factory=WeakSet)  # the loaders whose epoch the script sets


def on_prepared(accelerator: Any) -> None:
    state.current[Runs].of(accelerator)
    state.current[_State].accelerator = ref(accelerator)


def on_skip(loader: Any, copy: Any) -> None:
    state.current[loaders.Originals][copy] = loaders.original_of(loader)


def set_epoch(call: Call) -> Any:
    """Guards `set_epoch` of accelerate's loaders, and notes that the script chooses this loader's epoch itself."""
    if not huggingface.is_in_a_loader(call.caller()):
        state.current[_State].with_own_epoch.add(loaders.original_of(call.args[0]))
    return call()


# Loads.


def on_before_load(call: Call) -> None:
    """Handles LOAD by reading the script's seed before the load replaces it. It does not make the call itself."""
    state.current[Runs].of(call.args[0])


def on_state_loaded(accelerator: Any, folder: Path) -> None:
    resume = _begin(accelerator, None, folder, rng.take(accelerator.device))
    names = [each.name for each in folder.iterdir()]
    if not huggingface.prepared(accelerator, "optimizers") and any(map(checkpoint_files.is_optimizer, names)):
        has_model = huggingface.prepared(accelerator, "models") or huggingface.load_hooks(accelerator)
        resume.was_too_early_for = "optimizer" if has_model else "model"


def on_trainer_resume(trainer: Any, folder: Path) -> None:
    """Handles TRAINER_RESUME. Trainer loads its RNG states only after its first fetch, so this reads them early."""
    device, state.current[_State].resume = trainer.args.device, None
    before = rng.take(device)
    try:
        with signals.suppress(Exception):  # Trainer will meet the same error itself.
            getattr(trainer, patch_targets.TRAINER_LOADS_RNG.rpartition(".")[2])(str(folder))
        loaded = rng.take(device)
    finally:
        rng.put(before)
    _begin(trainer.accelerator, trainer, folder, loaded)


def load_trainer_rng(call: Call) -> Any:
    """Guards Trainer's load of its RNG states, and undoes that load if a replay has already restored them.

    The first step's fetches have advanced the RNG since the replay, and Trainer's load would rewind it.
    """
    resume = state.current[_State].resume
    if not (resume and resume.load.is_trainers and resume.load.rng.is_back and not resume.load.rng.has_trained):
        return call()
    before = rng.take(call.args[0].args.device)
    result = call()
    rng.put(before)
    return result


def _begin(accelerator: Any, trainer: Any, folder: Path, states: bytes) -> _Resume:
    """Reads the checkpoint's record, notes the load, and turns on the handlers for the first steps."""
    rank, run, member = state.current, state.current[Runs].of(accelerator), state.current.membership
    number, size = (member.rank, member.world_size) if member else (0, 1)
    own, lowest = record.read_for(number, folder)
    will_train = bool(huggingface.prepared(accelerator, "optimizers")) and policy.may_act()
    is_same_job = own is not None and will_train and choice.is_same_seed(run.seed, number, own)
    load = Load(
        ref(accelerator),
        folder,
        own,
        recorded_step=lowest.step if lowest else None,
        rng=LoadedRng(states, rank.training_calls, None if trainer else accelerator.device),
        is_own=own is not None and (own.rank, own.world_size) == (number, size),
        is_trainers=trainer is not None,
        accumulation=accumulation_of(accelerator, trainer),
        loaders_prepared=len(huggingface.prepared(accelerator, "dataloaders")),
        is_same_job=is_same_job,
        thread=threading.get_ident(),
    )
    run.waiting = list(own.loaders) if own and is_same_job else []
    rank[LoadedStep] = LoadedStep(load.recorded_step, own is not None and own.command == record.command())
    if load.recorded_step is not None and not (trainer or rank.training_calls):
        accelerate_guards.count_on_from(load.recorded_step)
    run.step_offset = (own.step if own else 0) - rank.steps
    if will_train and (job := lifecycle.current_job()):
        buckets.offer(job, accelerator, own.gradient_orders if own and is_same_job and own.world_size == size else [])
    resume = rank[_State].resume = _Resume(load, stacks.own_row("resumes", stacks.here()))
    rank[_State].accelerator = ref(accelerator)
    events.switch(RESUMING, True)
    events.switch(NO_STEP_YET, True)
    return resume


# Epochs.


def on_epoch(epoch: Epoch, loader: Any) -> None:
    """Handles EPOCH: starts a replay if the loaded checkpoint has an entry for this loader, and starts recording."""
    own, original, histories = state.current[_State], loaders.original_of(loader), state.current[Histories]
    accelerator = own.accelerator and own.accelerator()
    if accelerator is None:
        return
    is_in_train_mode = any(each.training for each in huggingface.prepared(accelerator, "models"))
    history = histories.of(original) or histories.add(original, is_in_train_mode)
    history.note_new_epoch()
    sets_own_epoch, resume = original in own.with_own_epoch, own.resume
    chosen = choice.choose(resume.load, loader, history, is_in_train_mode, sets_own_epoch) if resume else Choice()
    replay = chosen.replay
    is_repaired = resume and resume.load.is_same_job and (replay or resume.load.rng.has_trained)
    if is_repaired and threading.get_ident() == (resume and resume.load.thread):
        extra_seeds.make_iterator_for_loaded_state(loader)
    if replay:
        replay.prepare(loader, may_set_epoch=not sets_own_epoch)
    history.add(recorder := Recorder(epoch, loader, history))
    epoch.watchers = (recorder,)
    if replay:
        replay.recorder, epoch.watchers = recorder, (replay, recorder)
    starts_workers_again = history.had_live_workers and recorder.is_persistent and not recorder.reuses_workers
    if is_repaired and starts_workers_again and not (replay and replay.saved.given):
        epoch.watchers = (extra_seeds.ExtraSeed(loader), *epoch.watchers)
    if resume and not resume.has_trained:
        resume.first_epochs[id(history)], recorder.is_after_a_load = FirstEpoch(recorder, chosen), True


def on_epoch_end(epoch: Epoch, is_complete: bool) -> None:
    """Handles EPOCH_END, while the workers of a loop that the script has left early are still alive."""
    resume, histories = state.current[_State].resume, list(state.current[Histories].values())
    if not (recorder := next((it for each in histories for it in list(each.epochs) if it.epoch is epoch), None)):
        return
    if not is_complete:
        recorder.keep_rng_of_workers()
    first = resume.first_epochs.get(id(recorder.history)) if resume else None
    if first and first.recorder is recorder and (replay := first.choice.replay):
        replay.on_end(is_complete)
        original = recorder.history.loader()
        if (
            is_complete
            and epoch.is_prepared
            and original is not None
            and original not in state.current[_State].with_own_epoch
        ):
            original.iteration = recorder.number + 1  # A `skip_first_batches` copy advances only its own counter.
    is_skipped_whole = is_complete and recorder.skipped_batches and not epoch.given
    if resume and is_skipped_whole and _is_main() and (found := findings.about_a_long_skip(recorder)):
        _warn(resume, found)


# The first steps.


def _is_main() -> bool:
    return not ((member := state.current.membership) and member.rank)


def _warn(resume: _Resume, finding: Finding) -> None:
    explained.warn("checkpoint_fault", finding.summary, finding.advice, resume.row, suspects=[])


def on_before_backward(_accelerator: Any, _loss: Any) -> None:
    if (resume := state.current[_State].resume) and resume.has_stepped:
        _finish(resume)
    elif resume:
        _begin_training(resume)


def _begin_training(resume: _Resume) -> None:
    """Checks each loader's position at the first backward pass or optimizer step after a load.

    If the script has restarted the epoch, the unseen batches are moved to the front. Problems go to `resume.findings`.
    """
    if resume.has_trained or (accelerator := resume.load.accelerator()) is None:
        return
    resume.has_trained, run = True, state.current[Runs].of(accelerator)
    # After a load in the middle of an epoch, the script may keep using its current iterator.
    epochs = [it for each in state.current[Histories].values() for it in each.epochs if it.epoch.is_live]
    read_on = {each.setup.kind for each in epochs if each.epoch.calls_at_start < resume.load.rng.calls}
    run.waiting = [each for each in run.waiting if each.setup.kind not in read_on]
    for first in resume.first_epochs.values():
        recorder, saved, replay = first.recorder, first.choice.saved, first.choice.replay
        # The batches of one step may reach the epoch's end.
        is_current = recorder.epoch.given and (recorder.epoch.is_live or recorder.epoch.given == 1)
        if recorder.may_train and (is_current or (saved and recorder.given > saved.given > 0)):
            run.waiting = [each for each in run.waiting if each is not first.choice.entry]
        if not (is_current and recorder.epoch.is_live):
            continue
        if saved and replay and first.has_begun_again and first.can_be_reordered:
            replay.move_unseen_forward(saved.reached - saved.is_last_untrained)
        is_judged = _is_main() and recorder.thread == threading.get_ident() and not first.choice.is_judged_elsewhere
        if is_judged and (found := findings.about(first, resume.load.folder)):
            resume.findings.append(found)


def on_first_step(job: Job, optimizer: Any, _number: int) -> None:
    """Handles the process's first STEP, and the first after each load, by comparing the ranks' step counts."""
    own = state.current[_State]
    events.switch(NO_STEP_YET, False)
    if own.accelerator and (accelerator := own.accelerator()):
        loaded = (own.resume.load.folder.name, own.resume.load.recorded_step) if own.resume else None
        steps.compare_before_step(job, optimizer, accelerator, loaded)


def on_after_step(optimizer: Any) -> None:
    """Handles AFTER_STEP. After the first step, the main rank logs what the resume restored and what it could not.

    Nothing is logged earlier, because only an optimizer step shows that the checkpoint was loaded for training.
    """
    if not (resume := state.current[_State].resume):
        return None
    if resume.has_stepped:
        return _finish(resume) if not state.current.backwards else None
    _begin_training(resume)
    resume.has_stepped = True
    if not _is_main():
        return None
    skips = any(first.earliest for first in resume.first_epochs.values())
    # A script may load only the weights on purpose, but one that also skips batches means to resume in full.
    is_too_early = resume.was_too_early_for == "model" or (resume.was_too_early_for and skips)
    if is_too_early and (huggingface.steps_counted_by(optimizer) or 0) <= 1:
        what = "the model and the optimizer were" if resume.was_too_early_for == "model" else "the optimizer was"
        summary = f"{resume.load.folder} was loaded before {what} prepared, so training begins without that state"
        resume.findings.insert(0, Finding(summary, findings.LOADED_TOO_EARLY))
    for finding in resume.findings:
        _warn(resume, finding)
    if sentences := findings.notice(list(resume.first_epochs.values()), resume.load):
        say(" ".join(sentences))
    return None


def _finish(resume: _Resume) -> None:
    """Warns if a scheduler has restarted from step 0 after the load, and turns the per-step handlers off."""
    load, accelerator = resume.load, resume.load.accelerator()
    saved = load.record.schedulers if load.record and _is_main() and not resume.was_too_early_for else []
    if accelerator and schedulers.has_yet_to_step(accelerator, saved):
        return  # A later `scheduler.step(epoch)` may still restore the position.
    events.switch(RESUMING, False)
    if accelerator and (summary := schedulers.begun_again(accelerator, saved)):
        _warn(resume, Finding(f"{summary} after the load of {load.folder}", schedulers.ADVICE))
