"""A gather over the store that tolerates missing ranks. Each rank posts a value, and any process reads those posted.

Use it for questions that dead or stuck ranks cannot answer. Where all ranks have to agree, see `all_gather.py`.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..system.clock import wait_until
from .job_store import JobStore


@dataclass
class Gather:
    """One JSON value for each rank of the job. Every method may raise StoreLost."""

    store: JobStore
    key: str  # from `keys.py`, with `{}` for the rank

    def post(self, rank: int, value: Any, keeps_the_first: bool = False) -> None:
        """Posts that rank's value. It replaces an earlier one, unless `keeps_the_first`."""
        if keeps_the_first:
            self.store.swap(self.key.format(rank), None, json.dumps(value))
        else:
            self.store.set(self.key.format(rank), json.dumps(value))

    def read(self, ranks: Iterable[int] | None = None) -> dict[int, Any]:
        """Returns the values that are there now, by rank, with one request. `ranks` defaults to all."""
        wanted = list(range(self.store.world_size) if ranks is None else ranks)
        texts = self.store.get_many(map(self.key.format, wanted)) if wanted else []
        return {rank: json.loads(text) for rank, text in zip(wanted, texts, strict=True) if text}

    def collect(self, seconds: float) -> dict[int, Any]:
        """Blocks until all ranks have posted or `seconds` have passed, and returns the posted values by rank."""
        found: dict[int, Any] = {}

        def is_over() -> bool:
            found.update(self.read(rank for rank in range(self.store.world_size) if rank not in found))
            return len(found) == self.store.world_size

        wait_until(is_over, seconds, self.store.world_size)
        return dict(sorted(found.items()))
