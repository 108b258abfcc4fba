"""Verdicts of earlier probes, one small file each. Any trouble with a file only means that the probe runs again."""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from .. import signals
from .ladder import Cure

VERSION = 1
_LARGEST_FILE = 2**16
_DAY = 86400
_SOUND_LIFETIME, _REPAIR_LIFETIME = 7 * _DAY, _DAY  # a repair costs speed, so it is questioned sooner


class Verdict(NamedTuple):
    cure: Cure  # empty for a sound link
    fault: str = ""


def _path(key: str) -> Path:
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):  # anything else would land in the job's folder
            return Path(base, "safe_accelerate", f"link-{key}.json")
    raise FileNotFoundError("there is no cache folder")


def load(key: str) -> Verdict | None:
    with signals.suppress(OSError, ValueError, RecursionError, OverflowError):
        path = _path(key)
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
            match json.loads(path.read_bytes()):
                case {"version": version, "key": named, "time": int(made), "cure": dict(cure), "fault": str(fault)}:
                    fresh = abs(time.time() - made) < (_REPAIR_LIFETIME if cure or fault else _SOUND_LIFETIME)
                    if (version, named) == (VERSION, key) and fresh and all(isinstance(v, str) for v in cure.values()):
                        return Verdict(cure, fault)
    return None


def save(key: str, verdict: Verdict) -> None:
    """Whole or not at all, since other jobs read and write the same file."""
    with signals.suppress(OSError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix="link-", suffix=".part", delete=False) as draft:
            json.dump({"version": VERSION, "key": key, "time": int(time.time()), **verdict._asdict()}, draft)
        try:
            os.replace(draft.name, path)
        except OSError:
            os.unlink(draft.name)
        for other in path.parent.glob("link-*"):
            if time.time() - other.stat().st_mtime > _SOUND_LIFETIME:
                other.unlink()


def drop(key: str) -> None:
    with signals.suppress(OSError):
        _path(key).unlink()
