"""The settings: `SAFE_ACCELERATE_<NAME>` variables, overridden by `configure()`."""

import contextlib
import difflib
import math
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from .log import say
from .system import supervisor_link

PREFIX = "SAFE_ACCELERATE_"
FEATURES: tuple[str, ...] = (
    "hangs",
    "failures",
    "seed",
    "model",
    "transport",
    "device_map",
    "drift",
    "data",
    "checkpoints",
    "resume",
    "nonfinite",
    "training",
    "straggler",
)
TRANSPORTS = ("auto", "native", "gloo-weights", "gloo")
DEFAULT_MAX_WAIT = 2 * 3600.0
DEFAULT_PROBE_TIMEOUT = 30.0
CALLBACK_SECONDS = 60.0  # for all `on_failure` callbacks together
NOTICE_AFTER = 30.0  # in seconds; a longer wait gets a notice
CONNECT_FACTOR = 10  # NCCL takes a minute to start on some healthy machines
RETRY_FACTOR = 3

_LONGEST_DURATION = 365 * 86400  # far beyond this, timers in torch and the kernel overflow
_DURATION_PART = r"(\d+\.?\d*|\.\d+)\s*(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
# As Slurm writes one: [days-]hours:minutes:seconds, minutes:seconds, or days-hours[:minutes].
_SLURM_DURATION = r"(?:(\d+)-(?=\d))?(\d+)(?::(\d+))?(?::(\d+))?"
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
    on_failure: str | None = None
    on_report: str | None = None
    rescue: bool = False
    resume: bool = False

    @property
    def commands(self) -> dict[str, str]:
        """The commands that run for a failure, by their setting's name. One that is given twice runs once."""
        given = {
            "ON_FAILURE": self.on_failure,
            "ON_REPORT": self.on_report if self.on_report != self.on_failure else None,
        }
        return {name: command for name, command in given.items() if command}

    def in_words(self) -> dict[str, str]:
        """Returns each setting's value as text. A command may contain a secret, so only its first word is given."""
        durations = {
            "TIMEOUT": "each group's own",
            "MAX_WAIT": "2 h, or TIMEOUT if longer",
            "PROBE_TIMEOUT": "by job size",
        }
        found = {
            name: f"{given:g} s" if (given := getattr(self, name.lower())) else it for name, it in durations.items()
        }
        found |= {"TRANSPORT": self.transport, "DISABLE": ",".join(sorted(self.disable)) or "none"}
        switches = ("STRICT", "OBSERVE", "RESCUE", "RESUME")
        found |= {name: "on" if getattr(self, name.lower()) else "off" for name in switches}
        found["REPORT_DIR"] = str(self.report_dir)
        for name in ("ON_FAILURE", "ON_REPORT"):
            program, *arguments = (getattr(self, name.lower()) or "none").split()
            found[name] = program + " ..." * bool(arguments)
        return found

    @property
    def connect_limit(self) -> float:
        """The seconds that NCCL may take to connect once all ranks have arrived.

        It equals the probe's longest limit.
        """
        return (self.probe_timeout or DEFAULT_PROBE_TIMEOUT) * CONNECT_FACTOR * RETRY_FACTOR

    def limit(self, group_timeout: float) -> float:
        """Returns how many seconds a rank may wait on a group while no rank makes progress."""
        return self.timeout or group_timeout

    def longest_wait(self, group_timeout: float) -> float:
        """Returns how many seconds a rank may wait on a group for a rank that is still working."""
        return self.max_wait or max(DEFAULT_MAX_WAIT, self.limit(group_timeout))


def _clean(value: object) -> str:
    """Strips the quotes and spaces that Docker's env files and job templates leave round a value."""
    return str(value).strip().strip("'\"").strip()


def duration(name: str, value: object) -> float:
    """Parses a duration, such as 90, "10m" or "00:30:00", into seconds. Raises a ValueError that mentions `name`."""
    text = _clean(value.total_seconds() if isinstance(value, timedelta) else value).lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        parts = re.findall(_DURATION_PART, text)
        seconds = sum(float(number) * _UNIT_SECONDS.get(unit, _UNIT_SECONDS[unit[0]]) for number, unit in parts)
    elif not text.isdecimal() and (match := re.fullmatch(_SLURM_DURATION, text)):
        days, *fields = match.groups()
        units = (3600, 60, 1) if days or fields[2] else (60, 1, 0)
        seconds = 86400 * int(days or 0) + sum(
            int(field or 0) * unit for field, unit in zip(fields, units, strict=True)
        )
    else:
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
    if not 0 < seconds <= _LONGEST_DURATION:
        raise ValueError(
            f"{name} takes a duration above zero and up to 365d, such as 90, 90s, 10m, 2h or 00:30:00, not {value!r}"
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


def _command(name: str, value: object) -> str | None:
    """Parses a shell command. Quotes around the entire command are removed, unless they enclose a program's path."""
    try:
        words = shlex.split(text := os.fspath(value).strip()) if isinstance(value, str | os.PathLike) else None
    except ValueError as error:
        raise ValueError(f"{name} takes a shell command, and this one cannot be parsed: {error}") from None
    if words is None or "\0" in text:
        raise ValueError(f"{name} takes a shell command, not {value!r}; for a function, call on_failure()")
    if shutil.which(text):
        return shlex.quote(text)
    is_quoted = len(words) == 1 and text[0] == text[-1] in "'\"" and not shutil.which(words[0])
    return (words[0].strip() if is_quoted else text) or None


def _working_directory() -> Path:
    with contextlib.suppress(OSError):  # it may have been deleted
        return Path.cwd()
    return Path()


_COMMANDS = ("on_failure", "on_report")
_PARSERS: dict[str, Callable[[str, object], Any]] = dict.fromkeys(["timeout", "max_wait", "probe_timeout"], duration)
_PARSERS |= {
    "transport": _transport,
    "disable": _features,
    "report_dir": _folder,
}
_PARSERS |= dict.fromkeys(_COMMANDS, _command) | dict.fromkeys(["strict", "observe", "rescue", "resume"], _switch)

current = Settings()
_folder_at_import = _working_directory()  # so that a later chdir does not move the reports
_configured: dict[str, Any] = {}
_unknown_names_seen: set[str] = set()


def switched_on() -> bool:
    """Returns False if the SAFE_ACCELERATE variable turns the package off. Raises ValueError for a bad value."""
    value = os.environ.get("SAFE_ACCELERATE", "")
    return not _clean(value) or _switch("SAFE_ACCELERATE", value)


def _parse(given: Mapping[str, object], spell: Callable[[str], str]) -> dict[str, Any]:
    """Parses the values, and warns of unknown names. `spell` formats a suggested name. None means "not set"."""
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
    """Sets `current` from the environment, with these and all earlier overrides on top.

    A bad value raises ValueError and changes nothing.
    """
    global current
    ours = {name: value for name, value in os.environ.items() if name.startswith(PREFIX)}
    ours.pop(supervisor_link.VARIABLE, None)
    variables = {name: value if name.lower().endswith(_COMMANDS) else _clean(value) for name, value in ours.items()}
    from_environment = _parse(variables if switched_on() else {}, lambda name: PREFIX + name.upper())
    if folder := (given := _parse(overrides, str)).get("report_dir"):
        given["report_dir"] = _working_directory() / folder
    _configured.update(given)
    layers = (*from_environment.items(), *_configured.items())
    chosen = Settings(**{name: value for name, value in layers if value is not None})
    current = replace(chosen, report_dir=_folder_at_import / chosen.report_dir)
