"""Stores a supervised job's attempts beside its reports, as one line of JSON each, and formats them as a table."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from .text import WIDTH, columns, name_seconds, shorten

_PATTERN = "attempts-{}.jsonl"


@dataclass
class Entry:
    """One attempt. Its times are Unix timestamps."""

    job_id: str | None
    started_at: float
    ended_at: float
    first_step_at: float | None
    last_step_at: float | None
    began: int | None  # the step from which the attempt started; None if unknown
    ended: int | None  # the attempt's last step; None if it took no step
    why: str
    report_id: str | None  # of its failure
    is_finished: bool


def file_of(folder: Path, job: str) -> Path:
    return folder / _PATTERN.format(job)


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.rglob(_PATTERN.format("*")))


def append(file: Path, entry: Entry) -> None:
    with file.open("a", encoding="utf-8") as text:
        text.write(json.dumps(dataclasses.asdict(entry)) + "\n")


def _read(file: Path) -> list[Entry]:
    """Returns the file's entries. It skips truncated lines and ignores unknown keys."""
    entries, names = [], [each.name for each in dataclasses.fields(Entry)]
    with contextlib.suppress(OSError):
        for line in file.read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                found = json.loads(line)
                entries.append(Entry(*(found[name] for name in names)))
    return entries


def runs(file: Path) -> list[list[Entry]]:
    """Returns the file's attempts, grouped into runs. Each run ends with a finished attempt, but the last may not."""
    found: list[list[Entry]] = []
    for entry in _read(file):
        if not found or found[-1][-1].is_finished:
            found.append([])
        found[-1].append(entry)
    return found


def _cost(entry: Entry, later: list[Entry]) -> str:
    """Describes the cost of an attempt's failure: the steps repeated, and the time taken to return to the same step."""
    following = next((each for each in later if each.first_step_at), None)
    if entry.ended is None or not (entry.last_step_at and following and following.first_step_at):
        return ""
    seconds = following.first_step_at - entry.last_step_at
    if following.began is None:
        return f"lost {name_seconds(seconds)}"
    steps, taken = max(entry.ended - following.began, 0), entry.ended - (entry.began or 0)
    seconds += steps * (entry.last_step_at - (entry.first_step_at or 0)) / max(taken - 1, 1)
    return f"lost {steps:,} step{'s' * (steps != 1)} and {name_seconds(seconds)}"


def table(entries: list[Entry]) -> str:
    """Returns a sentence on whether the job has finished, and then one line for each attempt."""
    count, last = len(entries), entries[-1]
    attempts = "its first attempt" if count == 1 else f"{count:,} attempts"
    took = name_seconds(last.ended_at - entries[0].started_at)
    headline = f"The job {'has finished' if last.is_finished else 'has not finished'}, after {attempts} and {took}."
    rows = [
        (
            f"attempt {number}",
            "no step" if each.ended is None else f"steps {each.began or 0:,} to {each.ended:,}",
            _cost(each, entries[number:]),
            each.why,
        )
        for number, each in enumerate(entries, 1)
    ]
    return "\n".join([headline, *(shorten(line, 2 * WIDTH) for line in columns(rows))])
