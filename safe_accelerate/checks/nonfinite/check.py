"""Follows the steps, and decides when to scan the weights: periodically, after a non-finite number, and before a save.

All handlers but `on_asked` run on the script's thread. During a step they do not wait for the GPU, except under STRICT.
A handler that finds non-finite weights calls `inquiry.begin`, which may block, and raises under STRICT.
"""

import operator
import sys
import threading
import time
from collections import deque
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ...compat import dynamo, huggingface
from ...runtime import events, stacks, state
from ...runtime.between_features import RescueStatus, WeightsStatus
from ...runtime.job import Job
from ...runtime.records import Batch
from ...shutdown import policy
from ...store.job_store import JobStore
from ...system.clock import TimeBudget, wait_until
from ...tensors import weights
from ...tensors.readback import unless_finite
from . import inquiry
from .explain import Question
from .history import SCAN_EVERY, Backward, History, Step
from .scan import Probe, Scan, names_by_id, trained_parameters

# The fewest steps between scans prompted by a loss or a gradient. A script may handle a NaN in every step.
_STEPS_BETWEEN_SCANS = 10
# In steps. Under STRICT all ranks read a step's numbers this much later, when the GPU has usually finished it.
_STRICT_LAG = 2
# At least this many of our frames lie between a handler and the script: the event's, the guard's and the stand-in's.
_FRAMES_OF_OURS = 3
_LOSS = operator.attrgetter("loss")
_LARGEST_HOOKED = 2**22
_SCAN_SECONDS = 2.0
# The most optimizers that are followed after one backward pass. Some scripts have one for each parameter.
_MOST_OPTIMIZERS = 4
_SCAN_SHARE = 0.002  # the largest fraction of the time that periodic scans may take
_PROBE_SHARE = 0.0005


class _Run:
    """The training of one set of models, since its start or its latest load."""

    def __init__(self, accelerators: list[Any] | None = None, keys: list[object] | None = None) -> None:
        self._accelerators, self.thread = list(map(ref, accelerators or ())), threading.get_ident()
        self.keys = keys or []  # one for each accelerator and what it has prepared; empty before a backward pass
        self.earlier_keys: list[object] = []  # the keys of earlier runs, the latest last
        self.history, self.unread = History(), deque[Step]()
        self.probes: dict[int, Probe] = {}  # by the id of the optimizer, and chosen anew after each scan
        self.baseline: Scan | None = None
        self.scans = deque[Scan]()
        self.budget = TimeBudget(share=_SCAN_SHARE, saved_up=0.05, longest_pause=3600)
        self.probe_budget = TimeBudget(share=_PROBE_SHARE, saved_up=0.005, longest_pause=1.0)
        self.steps = self.scanned_after = self.fetches = 0  # counted within this run
        self.optimizers_stepped = 0  # since the last backward pass
        self.clean_at = state.current.step
        self.infinities: set[int] = set()  # the ids of the parameters that gained an infinity, with no harm so far
        self.infinities_at = 0  # the step of the scan that found `infinities`
        self.masks: set[int] = set()  # the ids of the parameters whose infinities have proved harmless
        self.is_reported = False
        self.hooks: list[Any] = []

    @property
    def accelerators(self) -> list[Any]:
        return [each for reference in self._accelerators if (each := reference())]


def on_prepared(accelerator: Any) -> None:
    """Handles PREPARED by starting a provisional run, because steps inside torch.compile are never seen.

    The first backward pass that is seen replaces that run.
    """
    if not state.current[_Run].keys and huggingface.prepared(accelerator, "optimizers"):
        _begin([accelerator], keys=[])


def on_fetched(batch: Batch) -> None:
    """Handles FETCHED by recording the batch.

    If the steps are hidden inside torch.compile, it also drives the scans.
    """
    if (run := state.current[_Run]).thread == threading.get_ident():
        run.history.batches.note(batch)
        run.fetches += 1
        if not run.keys and run.baseline and dynamo.has_compiled_anything() and not state.current.is_capturing:
            if run.fetches % SCAN_EVERY == 0 and time.monotonic() >= run.budget.free_at:
                _start_scan(run)
            _read_scans(run)


