"""Acts on a finding: says it once for the whole job, and stops this rank. Runs on the watchdog's thread alone."""

import logging
from collections.abc import Callable

from .. import background, reports, settings
from ..diagnosis import explain, rules
from ..diagnosis.report import Report
from ..diagnosis.snapshot import JOIN, Scene, Snapshot
from ..diagnosis.stalls import Stall
from ..diagnosis.wording import digest
from ..messages import contained, say
from .activity import activity
from .board import Board
from .observer import Observer
from .stop import Stop, Verdict

_PRINT_SECONDS = 10.0

# Each may add to a report before it is published, or act on it.
report_hooks: list[Callable[[Report], None]] = []


class Speaker:
    def __init__(self, observer: Observer, said: set[str]) -> None:
        self.told_saving = False  # the other ranks last heard that this one is saving
        self.stop: Stop | None = None
        self._observer, self._job = observer, observer.job
        self._said = said
        self._speak_anyway_at = 0.0

    def _is_new(self, key: str, board: Board | None) -> bool:
        if key in self._said:
            return False
        self._said.add(key)
        return board is None or board.is_first(digest(key))

    def give_notices(self, scene: Scene, board: Board | None) -> None:
        for notice in explain.notices(scene) if "hangs" not in settings.current.disable and not self.stop else ():
            if self._is_new(notice.key, board):
                say(notice.text)

    def conclude(self, scene: Scene, finding: rules.Finding, board: Board | None) -> None:
        if self.stop or ("hangs" in settings.current.disable and finding.kind != "stuck_call"):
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
        channels = [self._backend_of(stall) for stall in finding.stalls]
        # Upstream raises for a timeout, a peer that left and a failed start-up.
        may_be_caught = (
            finding.rule not in ("disagree", "ring")
            and bool(finding.stalls)
            and all(map(_ends_in_an_error, finding.stalls, channels))
        )
        verdict = Verdict(_report(scene, finding), len(able), len(savers), limit, channels, may_be_caught)
        self.give_verdict(verdict, board)

    def _backend_of(self, stall: Stall) -> str:
        """The channel's name. A wait for votes stands in for a collective of the default group."""
        default = self._job and stall.wait.ballot and self._job.groups.for_device("cuda")
        return default.name if default else stall.wait.channel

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
            task = background.Task(lambda: reports.announce(report, logging.ERROR))
        else:
            task = background.Task(lambda: reports.announce_unless_saved(report, report["launch"], logging.ERROR))
        task.wait(_PRINT_SECONDS)

    def obey(self, verdict: Verdict) -> None:
        """Returns only if the script may catch the error."""
        if self.stop is None:
            self._said.discard("verdict")  # the script may go on to make another process group
            self.stop = Stop(self._observer, verdict, self.told_saving)
            self.stop.begin()


def _ends_in_an_error(stall: Stall, channel: str) -> bool:
    """We can make a gloo wait raise. A wait in the store raises only at its own timeout, and NCCL aborts."""
    is_due = bool(stall.error) or stall.seconds >= stall.wait.group_timeout
    return channel.endswith("/gloo") or (is_due and (channel == JOIN or channel.endswith("/new")))


def _report(scene: Scene, finding: rules.Finding) -> Report:
    report = explain.explain(scene, finding)
    for hook in report_hooks:
        background.Task(contained("a report hook")(lambda hook=hook: hook(report))).wait(2.0)
    return Report(report)  # a hook that is stuck must not change it later


def _is_saving(snapshot: Snapshot | None) -> bool:
    return bool(snapshot and snapshot.saving and not snapshot.left)
