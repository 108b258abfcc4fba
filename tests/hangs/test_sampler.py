"""The clock, and the sampler, work meter and leader on a fake one. Nothing here waits for time to pass."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from harness import loopback_store

from safe_accelerate.hangs.diagnosis.snapshot import Collective, Snapshot
from safe_accelerate.hangs.leader import SILENT_AFTER, Leader
from safe_accelerate.hangs.sampler import STALL_SECONDS, RankSampler
from safe_accelerate.hangs.work_meter import WorkMeter
from safe_accelerate.runtime import state
from safe_accelerate.runtime.records import Wait
from safe_accelerate.store import keys
from safe_accelerate.store.client import Address, TcpStore, TorchStore
from safe_accelerate.store.job_store import JobStore
from safe_accelerate.system import processes
from safe_accelerate.system.clock import Clock, TimeBudget
from safe_accelerate.watchdog.watchdog_thread import _Skipper


class FakeClock(Clock):
    def __init__(self, longest_gap=1e9, counts_as=0):
        self.wall = 0.0
        super().__init__(longest_gap, counts_as, lambda: self.wall)

    def advance(self, seconds):
        self.wall += seconds
        return self.tick()


@pytest.fixture
def clock():
    return FakeClock()


def test_time_in_which_the_process_was_suspended_hardly_counts():
    clock = FakeClock(longest_gap=2.5, counts_as=2.5)
    assert [clock.advance(seconds) for seconds in (0.25, 3600, 2)] == [0.25, 2.5, 2]
    assert clock.now == 4.75


def test_a_budget_keeps_work_to_its_share_and_forgives_one_slow_run():
    budget, spent = TimeBudget(share=0.01, saved_up=1, longest_pause=10), 0
    for now in range(10_000):
        if now >= budget.free_at:
            budget.charge(now, 0.05)
            spent += 0.05
    assert spent == pytest.approx(101, abs=0.2)
    budget.charge(10_000, 500)
    assert budget.free_at == 10_010


def test_every_other_tick_is_skipped_while_steps_end_and_nobody_asks(monkeypatch):
    monkeypatch.setattr(state, "current", state.RankState())
    skipper, job = _Skipper(), SimpleNamespace(tolerating_loss=contextlib.nullcontext)
    job.store = JobStore(TorchStore(dist.HashStore()), "attempt", 2)

    def ticks(count, backwards=1):
        found = []
        for _ in range(count):
            state.current.backwards += backwards
            found.append(skipper.skips(job))
        return found

    assert ticks(12) == [False] * 8 + [True, False] * 2
    job.store.add(keys.SNAPSHOT_REQUEST)
    assert ticks(4) == [False, False, True, False]
    assert ticks(1, backwards=0) + ticks(10) == [False] * 9 + [True, False]
    job.store = None
    assert not any(ticks(4))


@pytest.fixture
def elsewhere():
    """Runs a function on another thread, since the meter leaves its own out. That stays, and its counters with it."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda *call: pool.submit(*call).result()


def burn(seconds):
    while time.thread_time() < seconds:
        pass


def has_worked(meter, clock, seconds, at_work=None):
    clock.advance(seconds)
    meter.sample(lambda busy, seconds: at_work, None)
    return meter.worked_at == clock.now


@pytest.mark.parametrize(("seconds", "is_work"), [(1, True), (10_000, False)])
def test_cpu_time_is_work_only_as_a_share_of_the_time(clock, elsewhere, seconds, is_work):
    assert not has_worked(meter := WorkMeter(clock), clock, 1)
    elsewhere(burn, 0.1)
    assert has_worked(meter, clock, seconds) == is_work


def test_writing_is_work(clock, elsewhere, tmp_path):
    has_worked(meter := WorkMeter(clock), clock, 1)
    elsewhere((tmp_path / "shard").write_bytes, bytes(2**23))
    assert has_worked(meter, clock, 200)


def test_the_meter_is_sure_after_three_samples_which_come_sooner_under_a_short_limit(clock):
    meter, sure = WorkMeter(clock), []
    for _ in range(3):
        has_worked(meter, clock, 10_000)
        sure.append(meter.is_sure)
    assert sure == [False, False, True]
    clock.advance(1)
    assert meter.is_due(limit=2) and not meter.is_due(limit=600)
    meter.reset()
    assert not meter.is_sure and meter.is_due(limit=600)


@pytest.fixture
def rank(monkeypatch):
    """A state of its own, whose training thread is blocked."""
    monkeypatch.setattr(state, "current", own := state.RankState())
    (lock := threading.Lock()).acquire()
    (thread := threading.Thread(target=lock.acquire, daemon=True)).start()
    own.joined_on = thread
    yield own
    lock.release()


def test_a_thread_that_gets_the_id_of_the_one_that_joined_is_not_taken_for_it(rank):
    (ended := threading.Thread()).start()
    ended.join()
    ended._ident, rank.joined_on = rank.training_thread, ended
    assert rank.training_thread == threading.main_thread().ident


def look_after(sampler, *gaps):
    for seconds in gaps:
        sampler.clock.advance(seconds)
        sampler.look()
    return sampler.snapshot()


def barrier(number=1, seconds=0.0, op="barrier"):
    return replace(Wait.of("0/gloo", number, op, [(0, 2)], 600), seconds=seconds)