def on_before_backward(accelerator: Any, loss: Any) -> None:
    """Handles BEFORE_BACKWARD by recording the loss, the call site and the batches. New models start a new run."""
    run, (models, optimizers) = state.current[_Run], huggingface.models_and_optimizers(accelerator)
    key = id(accelerator), len(models), len(optimizers), models and id(models[-1]), optimizers and id(optimizers[-1])
    if key not in run.keys:
        # A script that returns to an earlier accelerator trains with both in turn, as a GAN may.
        is_in_turn = key in run.earlier_keys and accelerator not in run.accelerators
        run = _begin([*run.accelerators, accelerator], [*run.keys, key]) if is_in_turn else _begin([accelerator], [key])
    if run.history.backwards:
        if not optimizers or accelerator.distributed_type == "DEEPSPEED":  # No step can be seen, so each pass is one.
            _end_step(run, None)
        elif len(optimizers) == 1 and (probe := run.probes.get(id(optimizers[0]))) and _is_cleared(probe.parameter()):
            run.history.discard_backwards()
    run.optimizers_stepped = 0
    site = stacks.plain_call_site(sys._getframe(_FRAMES_OF_OURS), 1)
    run.history.backwards.append(Backward(unless_finite(loss), site, run.history.batches.for_backward()))


def _is_cleared(parameter: Tensor | None) -> bool:
    """Returns whether the gradient was cleared.

    A sharded parameter never counts, since it has none while accumulating.
    """
    return parameter is not None and parameter.grad is None and not huggingface.is_sharded(parameter)


def _begin(accelerators: list[Any], keys: list[object]) -> _Run:
    before = state.current[_Run]
    on_shut_down(with_scan=False)
    run = state.current[_Run] = _Run(accelerators, keys)
    run.history.batches, run.earlier_keys = before.history.batches, [*before.earlier_keys, *before.keys][-8:]
    run.baseline = Scan(trained_parameters(accelerators), state.current.step)
    state.current[WeightsStatus].are_nonfinite = False
    for model in () if not keys or dynamo.compiles_autograd() else list(state.current.ddp_models):
        early = (each for each in model.parameters() if each.requires_grad and each.numel() <= _LARGEST_HOOKED)
        early = (each for each in early if each.is_floating_point() and weights.local_values(each) is not None)
        if (parameter := next(early, None)) is not None and torch.is_grad_enabled():
            # A hook on the node that DDP keeps alive leaves the parameter unmodified, and is freed with the model.
            run.hooks.append(torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(_on_gradient))
    return run


@dynamo.only_inlined(callees=True)
def _on_gradient(gradients: tuple[Tensor | None, ...]) -> None:
    """Records a gradient's sum before DDP averages it, which shows the rank that a non-finite gradient came from."""
    rank = state.current
    if rank.is_in_backward and not rank.is_capturing and (backwards := rank[_Run].history.backwards):
        values = gradients[0]
        if type(values) is Tensor and not (values.is_sparse or values.requires_grad):
            backwards[-1].gradient = unless_finite(values.sum(dtype=torch.float32))


def on_clip(norm: Any) -> None:
    history = state.current[_Run].history
    history.norm, history.is_clipped = unless_finite(norm), type(norm) is Tensor


def on_after_step(optimizer: Any) -> None:
    """Handles AFTER_STEP by probing the weights, reading the numbers that have arrived, and scanning if due."""
    run = state.current[_Run]
    run.optimizers_stepped += 1
    if run.optimizers_stepped > _MOST_OPTIMIZERS and state.current.backwards:
        return
    if optimizer.step_was_skipped:
        run.history.skip_step()
    elif run.baseline:
        _end_step(run, optimizer)


def _choose_probe(run: _Run, optimizer: Any) -> Probe:
    leave_out = run.masks.union(run.infinities, *run.baseline.found() if run.baseline else ())
    return run.probes.setdefault(id(optimizer), Probe(run.accelerators, optimizer, leave_out))


