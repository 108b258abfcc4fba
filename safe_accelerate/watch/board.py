"""Our corner of the store: the keys of one attempt of one job.

attempt                   its id and size, written by rank 0; the store outlives an elastic restart
knocks                    counts ranks that asked for the id, so that each can tell a fresh answer
<id>/seat/<rank>, seats   who has joined
<id>/bell                 the one key that every rank polls; whoever needs the ranks' attention adds to it
<id>/snapshot/<rank>      the rank's answer to the bell
<id>/querying/<rank>      set while the rank asks CUDA something, which may block it
<id>/reader               the rank that collects the snapshots
<id>/inquiry, stacks      what the reader, and the `status` command, want to know besides
<id>/verdict              the report that stops the job
"""

import json
import os
from collections.abc import Sequence

from ..diagnosis.snapshot import Snapshot
from .store import Store

_ATTEMPT, _KNOCKS = "safe_accelerate/attempt", "safe_accelerate/knocks"


class Board:
    def __init__(self, store: Store, attempt: str, world_size: int) -> None:
        self.store = store
        self.attempt = attempt
        self.world_size = world_size

    @classmethod
    def latest(cls, store: Store) -> "Board | None":
        posted = store.get(_ATTEMPT)
        return cls(store, *json.loads(posted)[:2]) if posted else None

    def key(self, name: str) -> str:
        return f"safe_accelerate/{self.attempt}/{name}"

    def get(self, name: str) -> str | None:
        return self.store.get(self.key(name))

    def get_many(self, names: Sequence[str]) -> list[str | None]:
        return self.store.get_many([self.key(name) for name in names])

    def set(self, name: str, value: str) -> None:
        self.store.set(self.key(name), value)

    def add(self, name: str, amount: int = 1) -> int:
        return self.store.add(self.key(name), amount)

    def count(self, name: str) -> int:
        return int(self.get(name) or 0)  # adding 0 would make a FileStore's file grow

    def swap(self, name: str, expected: str | None, value: str) -> str:
        return self.store.swap(self.key(name), expected, value)

    def delete(self, names: Sequence[str]) -> None:
        self.store.delete([self.key(name) for name in names])

    def is_first(self, name: str) -> bool:
        """True once in the whole job."""
        return self.add(f"once/{name}") == 1

    def ring(self) -> int:
        return self.add("bell")

    def publish(self, snapshot: Snapshot) -> None:
        self.set(f"snapshot/{snapshot.rank}", snapshot.encode())

    def snapshots(self) -> dict[int, Snapshot]:
        posted = self.get_many([f"snapshot/{rank}" for rank in range(self.world_size)])
        return {rank: Snapshot.decode(text) for rank, text in enumerate(posted) if text}


class Handshake:
    """Agrees on the attempt's id, one step at a time. Nobody waits: a peer may not have imported us."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._world_size = world_size
        self._own_id = os.urandom(6).hex()
        self._ticket: int | None = None
        self._answered = -1
        self._everyone_seated = False

    def try_to_join(self, store: Store) -> Board | None:
        if self._rank == 0:
            attempt = self._own_id
        else:
            self._ticket = self._ticket or store.add(_KNOCKS)
            attempt, world_size, answered = json.loads(store.get(_ATTEMPT) or '["", 0, 0]')
            if answered < self._ticket or world_size != self._world_size:
                return None
        board = Board(store, attempt, self._world_size)
        if board.swap(f"seat/{self._rank}", None, self._own_id) != self._own_id:
            return None  # rank 0 is still in the process group that this rank has already left
        board.add("seats")
        return board

    def start_over(self) -> None:
        self._ticket = None

    def answer_knocks(self, board: Board) -> bool:
        """Rank 0's part. Says whether more ranks are expected."""
        if self._rank != 0 or self._everyone_seated:
            return False
        knocks, seats = (int(value or 0) for value in board.store.get_many([_KNOCKS, board.key("seats")]))
        self._everyone_seated = seats >= self._world_size
        if knocks != self._answered and not self._everyone_seated:
            board.store.set(_ATTEMPT, json.dumps([board.attempt, self._world_size, knocks]))
            self._answered = knocks
        return not self._everyone_seated
