"""Our client against torch's own servers."""

import functools
import socket
import threading

import pytest
from harness import free_port
from torch.distributed import FileStore, TCPStore

from safe_accelerate.runtime.job import Job
from safe_accelerate.store.client import Address, StoreLost, TcpStore, TorchStore
from safe_accelerate.store.job_store import Handshake
from safe_accelerate.store.rendezvous import Rendezvous


@pytest.fixture(params=["libuv", "poll", "file"])
def stores(request, tmp_path):
    if request.param == "file":
        theirs = FileStore(str(tmp_path / "store"), 1)
        return theirs, TorchStore(theirs)
    theirs = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, use_libuv=request.param == "libuv")
    return theirs, TcpStore(Address("127.0.0.1", theirs.port), timeout=30)


def test_both_clients_see_the_same_keys(stores):
    theirs, ours = stores
    theirs.set("a", "é" * 100_000)
    theirs.get("a")  # a set has no answer, so this makes sure that it has arrived
    ours.set("b", "")
    assert ours.get_many(["a", "b", "missing"] * 100) == ["é" * 100_000, "", None] * 100
    assert (ours.add("n", 5), theirs.add("n", 1), ours.get("n")) == (5, 6, "6")
    assert [ours.swap("k", None, "x"), ours.swap("k", None, "y"), ours.swap("k", "x", "z")] == ["x", "x", "z"]
    ours.delete(["a", "missing"])
    assert theirs.get("k") == b"z"
    assert not theirs.check(["a"])
    assert not theirs.check(["missing"])


def test_a_store_that_has_gone_raises_and_prints_nothing(capfd):
    theirs = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    address = Address("127.0.0.1", theirs.port)
    ours = TcpStore(address)
    assert ours.get("a") is None
    del theirs
    with pytest.raises(StoreLost):
        ours.get("a")
    with pytest.raises(StoreLost) as caught:
        TcpStore(address)
    assert caught.value.refused
    assert capfd.readouterr().err == ""


def test_a_restarted_rank_never_joins_the_last_attempt(stores):
    store, attempts = stores[1], []
    for _ in range(2):
        leader, follower = Handshake(0, 3), Handshake(1, 3)  # rank 2 never comes, so rank 0 keeps answering
        assert follower.try_to_join(store) is None
        joined = leader.try_to_join(store)
        assert follower.try_to_join(store) is None
        leader.answer_join_requests(joined)
        assert follower.try_to_join(store).attempt == joined.attempt
        attempts.append(joined.attempt)
    assert attempts[0] != attempts[1]


def test_a_client_that_connects_to_itself_leaves_the_port_to_the_server(monkeypatch):
    """It happens by chance when the server comes late and its port is one that the kernel hands out."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = Address(*unused.getsockname())
    connect = functools.partial(socket.create_connection, source_address=address)
    monkeypatch.setattr(socket, "create_connection", connect)
    with pytest.raises(StoreLost):
        TcpStore(address).add("a")
    socket.create_server(address).close()


def test_a_store_that_closes_slowly_is_soon_known_to_be_gone():
    server = TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    job = Job(Rendezvous(0, 2, address := Address("127.0.0.1", server.port)))
    job.connect()
    del server
    with socket.create_server(address) as closing:
        threading.Thread(target=lambda: closing.accept()[0].close(), daemon=True).start()
        for _ in ("the old connection", "the last that is accepted"):
            job.connect()
            assert not job.lost.refused
    job.connect()
    job.close()
    assert job.lost.refused
