"""The `safe-accelerate` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import __version__, settings
from ..report import files
from ..report.schema import Report
from ..report.text import printable
from ..system import signals
from . import doctor, status


def main(arguments: Sequence[str] | None = None) -> int:
    signals.die_of_a_closed_pipe()  # for `| head`
    options = _parser().parse_args(arguments)
    try:
        if options.command == "doctor":
            return doctor.main(options.json)
        if options.command == "status":
            return status.main(options.address, options.watch, options.stacks, options.json)
        return _print_reports(options.paths or [settings.current.report_dir], options.json)
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="safe-accelerate")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    doctor_parser = commands.add_parser("doctor", help="check this machine's driver, GPUs and links")
    status_parser = commands.add_parser("status", help="show what each rank of a running job is doing")
    status_parser.add_argument(
        "address",
        nargs="?",
        type=status.parse_address,
        help="the job's MASTER_ADDR:MASTER_PORT (default: your jobs on this host)",
    )
    status_parser.add_argument("--watch", action="store_true", help="repeat until the job ends")
    status_parser.add_argument("--stacks", action="store_true", help="add every thread's stack")
    report_parser = commands.add_parser("report", help="print saved reports, newest first")
    report_parser.add_argument(
        "paths", nargs="*", type=Path, metavar="PATH", help="a report or a folder (default: REPORT_DIR)"
    )
    for command in (doctor_parser, status_parser, report_parser):
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _print_reports(paths: list[Path], as_json: bool) -> int:
    """Prints saved reports. A bad file is named on stderr and does not hide the good ones."""
    paths = [path.expanduser() for path in paths]
    listed = [file for path in paths for file in (sorted(path.rglob("*.json")) if path.is_dir() else [path])]
    found: list[tuple[float, Path, Report]] = []
    for file in listed:
        try:
            found.append((files.made_at(report := files.load(file), file), file, report))
        except (ValueError, OSError) as error:
            print(printable(f"safe-accelerate: cannot read {file}: {error}"), file=sys.stderr)
    found.sort(key=lambda each: each[0], reverse=True)
    if as_json:
        print(json.dumps([report for _, _, report in found], indent=1))
    elif found:
        print("\n\n".join(f"{printable(f'== {file} ({report.kind})')}\n{report}" for _, file, report in found))
    elif not listed:
        print(printable(f"No reports in {', '.join(map(str, paths))}."))
    return int(len(found) < len(listed))
