"""How a job fails and which phases a rank then goes through, on a fake store."""

import json
import socket
import threading
import uuid

import pytest
from harness.fakes import fake_store

from safe_accelerate import Report, settings
from safe_accelerate.runtime import state
from safe_accelerate.runtime.between_features import RescueStatus
from safe_accelerate.runtime.records import Membership, StopRequest
from safe_accelerate.shutdown import alerts, failure, sequence
from safe_accelerate.shutdown.sequence import Phase
from safe_accelerate.store import keys, once


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "current", settings.Settings(report_dir=tmp_path))
    monkeypatch.setattr(state, "current", state.RankState())
    yield tmp_path
    once._claimed.clear()


@pytest.fixture
def fail():
    """Each call stands for another process of one job."""
    member = Membership(0, 3, uuid.uuid4().hex)

    def fail(summary, store, **options):
        once._claimed.clear()
        return failure.fail(lambda: Report.of("rank_exited", summary, "", []), member, store, **options)

    return fail


def saved(folder):
    return [json.loads(each.read_text())["summary"] for each in folder.glob("*.json")]


def test_the_first_process_reports_and_the_others_adopt(fail, folder):
    store = fake_store()
    assert fail("first", store).request == 1 and fail("second", store) is None
    assert saved(folder) == ["first"] == [failure.shared(store).summary] and not store.get(keys.STOP_REQUEST)
    assert failure.shared(store)["fatal"] and failure.shared(store)["world_size"] == 3


def test_a_stop_request_carries_the_report(fail):
    fail("hang", store := fake_store(), stop=StopRequest(Report(), ranks=2))
    request = StopRequest.decode(store.get(keys.STOP_REQUEST))
    assert (request.report.summary, request.ranks) == ("hang", 2)


def test_a_process_that_insists_adopts_a_report_that_is_saved_already(fail, folder):
    fail("first", store := fake_store(), tells_the_others=False)
    assert failure.shared(store) is None
    assert fail("second", store, insists=True).report.summary == "first" and saved(folder) == ["first"]


def test_with_no_store_the_host_decides(fail, folder):
    first, second = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
    with first, second:
        assert fail("first", None, collector=first).request == 0 and fail("second", None, collector=second) is None
    assert saved(folder) == ["first"]


def test_with_a_lost_store_the_folder_decides(fail, folder):
    (store := fake_store()).client.is_lost = True
    assert [fail(each, store).report.summary for each in ("first", "second")] == ["first"] * 2 == saved(folder) * 2


def test_the_phases_come_in_order_and_training_stands_still_for_a_rescue_and_the_callbacks(monkeypatch):
    own, seen, may_go_on = sequence.current(), [], threading.Event()

    def note(*_):
        may_go_on.wait(10)
        seen.append((own.phase, own.holds_training))

    monkeypatch.setattr(alerts.events.RESCUE, "emit", note)
    monkeypatch.setattr(alerts, "_pause_optimizers", bool)
    state.current[RescueStatus].is_on = True
    state.current.callbacks.append(note)
    own.advance(Phase.REPORTED)
    assert own.wait_for(Phase.REPORTED, 0) and not own.wait_for(Phase.UNWINDING, 0) and not own.holds_training
    alerts.start(Report.of("rank_exited", "it has died", "", []), None)
    may_go_on.set()
    alerts.wait_for_callbacks()
    assert seen == [(Phase.RESCUING, True), (Phase.ALERTING, True)] and own.phase is Phase.REPORTED
    own.advance(Phase.EXITING), own.advance(Phase.REPORTED)
    assert own.phase is Phase.EXITING and own.wait_for(Phase.UNWINDING, 0)


def test_a_script_that_survives_a_stop_starts_over_and_keeps_its_alerts():
    (before := sequence.current()).advance(Phase.UNWINDING)
    sequence.start_over()
    assert sequence.current().phase is Phase.RUNNING and not sequence.current().wait_for(Phase.REPORTED, 0)
    assert sequence.current().alerts is before.alerts
