"""After SIGTERM or SIGUSR1 to any rank: all agree on a safe point through the store, save there together, and stop.

After a first Ctrl-C they save in the same way, and then raise the KeyboardInterrupt. That is no failure.

A rank waits at a safe point until all have come, or until some rank is known to be past it. The watchdog thread keeps
the store told how far its rank is, so nobody waits for a rank that is blocked in a collective.
"""

import contextlib
import json
import logging
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import NoReturn

from .. import settings
from ..compat import data_loader
from ..log import say
from ..patching.installer import active_guards
from ..report import causes
from ..report.causes import Cause
from ..report.schema import Report, Row
from ..runtime import stacks, state, user_code
from ..runtime.records import Membership, StopRequest
from ..shutdown import failure, policy, rescues
from ..shutdown.rescues import Outcome
from ..store import keys
from ..store.all_gather import AllGather, Cancelled
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system import disk, gil_guard
from ..system.activity import Activity
from ..system.clock import Deadline
from ..system.sigterm import SigtermCatcher
from ..watchdog import watchdog_thread
from ..watchdog.peers import PeerWait
from . import consistency, doubts, own_saves, script
from .progress import Point, Position, Progress

_EVALUATION_SECONDS = 2.0  # a short evaluation may end, which keeps the resume exact
# How long the ranks may take to get to a safe point, before one saves the step before alone. A launcher's grace is
# 30 s, and 5 s for `accelerate launch` with one process.
_POINT_SECONDS, _ONE_PROCESS_SECONDS = 10.0, 2.5
_SECONDS_FOR_CTRL_C = 10.0
_STALL_SECONDS = 20.0  # without progress on any rank, where no rank can save alone
_CUT_SHORT_SECONDS = 3.0  # likewise, once a rank has left the joint save
_LONGEST_DISK_WAIT = 600.0  # A launcher's grace usually ends sooner.
_LONGEST_SECONDS = 120.0  # even with it
_DEATH_SECONDS = 3.0  # for a dead peer's monitor to say why the launcher has sent the signal
_ADVICE = "A scheduler sends that when it preempts or cancels a job. Run the job again, and let it resume."
_CTRL_C = "got SIGINT"


def _is_forking_a_worker() -> bool:
    return "hangs.workers" in active_guards and data_loader.is_starting_workers(sys._getframe())


@dataclass
class Preemption:
    """What this rank knows of one."""

    catcher: SigtermCatcher = field(default_factory=lambda: SigtermCatcher(_is_forking_a_worker))
    since: float | None = None  # when this rank learnt of it
    first: Row | None = None  # the first rank to get the signal
    is_saving: bool = False  # all ranks are at one safe point
    cut_short: Outcome | None = None  # of a rank that has left their save before its end
    stall: Deadline | None = None
    is_stalled: bool = False  # as the other ranks have been told
    activity: Activity = field(default_factory=lambda: Activity(os.getpid(), _LONGEST_DISK_WAIT))
    lock: threading.RLock = field(default_factory=threading.RLock)

    ctrl_cs: int = 0  # that this rank has dealt with

    def catch(self) -> None:
        self.catcher.defers_ctrl_c = _has_something_to_save
        self.catcher.catch(script.can_save())

    @property
    def is_ctrl_c(self) -> bool:
        return bool(self.first and self.first.state == _CTRL_C and self.catcher.number in (None, signal.SIGINT))

    def forget_ctrl_c(self) -> None:
        with self.lock:
            self.catcher.forget_ctrl_c()
            self.since = self.first = self.stall = None
            self.is_saving, self.is_stalled, self.ctrl_cs = False, False, self.ctrl_cs + 1
        state.current[Progress].is_preempted = False

    def is_pending(self) -> bool:
        return self.since is not None or self.catcher.has_come

    def is_late(self) -> bool:
        """Whether any safe point will do by now."""
        return self.since is not None and time.monotonic() - self.since >= _EVALUATION_SECONDS


