"""Acts on a finding: says it once for the whole job, and stops this rank. Runs on the watchdog's thread alone."""

import logging
import time
from collections.abc import Callable
from typing import NoReturn

from .. import reports, settings
from ..diagnosis import explain, rules
from ..diagnosis.report import Report
from ..diagnosis.snapshot import Scene, Snapshot
from ..diagnosis.wording import digest
from ..messages import contained, say
from . import alarm, stop
from .activity import activity
from .board import Board
from .observer import Observer
from .stop import Verdict

_PRINT_SECONDS = 10.0
_LOOK_SECONDS = 0.25  # between looks at a save that holds up the stop

# Each may add to a report before it is published, or act on it.
report_hooks: list[Callable[[Report], None]] = []


class Speaker:
    def __init__(self, observer: Observer, said: set[str]) -> None:
        self.told_saving = False  # the other ranks last heard that this one is saving
        self._observer, self._job = observer, observer.job
        self._said = said
        self._speak_anyway_at = 0.0

    def _is_new(self, key: str, board: Board | None) -> bool:
        if key in self._said:
            return False
        self._said.add(key)
        return board is None or board.is_first(digest(key))

    def give_notices(self, scene: Scene, board: Board | None) -> None:
        for notice in explain.notices(scene) if "hangs" not in settings.current.disable else ():
            if self._is_new(notice.key, board):
                say(notice.text)

    def conclude(self, scene: Scene, finding: rules.Finding, board: Board | None) -> None:
        if "hangs" in settings.current.disable and finding.kind != "stuck_call":
            return
        if settings.current.observe:
            waits = [stall.wait.place for stall in finding.stalls]
            calls = [scene.live[rank].call for rank in finding.suspects if rank in scene.live]
            if self._is_new(f"{finding.kind} {waits or [call and call.place for call in calls]}", board):
                report = _report(scene, finding)
                report["summary"] += " (OBSERVE is on, so the job is left running)"
                self._announce(report, board)
            activity.verdict_given.set()
            return
        savers = [rank for rank in range(scene.world_size) if rank not in scene.dead and _is_saving(scene.known(rank))]
        able = {rank for rank, snapshot in scene.live.items() if not snapshot.left}.union(savers)
        limit = max((stall.wait.limit for stall in finding.stalls), default=0)
        self.give_verdict(Verdict(_report(scene, finding), len(able), len(savers), min(max(limit, 60), 600)), board)

    def give_verdict(self, verdict: Verdict, board: Board | None, announced: bool = False) -> None:
        """Stop the job, unless another rank is already stopping it."""
        if board and self._job:
            with self._job.tolerating_loss():
                # The rank that won the right to speak may die before it does, so that right runs out.
                now = self._observer.now
                self._speak_anyway_at = self._speak_anyway_at or now + 2 * _PRINT_SECONDS
                if not self._is_new("verdict", board) and now < self._speak_anyway_at:
                    return
                if not announced:
                    self._announce(verdict.report, board)
                board.set("verdict", verdict.encode())
                board.ring()
        elif not announced:
            self._announce(verdict.report, None)
        self.obey(verdict)

    def _announce(self, report: Report, board: Board | None) -> None:
        if self._job:
            report["launch"] = self._job.launch  # a rank that is silent now may find the store gone when it wakes
        if board or not self._job:
            stop.run_briefly(lambda: reports.announce(report, logging.ERROR), _PRINT_SECONDS)
        else:
            stop.run_briefly(
                lambda: reports.announce_unless_saved(report, report["launch"], logging.ERROR), _PRINT_SECONDS
            )

    def obey(self, verdict: Verdict) -> NoReturn:
        began = looked_at = time.monotonic()
        began_at, saving = self._observer.now, self._observer.is_saving()

        def is_saving() -> bool:
            nonlocal looked_at, saving
            alarm.wind_back()
            if time.monotonic() - looked_at >= (_LOOK_SECONDS if saving else 0):
                looked_at = time.monotonic()
                self._observer.expect_questions()
                self._observer.look(began_at + looked_at - began)
                saving = self._observer.is_saving()
            hung = min(self._observer.idle, looked_at - began) > verdict.save_patience
            return saving and not hung and looked_at - began < settings.current.longest_wait(0)

        stop.stop(self._job, verdict, is_saving, self.told_saving or saving)


def _report(scene: Scene, finding: rules.Finding) -> Report:
    report = explain.explain(scene, finding)
    for hook in report_hooks:
        stop.run_briefly(contained("a report hook")(lambda hook=hook: hook(report)), 2.0)
    return Report(report)  # a hook that is stuck must not change it later


def _is_saving(snapshot: Snapshot | None) -> bool:
    return bool(snapshot and snapshot.saving and not snapshot.left)
