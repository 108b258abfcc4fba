"""The part of the store that belongs to one attempt of one job, and how its ranks agree on that attempt's id."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from . import keys
from .client import Store


@dataclass
class JobStore(Store):
    """A client whose keys all lie under one attempt's prefix."""

    client: Store
    attempt: str
    world_size: int

    @classmethod
    def latest(cls, client: Store) -> "JobStore | None":
        """Returns the store of the attempt that rank 0 has posted most recently, or None."""
        posted = client.get(keys.ATTEMPT)
        return cls(client, *json.loads(posted)[:2]) if posted else None

    def key(self, name: str) -> str:
        return keys.PREFIX.format(self.attempt) + name

    def set(self, key: str, value: str) -> None:
        self.client.set(self.key(key), value)

    def add(self, key: str, amount: int = 1) -> int:
        return self.client.add(self.key(key), amount)

    def count(self, name: str) -> int:
        """Returns the value of a counter, or 0 if the key is missing."""
        return int(self.get(name) or 0)  # adding 0 would make a FileStore's file grow

    def compare_set(self, requests: Sequence[tuple[str, str, str]]) -> list[str]:
        return self.client.compare_set([(self.key(name), old, new) for name, old, new in requests])

    def delete(self, names: Iterable[str]) -> None:
        self.client.delete(map(self.key, names))


class Handshake:
    """Lets the ranks agree on the attempt's id, which rank 0 chooses.

    The watchdog polls it, and no method waits for another rank, because a peer may not have imported us.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._own_id = os.urandom(6).hex()
        self._request: int | None = None
        self._answered = -1
        self._all_have_joined = False

    def try_to_join(self, client: Store) -> JobStore | None:
        """Returns the attempt's store, or None if rank 0 has not yet answered this rank's request."""
        attempt = self._own_id
        if self._rank:
            self._request = self._request or client.add(keys.JOIN_REQUESTS)
            attempt, world_size, answered = json.loads(client.get(keys.ATTEMPT) or '["", 0, 0]')
            if answered < self._request or world_size != self._world_size:
                return None
        store = JobStore(client, attempt, self._world_size)
        if store.swap(keys.JOINED.format(self._rank), None, self._own_id) != self._own_id:
            return None  # rank 0 is still in the process group that this rank has already left
        if store.add(keys.JOINED_COUNT) == self._world_size:
            client.set(keys.ALL_HAVE_JOINED, "1")
        return store

    def start_over(self) -> None:
        """Makes the next `try_to_join` send a new request, after the connection was lost."""
        self._request = None

    def answer_join_requests(self, store: JobStore) -> bool:
        """Posts the attempt's id for the ranks that have asked, on rank 0. Returns whether more ranks are expected."""
        if self._rank != 0 or self._all_have_joined:
            return False
        counts = store.client.get_many([keys.JOIN_REQUESTS, store.key(keys.JOINED_COUNT)])
        requests, joined = (int(value or 0) for value in counts)
        self._all_have_joined = joined >= self._world_size
        if requests != self._answered and not self._all_have_joined:
            store.client.set(keys.ATTEMPT, json.dumps([store.attempt, self._world_size, requests]))
            self._answered = requests
        return not self._all_have_joined
