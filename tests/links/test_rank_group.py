import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

from safe_accelerate import Report, SafeAccelerateError
from safe_accelerate.links import rank_group
from safe_accelerate.links.rank_group import RankGroup
from safe_accelerate.store.all_gather import Cancelled
from safe_accelerate.store.client import Address, TcpStore
from safe_accelerate.store.job_store import JobStore


@pytest.fixture
def groups_of():
    server, clients = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), []

    def groups_of(members, name="test"):
        clients.extend(TcpStore(Address("127.0.0.1", server.port), timeout=30) for _ in members)
        stores = [JobStore(client, "attempt", 8) for client in clients[-len(members) :]]
        return [RankGroup(store, name, rank, members) for store, rank in zip(stores, members, strict=True)]

    yield groups_of
    for client in clients:
        client.close()


def test_every_member_learns_every_answer_in_each_round(groups_of):
    def take_part(group):
        return [group.gather({"odd": group.rank % 2}, 30), group.gather(group.rank, 30)]

    members = [1, 2, 3, 6]
    expected = [{rank: {"odd": rank % 2} for rank in members}, {rank: rank for rank in members}]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(take_part, groups_of(members))) == [expected] * 4


def test_a_member_that_comes_too_late_decides_nothing_either(groups_of):
    for group in groups_of([0, 1]):
        with pytest.raises(Cancelled):
            group.gather("here", 0.05)


def test_members_agree_even_when_one_comes_just_at_the_deadline(groups_of):
    def take_part(group, delay):
        time.sleep(delay * group.rank)
        try:
            return bool(group.gather(None, 0.01))
        except Cancelled:
            return False

    with ThreadPoolExecutor(2) as pool:
        for step in range(30):
            assert len(set(pool.map(take_part, groups_of([0, 1], str(step)), [step / 1500] * 2))) == 1


def test_a_member_that_fails_spares_the_others_their_wait(groups_of):
    failing, waiting = groups_of([0, 1])
    with pytest.raises(ZeroDivisionError), failing.cancelling_on_error():
        raise ZeroDivisionError
    with pytest.raises(Cancelled):
        waiting.gather(None, 3600)


def test_the_error_is_raised_though_a_member_never_comes(groups_of, monkeypatch):
    monkeypatch.setattr(rank_group, "ROUND_SECONDS", 0.05)
    with pytest.raises(SafeAccelerateError, match="no link"):
        groups_of([0, 1])[1].raise_together(Report.of("transport_fault", "no link", "", []))
