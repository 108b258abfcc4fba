"""A finding, in the form in which it is saved, raised and printed."""

import os
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from .text import columns, name_ranks, printable, shorten

T = TypeVar("T")
SCHEMA = 1
_MOST_ROWS_SHOWN = 10


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    source: str = ""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class Row(NamedTuple):
    """What one rank was doing."""

    rank: int
    state: str
    place: Place | None = None
    host: str | None = None
    device: str | None = None

    @classmethod
    def of(cls, rank: int, state: str, about: Mapping[str, Any]) -> "Row":
        """Makes a row from the host, device and place that the rank has sent."""
        return cls(rank, state, about["place"] and Place(*about["place"]), about["host"], about["device"])


def _key(name: str, kind: Callable[[Any], T]) -> T:
    return cast(T, property(lambda report: kind(report[name])))


class Report(dict[str, Any]):
    """The JSON object of a finding. Its main keys can also be read as attributes."""

    @classmethod
    def of(
        cls,
        kind: str,
        summary: str,
        advice: str,
        rows: Iterable[Row],
        suspects: Iterable[int] = (),
        retryable: bool = False,
        **details: Any,
    ) -> "Report":
        ranks = [
            {"rank": row.rank, "host": row.host, "device": row.device, "state": row.state}
            | (row.place._asdict() if row.place else {})
            for row in sorted(rows, key=lambda row: row.rank)
        ]
        main = {"schema": SCHEMA, "kind": kind, "suspects": sorted(suspects), "summary": summary, "advice": advice}
        return cls(main, retryable=retryable, ranks=ranks, **details)

    kind, summary, advice = _key("kind", str), _key("summary", str), _key("advice", str)
    suspects, ranks = _key("suspects", list[int]), _key("ranks", list[dict[str, Any]])

    @property
    def retryable(self) -> bool:
        return bool(self.get("retryable"))

    def flaw(self) -> str | None:
        """Why an object read from a file is not a report, if it is not."""
        for key, kind in (("kind", str), ("summary", str), ("advice", str), ("suspects", list), ("ranks", list)):
            if not isinstance(self.get(key), kind):
                return f"{key!r} is missing or is not a {kind.__name__}"
        if not all(isinstance(rank, int) for rank in self.suspects):
            return "'suspects' holds something other than ranks"
        if not all(isinstance(entry, dict) and isinstance(entry.get("rank"), int) for entry in self.ranks):
            return "an entry of 'ranks' has no rank"
        return None if isinstance(self.get("stack", []), list) else "'stack' is not a list"

    def __str__(self) -> str:
        stack = [f"  {printable(str(line))}" for line in self.get("stack", [])]
        advice = [
            wrapped
            for line in self.advice.split("\n")
            for wrapped in textwrap.wrap(printable(line), 118, break_long_words=False, break_on_hyphens=False)
        ]
        blocks = [[printable(self.summary)], self._table(), stack, advice]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _table(self) -> list[str]:
        """Ranks in the same state share a row, and the suspects' rows are the last to be cut."""
        alike: defaultdict[tuple[str, str, str], list[int]] = defaultdict(list)
        for entry in self.ranks:
            state, file, source = (str(entry.get(key, "")) for key in ("state", "file", "source"))
            place = str(Place(file, entry.get("line", 0))) if file else ""
            alike[shorten(state, 90), place, shorten(source, 80)].append(entry["rank"])
        suspects = set(self.suspects)
        rows = sorted(alike.items(), key=lambda row: suspects.isdisjoint(row[1]))
        shown = sorted(rows[:_MOST_ROWS_SHOWN], key=lambda row: row[1])
        lines = columns([(name_ranks(ranks), *cells) for cells, ranks in shown])
        if hidden := sum(len(ranks) for _, ranks in rows[_MOST_ROWS_SHOWN:]):
            lines.append(f"  and {hidden:,} more ranks, in the full report")
        return lines


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks that differ from the commonest value; none on a tie."""
    by_value: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, value in values.items():
        by_value[value].append(rank)
    by_size = sorted(by_value.values(), key=len, reverse=True)
    if len(by_size) < 2 or len(by_size[0]) == len(by_size[1]):
        return []
    return sorted(rank for ranks in by_size[1:] for rank in ranks)
