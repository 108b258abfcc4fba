"""`safe-accelerate report`: selects saved reports and prints them."""

import argparse
import json
import os
import sys
from pathlib import Path

from .. import settings
from ..errors import exit_code
from ..failures import pending_command
from ..report import files, history
from ..report.schema import Report
from ..report.text import WIDTH, columns, printable, shorten
from ..system.clock import wait_until

_LATE_REPORT_SECONDS = 2.0  # A killed rank's report is saved a moment after the rank has ended.

Found = list[tuple[Path, Report]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", type=Path, metavar="PATH", help="a report or a folder (default: REPORT_DIR)"
    )
    parser.add_argument("--last", action="store_true", help="only the newest; a failure comes before any warning")
    parser.add_argument("--job", type=_job_id, metavar="ID", help="only those of the scheduler's job with this id")
    parser.add_argument(
        "--exit-code", action="store_true", help="exit with 75 if a retry may help, 70 if not, or 0 with no failure"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--list", action="store_true", help="print one line for each")
    form.add_argument("--hosts", action="store_true", help="print only the suspect hosts, separated by commas")


def _job_id(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the id is empty; is the scheduler's variable set here?")
    return text.strip()


def main(options: argparse.Namespace) -> int:
    """Prints the selected reports, and returns the command's exit code.

    With `--exit-code`, that is the code of the newest failure, if there is one. Otherwise it is 1 if some file could
    not be read, and 0 if all could.
    """
    paths = [path.expanduser() for path in options.paths]
    places = paths or [settings.current.report_dir]
    runs = _supervised_runs(places, options.job)
    is_finished = bool(runs) and runs[-1][-1].is_finished
    if options.exit_code and not is_finished:
        wait_until(lambda: _failures(_read(places, options.job)[0]), _LATE_REPORT_SECONDS)
        # A container may end when this command does, so wait for a killed rank's ON_FAILURE command to finish.
        for _, report in _failures(_read(places, options.job)[0])[:1]:
            pending_command.wait(str(report.get("launch")))
    is_optional = options.exit_code or options.last or options.job  # a job with no finding has made no folder
    places = [path for path in places if path.exists() or path.suffix == ".json" or not is_optional]
    found, problems = _read(places, options.job)
    # A failure after which the job has finished no longer answers for that job.
    overcome = {entry.report_id for run in runs if run[-1].is_finished for entry in run}
    failures = [each for each in _failures(found) if each[1].id not in overcome]
    if options.last or options.hosts:
        found = [each for each in found if each[1].id not in overcome]
    if runs and not (options.json or options.hosts or options.list):
        print(history.table(runs[-1]), end="\n\n" if found else "\n")
    found = (failures or found)[:1] if options.last else found
    for problem in problems:
        print(printable(f"safe-accelerate: {problem}"), file=sys.stderr)
    if found or options.json or options.hosts:
        print(_render(found, options))
    elif not problems and not runs:
        of_job = f" of job {options.job}" if options.job else ""
        print(printable(f"No reports{of_job} in {', '.join(map(str, paths or [settings.current.report_dir]))}."))
    return exit_code(failures[0][1]) if options.exit_code and failures else int(bool(problems))


def _supervised_runs(places: list[Path], job: str | None) -> list[list[history.Entry]]:
    """Returns the attempts of each run under `supervise`, with the run that has ended last at the end."""
    runs = [run for place in places if place.is_dir() for file in history.files_in(place) for run in history.runs(file)]
    return sorted((each for each in runs if job in (None, each[-1].job_id)), key=lambda each: each[-1].ended_at)


def _read(paths: list[Path], job: str | None) -> tuple[Found, list[str]]:
    """Returns the reports, newest first, and a message for each file that could not be read."""
    found, problems = [], []
    for file in (file for path in paths for file in (files.reports_under(path) if path.is_dir() else [path])):
        try:
            found.append((files.made_at(report := files.load(file), file), file, report))
        except (ValueError, OSError) as error:
            problems.append(f"cannot read {file}: {error}")
    found.sort(key=lambda each: each[0], reverse=True)
    return [(file, report) for _, file, report in found if job is None or _is_of(report, job)], problems


def _is_of(report: Report, job: str) -> bool:
    """Returns whether the report belongs to the scheduler's job with this id.

    A requeued Slurm job keeps its id, so from inside that job only the reports of the current run count.
    """
    is_inside = job == os.environ.get("SLURM_JOB_ID")
    return report.get("job_id") == job and (not is_inside or report.get("requeues", 0) == files.requeues())


def _failures(found: Found) -> Found:
    return [(file, report) for file, report in found if report.is_fatal]


def _render(found: Found, options: argparse.Namespace) -> str:
    if options.json:
        return json.dumps([report for _, report in found], indent=1)
    if options.hosts:
        return printable(",".join(sorted({host for _, report in found for host in report.suspect_hosts})))
    if options.list:
        rows = [
            (str(report.get("time") or "")[:19], str(report.get("job_id") or "-"), report.kind, report.summary)
            for _, report in found
        ]
        return "\n".join(shorten(line.lstrip(), WIDTH) for line in columns(rows))
    return "\n\n".join(f"{printable(f'== {file} ({report.kind})')}\n{report}" for file, report in found)
