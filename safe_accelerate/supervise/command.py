"""Runs a job's attempts in a loop, and decides after each attempt whether to restart."""

import argparse
import contextlib
import logging
import os
import shlex
import socket
import time
from pathlib import Path

from .. import settings
from ..errors import EXIT_SCRIPT_BUG, EXIT_WORTH_A_RETRY
from ..log import say
from ..report import files, history
from ..report.schema import Report, Row
from ..report.text import digest, printable
from ..runtime import mode
from ..shutdown import reporting
from ..system import heartbeat, signals, supervisor_link
from . import children
from .attempt import Attempt
from .inbox import Inbox

_ATTEMPTS_THAT_GET_NO_FURTHER = 3  # in a row
_CANNOT_START = (2, 126, 127)  # Python and the shell exit with these for a missing file or wrong arguments.
_TERMINATION_LOG, _TERMINATION_LOG_BYTES = Path("/dev/termination-log"), 4096  # Kubernetes shows it with the pod.


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "safe-accelerate supervise [--max-restarts N] [--retry-exit-code N] -- COMMAND ..."
    parser.add_argument(
        "--max-restarts", "--max_restarts", type=_count, metavar="N", help="default: as long as attempts get further"
    )
    parser.add_argument(
        "--retry-exit-code",
        "--retry_exit_code",
        type=_count,
        action="append",
        default=[],
        metavar="N",
        help="start again after this exit code of the command, whatever the report says; may be repeated",
    )
    parser.add_argument("launch", nargs=argparse.REMAINDER, metavar="COMMAND", help="any command that starts the job")


def _environment(inbox: Inbox) -> dict[str, str]:
    defaults = {f"{settings.PREFIX}{name}": "1" for name in ("RESCUE", "RESUME")}
    given = {name: value for name, value in os.environ.items() if value.strip() or name not in defaults}
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    ours = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), supervisor_link.VARIABLE: inbox.name}
    return defaults | given | ours | {f"{settings.PREFIX}REPORT_DIR": str(settings.current.report_dir)}


def main(options: argparse.Namespace) -> int:
    """Runs the job until it finishes or is not to be restarted.

    Returns the exit code: 0 if the job finished, 70 if a retry cannot help, and 75 if it is worth running again later.
    """
    command = options.launch[options.launch[:1] == ["--"] :]
    if not command:
        say("name the command to run: safe-accelerate supervise -- accelerate launch train.py", logging.ERROR)
        return EXIT_SCRIPT_BUG
    children.adopt_orphans()
    bystanders = children.descendants()
    inbox, entries = Inbox(), list[history.Entry]()
    file = history.file_of(settings.current.report_dir, digest(files.job_id() or [os.getcwd(), command]))
    earlier = next((each for each in history.runs(file)[-1:] if not each[-1].is_finished), [])
    while True:
        attempt = Attempt(inbox, bystanders)
        try:
            attempt.run(command, _environment(inbox))
        except OSError as error:
            return _end(EXIT_SCRIPT_BUG, f"cannot run {shlex.quote(command[0])}: {error.strerror or error}")
        report = _report_of(attempt)
        entries.append(_entry(attempt, report))
        _keep(file, entries[-1], attempt)
        code, reason = _verdict(attempt, report, entries, options)
        if code is None:
            attempt.wait_for_other_nodes()
            if report and report.kind == "checkpoint_fault" and attempt.ended is None:
                say(f"waiting for {heartbeat.SILENCE_SECONDS:g} s, in case that checkpoint is still being written.")
                attempt.pause(heartbeat.SILENCE_SECONDS)  # Only then is a torn checkpoint set aside.
            code = EXIT_WORTH_A_RETRY if attempt.told_to_end else None
        if code is not None:
            table = history.table(earlier + entries)
            return _end(code, "\n".join(filter(None, [table[0].lower() + table[1:], reason])), report)
        say(f"starting attempt {len(earlier) + len(entries) + 1}.")


def _report_of(attempt: Attempt) -> Report | None:
    """Returns the attempt's failure report, or None. Announces the report if no process of the job has done so."""
    report = attempt.failure()
    if not attempt.code:
        # The command exited with 0, but a wrapper such as `train.py | tee log` can hide a rank's death. Other failures
        # do not count, since the script may have caught them.
        is_dead = report and report.retryable and report.kind in ("rank_exited", "preempted")
        return report if is_dead and not attempt.has_a_rank_left_well and mode.may_act() else None
    report = report or _without_a_report(attempt)
    if report and not report.is_announced and not report.get("interrupted"):
        reporting.announce(report, logging.ERROR)
        if reporting.has_command_for(report):
            reporting.run_command(report)
    return report