def _has_something_to_save() -> bool:
    rank = state.current
    is_told_by_main = bool(rank.job and rank.job.rank)  # That rank may be the only one to know how the script saves.
    return bool(rank[Progress].steps and rank.stop.report is None and (script.can_save() or is_told_by_main))


def _round() -> int:
    return state.current[Preemption].ctrl_cs


def _store() -> JobStore | None:
    return job.store if (job := state.current.job) else None


def _world_size() -> int:
    return member.world_size if (member := state.current.membership) else 1


def _own_row(doing: str) -> Row:
    stack = stacks.stack_of(state.current.training_thread) or stacks.call_site(1)
    row = stacks.own_row(doing, user_code.place(stack), stacks.phase_of(stack))
    return row._replace(step=script.step_at(state.current[Progress].point))


def _learn() -> bool:
    """Whether any rank has had the signal. If this one has, it tells the others."""
    own, store = state.current[Preemption], _store()
    with own.lock, contextlib.suppress(StoreLost):
        if own.since is None and own.catcher.has_come:
            own.since, own.first = time.monotonic(), _own_row(f"got {(own.catcher.number or signal.SIGTERM).name}")
            if store:
                own.first = Row.decode(
                    json.loads(store.swap(keys.PREEMPTED.format(_round()), None, json.dumps(own.first)))
                )
        elif own.since is None and store and (text := store.get(keys.PREEMPTED.format(_round()))):
            own.since, own.first = time.monotonic(), Row.decode(json.loads(text))
    return own.since is not None


def _raise_earliest(store: JobStore, position: Position) -> Position:
    """Returns the position before which some rank can no longer stop."""
    text = store.get(keys.EARLIEST_POINT.format(_round()))
    while text is None or tuple(json.loads(text)) < position:
        text = store.swap(keys.EARLIEST_POINT.format(_round()), text, json.dumps(position))
    return tuple(json.loads(text))


def on_tick() -> None:
    own, progress = state.current[Preemption], state.current[Progress]
    own.catcher.poll()
    if not _learn():
        return
    known = None
    with contextlib.suppress(StoreLost):
        if store := _store():
            _raise_earliest(store, progress.position)
            known = failure.shared(store)
            if own.is_saving and not own.cut_short and (text := store.get(keys.RESCUE_CUT_SHORT)):
                own.cut_short, own.stall = json.loads(text), Deadline(_CUT_SHORT_SECONDS)
    with own.lock:  # The training thread forgets a Ctrl-C once it has saved, and may have done so by now.
        if own.since is not None:
            _act_on_signal(known)


def _act_on_signal(known: Report | None) -> None:
    """Interrupts the script or asks for a stop, if the ranks cannot save together. `known` is the job's failure."""
    own, rank = state.current[Preemption], state.current
    if own.is_ctrl_c:
        if own.catcher.has_interrupted:
            own.forget_ctrl_c()
        elif not own.is_saving and (_is_ctrl_c_overdue() or not (script.can_save() or own_saves.naming())):
            own.forget_ctrl_c()  # There will be no save, so the script is interrupted wherever it is.
            own.catcher.interrupt_now()
        return
    rank[Progress].is_preempted = True
    if known or rank.stop.report:  # the launcher has sent it, since the job has failed
        policy.request_stop(StopRequest(known or rank.stop.report or Report()))
    elif rank.hang_so_far and not own.is_saving:
        summary = f"{rank.hang_so_far.summary}, and then the job was ended from outside"
        policy.request_stop(StopRequest(Report(rank.hang_so_far, summary=summary), _world_size()))
    elif _have_all_stalled() or (not own.is_saving and _should_save_alone()):
        _give_up()


def _is_ctrl_c_overdue() -> bool:
    return time.monotonic() - (state.current[Preemption].since or 0) > _SECONDS_FOR_CTRL_C


