"""The real leader and rules, on a real store, against simulated ranks that each have a connection of their own."""

import multiprocessing
import resource
import time
from dataclasses import replace

from common import loopback_store, progress

from safe_accelerate.hangs.diagnosis.explain import explain
from safe_accelerate.hangs.diagnosis.snapshot import BarrierSite, Collective, Snapshot
from safe_accelerate.hangs.leader import Leader
from safe_accelerate.hangs.sampler import STALL_SECONDS
from safe_accelerate.report.schema import Place
from safe_accelerate.runtime.records import Wait
from safe_accelerate.store import keys
from safe_accelerate.store.client import Address, TcpStore
from safe_accelerate.store.job_store import JobStore
from safe_accelerate.system.clock import Clock
from safe_accelerate.watchdog.watchdog_thread import TICK_SECONDS

ODD_RANK = 77


class CountingStore(TcpStore):
    bytes_moved = 0

    def _exchange(self, requests, read):
        self.bytes_moved += sum(map(len, requests))
        return super()._exchange(requests, read)

    def _read(self, size):
        self.bytes_moved += size
        return super()._read(size)


def snapshot(rank, size):
    op, cause = ("broadcast", "loader") if rank == ODD_RANK else ("barrier", "barrier")
    place = Place("/home/user/project/train.py", 88 if rank == ODD_RANK else 95, "accelerator.wait_for_everyone()")
    history = [Collective(number, "all_reduce", "float32", (6_553_600,)) for number in range(1487, 1503)]
    return Snapshot(
        rank,
        host=f"node{rank // 8}",
        device=f"cuda:{rank % 8}",
        waits=[Wait("0/gloo", 1503, op, [(0, size - 1)], 1.0, 600, 600, 7200, cause=cause, place=place)],
        entered={"0/gloo": 1503},
        collectives={"0/gloo": [*history, Collective(1503, op)]},
        free=False,
        all_blocked=True,
        place=place,
        stack=[f"{place} in main   {place.source}"] * 2,
        barriers=[BarrierSite((place,), 10, 0, 9)],
    )


def simulate(address, size, ready, done, traffic):
    """Ranks 1 and up, each polling for a snapshot request as a watchdog does."""
    stores = {rank: JobStore(CountingStore(address, 30), "bench", size) for rank in range(1, size)}
    states, heard = {rank: snapshot(rank, size) for rank in stores}, dict.fromkeys(stores, 0)
    ready.set()
    while not done.is_set():
        next_tick = time.monotonic() + TICK_SECONDS
        for rank, store in stores.items():
            if (request := store.count(keys.SNAPSHOT_REQUEST)) != heard[rank]:
                heard[rank] = states[rank].request = request
                store.get_many([keys.STOP_REQUEST, keys.QUESTIONS, keys.STACKS_REQUEST, keys.RANK0_EXIT_SNAPSHOT])
                store.set(keys.SNAPSHOT.format(rank), states[rank].encode())
        time.sleep(max(next_tick - time.monotonic(), 0))
    traffic.value = sum(store.client.bytes_moved for store in stores.values())


def diagnose(size):
    server = loopback_store()
    address, context = Address("127.0.0.1", server.port), multiprocessing.get_context("spawn")
    ready, done, traffic = context.Event(), context.Event(), context.Value("q")
    ranks = context.Process(target=simulate, args=(address, size, ready, done, traffic))
    ranks.start()
    ready.wait()
    clock = Clock(60, counts_as=60)
    store, leader, own = JobStore(CountingStore(address, 30), "bench", size), Leader(0, clock), snapshot(0, size)
    began, finding, rounds = time.monotonic(), None, 0
    time.sleep(STALL_SECONDS + TICK_SECONDS)  # until a rank notices that it is stalled
    while finding is None:
        clock.tick()
        if leader.is_due(store):
            job, rounds = leader.collect(store, lambda request: replace(own, request=request)), rounds + 1
            finding = job and leader.confirm(store, job)
        time.sleep(0 if finding else TICK_SECONDS)
    report = explain(job, finding)
    seconds = time.monotonic() - began
    done.set()
    ranks.join()
    assert report.suspects == [ODD_RANK], report
    per_rank = (traffic.value + store.client.bytes_moved) / size / rounds / 1024
    lines = len(str(report).splitlines())
    return {"value": seconds, "target": 5, "unit": "s", "kib_per_rank_and_round": per_rank, "report_lines": lines}


def scale():
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]), hard))
    results = {}
    for size in (128, 1024):
        progress(f"{size:,} simulated ranks")
        results[f"diagnosis at {size:,} ranks"] = diagnose(size)
    return results
