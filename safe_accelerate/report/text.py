"""Formats ranks, hosts, durations and the user's text for reports."""

import hashlib
import textwrap
from collections.abc import Iterable

WIDTH = 120
_MOST_RUNS_SHOWN = 6
_MOST_HOSTS_SHOWN = 3


def printable(text: str) -> str:
    """Escapes control characters, so that a path or a source line cannot send commands to the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def runs(ranks: Iterable[int]) -> list[tuple[int, int]]:
    """Returns each run of consecutive ranks as a (first, last) pair."""
    found: list[tuple[int, int]] = []
    for rank in sorted(ranks):
        if found and found[-1][1] == rank - 1:
            found[-1] = (found[-1][0], rank)
        else:
            found.append((rank, rank))
    return found


def name_ranks(ranks: Iterable[int]) -> str:
    """Returns the ranks in words, such as "rank 3" or "ranks 0-2, 7"."""
    spans = runs(ranks)
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans[:_MOST_RUNS_SHOWN])
    if hidden := sum(last - first + 1 for first, last in spans[_MOST_RUNS_SHOWN:]):
        text += f" and {hidden:,} more"
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def name_hosts(hosts: Iterable[str | None]) -> str:
    """Returns the first three distinct hosts, and a count of the rest."""
    known = [host for host in dict.fromkeys(hosts) if host]
    hidden = len(known) - _MOST_HOSTS_SHOWN
    return " ".join(known[:_MOST_HOSTS_SHOWN]) + (f" and {hidden:,} more hosts" if hidden > 0 else "")


def wrapped(text: str, first_column: int = 0) -> list[str]:
    """Wraps text into lines that fit the width, and never breaks a word such as a path.

    `first_column` leaves room for a prefix on the first line.
    """
    wrapper = textwrap.TextWrapper(WIDTH - 2, " " * first_column, break_long_words=False, break_on_hyphens=False)
    return [
        each.lstrip() if first_column else each for line in text.split("\n") for each in wrapper.wrap(printable(line))
    ]


def name_seconds(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 180:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"


def name_bytes(count: float) -> str:
    """Returns a size in binary units, as torch's own errors do."""
    power = next((power for power in (3, 2, 1) if count >= 1024**power), 0)
    value = count / 1024**power
    return f"{value:,.{int(power > 0 and value < 100)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def sentence(text: str) -> str:
    """Returns the text with its first letter in upper case."""
    return text[:1].upper() + text[1:]


def digest(value: object) -> str:
    """Returns a short hash of plain data. Unlike `hash()`, it is the same in every process."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def columns(rows: Iterable[Iterable[str]]) -> list[str]:
    """Returns the rows as indented lines with aligned columns. All rows must have the same number of cells."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [("  " + "   ".join(map(str.ljust, row, widths))).rstrip() for row in cells]
