"""Probes this machine's GPUs for `safe-accelerate doctor`. Threads act as the ranks, and run a job's probe code."""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch.distributed as dist

from ..store.client import Address, TcpStore
from ..store.job_store import JobStore
from . import machine, workarounds
from .machine import Gpu
from .probe import Prober, step_seconds
from .rank_group import RankGroup
from .workarounds import CORRUPT, FAULTS, Constraints, ProbeResult, SearchResult

T = TypeVar("T")
Pair = tuple[Gpu, Gpu]


def probe_all(gpus: Sequence[Gpu]) -> tuple[dict[Pair, ProbeResult], SearchResult]:
    """Returns the probe's result for each pair of GPUs, and the result of a search for a workaround.

    The search covers all the GPUs together. If they pass together but some pair fails, it covers that pair instead.
    This blocks, for minutes if a link is broken.
    """
    constraints = Constraints([machine.nccl_settings()], any(gpu.nvlink for gpu in gpus))
    with _local_store() as address:

        def search_on(chosen: Sequence[Gpu]) -> SearchResult:
            return _as_ranks(address, chosen, lambda prober: workarounds.find_workaround(constraints, prober))

        search = search_on(gpus)
        if len(gpus) == 2:
            result = search.tried[-1][1] if search.state == workarounds.SOUND else search.as_given
            return {(gpus[0], gpus[1]): result}, search
        pairs: dict[Pair, ProbeResult] = {}
        for batch in _disjoint_pairs(gpus):
            with ThreadPoolExecutor(len(batch)) as pool:
                pairs |= zip(batch, pool.map(lambda pair: _as_ranks(address, pair, _confirmed), batch), strict=True)
        # A job on all the GPUs need not use every link, but a job on some of them may use just the broken one.
        broken = [pair for pair, result in pairs.items() if result.kind in FAULTS]
        return (pairs, search_on(broken[0]) if broken and search.state == workarounds.SOUND else search)


def _confirmed(prober: Prober) -> ProbeResult:
    """Probes with the user's settings, and repeats a failed probe once, unless it delivered wrong values."""
    result = prober({})
    return prober({}) if result.kind in FAULTS and result.kind != CORRUPT else result


def _disjoint_pairs(gpus: Sequence[Gpu]) -> Iterator[list[Pair]]:
    """Yields every pair once, in batches whose pairs share no GPU and so can be probed at the same time."""
    numbered = list(itertools.combinations(range(len(gpus)), 2))
    for total in range(len(gpus)):
        if batch := [(gpus[a], gpus[b]) for a, b in numbered if (a + b) % len(gpus) == total]:
            yield batch


def _as_ranks(address: Address, gpus: Sequence[Gpu], task: Callable[[Prober], T]) -> T:
    """Runs `task` on one thread for each GPU, and returns the last thread's result. All threads get the same result."""
    name, size = os.urandom(6).hex(), len(gpus)
    visible = ",".join(gpu.uuid for gpu in gpus)  # CUDA and NVML may number them differently

    def run(rank: int) -> T:
        variables = {"CUDA_VISIBLE_DEVICES": visible, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        with contextlib.closing(TcpStore(address, timeout=30)) as store:
            ranks = RankGroup(JobStore(store, name, size), "doctor", rank, range(size))
            with ranks.cancelling_on_error():
                return task(Prober(ranks, address, step_seconds(size), rank, variables=variables))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size))).pop()


@contextlib.contextmanager
def _local_store() -> Iterator[Address]:
    """Runs a store that listens only on the loopback interface, and yields its address.

    The socket is made here, because torch would listen on every interface. libuv is off, because torch 2.5's libuv
    server cannot take an existing socket.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    address = Address(*listener.getsockname())
    server = dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=False
    )
    try:
        yield address
    finally:
        del server
