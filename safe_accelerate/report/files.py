"""Saves reports, and reads them back."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from ..system import signals, supervisor_link
from ..system.atomic import write_atomically
from .schema import SCHEMA, Report

LARGEST_REPORT = 32 * 2**20
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID", "JOB_ID")
_SAME_FINDING_SECONDS = 60
_NAME = re.compile(r"[a-z_]+-\d{8}-\d{6}\b")
_LARGEST_RENAMED = 2**20


def save(report: Report, folder: Path) -> None:
    """Saves the report atomically under a new name in `folder`, and sets its `time`, `job_id` and `path`.

    It never overwrites a file. Raises OSError if the folder cannot be written.
    """
    moment = datetime.now().astimezone()
    report.update(time=moment.isoformat(timespec="milliseconds"), job_id=(job := job_id()))
    report.update({"supervisor": name} if (name := os.environ.get(supervisor_link.VARIABLE)) else {})
    report.update({"requeues": requeues()} if requeues() else {})
    name = f"{report.kind}-{moment:%Y%m%d-%H%M%S}"
    if job:
        name += "-job" + re.sub(r"[^\w.-]", "_", job, flags=re.ASCII)[:64]
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = folder / (f"{name}-{number}.json" if number > 1 else f"{name}.json")
        with contextlib.suppress(FileExistsError):
            write_atomically(path, json.dumps(report, indent=1), overwrite=False)
            report["path"] = str(path)
            return


def job_id() -> str | None:
    """Returns the id that the scheduler has given this job, or None."""
    return next(filter(None, map(os.environ.get, _JOB_ID_VARIABLES)), None)


def requeues() -> int:
    """Returns how often Slurm has requeued this job. A requeued job keeps its id."""
    return int(count) if (count := os.environ.get("SLURM_RESTART_COUNT", "")).isdecimal() else 0


def short_path(path: str) -> str:
    """Returns the path relative to the working directory if it lies below that directory, or else unchanged."""
    with signals.suppress(OSError, ValueError):
        return str(Path(path).relative_to(Path.cwd()))
    return path


def reports_under(folder: Path) -> Iterator[Path]:
    """Yields the files below `folder` that have a report's name or keys. A run's folder holds other JSON too."""
    for path in sorted(folder.rglob("*.json")):
        if _NAME.match(path.name):
            yield path
        else:
            with contextlib.suppress(OSError):
                if path.is_file() and path.stat().st_size <= _LARGEST_RENAMED and _has_a_reports_keys(path):
                    yield path


def _has_a_reports_keys(path: Path) -> bool:
    text = path.read_bytes()
    return b'"schema"' in text and b'"kind"' in text and b'"suspects"' in text


def saved_for(folder: Path, launch: str) -> Report | None:
    """Returns a report of this launch that was saved in `folder` in the last minute, or None."""
    return next((other for other in _recent(folder) if other.get("launch") == launch), None)


@contextlib.contextmanager
def saved_already(folder: Path, launch: str) -> Iterator[Report | None]:
    """Locks the folder, and yields the report that another rank of this launch has just saved, or None.

    This blocks until it gets the lock, and holds the lock for the block, so that only one rank saves a report. If the
    folder cannot be locked, it goes on without the lock.
    """
    with contextlib.ExitStack() as cleanup:
        with signals.suppress(OSError):  # with no lock, the worst outcome is a second copy
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield saved_for(folder, launch)


def _recent(folder: Path) -> Iterator[Report]:
    for path in folder.glob("*.json"):
        with signals.suppress(OSError, ValueError):
            if time.time() - path.stat().st_mtime < _SAME_FINDING_SECONDS:
                yield Report(load(path), path=str(path))


def made_at(report: Report, path: Path) -> float:
    """Returns when the report was made, as a timestamp.

    The report's own `time` is preferred, because copying a folder changes the times of its files.
    """
    try:
        return datetime.fromisoformat(str(report.get("time"))).timestamp()
    except (ValueError, OverflowError):
        return path.stat().st_mtime


def load(path: Path) -> Report:
    """Reads a saved report. Raises ValueError with the reason if the file is not a report, or OSError if unreadable."""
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