def _have_all_stalled() -> bool:
    """Often one rank writes everything. It cannot speak while its write keeps the GIL, so the idle ones are counted."""
    own, rank = state.current[Preemption], state.current
    stall = own.stall = own.stall or Deadline(settings.CALLBACK_SECONDS if own.is_saving else _STALL_SECONDS)
    is_stalled = stall.is_over((rank[Progress].position, rank.backwards, own.activity.signs(bool(disk.flushing))))
    with contextlib.suppress(StoreLost):
        if (store := _store()) and time.monotonic() - (own.since or 0) < settings.current.longest_wait(0):
            if is_stalled != own.is_stalled:
                store.add(keys.RESCUE_STALLED.format(_round()), 1 if is_stalled else -1)
                own.is_stalled = is_stalled
            return is_stalled and store.count(keys.RESCUE_STALLED.format(_round())) >= store.world_size
    return is_stalled


def _should_save_alone() -> bool:
    own, member = state.current[Preemption], state.current.membership
    seconds, size = time.monotonic() - (own.since or 0), _world_size()
    if not state.current[Progress].steps:
        return seconds >= _DEATH_SECONDS * (size > 1)
    if seconds >= _LONGEST_SECONDS and not state.current.saving:
        return True
    if seconds < (_POINT_SECONDS if size > 1 else _ONE_PROCESS_SECONDS) or state.current.saving:
        return False
    return bool(consistency.latest_point()) and not consistency.why_not_full_replica(member.rank if member else 0, size)


def _give_up() -> None:
    """The stop has one rank save, if any can."""
    first = state.current[Preemption].first
    assert first
    rows = {rank: Row(rank, "not heard from") for rank in range(_world_size())}
    rows |= {each.rank: each for each in (_own_row("has not come to a safe point"), first)}
    report = _report(list(rows.values()))
    if outcome := state.current[Preemption].cut_short:  # A second attempt would end in the same way.
        report["rescue"] = outcome
    policy.request_stop(StopRequest(report, _world_size()))


def _report(rows: list[Row]) -> Report:
    first = state.current[Preemption].first
    assert first
    cause = Cause(first.state, first.state, _ADVICE, True, kind="preempted")
    return Report.of(cause.kind, causes.summary([first], cause), _ADVICE, rows, retryable=True, step=first.step)


def stop_at(point: Point | None, is_last: bool = False) -> None:
    """On the training thread. Returns only if the ranks are to stop at a later point."""
    own, progress = state.current[Preemption], state.current[Progress]
    _learn()
    is_due = point and ((point.is_training and not point.is_between_optimizers) or own.is_late() or is_last)
    is_fit = point and is_due and not progress.have_weights_changed(point)
    own_doubts = doubts.about_the_state(point, is_alone=False) if point and is_fit else []
    if own.is_ctrl_c:
        if own.catcher.has_interrupted:
            own.forget_ctrl_c()
        elif point and is_fit:
            _save_and_interrupt(point, own_doubts)
        elif is_last:
            _interrupt()
        return
    if point and is_fit and _all_come_to(point, own_doubts, _DEATH_SECONDS if is_last else None):
        own.is_saving, own.stall = True, None
        _save_together(point, own_doubts or _others_doubts(point))
    elif is_last:
        _give_up()
    elif not state.current.stop.is_final:
        return
    watchdog_thread.current().wake()
    policy.exit_for_stop()


def _interrupt() -> NoReturn:
    state.current[Preemption].forget_ctrl_c()
    raise KeyboardInterrupt


def _save_and_interrupt(point: Point, own_doubts: list[str]) -> None:
    """Saves if all ranks come to this point, and raises KeyboardInterrupt. Otherwise it returns."""
    own, store, size = state.current[Preemption], _store(), _world_size()
    try:
        if not _all_come_to(point, own_doubts, None):
            return
        own.is_saving, rank = True, member.rank if (member := state.current.membership) else 0
        by_rank = {rank: script.save(point, {rank: point.rng}, size, own_doubts or _others_doubts(point))}
        with contextlib.suppress(StoreLost):
            if store:
                gather, for_peers = AllGather(store, f"rescue {_round()}", range(size)), PeerWait(_LONGEST_DISK_WAIT)
                found = gather.put(rank, by_rank[rank])
                by_rank = {each: script.Saved(*saved) for each, saved in found[0].items()} if found else {}
                # A launcher ends all ranks once one has exited, so each waits for the others' files.
                gather.post(True) if found else gather.wait(lambda _: for_peers.gives_up())
    except KeyboardInterrupt:
        own.forget_ctrl_c()
        raise
    if by_rank:
        outcome = script.outcome(by_rank, size)
        say("\n".join([outcome["summary"], *outcome["caveats"]]), on_a_new_line=True)
    _interrupt()


