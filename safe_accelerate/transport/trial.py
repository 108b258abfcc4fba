"""What one run of the probe showed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..diagnosis.wording import name_ranks

PASSED, CUT_SHORT, INCONCLUSIVE = "passed", "cut short", "inconclusive"
CORRUPT, CRASH, ERROR, UNCONNECTED, TIMEOUT = FAULTS = "corrupt", "crash", "error", "unconnected", "timeout"

# One rank's trouble shows on its peers as trouble further down this list.
_MOST_TELLING_FIRST = (CORRUPT, INCONCLUSIVE, CRASH, ERROR, UNCONNECTED, TIMEOUT, CUT_SHORT, PASSED)


class Result(NamedTuple):
    """One rank's."""

    kind: str
    text: str
    device: str = ""


@dataclass(frozen=True)
class Trial:
    results: Mapping[int, Result]

    @property
    def kind(self) -> str:
        return min((result.kind for result in self.results.values()), key=_MOST_TELLING_FIRST.index)

    @property
    def witnesses(self) -> list[int]:
        kind = self.kind
        return sorted(rank for rank, result in self.results.items() if result.kind == kind)

    @property
    def suspects(self) -> list[int]:
        return self.witnesses if self.kind in FAULTS and 2 * len(self.witnesses) < len(self.results) else []

    def __str__(self) -> str:
        text = self.results[self.witnesses[0]].text
        return text if len(self.witnesses) == len(self.results) else f"{text} on {name_ranks(self.witnesses)}"
