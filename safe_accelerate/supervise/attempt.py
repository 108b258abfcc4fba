"""Runs the command once: tracks its ranks, forwards signals, and kills any processes that it leaves behind."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from .. import settings
from ..report import files
from ..report.schema import Report
from ..runtime.records import Membership
from ..store import keys
from ..store.client import Address, StoreLost, TcpStore
from ..store.job_store import JobStore
from . import children
from .inbox import Inbox

_ENDS_THE_JOB = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_SECONDS_FOR_ORPHANED_RANKS = 600.0  # to save, after their launcher has died
_SECONDS_FOR_MONITORS = 2 * settings.CALLBACK_SECONDS
_SECONDS_FOR_HELPERS = 2.0  # for helpers, such as an experiment tracker, to exit after a successful command
_SECONDS_BEFORE_KILL = 5.0
_SECONDS_TO_DIE = 60.0  # A killed process is slow to free its GPU memory, which the next attempt needs.
_SECONDS_FOR_OLD_STORE = 120.0
_RECENT_SECONDS = 45.0  # An error from before `Accelerator()` counts only if the command exits this soon after it.


class Attempt:
    """One run of the command. Its times are on the wall clock."""

    def __init__(self, inbox: Inbox, bystanders: list[psutil.Process]) -> None:
        """`bystanders` are children that the supervisor had from the start, such as a `tee` of its output."""
        self._bystanders = bystanders
        self._inbox, self._pid = inbox, 0
        self.started_at = time.time()
        self.code: int | None = None  # the command's exit code; negative for a signal
        self.told_to_end: int | None = None  # the first signal that told the supervisor to end the job
        self.was_cut_short = False  # That signal came while the command ran.
        self.has_had_a_notice = False  # SIGUSR1 has arrived, which ends the job unless the script handles it.
        self.began: int | None = None  # the step from which this attempt started; None if unknown
        self.ended: int | None = None  # the attempt's latest step; None if it has taken no step
        self.first_step_at = self.last_step_at = 0.0
        self.has_a_rank_left_well = False  # Some rank's script has finished normally since the latest report.
        self.members: list[Membership] = []
        self._offset = 0
        self._ranks: dict[int, psutil.Process] = {}
        self._reports: list[Report] = []
        self._survived: set[str] = set()  # the ids of reports after which the job has trained on
        self._early_error: tuple[float, Report] | None = None
        self._for_the_launcher: int | None = None  # a signal to send to the launcher once its ranks have exited

    def run(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        """Blocks until the command exits, and then ends its remaining processes. Raises OSError if it cannot be run."""
        process = children.start(command, env)
        self._pid = process.pid
        while self.code is None:
            self._listen(0.1 if self._for_the_launcher else 1.0)
            if self._for_the_launcher and not self._live_ranks():
                self._signal_the_command(self._for_the_launcher)
        process.returncode, self._for_the_launcher = self.code, None
        self._clear_up()

    def _listen(self, seconds: float) -> None:
        numbers, messages = self._inbox.wait(seconds)
        for message in messages:
            with contextlib.suppress(KeyError, TypeError, ValueError, psutil.Error):
                self._note(message)
        for number in numbers:
            self._pass_on(number)
        if (code := children.reap().get(self._pid)) is not None:
            self.code = code

    def _wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._listen(0)
        while not condition() and time.monotonic() < deadline:
            self._listen(0.05)

    def _note(self, message: dict[str, Any]) -> None:
        event, now = message["event"], time.time()
        if event == "rank":
            self.members.append(Membership(*message["member"]))
            self._ranks[message["sender"]] = psutil.Process(message["sender"])
        elif event == "first step":
            self._offset, self._early_error = message["offset"], None
            if self.members:  # These may be new ranks, which a launcher or a wrapper has started after a failure.
                self._survived |= {each.id for each in self._reports if each.get("launch") != self.members[-1].launch}
            if not self.first_step_at:
                self.began, self.first_step_at = message["began"], now
        elif event == "step" and message["step"] != self.ended:
            self.ended, self.last_step_at = message["step"], now
            # A report did not end the job if training has continued past the report's step.
            self._survived |= {each.id for each in self._reports if self._step_of(each) + 1 < message["step"]}
            self._reports = [each for each in self._reports if each.id not in self._survived]
        elif event == "left":
            self.has_a_rank_left_well = True
        elif event == "report":
            self._reports.append(Report(message["report"]))
            self.has_a_rank_left_well = False
        elif event == "early error" and not self._is_recent(self._early_error):
            self._early_error = now, Report(message["report"])

    def _is_recent(self, error: tuple[float, Report] | None) -> bool:
        return error is not None and time.time() - error[0] < _RECENT_SECONDS

    def _step_of(self, report: Report) -> int:
        # A preemption's report has the step of its rescue, which counts the earlier attempts' steps too.
        return (report.step or 0) + (0 if report.kind == "preempted" else self._offset)

    # Signals.

    def _live_ranks(self) -> list[psutil.Process]:
        return children.alive(self._ranks.values())

    def _pass_on(self, number: int) -> None:
        """Sends the signal straight to the ranks, because a launcher that got it would kill them within seconds.

        If no rank is alive, the command gets the signal instead. A signal that ends the job is also sent to the command
        once the ranks have exited.
        """
        is_the_end = number in _ENDS_THE_JOB
        self.told_to_end = self.told_to_end or (number if is_the_end else None)
        self.was_cut_short |= is_the_end and self.code is None
        self.has_had_a_notice |= number == signal.SIGUSR1
        if ranks := self._live_ranks():
            children.send(number, ranks)
            self._for_the_launcher = number if is_the_end else self._for_the_launcher
        else:
            self._signal_the_command(number)

    def _signal_the_command(self, number: int) -> None:
        self._for_the_launcher = None
        with contextlib.suppress(OSError):
            if self.code is None:
                os.killpg(self._pid, number)

    # The end.

    def _left(self) -> list[psutil.Process]:
        return children.descendants(leaving_out=self._bystanders)

    def _clear_up(self) -> None:
        """Ends the processes that outlive the command.

        Ranks get SIGTERM and up to ten minutes to save, and monitors get up to two minutes to report. The rest then get
        SIGTERM, and SIGKILL five seconds later. It waits up to a minute for killed processes to exit.
        """
        self._listen(0)
        children.send(signal.SIGTERM, self._live_ranks())
        self._wait_until(lambda: not self._live_ranks(), _SECONDS_FOR_ORPHANED_RANKS)
        children.send(signal.SIGKILL, self._live_ranks())
        self._wait_until(lambda: not any(map(children.is_monitor, self._left())), _SECONDS_FOR_MONITORS)
        self._wait_until(lambda: not self._left(), _SECONDS_FOR_HELPERS * (not self.code))
        children.send(signal.SIGTERM, self._left())
        self._wait_until(lambda: not self._left(), _SECONDS_BEFORE_KILL)

        def kill_the_rest() -> bool:
            children.send(signal.SIGKILL, left := self._left())
            return not left

        self._wait_until(kill_the_rest, _SECONDS_TO_DIE)

    def wait_for_other_nodes(self) -> None:
        """Waits up to two minutes for this attempt's store to close, so that the next attempt does not join it.

        It returns early if the supervisor is told to end.
        """
        member = next((each for each in reversed(self.members) if each.address and each.attempt), None)
        if member and member.address and member.attempt:
            address, attempt = Address(*member.address), member.attempt

            def is_gone() -> bool:
                with contextlib.suppress(StoreLost), contextlib.closing(TcpStore(address, 1.0)) as client:
                    return not JobStore(client, attempt, member.world_size).get(keys.JOINED.format(member.rank))
                return True

            self._wait_until(lambda: self.told_to_end or is_gone(), _SECONDS_FOR_OLD_STORE)

    def pause(self, seconds: float) -> None:
        """Waits for so long, or until the supervisor is told to end."""
        self._wait_until(lambda: self.told_to_end, seconds)

    def failure(self) -> Report | None:
        """Returns the report of the failure that has ended this attempt, or None if there is none."""
        reports = self._reports or [each for each in self._saved_reports() if each.id not in self._survived]
        # If a rank fails before `Accelerator()`, the launcher stops the others, whose reports then miss the cause.
        are_reports_secondary = all(each.kind in ("preempted", "rank_late") and not each.step for each in reports)
        is_early = self.code and not self.told_to_end and are_reports_secondary
        if self._early_error and self._is_recent(self._early_error) and is_early:
            return self._early_error[1]
        # A launcher may have restarted the ranks by itself. A rank that has lost the store may report a second time.
        latest = [each for each in reports if each.get("launch") == reports[-1].get("launch")]
        found = next((each for each in reversed(latest) if not each.retryable), latest[-1] if latest else None)
        if found and self.ended is not None and found.step is not None:
            # A preempted job finishes the step in which the signal came, and saves that one.
            self.ended = max(self.ended, self._step_of(found), found.rescued_step or 0)
        return found

    def _saved_reports(self) -> list[Report]:
        """Returns this attempt's fatal reports from the report folder, oldest first.

        A command such as `srun` starts ranks on other hosts, from where they cannot reach the supervisor's socket.
        """
        found = []
        for path in settings.current.report_dir.glob("*.json"):
            with contextlib.suppress(OSError, ValueError):
                report = files.load(path) if path.stat().st_mtime >= self.started_at - _RECENT_SECONDS else None
                if report and report.is_fatal and files.made_at(report, path) >= self.started_at:
                    found.append(report)
        launches = {each.launch for each in self.members}
        ours = [each for each in found if each.get("launch") in launches or each.get("supervisor") == self._inbox.name]
        return sorted(ours, key=lambda each: str(each.get("time")))
