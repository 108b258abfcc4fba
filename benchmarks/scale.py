"""The real reader and rules, on a real store, against simulated ranks that each have a connection of their own."""

import multiprocessing
import resource
import time
from dataclasses import replace

from common import loopback_store, progress

from safe_accelerate.diagnosis.explain import explain
from safe_accelerate.diagnosis.report import Place
from safe_accelerate.diagnosis.snapshot import BarrierSite, Collective, Snapshot, Wait
from safe_accelerate.watch.board import Board
from safe_accelerate.watch.observer import STALL_SECONDS
from safe_accelerate.watch.reader import Reader
from safe_accelerate.watch.store import Address, TcpStore
from safe_accelerate.watch.watchdog import TICK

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
    """Ranks 1 and up, each listening for the bell as a watchdog does."""
    boards = {rank: Board(CountingStore(address, 30), "bench", size) for rank in range(1, size)}
    states, heard = {rank: snapshot(rank, size) for rank in boards}, dict.fromkeys(boards, 0)
    ready.set()
    while not done.is_set():
        next_tick = time.monotonic() + TICK
        for rank, board in boards.items():
            if (bell := board.count("bell")) != heard[rank]:
                heard[rank] = states[rank].bell = bell
                board.get_many(["verdict", "inquiry", "stacks", "host left"])
                board.publish(states[rank])
        time.sleep(max(next_tick - time.monotonic(), 0))
    traffic.value = sum(board.store.bytes_moved for board in boards.values())


def diagnose(size):
    server = loopback_store()
    address, context = Address("127.0.0.1", server.port), multiprocessing.get_context("spawn")
    ready, done, traffic = context.Event(), context.Event(), context.Value("q")
    ranks = context.Process(target=simulate, args=(address, size, ready, done, traffic))
    ranks.start()
    ready.wait()
    board, reader, own = Board(CountingStore(address, 30), "bench", size), Reader(0), snapshot(0, size)
    began, finding, rounds = time.monotonic(), None, 0
    time.sleep(STALL_SECONDS + TICK)  # until a rank notices that it is stalled
    while finding is None:
        if reader.is_due(board, now := time.monotonic(), urgent=False):
            scene, rounds = reader.read(board, lambda bell: replace(own, bell=bell), now, formed=True), rounds + 1
            finding = scene and reader.judge(board, scene, now)
        time.sleep(0 if finding else TICK)
    report = explain(scene, finding)
    seconds = time.monotonic() - began
    done.set()
    ranks.join()
    assert report.suspects == [ODD_RANK], report
    per_rank = (traffic.value + board.store.bytes_moved) / size / rounds / 1024
    lines = len(str(report).splitlines())
    return {"value": seconds, "target": 5, "unit": "s", "kib_per_rank_and_round": per_rank, "report_lines": lines}


def scale():
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]), hard))
    results = {}
    for size in (128, 1024):
        progress(f"{size:,} simulated ranks")
        results[f"diagnosis at {size:,} ranks"] = diagnose(size)
    return results
