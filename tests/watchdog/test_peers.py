"""The wait for other ranks, on a fake clock."""

from types import SimpleNamespace

import pytest
from harness.fakes import FakeTime

from safe_accelerate import Report, SafeAccelerateError
from safe_accelerate.runtime import state
from safe_accelerate.shutdown import sequence
from safe_accelerate.watchdog.peers import PeerWait
from safe_accelerate.watchdog.watchdog_thread import WatchdogThread


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(state, "current", state.RankState(job=SimpleNamespace(world_size=2)))
    state.current[WatchdogThread] = SimpleNamespace(is_working=True)
    return FakeTime(monkeypatch)


def stop():
    state.current.stop.report = Report.of("collective_mismatch", "ranks disagree", "", [])
    sequence.current().advance(sequence.Phase.UNWINDING)


@pytest.mark.parametrize("seconds", [0.1, 1, 100])
def test_it_ends_within_a_hundredth_of_its_length(time, seconds):
    assert PeerWait().until(lambda: time.now >= seconds) and time.now <= 1.011 * seconds


@pytest.mark.parametrize(
    ("event", "ends_at"),
    [
        (bool, 5),
        (lambda: setattr(state.current[WatchdogThread], "is_working", False), 1),
        (lambda: setattr(state.current, "job", None), 1),
        (stop, 1),
    ],
    ids=["time is up", "the watchdog fails", "the job ends", "a stop"],
)
def test_it_gives_up(time, event, ends_at):
    time.at(1, event)
    assert not PeerWait(5, raises=False).until(bool) and time.now == pytest.approx(ends_at, abs=0.05)


def test_it_raises_a_stops_error(time):
    time.at(1, stop)
    with pytest.raises(SafeAccelerateError, match="ranks disagree"):
        PeerWait().until(bool)
