"""Tells a torn checkpoint from a whole one, by its files' headers. Nothing is unpickled."""

import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from ..compat import checkpoint_files
from ..system import signals
from . import merge

_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit


def is_cut_short(path: Path) -> bool:
    """False for a file of a kind that we do not know."""
    try:
        if path.suffix not in (".json", ".safetensors", ".bin", ".pt", ".pth", ".pkl") or not path.is_file():
            return False
        with path.open("rb") as file:
            if not (start := file.read(8)):
                return True
            if path.suffix == ".json":
                json.loads(start + file.read())
            elif path.suffix == ".safetensors":
                header = json.loads(file.read(min(int.from_bytes(start, "little"), _MOST_HEADER_BYTES)))
                ends = (each["data_offsets"][1] for name, each in header.items() if name != "__metadata__")
                return bool(file.tell() + max(ends, default=0) > path.stat().st_size)
            return start.startswith(b"PK") and not zipfile.is_zipfile(file)
    except ValueError:
        return True
    except (OSError, AttributeError, LookupError, TypeError):
        return False


def flaws(folder: Path, needed: Sequence[str]) -> list[str]:
    """In words. `needed` holds a pattern for each file that the load cannot do without."""
    names = sorted(merge.names_under(folder))
    missing = [each for each in needed if not any(folder.glob(each))]
    has_weights = any(map(checkpoint_files.may_hold_weights, names))
    found = [f"{name} is cut short" for name in names if is_cut_short(folder / name)]
    return (
        found + [f"{each.replace('*', '')} is missing" for each in missing] + ["it has no weights"] * (not has_weights)
    )


def newest_whole(torn: Path, needed: Sequence[str]) -> Path | None:
    """Of the folders beside it whose names differ only in a number."""
    pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", torn.name))))
    with signals.suppress(OSError):
        others = [each for each in torn.parent.iterdir() if pattern.fullmatch(each.name) and each.name != torn.name]
        others.sort(key=lambda each: list(map(int, re.findall(r"\d+", each.name))), reverse=True)
        return next((each for each in others if each.is_dir() and not flaws(each, needed)), None)
    return None
