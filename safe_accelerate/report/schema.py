"""Defines the report, which is the form in which a finding is saved, raised and printed."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from . import table
from .text import WIDTH, printable, shorten, wrapped

T = TypeVar("T")
SCHEMA = 1
_PREFIX = "safe_accelerate: "
_FATAL_KINDS = ("collective_mismatch", "model_mismatch", "rank_exited", "rank_late", "rank_frozen", "stuck_call")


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
    pid: int | None = None
    step: int | None = None
    phase: str = ""  # of Trainer or a loader: data, step, evaluate or save

    @classmethod
    def decode(cls, raw: list[Any]) -> "Row":
        return cls(*raw)._replace(place=raw[2] and Place(*raw[2]))

    def as_entry(self) -> dict[str, Any]:
        """Returns this row as an entry of a report's `ranks` list."""
        entry = {name: getattr(self, name) for name in ("rank", "host", "device", "pid", "step", "state")}
        return entry | ({"phase": self.phase} if self.phase else {}) | (self.place._asdict() if self.place else {})

    @classmethod
    def of(cls, rank: int, state: str, about: Mapping[str, Any]) -> "Row":
        """Makes a row from `about`, which is what `stacks.about_this_rank` returned on that rank."""
        place = about["place"] and Place(*about["place"])
        return cls(rank, state, place, about["host"], about["device"] or None, about.get("pid"), about.get("step"))


def _key(name: str, kind: Callable[[Any], T]) -> T:
    """Returns a property that reads a report's key `name` and converts the value to `kind`."""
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
        """Makes a report. Its `step` and `suspect_hosts` come from the rows, and `details` add or replace keys."""
        ranks, suspects = [row.as_entry() for row in sorted(rows, key=lambda row: row.rank)], sorted(suspects)
        by_rank = {entry["rank"]: entry for entry in ranks}
        blamed = [by_rank[rank] for rank in suspects if rank in by_rank]
        steps = (entry["step"] for entry in [*blamed, *ranks] if entry["step"] is not None)
        main = {"schema": SCHEMA, "kind": kind, "suspects": suspects, "summary": summary, "advice": advice}
        main |= {"step": next(steps, None), "suspect_hosts": sorted({entry["host"] for entry in blamed} - {None, ""})}
        return cls(main | {"retryable": retryable, "ranks": ranks} | details)

    kind, summary, advice = _key("kind", str), _key("summary", str), _key("advice", str)
    suspects, ranks = _key("suspects", list[int]), _key("ranks", list[dict[str, Any]])

    @property
    def retryable(self) -> bool:
        return bool(self.get("retryable"))

    @property
    def step(self) -> int | None:
        return self.get("step")

    @property
    def rescued_step(self) -> int | None:
        """The step that a rescue has saved, counted from the start of the job. It is None if nothing was saved."""
        step = rescue.get("step") if isinstance(rescue := self.get("rescue"), dict) else None
        return step if isinstance(step, int) else None

    @property
    def suspect_hosts(self) -> list[str]:
        """Returns the suspects' hosts. A report of version 0.1 lacks this key, so they are then taken from its rows."""
        hosts = self.get("suspect_hosts", [entry.get("host") for entry in self.ranks if entry["rank"] in self.suspects])
        return sorted({host for host in hosts if isinstance(host, str) and host}) if isinstance(hosts, list) else []

    @property
    def is_announced(self) -> bool:
        """Returns whether some process has already saved and printed this report, which sets its `fatal` key."""
        return "fatal" in self

    @property
    def is_fatal(self) -> bool:
        """Returns whether this reports a failure rather than a warning. For version 0.1, the report's kind decides."""
        is_broken_link = self.kind == "transport_fault" and not self.get("repaired")
        return bool(self.get("fatal", self.kind in _FATAL_KINDS or is_broken_link))

    @property
    def id(self) -> str:
        """Returns a string that is the same for every copy of this report."""
        return f"{self.kind} {self.get('time')} {self.get('launch')}"

    def flaw(self) -> str | None:
        """Returns why this object, as read from a file, is not a valid report, or None if it is valid."""
        for key, kind in (("kind", str), ("summary", str), ("advice", str), ("suspects", list), ("ranks", list)):
            if not isinstance(self.get(key), kind):
                return f"{key!r} is missing or is not a {kind.__name__}"
        if not all(isinstance(rank, int) for rank in self.suspects):
            return "'suspects' holds something other than ranks"
        if not all(isinstance(entry, dict) and isinstance(entry.get("rank"), int) for entry in self.ranks):
            return "an entry of 'ranks' has no rank"
        return None if isinstance(self.get("stack", []), list) else "'stack' is not a list"

    def __str__(self) -> str:
        stack = [shorten(f"  {printable(str(line))}", WIDTH) for line in self.get("stack", [])]
        summary = wrapped(printable(self.summary), first_column=len(_PREFIX))
        blocks = [summary, table.lines(self.ranks, self.suspects), stack, wrapped(self.advice)]
        if isinstance(rescue := self.get("rescue"), dict):
            blocks.append(wrapped("\n".join(map(str, [rescue.get("summary", ""), *rescue.get("caveats", ())]))))
        return "\n\n".join("\n".join(block) for block in blocks if block)


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """Returns the ranks whose value differs from the most common value. The list is empty on a tie."""
    by_value: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, value in values.items():
        by_value[value].append(rank)
    by_size = sorted(by_value.values(), key=len, reverse=True)
    if len(by_size) < 2 or len(by_size[0]) == len(by_size[1]):
        return []
    return sorted(rank for ranks in by_size[1:] for rank in ranks)
