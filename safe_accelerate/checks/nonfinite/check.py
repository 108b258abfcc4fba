"""Follows the steps, and decides when to scan the weights: rarely, when a step looks wrong, and before a save."""

import sys
import threading
from collections import deque
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ...compat import dynamo, huggingface
from ...runtime import events, policy, stacks, state, weights
from ...runtime.job import Job
from ...runtime.readback import Late, late_number
from ...runtime.records import Batch
from ...store.job_store import JobStore
from ...system.clock import wait_until
from . import inquiry
from .explain import Question
from .history import SCAN_EVERY, History, Step
from .scan import Scan, names_by_id, trained_parameters

_STEPS_BETWEEN_SCANS = 10  # that a loss or a gradient asks for; a script may handle one in every step
_STRICT_LAG = 2  # steps; under STRICT all ranks read at the same one, by when the GPU has mostly got there
_LARGEST_HOOKED = 2**22
_SCAN_SECONDS = 2.0


class _Run:
    """The training of one set of models, since its start or its latest load."""

    def __init__(self, accelerator: Any = None, key: object = None) -> None:
        self.accelerator, self.key, self.thread = accelerator and ref(accelerator), key, threading.get_ident()
        self.history, self.unread = History(), deque[Step]()
        self.sampler: weights.Sampler | None = None  # of the latest step
        self.baseline: Scan | None = None
        self.scans = deque[Scan]()
        self.steps = self.scanned_after = self.fetches = 0  # as this run counts them
        self.clean_at = state.current.step
        self.hooks: list[Any] = []


def on_prepared(accelerator: Any) -> None:
    """Steps inside torch.compile are never seen, and the first backward pass that is begins a run of its own."""
    if state.current[_Run].key is None and huggingface.prepared(accelerator, "optimizers"):
        _begin(state.current[_Run], accelerator, key=None)


def on_fetched(batch: Batch) -> None:
    if (run := state.current[_Run]).thread == threading.get_ident():
        run.history.batches.note(batch)
        run.fetches += 1
        if run.key is None and run.baseline and dynamo.has_compiled_anything() and not state.current.is_capturing:
            if run.fetches % SCAN_EVERY == 0:
                _start_scan(run)
            _read_scans(run)


def on_before_backward(accelerator: Any, loss: Any) -> None:
    models, optimizers = huggingface.prepared(accelerator, "models"), huggingface.prepared(accelerator, "optimizers")
    if (run := state.current[_Run]).key != (key := (id(accelerator), *map(id, models), *map(id, optimizers))):
        run = _begin(run, accelerator, key)
    if run.history.backwards:
        if not optimizers or accelerator.distributed_type == "DEEPSPEED":  # no step can be seen, so each pass is one
            sampler = run.sampler or weights.Sampler(trained_parameters(accelerator), _masks(run))
            _end_step(run, weights.Sample(sampler))
        elif run.sampler and len(optimizers) == 1 and any(map(_is_cleared, run.sampler.parameters()[:1])):
            run.history.discard_backwards()
    run.history.note_backward(loss, stacks.plain_call_site(sys._getframe(1), 1))


def _is_cleared(parameter: Tensor | None) -> bool:
    """A sharded one has no gradient while it accumulates."""
    return parameter is not None and parameter.grad is None and not huggingface.is_sharded(parameter)


def _begin(before: _Run, accelerator: Any, key: object) -> _Run:
    on_shut_down(with_scan=False)
    run = state.current[_Run] = _Run(accelerator, key)
    run.history.batches = before.history.batches
    run.baseline = Scan(trained_parameters(accelerator), state.current.step)
    state.current.are_weights_ruined = False
    for model in () if key is None or dynamo.compiles_autograd() else list(state.current.ddp_models):
        early = (each for each in model.parameters() if each.requires_grad and each.numel() <= _LARGEST_HOOKED)
        early = (each for each in early if each.is_floating_point() and weights.local_values(each) is not None)
        if (parameter := next(early, None)) is not None and torch.is_grad_enabled():
            # On the node that DDP keeps alive, the hook leaves the parameter as it is, and goes with the model.
            run.hooks.append(torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(_on_gradient))
    return run


@dynamo.only_inlined(callees=True)
def _on_gradient(gradients: tuple[Tensor | None, ...]) -> None:
    """Before the sync, so it tells which rank a bad gradient comes from."""
    rank = state.current
    if rank.is_in_backward and not rank.is_capturing and (backwards := rank[_Run].history.backwards):
        values = gradients[0]
        if type(values) is Tensor and not (values.is_sparse or values.requires_grad):
            backwards[-1].gradient = Late(values.sum(dtype=torch.float32))


def on_clip(norm: Any) -> None:
    if late := late_number(norm):
        state.current[_Run].history.norm = late


def on_after_step(optimizer: Any) -> None:
    run = state.current[_Run]
    if optimizer.step_was_skipped:
        run.history.skip_step()
    elif run.baseline:
        _end_step(run, weights.after_step(optimizer))


