"""The settings: `SAFE_ACCELERATE_<NAME>` variables, overridden by `configure()`."""

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from .log import say

PREFIX = "SAFE_ACCELERATE_"
FEATURES = ("hangs", "seed", "model", "transport", "device_map", "drift", "data")
TRANSPORTS = ("auto", "native", "gloo-weights", "gloo")
DEFAULT_MAX_WAIT = 2 * 3600.0
DEFAULT_PROBE_TIMEOUT = 30.0
CALLBACK_SECONDS = 60.0  # for all `on_failure` callbacks together
NOTICE_AFTER = 30.0  # a wait of that many seconds is spoken of
CONNECT_FACTOR = 10  # NCCL takes a minute to start on some sound machines
RETRY_FACTOR = 3

_LONGEST_DURATION = 365 * 86400  # far beyond this, timers in torch and the kernel overflow
_DURATION_PART = r"(\d+\.?\d*|\.\d+)\s*(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_ON, _OFF = ("1", "true", "yes", "on", "y", "t"), ("0", "false", "no", "off", "n", "f")


@dataclass(frozen=True)
class Settings:
    """The values in force. `docs/settings.md` gives their meaning."""

    timeout: float | None = None
    max_wait: float | None = None
    transport: str = "auto"
    probe_timeout: float | None = None
    strict: bool = False
    observe: bool = False
    disable: frozenset[str] = frozenset()
    report_dir: Path = Path("safe_accelerate_reports")

    @property
    def connect_limit(self) -> float:
        """The longest that NCCL may take to connect ranks that have all come: the most that the probe would allow."""
        return (self.probe_timeout or DEFAULT_PROBE_TIMEOUT) * CONNECT_FACTOR * RETRY_FACTOR

    def limit(self, group_timeout: float) -> float:
        """The longest wait without progress on a group."""
        return self.timeout or group_timeout

    def longest_wait(self, group_timeout: float) -> float:
        """The longest wait for a working rank on a group."""
        return self.max_wait or max(DEFAULT_MAX_WAIT, self.limit(group_timeout))


def _clean(value: object) -> str:
    """Strips the quotes and spaces that Docker's env files and job templates leave round a value."""
    return str(value).strip().strip("'\"").strip()


def duration(name: str, value: object) -> float:
    text = _clean(value.total_seconds() if isinstance(value, timedelta) else value).lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        parts = re.findall(_DURATION_PART, text)
        seconds = sum(float(number) * _UNIT_SECONDS.get(unit, _UNIT_SECONDS[unit[0]]) for number, unit in parts)
    else:
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
    if not 0 < seconds <= _LONGEST_DURATION:
        raise ValueError(
            f"{name} takes a duration above zero and up to 365d, such as 90, 90s, 10m or 2h, not {value!r}"
        )
    return seconds


def _switch(name: str, value: object) -> bool:
    text = _clean(value).lower()
    if text not in _ON + _OFF:
        raise ValueError(f"{name} takes 1, true, yes or on, or else 0, false, no or off, not {value!r}")
    return text in _ON


def _transport(name: str, value: object) -> str:
    text = _clean(value).lower().replace("_", "-")
    if text not in TRANSPORTS:
        raise ValueError(f"{name} takes one of {', '.join(TRANSPORTS)}, not {value!r}")
    return text


def _features(name: str, value: object) -> frozenset[str]:
    text = ",".join(map(str, value)) if isinstance(value, Iterable) and not isinstance(value, str) else str(value)
    chosen = frozenset(re.findall(r"[^\s,;'\"\[\]]+", text.lower().replace("-", "_"))) - {"none"}
    if not chosen <= set(FEATURES):
        raise ValueError(f"{name} takes any of {', '.join(FEATURES)}, separated by commas, not {value!r}")
    return chosen


def _folder(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError(f"{name} takes the path of a folder, not {value!r}")
    return Path(os.path.expanduser(_clean(os.fspath(value))))


_PARSERS: dict[str, Callable[[str, object], Any]] = dict.fromkeys(["timeout", "max_wait", "probe_timeout"], duration)
_PARSERS |= {"transport": _transport, "disable": _features, "report_dir": _folder}
_PARSERS |= {"strict": _switch, "observe": _switch}

current = Settings()
_configured: dict[str, Any] = {}
_unknown_names_seen: set[str] = set()


def switched_on() -> bool:
    value = os.environ.get("SAFE_ACCELERATE", "")
    return not _clean(value) or _switch("SAFE_ACCELERATE", value)


def _parse(given: Mapping[str, object], spell: Callable[[str], str]) -> dict[str, Any]:
    """Parse values by the names that the user typed. None stands for "not set"."""
    parsed = {}
    for typed, value in given.items():
        name = typed.removeprefix(PREFIX).lower()
        if name in _PARSERS:
            parsed[name] = None if value is None or value == "" else _PARSERS[name](typed, value)
        elif typed not in _unknown_names_seen:
            _unknown_names_seen.add(typed)
            nearest = difflib.get_close_matches(name, _PARSERS, n=1, cutoff=0)[0]
            say(f"{typed} is not a setting and is ignored; did you mean {spell(nearest)}?")
    return parsed


def load(**overrides: object) -> None:
    """Read the environment, and lay these and all earlier overrides on top. A bad value changes nothing."""
    global current
    variables = {name: _clean(value) for name, value in os.environ.items() if name.startswith(PREFIX)}
    from_environment = _parse(variables if switched_on() else {}, lambda name: PREFIX + name.upper())
    _configured.update(_parse(overrides, str))
    layers = (*from_environment.items(), *_configured.items())
    current = Settings(**{name: value for name, value in layers if value is not None})
