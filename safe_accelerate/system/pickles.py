"""Reads one plain value from a file that `torch.save` has written, without unpickling anything."""

import pickletools
import zipfile
from pathlib import Path
from typing import Any

from . import signals

_LARGEST_PICKLE = 2**24  # bytes


def value_after(file: Path, key: str) -> Any:
    """Returns the number or string that is stored under `key`, or None if there is none or the file cannot be read."""
    with signals.suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        name = next(each for each in archive.namelist() if each.endswith("/data.pkl"))
        with archive.open(name) as pickle:
            opcodes = pickletools.genops(pickle.read(_LARGEST_PICKLE))
        values = (value for opcode, value, _ in opcodes if not opcode.name.endswith(("PUT", "MEMOIZE")))
        next(value for value in values if value == key)
        return next(values)
    return None