def _end_step(run: _Run, sample: weights.Sample) -> None:
    run.steps += 1
    run.unread.append(run.history.end_step(state.current.step, sample))
    run.sampler = sample.sampler
    if run.steps - run.scanned_after >= SCAN_EVERY:
        _start_scan(run)
    is_strict = policy.raises_on_warnings()
    while run.unread and not (is_strict and len(run.unread) <= _STRICT_LAG and torch.cuda.is_initialized()):
        if not _has_arrived(run.unread[0], waits=is_strict):
            break
        step, is_due = run.unread.popleft(), run.steps - run.scanned_after >= _STEPS_BETWEEN_SCANS
        is_news = not (run.scans or state.current.are_weights_ruined) and step.number > run.clean_at
        if is_news and (step.looks_wrong if is_due else step.has_bad_weights):
            _start_scan(run)
    if run.scans:
        _read_scans(run, waits=is_strict)


def _has_arrived(late: Step | Scan, waits: bool) -> bool:
    return late.has_arrived or (waits and wait_until(lambda: policy.raise_if_stopped() or late.has_arrived))  # type: ignore[func-returns-value]


def _masks(run: _Run) -> set[int]:
    """The ids of the parameters that were not finite from the start."""
    return set[int]().union(*run.baseline.found()) if run.baseline else set()


def _start_scan(run: _Run) -> None:
    run.scanned_after = run.steps
    if accelerator := run.accelerator and run.accelerator():
        run.scans.append(Scan(trained_parameters(accelerator), state.current.step))


def _read_scans(run: _Run, waits: bool = False) -> None:
    while run.scans and run.baseline and _has_arrived(run.scans[0], waits):
        scan, (had_nan, had_infinity) = run.scans.popleft(), run.baseline.found()
        has_nan, has_infinity = scan.found()
        steps = [each for each in run.history.steps if run.clean_at < each.number <= scan.step]
        # A mask may hold infinities from the start, and a parameter that is never used may hold anything.
        from_the_start = has_nan & had_nan if steps and steps[0].has_bad_loss else set()
        ruined = (has_nan - had_nan) | (has_infinity - had_infinity) | from_the_start
        is_new, state.current.are_weights_ruined = ruined and not state.current.are_weights_ruined, bool(ruined)
        if not ruined:
            run.clean_at = scan.step
            run.sampler = None
            weights.choose_again(leave_out=_masks(run))
        elif is_new:
            events.RUINED.emit(bool(from_the_start))
            names = names_by_id(accelerator) if (accelerator := run.accelerator and run.accelerator()) else {}
            first = next(each for each in scan.ids if each in (from_the_start or ruined))
            began, has_scaler = _where_it_began(steps), bool(getattr(accelerator, "scaler", None))
            counts = len(ruined), len(scan.ids), bool(from_the_start), has_scaler
            inquiry.begin(
                Question(began, run.clean_at, scan.step, names.get(first, "a parameter"), *counts), run.history
            )


def _where_it_began(steps: list[Step]) -> int | None:
    """If the sample has missed it, it shows as a bad loss one step later."""
    at = next((at for at, each in enumerate(steps) if each.has_bad_weights), None)
    if at is None and steps and steps[-1].looks_wrong:
        at = len(steps) - 1
    while at and steps[at].has_bad_loss and not steps[at].is_sample_whole and steps[at - 1].looks_wrong:
        at -= 1
    return None if at is None else steps[at].number


def _scan_now(blocks: bool = False) -> None:
    rank, run = state.current, state.current[_Run]
    if rank.is_capturing or threading.get_ident() not in (run.thread, rank.saves_alone_on) or not run.baseline:
        return
    if run.steps != run.scanned_after or run.history.backwards or (run.key is None and dynamo.has_compiled_anything()):
        _start_scan(run)
    if run.scans and blocks and torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    wait_until(lambda: not run.scans or run.scans[-1].has_arrived, _SCAN_SECONDS)
    _read_scans(run)


def on_before_save(_is_checkpoint: bool) -> None:
    """The main rank is about to wait for its GPU in any case."""
    _scan_now(blocks=not huggingface.shared_state().get("process_index"))
    if state.current.are_weights_ruined:
        inquiry.note_ruined_save()


def on_loaded() -> None:
    run = state.current[_Run]
    if accelerator := run.accelerator and run.accelerator():
        _begin(run, accelerator, key=None)


def on_trained() -> None:
    _scan_now()


def on_leave(_job: Job, error: BaseException | None) -> None:
    if error is None:
        _scan_now()
    inquiry.finish()


def on_error(_error: Exception) -> None:
    """A NaN may be why the script has died. Its GPU may be broken, so nothing more is launched."""
    _read_scans(state.current[_Run])
    inquiry.finish()


def on_asked(job: Job, store: JobStore) -> None:
    inquiry.answer(job, store, state.current[_Run].history)


def on_shut_down(with_scan: bool = True) -> None:
    if with_scan and not state.current.job and not hasattr(sys, "last_value") and state.current.stop.report is None:
        _scan_now()
    for handle in state.current.pop(_Run, _Run()).hooks:
        handle.remove()