def test_a_wait_is_a_stall_only_once_it_has_lasted_and_is_timed_from_its_start(rank, clock):
    sampler = RankSampler(None, clock)
    rank.declared_waits[rank.training_thread] = barrier()
    assert look_after(sampler, 0, STALL_SECONDS / 2).waits == [] and not sampler.is_stalled
    snapshot = look_after(sampler, STALL_SECONDS, 3000)
    assert [wait.seconds for wait in snapshot.waits] == [pytest.approx(clock.now)]
    assert sampler.is_stalled and not snapshot.free


def test_the_next_wait_does_not_inherit_the_age_of_the_last(rank, clock):
    sampler = RankSampler(None, clock)
    rank.declared_waits[rank.training_thread] = barrier(1)
    look_after(sampler, 0, 500)
    rank.declared_waits[rank.training_thread] = barrier(2)
    assert look_after(sampler, 1).waits == []
    assert [(wait.number, wait.seconds) for wait in look_after(sampler, 2).waits] == [(2, 2)]


def test_a_rank_is_idle_only_once_measured_and_not_after_progress_or_under_patience(rank, clock):
    sampler = RankSampler(None, clock)
    rank.running[rank.training_thread] = state.RunningCall("backward", 60, 0)
    assert look_after(sampler, 0, 10_000).idle == 0
    snapshot = look_after(sampler, 10_000, 10_000)
    assert (snapshot.idle, snapshot.call.seconds, snapshot.call.limit) == (30_000, 30_000, 60)
    rank.backwards += 1
    assert look_after(sampler, 10_000).idle == 0
    with rank.patient(3600):
        assert look_after(sampler, 10_000).idle == 0
    assert look_after(sampler, 10_000).idle == 10_000


class Ranks:
    """Three ranks on a real store, of which rank 0 leads and the others answer as they are told."""

    def __init__(self, store, clock):
        self.store, self.clock, self.leader = store, clock, Leader(0, clock)
        self.snapshots = {rank: self.waiting(rank) for rank in range(3)}

    def waiting(self, rank, op="barrier", seconds=5.0, **more):
        known = {"entered": {"0/gloo": 1}, "collectives": {"0/gloo": [Collective(1, op)]}}
        return Snapshot(rank, waits=[barrier(1, seconds, op)], free=False, **known, **more)

    def round(self, seconds=0.25, answering=(1, 2)):
        request = self.store.count(keys.SNAPSHOT_REQUEST)
        for rank in answering:
            self.store.set(keys.SNAPSHOT.format(rank), replace(self.snapshots[rank], request=request).encode())
        self.clock.advance(seconds)
        assert self.leader.is_due(self.store, urgent=True)
        self.job = self.leader.collect(self.store, lambda request: replace(self.snapshots[0], request=request))
        return self.job and self.leader.confirm(self.store, self.job)


@pytest.fixture
def ranks(clock):
    server = loopback_store()
    with contextlib.closing(TcpStore(Address("127.0.0.1", server.port), 30)) as client:
        yield Ranks(JobStore(client, "attempt", 3), clock)


def test_a_finding_counts_only_when_a_later_round_shows_the_same(ranks):
    ranks.snapshots[2] = ranks.waiting(2, "all_gather")
    assert [ranks.round(), ranks.round()] == [None, None]
    finding = ranks.round()
    assert (finding.kind, finding.suspects) == ("collective_mismatch", [2])


def test_a_finding_that_one_round_shows_is_dropped(ranks):
    ranks.round()
    for op in ["all_gather", "barrier"] * 5:
        ranks.snapshots[2] = ranks.waiting(2, op)
        assert ranks.round() is None


def test_a_suspect_has_to_answer_again_before_it_is_blamed(ranks):
    ranks.snapshots[2] = ranks.waiting(2, "all_gather")
    assert [ranks.round(), ranks.round(), ranks.round(answering=[1]), ranks.round(answering=[1])] == [None] * 4
    assert ranks.round().suspects == [2]


def test_a_rank_that_stops_answering_is_silent_and_then_frozen(ranks):
    ranks.snapshots[2] = Snapshot(2, entered={"0/gloo": 0}, machine=processes.pid_namespace(), pid=os.getpid())
    ranks.round(), ranks.round()
    assert ranks.round(SILENT_AFTER - 0.1, answering=[1]) is None and not ranks.job.silent
    assert ranks.round(0.2, answering=[1]) is None and list(ranks.job.silent) == [2]
    ranks.snapshots |= {rank: ranks.waiting(rank, seconds=700) for rank in (0, 1)}
    assert ranks.round(700, answering=[1]) is None
    finding = ranks.round(1, answering=[1])
    assert (finding.kind, finding.suspects) == ("rank_frozen", [2])


def test_the_lease_passes_on_when_its_holder_falls_silent_or_resigns(ranks, clock):
    other, store = Leader(1, clock), ranks.store
    for _ in range(5):
        ranks.round(3)
        assert not other.is_due(store)
    clock.advance(3.9)
    assert not other.is_due(store)
    clock.advance(0.2)
    assert other.is_due(store) and not ranks.leader.is_due(store, urgent=True)
    other.resign(store)
    assert ranks.leader.is_due(store)


def test_a_long_wait_is_looked_at_less_often(ranks, clock):
    for seconds, is_due in [(0.25, True), (10, False)]:
        ranks.round(seconds)
        clock.advance(0.25)
        assert ranks.leader.is_due(ranks.store) == is_due
