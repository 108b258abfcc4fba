"""Who gets a claim, as the store, a host and a folder decide."""

import socket
import uuid

import pytest
from harness.fakes import fake_store

from safe_accelerate.store import once
from safe_accelerate.store.client import StoreLost


@pytest.fixture(autouse=True)
def as_another_process():
    once._claimed.clear()
    yield once._claimed.clear
    once._claimed.clear()


def test_a_process_gets_each_topic_once():
    assert [once.claim(topic) for topic in "aab"] == [True, False, True]


def test_the_store_chooses_one_process_for_each_attempt(as_another_process):
    first = fake_store()
    assert once.claim("a", first)
    as_another_process()
    assert not once.claim("a", first) and once.claim("a", fake_store(attempt="second", client=first.client))


def test_a_process_that_has_lost_the_store_does_not_claim_a_second_time():
    assert once.claim("a", fake_store()) and not once.claim("a")


def test_the_folder_decides_once_the_store_is_lost(tmp_path, as_another_process):
    store = fake_store()
    assert once.claim("a", store, tmp_path)
    store.client.is_lost = True
    as_another_process()
    assert not once.claim("a", store, tmp_path) and once.claim("b", store, tmp_path)


def test_a_folder_that_cannot_be_written_keeps_nobody_from_it(tmp_path):
    assert once.claim("a", folder=tmp_path / "missing")


def test_a_claim_on_the_host_goes_with_its_holder():
    topic, (first, second) = uuid.uuid4().hex, (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
    with first, second:
        assert once.claim_on_host(topic, first) and not once.claim_on_host(topic, second)
        first.close()
        assert once.claim_on_host(topic, second)


def test_with_no_folder_a_lost_store_is_the_callers_affair():
    (store := fake_store()).client.is_lost = True
    with pytest.raises(StoreLost):
        once.claim("a", store)
