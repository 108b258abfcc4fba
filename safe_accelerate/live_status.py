"""`safe-accelerate status`: asks a running job's ranks what they are doing, over the job's own store."""

import argparse
import contextlib
import json
import sys
import threading
import time
from typing import Any
from urllib.parse import urlsplit

from .diagnosis import overview
from .diagnosis.snapshot import Scene
from .diagnosis.wording import printable
from .watch import directory
from .watch.board import Board
from .watch.store import Address, StoreLost, TcpStore

_DEFAULT_PORT = 29500
_ANSWER_SECONDS = 1.0
_DEADLINE_SECONDS = 1.4
_WATCH_SECONDS = 1.0


def parse_address(text: str) -> Address:
    text = text.strip()
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"//:{text}" if text.isdecimal() else f"//{text}")
        if text and url.port != 0 and not url.path.strip("/"):
            return Address(url.hostname or "localhost", url.port or _DEFAULT_PORT)
    raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as node17:29500")


def main(address: Address | None, watch: bool, with_stacks: bool, as_json: bool) -> int:
    seen_a_job = False
    while True:
        jobs, problems = _ask_all([address] if address else directory.find_jobs(), with_stacks)
        if watch and jobs and not as_json and sys.stdout.isatty():
            print("\x1b[H\x1b[J", end="")
        if as_json:
            print(json.dumps({"schema": 1, "jobs": jobs}, indent=None if watch else 1), flush=True)
        elif jobs:
            print("\n\n".join(map(overview.render, jobs)), flush=True)
        if not jobs and not problems:
            problems = [
                "found no guarded job of yours with several ranks on this host; for one elsewhere, give HOST:PORT"
            ]
        if seen_a_job and not jobs:
            print("safe-accelerate: the job has ended, or no longer answers", file=sys.stderr)
            return 0
        for problem in problems:
            print(printable(f"safe-accelerate: {problem}"), file=sys.stderr)
        if not (watch and jobs):
            return int(not jobs)
        seen_a_job = True
        time.sleep(_WATCH_SECONDS)


def _ask_all(addresses: list[Address], with_stacks: bool) -> tuple[list[dict[str, Any]], list[str]]:
    """On threads that can be abandoned, since a name lookup has no timeout."""
    jobs: dict[str, dict[str, Any]] = {}
    problems = {address: f"no answer from {address}; its host or its rank 0 may be frozen" for address in addresses}

    def ask(address: Address) -> None:
        try:
            with contextlib.closing(TcpStore(address, _DEADLINE_SECONDS)) as store:
                if (board := Board.latest(store)) is None:
                    problems[address] = f"the job at {address} is still starting, or has not imported safe_accelerate"
                    return
                jobs[board.attempt] = {"address": str(address)} | overview.summarise(_ask(board, with_stacks))
                del problems[address]
        except (StoreLost, ValueError, TypeError) as error:
            problems[address] = f"no job's store answers at {address} ({error})"

    threads = [threading.Thread(target=ask, args=[address], daemon=True) for address in addresses]
    deadline = time.monotonic() + _DEADLINE_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return sorted(jobs.values(), key=lambda job: job["address"]), list(problems.values())


def _ask(board: Board, with_stacks: bool) -> Scene:
    if with_stacks:
        board.set("stacks", str(board.count("bell") + 1))
    bell, deadline = board.ring(), time.monotonic() + _ANSWER_SECONDS
    while True:
        time.sleep(0.1)
        snapshots = board.snapshots()
        live = {rank: snapshot for rank, snapshot in snapshots.items() if snapshot.bell >= bell or snapshot.left}
        if len(live) == board.world_size or time.monotonic() > deadline:
            silent = {rank: snapshot for rank, snapshot in snapshots.items() if rank not in live}
            return Scene(board.world_size, live, dict.fromkeys(silent, _ANSWER_SECONDS), silent)
