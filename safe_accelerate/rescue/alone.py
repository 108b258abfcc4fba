"""Saves a checkpoint after a hang or a rank's death. Each rank posts an offer, and the best one saves for all."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .. import settings
from ..report.schema import Report
from ..report.text import name_ranks
from ..runtime import stacks, state
from ..runtime.records import RescueCandidate
from ..shutdown import policy, rescues
from ..shutdown.rescues import Outcome
from ..store import keys, once
from ..store.client import StoreLost
from ..store.gather import Gather
from ..store.job_store import JobStore
from ..system import disk, gil_guard, processes
from ..system.activity import Activity
from ..system.clock import Deadline, wait_until
from ..tensors import rng
from ..tensors.rng import States
from . import as_main, consistency, doubts, gpu, script, stand_in
from .progress import Point, Progress
from .script_state import Training

_POINT_SECONDS = 1.5  # for this rank's training thread to get to its next fetch
_GPU_SECONDS = 3.0  # for CUDA to answer
_OFFER_SECONDS = 3.0  # for the others' offers
_BLOCKED_SECONDS = 1.0  # If the script's own save is inactive for this long, it is taken to be waiting for a peer.
_IDLE_SECONDS = 15.0  # the rescue's save is given up after so long with no activity


@dataclass
class Rescue:
    """This rank's state during a rescue."""

    is_saving: bool = False  # still true if we have given up on the save, so that no step changes what it reads
    done: tuple[int, Outcome | None] | None = None  # after which step, and with what result
    stream: torch.cuda.Stream | None = None  # a CUDA stream that has responded since the failure


def rescue(report: Report, store: JobStore | None) -> None:
    """Takes part in the rescue, and adds its outcome to the report. Blocks until the save has ended or is given up.

    It runs on a side thread of each surviving rank. Meanwhile the training thread pauses at its next fetch, backward
    pass or optimizer step.
    """
    own, progress, member = state.current[Rescue], state.current[Progress], state.current.membership
    if own.done is None or own.done[0] != progress.steps:  # one failure may have two reports
        with gil_guard.killed_if_frozen("the rescue") if progress.steps else contextlib.nullcontext():
            outcome = _take_part(report, store, *((member.rank, member.world_size) if member else (0, 1)))
        own.done = progress.steps, outcome
    if outcome := own.done[1]:
        rescues.add_to(report, outcome)


def _take_part(report: Report, store: JobStore | None, rank: int, world_size: int) -> Outcome | None:
    """Posts this rank's offer, then saves if this rank is chosen, or else waits. Returns the outcome, if known."""
    stand_in.compare(store)
    point, offer = _own_offer(rank, world_size)
    offers = {rank: offer}
    chosen: int | None = rank
    try:
        if store:
            rescues.make_offer(store, rank, offer)
            chosen = _choose(store, report)
    except StoreLost:
        store = None
    if chosen != rank:
        return rescues.wait_for_outcome(store)
    # If the store has gone with rank 0, the folder decides. A rank that cannot save lets the others go first.
    wait_until(bool, _OFFER_SECONDS * bool(offer.why_not and not store and world_size > 1))
    topic = f"rescue {report.get('launch')} {report.get('time')}"
    if world_size > 1 and not once.claim(topic, folder=settings.current.report_dir):
        return None
    with contextlib.suppress(StoreLost):
        offers = _read_offers(store) if store else offers
    if point and not offer.why_not:
        outcome = _save(point, offers, rank, world_size, store)
    else:
        outcome = rescues.nothing_saved(_reasons(offers))
    rescues.add_to(report, outcome, is_said=True)
    with contextlib.suppress(StoreLost):
        if store:
            store.set(keys.RESCUE_OUTCOME, json.dumps(outcome))
    return outcome


def _own_offer(rank: int, world_size: int) -> tuple[Point | None, RescueCandidate]:
    """Returns this rank's latest safe point and its offer. It may block for seconds, on training and on the GPU."""
    own, progress, point = state.current[Rescue], state.current[Progress], None
    why_not: str | None = "gets no answer from its GPU"

    def check() -> None:
        nonlocal why_not
        try:
            own.stream = progress.gpu.free_stream(_GPU_SECONDS) if progress.gpu else None
            if progress.gpu and not own.stream:
                return
            with gpu.working_on(own.stream):
                # A GPU that is only behind finishes its step meanwhile.
                wait_until(lambda: not progress.steps or progress.has_step_finished(), _POINT_SECONDS)
                why_not = consistency.why_not_now(point)
        except RuntimeError as error:
            why_not = f"cannot read its weights ({stacks.text_and_lines(error)[0]})"

    if why_never := progress.steps and consistency.why_not_full_replica(rank, world_size):
        why_not = why_never
    else:
        wait_until(lambda: progress.point or not progress.steps, _POINT_SECONDS)
        _wait_while(lambda: bool(state.current.saving), _BLOCKED_SECONDS)
        point = consistency.latest_point()
        is_running = policy.run_in_thread(check, _POINT_SECONDS + _GPU_SECONDS)
        wait_until(lambda: not is_running())
        progress.rng_of_this_step()
    slots = b"".join(each.as_slot().ljust(rng.SLOT_BYTES, b"\0") for each in list(progress.rng_states))
    return point, RescueCandidate(
        why_not, progress.steps, rescues.encode(slots), processes.pid_namespace(), os.getpid()
    )


def _read_offers(store: JobStore, seconds: float = 0.0) -> dict[int, RescueCandidate]:
    return {rank: RescueCandidate(*each) for rank, each in Gather(store, keys.OFFER).collect(seconds).items()}


def _choose(store: JobStore, report: Report) -> int | None:
    """Returns the rank that is to save, or to explain why none can. Returns None if no choice arrives in time.

    The first rank to get here chooses. Among ranks that can save the latest step it prefers rank 0, because the
    script's save may check the rank itself.
    """
    if once.claim("rescue", store):
        offers = {rank: each for rank, each in _read_offers(store, _OFFER_SECONDS).items() if each.pid}
        rank = max(
            offers, key=lambda it: (not offers[it].why_not, offers[it].steps, it == 0, it not in report.suspects)
        )
        store.set(keys.RESCUER, json.dumps([rank, offers[rank].machine, offers[rank].pid]))
    wait_until(lambda: store.get(keys.RESCUER), 2 * _OFFER_SECONDS, store.world_size)
    return int(json.loads(text)[0]) if (text := store.get(keys.RESCUER)) else None


def _reasons(offers: dict[int, RescueCandidate]) -> str:
    by_reason = defaultdict(list)
    for rank, offer in offers.items():
        by_reason[offer.why_not or "answered too late to be chosen"].append(rank)
    return "; ".join(f"{'each of ' * (len(ranks) > 1)}{name_ranks(ranks)} {why}" for why, ranks in by_reason.items())


def _rng_by_rank(point: Point, offers: dict[int, RescueCandidate], rank: int) -> tuple[dict[int, States], list[int]]:
    """Returns each rank's RNG states closest to `point`, and the ranks whose states are not from exactly that point."""

    def distance(each: States) -> tuple[int, int]:
        return abs(each.steps - point.rng.steps), abs(each.points - point.rng.points)

    kept = {other: list(rng.read_slots(rescues.decode(offer.rng))) for other, offer in offers.items()}
    found = {other: min(states, key=distance) for other, states in kept.items() if states} | {rank: point.rng}
    return found, [other for other, states in found.items() if any(distance(states))]


def _save(
    point: Point, offers: dict[int, RescueCandidate], rank: int, world_size: int, store: JobStore | None
) -> Outcome:
    """Runs the script's save on a side thread as the only process, and gives up if it is inactive for 15 s."""
    own, results, trainer = state.current[Rescue], list[script.Saved](), state.current[Training].trainer
    rng_by_rank, unsure = _rng_by_rank(point, offers, rank)

    def save() -> None:
        try:
            with gpu.working_on(own.stream):
                found = doubts.about_the_state(point, is_alone=True)
                with as_main.only_process(trainer):
                    saved = script.save(point, rng_by_rank, world_size, found)
            moment = [f"The RNG state of {name_ranks(unsure)} is not from the saved step."] if unsure else []
            results.append(saved._replace(caveats=saved.caveats + moment))
        finally:
            own.is_saving = False

    def is_saving() -> bool:
        with contextlib.suppress(StoreLost):
            if store:
                store.add(keys.RESCUE_SIGNS)
        return is_running()

    own.is_saving = True
    is_running = policy.run_in_thread(save)
    _wait_while(is_saving, _IDLE_SECONDS)
    if results:
        return script.outcome({rank: results[0]}, world_size)
    why = f"the save on rank {rank} did nothing for {_IDLE_SECONDS:g} s"
    return rescues.nothing_saved(why, "The rescue failed")


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    """Blocks while the condition holds, but gives up once this process has shown no sign of saving for `seconds`."""
    deadline, activity = Deadline(seconds), Activity(os.getpid())
    wait_until(lambda: not condition() or deadline.is_over(activity.signs(bool(disk.flushing))))
