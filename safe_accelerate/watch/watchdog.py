"""The thread that watches. Four times a second it looks at this rank and listens for the bell."""

import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import background, settings
from ..diagnosis import rules
from ..diagnosis.snapshot import JOIN, Raised, Scene, Snapshot
from ..messages import contain
from . import alarm, ballots, neighbours
from .activity import activity
from .board import Board
from .channel import Channel
from .failsafe import Failsafe
from .job import Job
from .observer import Observer
from .reader import Reader
from .stop import Verdict
from .verdicts import Speaker

TICK = 0.25
_QUICK_TICK = 0.02  # while ranks are joining, or a guard waits for a diagnosis
_JOINING_SECONDS = 3.0
_LONGEST_TICK = 2.5  # a longer gap means that this process was suspended, and that time does not count
_HEARTBEAT_SECONDS = 10.0


class Watchdog:
    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], threading.Event]] = queue.SimpleQueue()
        self._running = True
        self._now = 0.0
        self._said: set[str] = set()
        self._follow(None)
        self.failsafe = Failsafe()
        self._thread = background.Task(self._run, is_loop=True)

    def submit(self, task: Callable[[], object], wait: float = 0.0) -> None:
        """Run `task` on the watchdog's thread, and wait at most this long for it."""
        done = threading.Event()
        self._tasks.put((task, done))
        if wait and not self.failsafe.is_in_charge:
            done.wait(wait)

    def wake(self) -> None:
        self.submit(lambda: None)

    def shut_down(self) -> None:
        self.submit(lambda: setattr(self, "_running", False))
        self._thread.wait(0.5 if self.failsafe.is_in_charge else 2.0)
        self.failsafe.shut_down()

    def _follow(self, job: Job | None) -> None:
        self._job = job
        self._observer = Observer(job, self._querying_the_gpu)
        self.speaker = Speaker(self._observer, self._said)
        self._reader = Reader(job.rank if job else 0)
        self._bell = 0
        self._published_at: float | None = None
        self._contact_at = self._now
        self._last_words: Snapshot | None = None
        self._suspicion_alone: object = None

    def _run(self) -> None:
        clock = next_tick = time.monotonic()
        while self._running:
            try:
                task, done = self._tasks.get(timeout=max(next_tick - time.monotonic(), 0))
            except queue.Empty:
                task = None
            previous, clock = clock, time.monotonic()
            self._now += min(clock - previous, _LONGEST_TICK)
            if activity.job is not self._job or clock >= next_tick or self._is_in_a_hurry():
                self._attempt(self._tick)
                activity.heartbeats += 1
                next_tick = time.monotonic() + (_QUICK_TICK if self._is_in_a_hurry() else TICK)
            if task:
                self._attempt(task)
                done.set()
                del task

    def _attempt(self, function: Callable[[], object]) -> None:
        try:
            function()
        except Exception as error:
            self.failsafe.note_error()
            contain(error, "the watchdog")

    def _is_in_a_hurry(self) -> bool:
        job = self._job
        joining = job and job.expecting_ranks and time.monotonic() - job.started < _JOINING_SECONDS
        return bool(joining or activity.failure or activity.stopping)

    def _tick(self) -> None:
        if activity.job is not self._job:
            self._follow(activity.job)
        job, observer = self._job, self._observer
        alarm.wind_back(activity.patience_left())
        observer.look(self._now)
        if job:
            job.connect()
        if self.speaker.stop:
            self.speaker.stop.tick()
            return
        if job:
            with job.tolerating_loss():
                if board := job.board:
                    self._contact_at = self._now
                    self._listen(job, board)
                    ballots.cast_queued(job)
                    if not observer.is_stalled:
                        self._reader.resign(board)
                    elif self._reader.is_due(board, self._now, urgent=bool(activity.failure)):
                        self._read(job, board)
                    return
        if observer.is_stalled:
            self._judge_alone(job)

    def _listen(self, job: Job, board: Board) -> None:
        bell = board.count("bell")
        if bell != self._bell:
            self._bell = bell
            verdict, inquiry, stacks_bell, host_left = board.get_many(["verdict", "inquiry", "stacks", "host left"])
            if verdict and not settings.current.observe:
                self.speaker.obey(Verdict.decode(verdict))
            asked = json.loads(inquiry or "{}")
            if asked or stacks_bell:
                self._observer.expect_questions()
            if asked.get("origins") is not None:
                self._observer.find_origins(asked["origins"])
            snapshot = self._snapshot(bell, with_threads=int(stacks_bell or 0) >= bell - 8 and bool(stacks_bell))
            self._publish(board, replace(snapshot, neighbours=neighbours.fates(asked.get("silent", {}))))
            if host_left and job.rank != 0 and not job.hosts_last_words:
                job.hosts_last_words = Snapshot.decode(host_left)
                board.add("farewells", int(not job.left))
        elif self._published_at is None or (
            job.meeting.address and self._now - self._published_at > _HEARTBEAT_SECONDS
        ):
            self._publish(board, self._snapshot(bell))
        job.joined.set()

    def _snapshot(self, bell: int, with_threads: bool = False) -> Snapshot:
        return self._last_words or self._observer.snapshot(bell, with_threads=with_threads)

    def _publish(self, board: Board, snapshot: Snapshot) -> None:
        board.publish(snapshot)
        self._published_at, self.speaker.told_saving = self._now, snapshot.saving

    @contextlib.contextmanager
    def _querying_the_gpu(self) -> Iterator[None]:
        """Should this rank now fall silent, the others know that it is not merely frozen."""

        def tell(querying: bool) -> None:
            if (job := self._job) and (board := job.board) and not job.left:
                with job.tolerating_loss():
                    board.set(f"querying/{job.rank}", "1" * querying)

        tell(True)
        try:
            yield
        finally:
            tell(False)

    def check_in(self) -> None:
        """Say what this rank is doing now, in case it then holds the GIL and cannot."""
        alarm.wind_back(activity.patience_left())
        if (job := self._job) and (board := job.board):
            with job.tolerating_loss():
                self._observer.look(self._now)
                self._publish(board, self._snapshot(self._bell))

    def call_off_the_stop(self) -> None:
        if self.speaker.stop:
            self.speaker.stop.call_off()

    def release_the_store(self) -> None:
        if self.speaker.stop:
            self.speaker.stop.release_the_store()

    def has_unfinished(self, channels: list[Channel]) -> bool:
        self._observer.look(self._now)
        return self._observer.has_unfinished(channels)

    def say_farewell(self, raised: Raised | None) -> None:
        job = self._job
        if job is None or job.left or not (board := job.board):
            return
        with job.tolerating_loss():
            ballots.cast_queued(job)
            self._observer.look(self._now)
            self._last_words = replace(self._observer.snapshot(self._bell, leaving=True), raised=raised)
            self._publish(board, self._last_words)
            job.left = True
            board.add("farewells", int(not job.hosts_last_words))
            if job.rank == 0 and job.meeting.hosted_by_rank_0:
                # The store goes with this rank, so the others get a moment to read how far it came.
                board.set("host left", self._last_words.encode())
                board.ring()
                deadline = time.monotonic() + 2 * TICK
                while board.count("farewells") < board.count("seats") and time.monotonic() < deadline:
                    time.sleep(0.005)

    def _has_formed(self, job: Job) -> bool:
        """NCCL's start-up may return before the other ranks have come; gloo's does not."""
        return any(channel.has_connected for channel in job.groups.of())

    def _read(self, job: Job, board: Board) -> None:
        self._observer.expect_questions()
        scene = self._reader.read(board, self._snapshot, self._now, self._has_formed(job))
        if scene is None:
            return
        for topic in rules.ballots_to_call_off(scene):
            ballots.call_off(board, topic)
        if finding := self._reader.judge(board, scene, self._now):
            self.speaker.conclude(scene, finding, board)
        self.speaker.give_notices(scene, board)

    def _judge_alone(self, job: Job | None) -> None:
        """With one process, before rank 0 has joined, or once the store is gone."""
        own = self._observer.snapshot()
        scene = Scene(job.world_size if job else 1, {own.rank: own}, formed=bool(job and self._has_formed(job)))
        if job and job.lost:
            scene.store_lost = True
            scene.silent = {rank: self._now - self._contact_at for rank in range(job.world_size) if rank != job.rank}
            if job.lost.refused and job.meeting.hosted_by_rank_0 and job.rank != 0:
                if job.hosts_last_words:
                    scene.live[0] = job.hosts_last_words
                    del scene.silent[0]
                else:
                    scene.dead = {0}
        elif job and not scene.formed:
            for wait in own.waits:
                wait.members = [(0, 0), (job.rank, job.rank)] if wait.channel == JOIN and job.rank else wait.members
        finding = rules.diagnose(scene)
        previous, self._suspicion_alone = self._suspicion_alone, finding and finding.key
        if finding and finding.key != previous:
            self._observer.find_origins({})
        elif finding:
            self.speaker.conclude(scene, finding, None)
        self.speaker.give_notices(scene, None)