def _end_step(run: _Run, optimizer: Any) -> None:
    run.steps += 1
    samples, history = None, run.history
    # The norm from clipping reveals every fault except one in the optimizer itself, so the probe can then run less
    # often.
    if is_probed := (now := time.monotonic()) >= run.probe_budget.free_at or not history.is_clipped:
        samples = (run.probes.get(id(optimizer)) or _choose_probe(run, optimizer)).take(history.is_clipped)
        if history.is_clipped and not policy.raises_on_warnings():
            run.probe_budget.charge(now, time.monotonic() - now)
    step = history.end_step(state.current.step, samples, is_probed)
    if step.samples or step.norm or any(map(_LOSS, step.backwards)):
        run.unread.append(step)
    if run.unread or run.scans or run.steps - run.scanned_after >= SCAN_EVERY:
        _read_and_scan(run)


def _read_and_scan(run: _Run) -> None:
    """Reads the steps whose numbers have arrived, and starts a scan if one is non-finite or a periodic scan is due."""
    is_strict = policy.raises_on_warnings()
    # Under STRICT all ranks have to scan at the same step, so no clock may decide.
    if run.steps - run.scanned_after >= SCAN_EVERY and (is_strict or time.monotonic() >= run.budget.free_at):
        _start_scan(run)
    while run.unread and not (is_strict and len(run.unread) <= _STRICT_LAG and torch.cuda.is_initialized()):
        if (looks_wrong := run.unread[0].looks_wrong) is None:
            if _has_arrived(run.unread[0], waits=is_strict):
                continue
            break
        step = run.unread.popleft()
        if looks_wrong and _asks_for_a_scan(run, step):
            _start_scan(run)
    if run.scans:
        _read_scans(run, waits=is_strict)


def _asks_for_a_scan(run: _Run, step: Step) -> bool:
    if run.scans or run.is_reported or step.number <= run.clean_at:
        return False
    return step.has_bad_weights or bool(run.infinities) or run.steps - run.scanned_after >= _STEPS_BETWEEN_SCANS


def _has_arrived(late: Step | Scan, waits: bool) -> bool:
    if waits and not late.has_arrived:
        policy.wait_for_the_gpu(lambda: late.has_arrived)
    return late.has_arrived


def _start_scan(run: _Run) -> None:
    run.scanned_after, began = run.steps, time.perf_counter()
    if accelerators := run.accelerators:
        probed = [each.take(has_norm=True) for each in run.probes.values()]
        run.scans.append(Scan(trained_parameters(accelerators), state.current.step, probed))
    run.budget.charge(time.monotonic(), time.perf_counter() - began)


def _read_scans(run: _Run, waits: bool = False) -> None:
    while run.scans and run.baseline and _has_arrived(run.scans[0], waits):
        scan, (had_nan, had_infinity) = run.scans.popleft(), run.baseline.found()
        has_nan, has_infinity = scan.found()
        steps = [each for each in run.history.steps if run.clean_at < each.number <= scan.step]
        # A mask may hold infinities from the start, and a parameter that is never used may hold anything.
        from_the_start = has_nan & had_nan if steps and steps[0].has_bad_loss else set()
        nonfinite, infinities = (has_nan - had_nan) | from_the_start, has_infinity - had_infinity - run.masks
        # A script may set an infinity on purpose, as to prune an expert, so it counts only with another sign of harm.
        if infinities and (
            nonfinite or run.is_reported or any(it.has_bad_loss or it.has_bad_gradients for it in steps)
        ):
            nonfinite |= infinities
        if not nonfinite:
            _note_no_harm(run, scan, infinities, steps)
        elif not run.is_reported:
            run.is_reported = state.current[WeightsStatus].are_nonfinite = True
            _report(run, scan, steps, nonfinite, from_the_start)


def _note_no_harm(run: _Run, scan: Scan, infinities: set[int], steps: list[Step]) -> None:
    """Records a scan that found no harm.

    An infinity is accepted as a mask once two scans have found it, with finite losses between them.
    """
    if scan.step > run.infinities_at:
        run.masks |= run.infinities & infinities
    run.infinities, run.infinities_at, run.is_reported = infinities - run.masks, scan.step, False
    # If an infinity has only just reached the probed layer, the next loss will show whether it does harm. Until then,
    # no save counts as finite.
    is_probed = bool(run.infinities) and any(each and each.is_nonfinite() for each in scan.probed)
    state.current[WeightsStatus].are_nonfinite = is_probed and not any(each.has_bad_weights for each in steps[:-1])
    if not state.current[WeightsStatus].are_nonfinite:
        run.clean_at = scan.step
        run.probes.clear()  # Other parameters may be in training by now.


