"""The `safe-accelerate` command."""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from . import __version__, live_status, reports, settings
from .diagnosis.report import Report
from .diagnosis.wording import printable


def main(arguments: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
    options = _parser().parse_args(arguments)
    try:
        if options.command == "doctor":
            from . import doctor

            return doctor.main(options.json)
        if options.command == "status":
            return live_status.main(options.address, options.watch, options.stacks, options.json)
        return _print_reports(options.paths or [settings.current.report_dir], options.json)
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="safe-accelerate")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check this machine's driver, GPUs and links")
    status = commands.add_parser("status", help="show what each rank of a running job is doing")
    status.add_argument(
        "address",
        nargs="?",
        type=live_status.parse_address,
        help="the job's MASTER_ADDR:MASTER_PORT (default: your jobs on this host)",
    )
    status.add_argument("--watch", action="store_true", help="repeat until the job ends")
    status.add_argument("--stacks", action="store_true", help="add every thread's stack")
    report = commands.add_parser("report", help="print saved reports, newest first")
    report.add_argument(
        "paths", nargs="*", type=Path, metavar="PATH", help="a report or a folder (default: REPORT_DIR)"
    )
    for command in (doctor, status, report):
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _print_reports(paths: list[Path], as_json: bool) -> int:
    """A bad file is named on stderr and does not hide the good ones."""
    paths = [path.expanduser() for path in paths]
    files = [file for path in paths for file in (sorted(path.rglob("*.json")) if path.is_dir() else [path])]
    found: list[tuple[float, Path, Report]] = []
    for file in files:
        try:
            report = reports.load(file)
            found.append((reports.made_at(report, file), file, report))
        except (ValueError, OSError) as error:
            print(printable(f"safe-accelerate: cannot read {file}: {error}"), file=sys.stderr)
    found.sort(key=lambda each: each[0], reverse=True)
    if as_json:
        print(json.dumps([report for _, _, report in found], indent=1))
    elif found:
        print("\n\n".join(f"{printable(f'== {file} ({report.kind})')}\n{report}" for _, file, report in found))
    elif not files:
        print(printable(f"No reports in {', '.join(map(str, paths))}."))
    return int(len(found) < len(files))
