"""Prints a report's ranks as a table that fits 120 columns."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .text import WIDTH, columns, name_hosts, name_ranks, printable, shorten

_MOST_ROWS_SHOWN = 10
_MOST_PIDS_SHOWN = 4
_WIDEST_STATE, _WIDEST_PLACE = 50, 64
_LEAST_SOURCE = 12

Entry = dict[str, Any]  # of a report's `ranks`


def lines(entries: list[Entry], suspects: Iterable[int]) -> list[str]:
    """Returns the table's lines. Ranks in the same state share a row, and the suspects' rows are the last to be cut."""
    blamed, alike = set(suspects), defaultdict[tuple[object, ...], list[Entry]](list)
    for entry in entries:
        alike[(entry["rank"] in blamed, *_cells(entry))].append(entry)
    rows = sorted(alike.values(), key=lambda row: row[0]["rank"] not in blamed)
    shown = sorted(rows[:_MOST_ROWS_SHOWN], key=lambda row: int(row[0]["rank"]))
    names = [shorten(name_ranks(entry["rank"] for entry in row), 40) for row in shown]
    indent, found = " " * (max(map(len, names), default=0) + 5), []
    heads = [(name, *_cells(row[0])[:2], "|") for name, row in zip(names, shown, strict=True)]
    for row, line in zip(shown, columns(heads), strict=True):
        head, (state, place, source) = line.removesuffix("|"), _cells(row[0])
        if len(head) + _LEAST_SOURCE > WIDTH:  # the line's number must not be cut off
            found += [head[: len(indent)] + state, shorten(f"{indent}{place}   {source}", WIDTH).rstrip()]
        else:
            found.append(shorten(head + source, WIDTH).rstrip())
        found += [shorten(indent + where, WIDTH)] if (where := printable(_where(row))) else []
    if hidden := sum(map(len, rows[_MOST_ROWS_SHOWN:])):
        found.append(f"  and {hidden:,} more ranks, in the full report")
    return list(filter(None, found))


def _cells(entry: Entry) -> tuple[str, str, str]:
    state, file, source = (printable(str(entry.get(key, ""))) for key in ("state", "file", "source"))
    phase = f"{printable(str(entry['phase']))}: " if entry.get("phase") else ""
    place = f"{shorten(os.path.basename(file), _WIDEST_PLACE)}:{printable(str(entry.get('line', 0)))}" if file else ""
    return shorten(phase + state, _WIDEST_STATE + len(phase)), place, source


def _where(row: list[Entry]) -> str:
    """Returns where a row's ranks run, such as "step 15, node07, cuda:1, pid 4242"."""

    def known(key: str) -> list[str]:
        return list(dict.fromkeys(str(entry[key]) for entry in row if entry.get(key) is not None))

    steps = sorted({entry["step"] for entry in row if isinstance(entry.get("step"), int)})
    parts = ["step " + " to ".join(dict.fromkeys([f"{steps[0]:,}", f"{steps[-1]:,}"]))] if steps else []
    parts.append(name_hosts(known("host")))
    if len(row) <= _MOST_PIDS_SHOWN and len(known("host")) == 1:
        pids = known("pid")
        parts += [" ".join(known("device")), f"pid{'s' * (len(pids) > 1)} {' '.join(pids)}" if pids else ""]
    return ", ".join(filter(None, parts))
