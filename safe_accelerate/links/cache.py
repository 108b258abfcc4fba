"""Keeps the results of link probes: this process's in `Link`, and earlier ones in a small file for each key.

A missing or damaged file is not an error. It only causes a new probe.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..system import disk, signals
from ..system.atomic import write_atomically
from .workarounds import NcclEnv

VERSION = 1
_LARGEST_FILE = 2**16
_DAY = 86400
_SOUND_LIFETIME, _REPAIR_LIFETIME = 7 * _DAY, _DAY  # A workaround costs speed, so it expires sooner.


class CachedResult(NamedTuple):
    """The workaround that a link needs, and a description of the link's fault."""

    env: NcclEnv  # empty for a healthy link
    fault: str = ""


def _path(key: str) -> Path:
    return disk.cache_folder() / f"link-{key}.json"


def load(key: str) -> CachedResult | None:
    """Returns the result saved under `key`, or None if it is missing, expired or unreadable."""
    with signals.suppress(OSError, ValueError, RecursionError, OverflowError):
        path = _path(key)
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
            match json.loads(path.read_bytes()):
                case {"version": version, "key": named, "time": int(made), "cure": dict(env), "fault": str(fault)}:
                    fresh = abs(time.time() - made) < (_REPAIR_LIFETIME if env or fault else _SOUND_LIFETIME)
                    if (version, named) == (VERSION, key) and fresh and all(isinstance(v, str) for v in env.values()):
                        return CachedResult(env, fault)
    return None


def save(key: str, cached: CachedResult) -> None:
    """Saves a result, and deletes cache files that are over a week old. File system errors are ignored.

    The write is atomic, because other jobs read and write the same file.
    """
    with signals.suppress(OSError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {"version": VERSION, "key": key, "time": int(time.time()), "cure": cached.env, "fault": cached.fault}
        write_atomically(path, json.dumps(stored))
        for other in path.parent.glob("link-*"):
            if time.time() - other.stat().st_mtime > _SOUND_LIFETIME:
                other.unlink()


def drop(key: str) -> None:
    with signals.suppress(OSError):
        _path(key).unlink()


@dataclass
class Link:
    """What this process knows of the link between its GPUs."""

    # Written by startup.py. NCCL reads its settings once, so these hold for the life of the process.
    result: CachedResult | None = None
    cache_keys: tuple[str, ...] = ()
    nccl_has_started: bool = False
    # Written by hooks.py, about the latest default group.
    is_repaired: bool = False
    is_on_gloo: bool = False
