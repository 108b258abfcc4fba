"""The `safe-accelerate` command."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence

from .. import __version__, settings
from ..errors import EXIT_SCRIPT_BUG
from ..log import say
from ..supervise import command as supervise
from ..system import signals
from . import doctor, reports, status


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, or with the process's own, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character that a report holds.
    options = _parser().parse_args(arguments)
    try:
        settings.load()
    except ValueError as error:
        say(str(error), logging.ERROR)
        return EXIT_SCRIPT_BUG
    if options.command == "supervise":
        return supervise.main(options)
    signals.die_of_a_closed_pipe()  # Exit quietly when the output is piped into `head`.
    try:
        if options.command == "doctor":
            return doctor.main(options.json)
        if options.command == "status":
            return status.main(options.address, options.watch, options.stacks, options.json)
        return reports.main(options)
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="safe-accelerate")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    supervise.add_arguments(
        commands.add_parser("supervise", help="run a job, and start it again until it has finished")
    )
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
    reports.add_arguments(commands.add_parser("report", help="print saved reports, newest first"))
    for command in (doctor_parser, status_parser):
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser
