"""The first rank to find non-finite weights asks all ranks what they saw in that step, and reports once for the job."""

import contextlib
import json
import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...report.schema import Report
from ...runtime import stacks, state
from ...runtime.between_features import RescueStatus, WeightsStatus
from ...runtime.job import Job
from ...shutdown import policy
from ...store import keys, once
from ...store.client import StoreLost
from ...store.gather import Gather
from ...store.job_store import JobStore
from ...system.clock import Deadline, wait_until
from .explain import Answer, Question, explain
from .history import History, Seen

_ANSWER_SECONDS = 3.0


@dataclass
class _Inquiry:
    """This rank's part in the inquiry. A job has at most one inquiry."""

    has_begun: bool = False
    has_answered: bool = False
    catching_up: Deadline | None = None  # for a rank that has been asked about a step that it has yet to end
    is_open: bool = False  # this rank is waiting for the report
    asking: tuple[Question, Answer, Deadline] | None = None  # set only on the rank that will report


class _Result(NamedTuple):
    """What the reporting rank posts to the store."""

    report: dict[str, Any]
    have_all_found_it: bool


def _own_answer(question: Question, history: History) -> Answer | None:
    """Returns this rank's answer, or None until its GPU has finished the step in question."""
    steps = [each for each in list(history.steps) if question.began and each.number <= question.began]
    if steps and not steps[-1].has_arrived:
        return None
    asked = [each for each in steps if each.number == question.began]  # Each optimizer has its own entry for the step.
    asked = sorted(asked, key=lambda each: (not each.has_bad_weights, not each.looks_wrong))[:1]
    before = [each for each in steps if each.number == (question.began or 0) - 1 and each.has_bad_weights]
    last = state.current[WeightsStatus].last_finite_checkpoint
    return Answer([each.seen() for each in before + asked], stacks.about_this_rank(()), str(last) if last else None)


def begin(question: Question, history: History) -> None:
    """Starts or joins the inquiry, on the thread that found this rank's weights non-finite. Later calls do nothing.

    It blocks for up to 1 s to post this rank's answer. Under STRICT it also waits for the report, and raises. Without a
    store, this rank reports alone.
    """
    own, job = state.current[_Inquiry], state.current.job
    if own.has_begun or (found := _own_answer(question, history)) is None:
        return None
    own.has_begun = True
    with contextlib.suppress(StoreLost):
        if job and (store := job.store):
            store.add(keys.NONFINITE_FINDERS)
            if once.claim("nonfinite", store):
                store.set(keys.NONFINITE, json.dumps(question))
                own.asking = question, found, Deadline(_ANSWER_SECONDS)
                store.add(keys.SNAPSHOT_REQUEST)
            own.is_open = True
            wait_until(lambda: answer(job, store, history), 1.0)
            return _raise_with_the_others(job, store) if _raises() else None
    own.asking, own.is_open, rank = None, False, member.rank if (member := state.current.membership) else 0
    policy.announce(report := explain(question, {rank: found}, 1), logging.ERROR if _raises() else logging.WARNING)
    return policy.raise_on_all_ranks(report, 1) if _raises() else None


def _raises() -> bool:
    rank = state.current
    return policy.raises_on_warnings() and not (
        rank.is_exiting or rank[RescueStatus].is_saving_alone or rank.stop.report
    )


def _is_catching_up(question: Question, history: History) -> bool:
    """Returns whether this rank has yet to end the step in question, and there is still time to wait for that."""
    own, latest = state.current[_Inquiry], max((each.number for each in list(history.steps)), default=0)
    own.catching_up = own.catching_up or Deadline(_ANSWER_SECONDS - 1)
    return not own.has_begun and latest < (question.began or 0) and not own.catching_up.is_over()


def answer(job: Job, store: JobStore, history: History) -> bool:
    """Posts this rank's answer to the open question, if any, and returns whether this rank has answered.

    If this rank or its GPU has not finished the step yet, the watchdog thread tries again later.
    """
    own = state.current[_Inquiry]
    if not own.has_answered and (text := store.get(keys.NONFINITE)):
        question = Question(*json.loads(text))
        if not _is_catching_up(question, history) and (found := _own_answer(question, history)):
            Gather(store, keys.NONFINITE_ANSWER).post(job.rank, found)
            own.has_answered = True
        else:
            job.pending.append(lambda store: answer(job, store, history) or True)
    return own.has_answered


def on_tick(job: Job | None) -> None:
    """Handles TICK, on the watchdog thread. The asking rank reports once all have answered or the time is up."""
    if not (asking := (own := state.current[_Inquiry]).asking) or not job:
        return
    question, found, deadline = asking
    answers, finders, store = {job.rank: found}, 0, job.store
    with job.tolerating_loss():
        if store:
            answers |= {rank: _decode(each) for rank, each in Gather(store, keys.NONFINITE_ANSWER).read().items()}
            finders = store.count(keys.NONFINITE_FINDERS)
    is_complete = len(answers) == job.world_size and (finders == job.world_size or not policy.raises_on_warnings())
    if is_complete or deadline.is_over() or not store:
        report, own.asking = explain(question, answers, job.world_size), None
        policy.announce(report, logging.ERROR if policy.raises_on_warnings() else logging.WARNING)
        with job.tolerating_loss():
            if store:
                store.set(keys.NONFINITE_REPORT, json.dumps(_Result(report, finders == job.world_size)))
        own.is_open = False


def _decode(value: list[Any]) -> Answer:
    seen, *rest = value
    return Answer([Seen(*each) for each in seen], *rest)


def _wait_for_result(store: JobStore) -> _Result | None:
    with contextlib.suppress(StoreLost):
        wait_until(lambda: store.get(keys.NONFINITE_REPORT), _ANSWER_SECONDS + 2, store.world_size)
        return _Result(*json.loads(text)) if (text := store.get(keys.NONFINITE_REPORT)) else None
    return None


def _raise_with_the_others(job: Job, store: JobStore) -> None:
    state.current[_Inquiry].is_open = False
    if result := _wait_for_result(store):
        if result.have_all_found_it:
            policy.raise_on_all_ranks(Report(result.report), job.world_size)
        policy.stop_ranks_that_moved_on(job, Report(result.report))


def finish() -> None:
    """Waits a few seconds at most for a pending report, because the store may go when this rank leaves."""
    own, job = state.current[_Inquiry], state.current.job
    if own.is_open and job and job.store:
        _wait_for_result(job.store)
    wait_until(lambda: not own.asking, _ANSWER_SECONDS + 1)
    own.is_open = False


def note_nonfinite_save() -> None:
    """Posts that this step's save is non-finite, since the rank that rotates checkpoints may hold a finite shard."""
    with contextlib.suppress(StoreLost):
        if (job := state.current.job) and job.store:
            job.store.set(keys.NONFINITE_SAVE_AT, str(state.current.own_step))
