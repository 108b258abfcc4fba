"""Printing, saving and reading back reports."""

import contextlib
import fcntl
import itertools
import json
import logging
import os
import re
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from . import settings, signals
from .diagnosis.report import SCHEMA, Report
from .messages import say

LARGEST_REPORT = 32 * 2**20
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID", "JOB_ID")
_SAME_FINDING_SECONDS = 60


def announce(report: Report, level: int = logging.WARNING) -> None:
    """Save the report, then print it. The report learns its `path`."""
    moment = datetime.now().astimezone()
    job_id = next(filter(None, map(os.environ.get, _JOB_ID_VARIABLES)), None)
    report.update(time=moment.isoformat(timespec="milliseconds"), job_id=job_id)
    name = f"{report.kind}-{moment:%Y%m%d-%H%M%S}"
    if job_id:
        name += "-job" + re.sub(r"[^\w.-]", "_", job_id, flags=re.ASCII)[:64]
    try:
        report["path"] = str(_save(report, name))
        ending = f"Full report: {report['path']}"
    except OSError as error:
        signals.let_through(error)
        ending = f"The report could not be saved: {error}"
    say(f"{report}\n{ending}", level)


def announce_unless_saved(report: Report, launch: str, level: int = logging.WARNING) -> None:
    """For ranks that have no store to agree on: the folder decides who speaks, and the rest adopt that report."""
    report["launch"] = launch
    with _locked_folder():
        if saved := next((other for other in _recent_reports() if other.get("launch") == launch), None):
            report.update(saved)
        else:
            announce(report, level)


@contextlib.contextmanager
def _locked_folder() -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        with signals.suppress(OSError):  # with no lock, the worst outcome is a second copy
            settings.current.report_dir.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(settings.current.report_dir, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _recent_reports() -> Iterator[Report]:
    for path in settings.current.report_dir.glob("*.json"):
        with signals.suppress(OSError, ValueError):
            if time.time() - path.stat().st_mtime < _SAME_FINDING_SECONDS:
                yield load(path)


def _save(report: Report, name: str) -> Path:
    """Never overwrite a report, and never leave half of one."""
    folder = settings.current.report_dir
    folder.mkdir(parents=True, exist_ok=True)
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    while True:
        path = folder / f"{next(names)}.json"
        draft = path.with_suffix(".part")
        with contextlib.suppress(FileExistsError), draft.open("x", encoding="ascii") as file:
            try:
                if not path.exists():
                    file.write(json.dumps(report, indent=1))
                    file.flush()
                    return draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)


def made_at(report: Report, path: Path) -> float:
    """Copying a folder changes its files' times, so the report's own comes first."""
    try:
        return datetime.fromisoformat(str(report.get("time"))).timestamp()
    except (ValueError, OverflowError):
        return path.stat().st_mtime


def load(path: Path) -> Report:
    """Read a saved report. Anything else is a ValueError that says what is wrong with it."""
    if not path.is_file():
        raise ValueError("there is no such file" if not path.exists() else "it is not a regular file")
    if (size := path.stat().st_size) > LARGEST_REPORT:
        raise ValueError(f"it is too large for a report ({size:,} bytes; the limit is {LARGEST_REPORT:,})")
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is truncated or is not JSON ({error})") from None
    if not isinstance(found, dict) or type(found.get("schema")) is not int:
        raise ValueError("it is not a safe_accelerate report: it has no schema number")
    if found["schema"] != SCHEMA:
        raise ValueError(f"it has schema {found['schema']} and this version reads {SCHEMA}; upgrade safe_accelerate")
    report = Report(found)
    if flaw := report.flaw():
        raise ValueError(f"it is not a safe_accelerate report: {flaw}")
    return report
