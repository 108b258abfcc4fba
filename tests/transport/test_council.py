import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

from safe_accelerate.transport.council import CalledOff, Council
from safe_accelerate.watch.board import Board
from safe_accelerate.watch.store import Address, TcpStore


@pytest.fixture
def convene():
    server, clients = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), []

    def convene(members, name="test"):
        clients.extend(TcpStore(Address("127.0.0.1", server.port), timeout=30) for _ in members)
        boards = [Board(client, "attempt", 8) for client in clients[-len(members) :]]
        return [Council(board, name, rank, members) for board, rank in zip(boards, members, strict=True)]

    yield convene
    for client in clients:
        client.close()


def test_every_member_learns_every_answer_in_each_round(convene):
    def sit(council):
        return [council.gather({"odd": council.rank % 2}, 30), council.gather(council.rank, 30)]

    members = [1, 2, 3, 6]
    expected = [{rank: {"odd": rank % 2} for rank in members}, {rank: rank for rank in members}]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sit, convene(members))) == [expected] * 4


def test_a_member_that_comes_too_late_decides_nothing_either(convene):
    for council in convene([0, 1]):
        with pytest.raises(CalledOff):
            council.gather("here", 0.05)


def test_members_agree_even_when_one_comes_just_at_the_deadline(convene):
    def sit(council, delay):
        time.sleep(delay * council.rank)
        try:
            return bool(council.gather(None, 0.01))
        except CalledOff:
            return False

    with ThreadPoolExecutor(2) as pool:
        for step in range(30):
            assert len(set(pool.map(sit, convene([0, 1], str(step)), [step / 1500] * 2))) == 1


def test_a_member_that_fails_spares_the_others_their_wait(convene):
    failing, waiting = convene([0, 1])
    with pytest.raises(ZeroDivisionError), failing.sitting():
        raise ZeroDivisionError
    with pytest.raises(CalledOff):
        waiting.gather(None, 3600)
