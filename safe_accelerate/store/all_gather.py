"""An all-gather over the store. Each member puts a value, and the last to do so gets them all and posts a result."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..report.text import digest
from ..system.clock import wait_until
from . import keys
from .job_store import JobStore

_CANCELLED = "cancelled"  # not JSON, so no result looks like it


class Cancelled(Exception):
    """A member did not come in time, so no member gets a result."""


@dataclass
class AllGather:
    """One all-gather. Either all members that ask get its result, or none does. Requests may raise StoreLost."""

    store: JobStore
    topic: str  # the same on all members, and used only once
    members: Sequence[int] = ()

    def key(self, part: object) -> str:
        return keys.ALL_GATHER.format(self.topic, part)

    def put(self, rank: int, value: Any, note: Any = None) -> tuple[dict[int, Any], dict[int, Any]] | None:
        """Posts this rank's value and note, without waiting for the other members.

        Returns all values and all notes, by rank, to the last member to arrive, and None to the others. Equal values
        are stored once, and are returned as the same object.
        """
        store, name = self.store, digest(text := json.dumps(value))
        store.set(self.key(name), text)
        store.set(self.key(rank), json.dumps([name, note]))
        if store.add(self.key("arrived")) != len(self.members):
            return None
        entries = self._read(self.members)
        values = self._read(list({name for name, _ in entries.values()}))
        store.delete(map(self.key, [*entries, *values, "arrived"]))
        return {each: values[entries[each][0]] for each in entries}, {each: entries[each][1] for each in entries}

    def withdraw(self, rank: int) -> None:
        """Deletes this rank's value and the count of arrivals, for an all-gather that will not complete."""
        if entry := self.store.get(self.key(rank)):
            self.store.delete(map(self.key, [rank, json.loads(entry)[0], "arrived"]))

    def _read(self, parts: Sequence[Any]) -> dict[Any, Any]:
        texts = self.store.get_many(map(self.key, parts))
        return {part: json.loads(text or "") for part, text in zip(parts, texts, strict=True)}

    def post(self, result: Any) -> bool:
        """Posts the result. Returns False if the all-gather has already been cancelled."""
        return self.store.swap(self.key("result"), None, json.dumps(result)) != _CANCELLED

    def cancel(self) -> None:
        """Cancels the all-gather for all members, unless the result has been posted."""
        self.store.swap(self.key("result"), None, _CANCELLED)

    def wait(self, gives_up: Callable[[int], bool]) -> None:
        """Blocks until the result is posted or the all-gather is cancelled.

        Each poll calls `gives_up` with the number of members that have arrived, and cancels if that returns True.
        """

        def has_ended() -> bool:
            result, arrived = self.store.get_many([self.key("result"), self.key("arrived")])
            if result is None and gives_up(int(arrived or 0)):
                self.cancel()
            return result is not None

        wait_until(has_ended, ranks=len(self.members))

    def peek(self) -> list[Any]:
        """Returns a list with the result, which is None if cancelled, or an empty list. It may be called repeatedly."""
        text = self.store.get(self.key("result"))
        return [] if text is None else [None if text == _CANCELLED else json.loads(text)]

    def result(self) -> Any:
        """Returns the result without waiting, or raises Cancelled if there is none. The last reader deletes it."""
        result = self.store.get(self.key("result"))
        if result is not None and self.store.add(self.key("readers")) == len(self.members):
            self.store.delete([self.key("result"), self.key("readers")])
        if result is None or result == _CANCELLED:
            raise Cancelled
        return json.loads(result)
