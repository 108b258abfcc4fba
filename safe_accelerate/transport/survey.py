"""Probes this machine's GPUs outside any job. Threads stand in for the ranks, and run the very same trials."""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from ..watch.board import Board
from ..watch.store import Address, TcpStore
from . import environment, ladder
from .council import Council
from .driver import Gpu
from .ladder import Conclusion, Site
from .prober import Prober, step_seconds
from .trial import CORRUPT, FAULTS, Trial

T = TypeVar("T")
Pair = tuple[Gpu, Gpu]


class Survey(NamedTuple):
    pairs: dict[Pair, Trial]
    conclusion: Conclusion


def probe(gpus: Sequence[Gpu]) -> Survey:
    site = Site([environment.nccl_settings()], any(gpu.nvlink for gpu in gpus))
    with _local_store() as address:

        def climb(chosen: Sequence[Gpu]) -> Conclusion:
            return _as_ranks(address, chosen, lambda prober: ladder.climb(site, prober))

        conclusion = climb(gpus)
        if len(gpus) == 2:
            trial = conclusion.tried[-1][1] if conclusion.state == ladder.SOUND else conclusion.as_given
            return Survey({(gpus[0], gpus[1]): trial}, conclusion)
        pairs: dict[Pair, Trial] = {}
        for batch in _disjoint_pairs(gpus):
            with ThreadPoolExecutor(len(batch)) as pool:
                pairs |= zip(batch, pool.map(lambda pair: _as_ranks(address, pair, _confirmed), batch), strict=True)
        # A job on all the GPUs need not use every link, but a job on some of them may use just the broken one.
        broken = [pair for pair, trial in pairs.items() if trial.kind in FAULTS]
        return Survey(pairs, climb(broken[0]) if broken and conclusion.state == ladder.SOUND else conclusion)


def _confirmed(prober: Prober) -> Trial:
    trial = prober({})
    return prober({}) if trial.kind in FAULTS and trial.kind != CORRUPT else trial


def _disjoint_pairs(gpus: Sequence[Gpu]) -> Iterator[list[Pair]]:
    """Every pair once, in batches that share no GPU and so can run at the same time."""
    numbered = list(itertools.combinations(range(len(gpus)), 2))
    for total in range(len(gpus)):
        if batch := [(gpus[a], gpus[b]) for a, b in numbered if (a + b) % len(gpus) == total]:
            yield batch


def _as_ranks(address: Address, gpus: Sequence[Gpu], task: Callable[[Prober], T]) -> T:
    name, size = os.urandom(6).hex(), len(gpus)
    visible = ",".join(gpu.uuid for gpu in gpus)  # CUDA and NVML may number them differently

    def run(rank: int) -> T:
        variables = {"CUDA_VISIBLE_DEVICES": visible, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        with contextlib.closing(TcpStore(address, timeout=30)) as store:
            council = Council(Board(store, name, size), "doctor", rank, range(size))
            with council.sitting():
                return task(Prober(council, address, step_seconds(size), rank, variables=variables))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size))).pop()


@contextlib.contextmanager
def _local_store() -> Iterator[Address]:
    """Given no socket, torch would listen on every interface. In torch 2.5 the libuv server cannot be given one."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = Address(*listener.getsockname())
    server = dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
    )
    try:
        yield address
    finally:
        del server
