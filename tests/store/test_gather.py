"""The gather that makes do with a part, on a fake store and clock."""

import pytest
from harness.fakes import FakeTime, fake_store

from safe_accelerate.store.client import StoreLost
from safe_accelerate.store.gather import Gather


@pytest.fixture
def gather():
    return Gather(fake_store(), "value/{}")


def test_a_read_gives_what_is_there_with_one_request(gather):
    gather.post(2, None), gather.post(0, [1]), gather.post(0, [2])
    before = gather.store.client.requests
    assert gather.read() == {0: [2], 2: None} and gather.store.client.requests == before + 1
    assert gather.read([1, 2]) == {2: None} and gather.read([]) == {}


def test_the_first_value_can_be_kept(gather):
    gather.post(1, "rank", keeps_the_first=True), gather.post(1, "monitor", keeps_the_first=True)
    assert gather.read() == {1: "rank"}


@pytest.mark.parametrize(("last_comes_at", "ranks", "ends_at"), [(2, [0, 1, 2], 2), (9, [1, 2], 5)])
def test_it_collects_until_all_have_come_or_time_is_up(gather, monkeypatch, last_comes_at, ranks, ends_at):
    time = FakeTime(monkeypatch)
    for rank, moment in enumerate([last_comes_at, 1, 0]):
        time.at(moment, lambda rank=rank: gather.post(rank, rank))
    assert list(gather.collect(5)) == ranks and time.now == pytest.approx(ends_at, abs=0.05)


def test_the_loss_of_the_store_ends_a_collection(gather, monkeypatch):
    FakeTime(monkeypatch).at(1, lambda: setattr(gather.store.client, "is_lost", True))
    with pytest.raises(StoreLost):
        gather.collect(5)
