"""Where a process group's ranks meet, worked out as torch will work it out."""

import os
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from ..compat import c10d
from .client import Address, Store, TcpStore, TorchStore


class Rendezvous(NamedTuple):
    """This rank's place in a job, and the store of that job."""

    rank: int
    world_size: int
    address: Address | None
    hosted_by_rank_0: bool = False
    store: Any = None  # torch's, where there is no address

    def connect(self, timeout: float = 2.0) -> Store:
        return TcpStore(self.address, timeout) if self.address else TorchStore(self.store)


def can_meet(backend: object) -> bool:
    """Returns whether ranks on this backend have real peers, and a c10d store through which to reach them."""
    return str(backend).lower() not in ("mpi", "fake", "xla")


def before_init(init_method: str | None, store: Any, rank: int, world_size: int) -> Rendezvous | None:
    """Returns the rendezvous that `init_process_group` will use for these arguments.

    Returns None if that cannot be known before the call, or if torch will reject the arguments.
    """
    if store is not None:
        return _at(store, rank, world_size)
    url = urlparse(init_method or "env://")
    query = dict(parse_qsl(url.query))
    try:
        rank = rank if rank >= 0 else int(query.get("rank") or os.environ["RANK"])
        world_size = world_size if world_size > 0 else int(query.get("world_size") or os.environ["WORLD_SIZE"])
        if url.scheme == "env":
            address = Address(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        elif url.scheme == "tcp" and url.hostname and url.port:
            address = Address(url.hostname, url.port)
        else:
            return None
    except (KeyError, ValueError):
        return None
    if not 0 < address.port < 2**16:
        return None
    return Rendezvous(rank, world_size, address, os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True")


def of_default_group() -> Rendezvous | None:
    """Returns the rendezvous of the existing default group, or None if we cannot use its store."""
    store = c10d.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return _at(store, dist.get_rank(), dist.get_world_size()) if can_meet(dist.get_backend()) else None


def _at(store: Any, rank: int, world_size: int) -> Rendezvous | None:
    if isinstance(store, dist.TCPStore):
        return Rendezvous(rank, world_size, Address(store.host, store.port))
    if isinstance(store, dist.FileStore):
        return Rendezvous(rank, world_size, None, store=store)
    if isinstance(store, dist.PrefixStore) and isinstance(store.underlying_store, dist.TCPStore | dist.FileStore):
        # Keep the prefix, which may be all that separates two jobs. Clone the client, since a wait on it blocks its
        # other users.
        return Rendezvous(rank, world_size, None, store=store.clone()) if hasattr(store, "clone") else None
    return None