def _report(run: _Run, scan: Scan, steps: list[Step], nonfinite: set[int], from_the_start: set[int]) -> None:
    accelerators, first = run.accelerators, next(each for each in scan.ids if each in (from_the_start or nonfinite))
    events.NONFINITE_WEIGHTS.emit(None if from_the_start else first)
    has_scaler, name = any(each.scaler for each in accelerators), names_by_id(accelerators).get(first, "a parameter")
    counts = len(nonfinite), len(scan.ids), bool(from_the_start), has_scaler
    began = _where_it_began(steps)
    is_unsure = any(each.number + 1 == began and not each.is_probed for each in run.history.steps)
    inquiry.begin(Question(began, run.clean_at, scan.step, name, *counts, is_unsure), run.history)


def _where_it_began(steps: list[Step]) -> int | None:
    """Returns the step in which the non-finite values began, or None if unknown.

    If the probe missed them, they show as a non-finite loss one step later.
    """
    at = next((at for at, each in enumerate(steps) if each.has_bad_weights), None)
    if at is None and steps and steps[-1].looks_wrong:
        at = len(steps) - 1
    while at and steps[at].has_bad_loss and steps[at - 1].looks_wrong:
        at -= 1
    return None if at is None else steps[at].number


def _scan_now(blocks: bool = False) -> None:
    rank, run = state.current, state.current[_Run]
    if (
        rank.is_capturing
        or threading.get_ident() not in (run.thread, rank[RescueStatus].saves_alone_on)
        or not run.baseline
    ):
        return
    if run.steps != run.scanned_after or run.history.backwards or (not run.keys and dynamo.has_compiled_anything()):
        _start_scan(run)
    if run.scans and blocks and torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    wait_until(lambda: not run.scans or run.scans[-1].has_arrived, _SCAN_SECONDS)
    _read_scans(run)


def on_before_save(_is_checkpoint: bool) -> None:
    """Handles BEFORE_SAVE by scanning the weights, so that a non-finite checkpoint is known as such.

    The main rank synchronizes with its GPU, as its save would anyway. Other ranks wait up to 2 s for the scan.
    """
    _scan_now(blocks=not huggingface.shared_state().get("process_index"))
    if state.current[WeightsStatus].are_nonfinite:
        inquiry.note_nonfinite_save()


def on_loaded(_accelerator: Any, _folder: object) -> None:
    """Handles LOADED by starting a new run, since the weights have been replaced."""
    run = state.current[_Run]
    if accelerators := run.accelerators:
        _begin(accelerators, keys=[])


def on_trained() -> None:
    """Handles TRAINED with a last scan, for which it waits up to 2 s."""
    _scan_now()


def on_leave(_job: Job, error: BaseException | None) -> None:
    """Handles LEAVE with a last scan, unless the script has failed, and waits a few seconds for a pending report."""
    if error is None:
        _scan_now()
    inquiry.finish()


def on_error(_error: Exception) -> None:
    """Handles ERROR by reading the finished scans, since a NaN may be why the script died.

    No new scan is launched, because the GPU may be broken.
    """
    _read_scans(state.current[_Run])
    inquiry.finish()


def on_asked(job: Job, store: JobStore) -> None:
    """Handles ASKED, on the watchdog thread, by answering another rank's inquiry if there is one."""
    inquiry.answer(job, store, state.current[_Run].history)


def on_shut_down(with_scan: bool = True) -> None:
    """Handles SHUT_DOWN by removing the hooks, after a last scan if this is a single process that exits cleanly."""
    if with_scan and not state.current.job and not hasattr(sys, "last_value") and state.current.stop.report is None:
        _scan_now()
    for handle in state.current.pop(_Run, _Run()).hooks:
        handle.remove()