def _others_doubts(point: Point) -> list[str]:
    """All ranks have to agree on whether a checkpoint may be replaced."""
    with contextlib.suppress(StoreLost):
        if store := _store():
            return list(json.loads(store.get(keys.RESCUE_DOUBTS.format(point.position)) or "[]"))
    return []


def _all_come_to(point: Point, own_doubts: list[str], seconds: float | None) -> bool:
    if (store := _store()) is None:
        return _world_size() == 1 and state.current.stop.report is None
    key, have_come = keys.AT_POINT.format((_round(), *point.position)), False

    def is_decided(store: JobStore) -> bool:
        nonlocal have_come
        earliest, count = store.get_many([keys.EARLIEST_POINT.format(_round()), key])
        have_come = int(count or 0) == store.world_size
        is_past = tuple(json.loads(earliest or "[]")) > point.position
        return have_come or is_past

    with contextlib.suppress(StoreLost):
        if _raise_earliest(store, point.position) == point.position:
            if own_doubts:
                store.set(keys.RESCUE_DOUBTS.format(point.position), json.dumps(own_doubts))
            store.add(key)
            PeerWait(seconds or settings.current.longest_wait(0), raises=False).until(lambda: is_decided(store))
    return have_come and state.current.stop.report is None


def _save_together(point: Point, state_doubts: list[str]) -> None:
    store, size = _store(), _world_size()
    row = _own_row("stopped at a safe point")
    has_steps = state.current[Progress].steps
    saved = script.Saved(row.step or 0, [], [], [])
    if has_steps:
        with gil_guard.killed_if_frozen("the rescue"):
            saved = script.save(point, {row.rank: point.rng}, size, state_doubts)

    def fail(by_rank: dict[int, script.Saved], rows: list[Row]) -> Report | None:
        """The others get the report from the all-gather, so that none stops before the script's handler has run."""
        outcome = (
            script.outcome(by_rank, size) if has_steps else rescues.nothing_saved(f"the job {consistency.NO_STEP}")
        )
        member = state.current.membership or Membership(0, 1, os.urandom(6).hex())
        failed = failure.fail(lambda: Report(_report(rows), rescue=outcome), member, store, tells_the_others=False)
        return failed.report if failed else None

    report = None if store else fail({row.rank: saved}, [row])
    with contextlib.suppress(StoreLost, Cancelled):
        if store:
            if saved.error or saved.spared:  # The others may wait for this rank in a collective of the script's save.
                store.set(keys.RESCUE_CUT_SHORT, json.dumps(script.outcome({row.rank: saved}, size)))
            gather = AllGather(store, f"rescue {_round()}", range(size))
            if found := gather.put(row.rank, saved, row):
                by_rank = {rank: script.Saved(*each) for rank, each in found[0].items()}
                if made := fail(by_rank, list(map(Row.decode, found[1].values()))):
                    gather.post(made)
            gather.wait(lambda _: state.current.stop.report is not None)
            report = Report(gather.result())
    run_scripts_handler()
    policy.request_stop(StopRequest(report, size)) if report else _give_up()


def run_scripts_handler() -> None:
    """It comes after the save, since it may well end the process."""
    try:
        with contextlib.suppress(SystemExit):
            state.current[Preemption].catcher.run_scripts_handler()
    except BaseException as error:
        say("the script's SIGTERM handler raised", logging.ERROR, error)