def _without_a_report(attempt: Attempt) -> Report | None:
    """Creates a report for a command that failed without one. Returns None if the job was told to end."""
    row, code = Row(0, "not heard from", host=socket.gethostname(), step=attempt.ended), attempt.code or 0
    if attempt.told_to_end or attempt.has_had_a_notice:
        return None
    how = f"was killed by {signals.name_of(-code)}" if code < 0 else f"exited with {code}"
    summary, has_started = f"the command {how}, and left no report", bool(attempt.members) or attempt.ended is not None
    is_retryable = has_started or code not in _CANNOT_START
    return Report.of("rank_exited", summary, "See the end of its log.", [row], [], is_retryable)


def _entry(attempt: Attempt, report: Report | None) -> history.Entry:
    why, is_finished = report.summary if report else "finished", not (attempt.code or report or attempt.was_cut_short)
    if not (is_finished or report):
        why = f"ended by {signals.name_of(attempt.told_to_end) if attempt.told_to_end else 'SIGUSR1'}"
    steps = attempt.first_step_at or None, attempt.last_step_at or None, attempt.began, attempt.ended
    report_id = report.id if report else None
    return history.Entry(files.job_id(), attempt.started_at, time.time(), *steps, why, report_id, is_finished)


def _keep(file: Path, entry: history.Entry, attempt: Attempt) -> None:
    """Appends the attempt to the job's history file, unless this node has ranks and rank 0 is not among them.

    A finished attempt is recorded only if the report folder already exists.
    """
    if not attempt.members or any(each.rank == 0 for each in attempt.members):
        with contextlib.suppress(OSError):
            if not entry.is_finished:
                file.parent.mkdir(parents=True, exist_ok=True)
            history.append(file, entry)


def _verdict(
    attempt: Attempt, report: Report | None, entries: list[history.Entry], options: argparse.Namespace
) -> tuple[int | None, str]:
    """Returns the exit code and a sentence that gives the reason. The code is None if the job is to start again."""
    if entries[-1].is_finished:
        return 0, "" if attempt.members else "No process of the job made an Accelerator in a Python with this package."
    if (
        report
        and not report.retryable
        and not report.get("interrupted")
        and attempt.code not in options.retry_exit_code
    ):
        return EXIT_SCRIPT_BUG, "Another attempt would fail in the same way."
    if attempt.told_to_end or not report or (attempt.has_had_a_notice and report.kind == "preempted"):
        return EXIT_WORTH_A_RETRY, "The job was told to end. Run the same command to go on."
    if _attempts_without_progress(entries) >= _ATTEMPTS_THAT_GET_NO_FURTHER:
        return EXIT_WORTH_A_RETRY, f"The last {_ATTEMPTS_THAT_GET_NO_FURTHER} attempts got no further."
    if options.max_restarts is not None and len(entries) > options.max_restarts:
        return EXIT_WORTH_A_RETRY, f"--max-restarts is {options.max_restarts}."
    return None, ""


def _attempts_without_progress(entries: list[history.Entry]) -> int:
    """Returns how many of the latest attempts in a row made no progress.

    An attempt makes progress if it ends at a later step than all earlier attempts, or starts at a later step than the
    previous attempt. The second rule is for jobs with several stages, which count from step 0 in each stage.
    """
    count, furthest, latest_start, previous = 0, 0, 0, None
    for each in entries:
        ended, began = each.ended or 0, each.began or 0
        # If the starting step is unknown, only ending at the same step as the previous attempt shows a crash loop.
        is_further = ended > furthest or began > latest_start or (ended and each.began is None and ended != previous)
        count, previous = 0 if is_further else count + 1, ended
        furthest, latest_start = max(furthest, ended), latest_start if each.ended is None else began
    return count


def _end(code: int, text: str, report: Report | None = None) -> int:
    say(text, logging.ERROR if code else logging.WARNING, on_a_new_line=True)
    if _TERMINATION_LOG.is_file():
        lines = [f"{report.kind}: {report.summary}", report.advice] if report else []
        message = "\n".join(printable(line) for each in [*lines, text] for line in each.split("\n"))
        with contextlib.suppress(OSError):
            cut = message.encode(errors="replace")[:_TERMINATION_LOG_BYTES].decode(errors="ignore")
            _TERMINATION_LOG.write_text(cut, encoding="utf-8")
    return code
