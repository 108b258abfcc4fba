"""Lets the ranks tell each other whether they still run, even after they have left their job."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

from ..runtime import state
from ..runtime.records import Membership
from ..store import keys, once
from ..store.client import Address, StoreLost, TcpStore
from ..store.job_store import JobStore
from ..system import processes
from ..system.memory_file import MemoryFile

T = TypeVar("T")
_LOOPBACK = ("127.", "localhost", "::1")


class ExitBoard:
    """Holds a count of the ranks' signs of life, and one note from each rank whose exit is stuck.

    It uses the job's store. Once that has gone, as it does with a rank 0 that hosts it, each rank keeps its part in an
    in-memory file, which only the ranks on its host can read. No method raises StoreLost.
    """

    def __init__(self, member: Membership) -> None:
        self.member = member
        self._may_connect = bool(member.address and member.attempt)
        self._own_store: JobStore | None = None
        self._file: MemoryFile | None = None
        self._name = f"safe_accelerate_exit {member.launch} "
        self._part: dict[str, Any] = {"rank": member.rank, "signs": 0, "note": None}

    @property
    def store(self) -> JobStore | None:
        """The job's store. Once this rank has left the job, the first use opens a new connection."""
        if job := state.current.job:
            return job.store
        if self._own_store is None and self._may_connect and (address := self.member.address):
            try:
                store = JobStore(TcpStore(Address(*address), 1.0), str(self.member.attempt), self.member.world_size)
                self._may_connect = bool(store.get(keys.JOINED.format(self.member.rank)))
                self._own_store = store if self._may_connect else None
                if not self._may_connect:  # Another store has taken its place.
                    store.client.close()
            except StoreLost as error:
                self._may_connect = not error.refused
        return self._own_store

    @property
    def sees_all_ranks(self) -> bool:
        size, address = self.member.world_size, self.member.address
        is_on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size) or os.environ.get("SLURM_NNODES") == "1"
        return size == 1 or is_on_one_host or bool(self.store or (address and address[0].startswith(_LOOPBACK)))

    def give_a_sign(self) -> None:
        """Tells the other ranks that this rank must not be ended yet."""
        self._part["signs"] += 1
        self._ask(lambda store: store.add(keys.STILL_RUNNING), self._write)

    def signs(self) -> int:
        """Returns a number that changes whenever a rank gives a sign."""
        return self._ask(lambda store: store.count(keys.STILL_RUNNING), lambda: sum(it["signs"] for it in self._read()))

    def post(self, note: dict[str, Any]) -> None:
        self._part["note"] = note
        self._ask(lambda store: store.set(keys.STUCK_EXIT.format(self.member.rank), json.dumps(note)), self._write)

    def notes(self) -> dict[int, dict[str, Any]]:
        """Returns the latest note of each other rank that has posted one."""

        def from_store(store: JobStore) -> dict[int, Any]:
            texts = store.get_many(map(keys.STUCK_EXIT.format, range(store.world_size)))
            return {rank: json.loads(text) for rank, text in enumerate(texts) if text}

        found = self._ask(from_store, lambda: {each["rank"]: each["note"] for each in self._read()})
        return {rank: note for rank, note in found.items() if note and rank != self.member.rank}

    def claim_the_report(self) -> bool:
        return self._ask(lambda store: once.claim("stuck exit", store), lambda: True)

    def close(self) -> None:
        self._disconnect()
        file, self._file = self._file, None
        if file:
            file.close()

    def _disconnect(self) -> None:
        store, self._own_store = self._own_store, None
        if store:
            store.client.close()

    def _ask(self, request: Callable[[JobStore], T], on_this_host: Callable[[], T]) -> T:
        try:
            if store := self.store:
                return request(store)
        except StoreLost:
            self._disconnect()
        return on_this_host()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            if self.member.world_size > 1:
                self._file = self._file or MemoryFile(f"{self._name}{os.getpid()}")
                self._file.write(json.dumps(self._part))

    def _read(self) -> list[dict[str, Any]]:
        """Returns the parts of the ranks on this host. The pid in a file's name tells a rank from its children."""
        parts = []
        for pid in processes.of_this_user() if self.member.world_size > 1 else ():
            with contextlib.suppress(OSError, ValueError):
                parts.append(json.loads(MemoryFile.read_from(pid, f"{self._name}{pid}")))
        return parts
