"""Runs hang detection on each tick: samples this rank, answers snapshot requests, and diagnoses a stalled job."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from .. import settings
from ..log import say
from ..report import files
from ..report.schema import Report
from ..runtime import events, stacks, state
from ..runtime.between_features import MonitorMemory
from ..runtime.job import Job
from ..runtime.records import JOIN, Exit, Raised, StopRequest
from ..shutdown import policy, reporting
from ..store import keys, once
from ..store.all_gather import AllGather
from ..store.gather import Gather
from ..store.job_store import JobStore
from ..system import sigterm
from ..system.clock import Clock, wait_until
from ..watchdog import timeouts, watchdog_thread
from ..watchdog.watchdog_thread import TICK_SECONDS
from .diagnosis import explain, rules
from .diagnosis.rules import Finding
from .diagnosis.snapshot import JobSnapshot, Snapshot
from .diagnosis.wait_graph import Stall
from .launcher import Launcher
from .leader import Leader, process_states
from .sampler import RankSampler
from .stuck_exit import ExitWatch

_HEARTBEAT_SECONDS = 10.0
_MONITOR_SECONDS = 5.0  # for a dead rank's monitor to say how it died
_EXIT_SECONDS = 1.5  # for a rank that has failed to exit, so that it is the launcher's root cause
_STACKS_REQUEST_LASTS = 8  # A request for all stacks also applies to this many later snapshot requests.


class Detector:
    """Detects stalls on this rank and has them diagnosed. Each job has one, which only the watchdog thread uses."""

    def __init__(self, job: Job | None, clock: Clock) -> None:
        self.job, self._clock = job, clock
        self.sampler = RankSampler(job, clock, self._querying_the_gpu)
        self._leader = Leader(job.rank if job else 0, clock)
        self._request = 0  # the last snapshot request that this rank answered
        self._published_at: float | None = None
        self._contact_at = clock.now
        self._exit_snapshot: Snapshot | None = None
        self._rank0_exit_snapshot: Snapshot | None = None  # set if rank 0 hosts the store and is leaving
        self._finding_alone: object = None
        self._rank0: Snapshot | None = None  # kept to name rank 0's host if the store is lost
        self._left_at = self._alerted_at = self._noted_at = math.inf

    def tick(self) -> None:
        """Samples this rank and answers requests from the store. If the rank is stalled, has the job diagnosed."""
        job, sampler = self.job, self.sampler
        sampler.look()
        for channel in sampler.dumps.missed_channels():
            channel.stop_recording("collectives have run, and the flight recorder holds none of them")
        if job and sampler.rank_waits:
            timeouts.update(job.groups)  # the script may have set a new one
        policy.carry_out_request(sampler)
        if policy.current_stop():
            return
        state.current[ExitWatch].tick(sampler)
        if state.current[Launcher].is_gone and not state.current.is_exiting:
            with job.tolerating_loss() if job else contextlib.nullcontext():
                self._stop_orphan()
        if job and (store := job.store):
            with job.tolerating_loss():
                self._contact_at = self._clock.now
                self._answer(job, store)
                if not sampler.is_stalled:
                    self._leader.resign(store)
                    policy.note_hang_so_far(None, store)
                elif self._leader.is_due(store, urgent=bool(state.current.failed_wait)):
                    self._lead(job, store)
                return
        if sampler.is_stalled:
            self._diagnose_alone(job)
        else:
            policy.note_hang_so_far(None, None)

    def _stop_orphan(self) -> None:
        """Stops the job because its launcher is gone."""
        own = self.sampler.snapshot()
        report = state.current[Launcher].report([explain.describe(JobSnapshot(1, {own.rank: own}), own.rank)])
        if own.signal:  # This rank is already shutting down, and the launcher has not waited for it.
            return
        policy.stop_job(StopRequest(report, self.job.world_size if self.job else 1), self.sampler, "launcher")

    def _answer(self, job: Job, store: JobStore) -> None:
        """Answers a new snapshot request, after acting on any stop or failure that was posted with it.

        With no new request, it publishes a first snapshot, and then one every 10 s if the store has an address.
        """
        if job.rank and not self._rank0 and (text := store.get(keys.SNAPSHOT.format(0))):
            self._rank0 = Snapshot.decode(text)
        if (request := store.count(keys.SNAPSHOT_REQUEST)) == self._request:
            last = self._published_at
            if last is None or (job.rendezvous.address and self._clock.now - last > _HEARTBEAT_SECONDS):
                self._publish(store, self._snapshot(request))
            return
        self._request = request
        wanted = [keys.STOP_REQUEST, keys.FAILURE, keys.QUESTIONS, keys.STACKS_REQUEST, keys.RANK0_EXIT_SNAPSHOT]
        stop_request, failure, questions, stacks_request, rank0_exit = store.get_many(wanted)
        if stop_request:
            policy.stop_this_rank(StopRequest.decode(stop_request), self.sampler)
        if failure:
            policy.hear_of_failure(Report(json.loads(failure)), store)
        events.ASKED.emit(job, store)
        asked = json.loads(questions or "{}")
        if asked or stacks_request:
            self.sampler.pay_attention()
        if asked.get("origins") is not None:
            self.sampler.find_origins(asked["origins"])
        with_threads = bool(stacks_request) and int(stacks_request or 0) >= request - _STACKS_REQUEST_LASTS
        snapshot = self._snapshot(request, with_threads)
        self._publish(store, replace(snapshot, process_states=process_states(asked.get("silent", {}))))
        if rank0_exit and job.rank != 0 and not self._rank0_exit_snapshot:
            self._rank0_exit_snapshot = Snapshot.decode(rank0_exit)
            store.add(keys.MAY_LOSE_STORE, int(not self._exit_snapshot))

    def _snapshot(self, request: int, with_threads: bool = False) -> Snapshot:
        return self._exit_snapshot or self.sampler.snapshot(request, with_threads=with_threads)

    def _publish(self, store: JobStore, snapshot: Snapshot) -> None:
        snapshot.row = explain.describe(JobSnapshot(1, {snapshot.rank: snapshot}), snapshot.rank)
        store.set(keys.SNAPSHOT.format(snapshot.rank), snapshot.encode())
        self._published_at, self.sampler.was_saving = self._clock.now, snapshot.saving

    @contextlib.contextmanager
    def _querying_the_gpu(self) -> Iterator[None]:
        """Tells the other ranks that this rank is querying CUDA, so that they do not take its silence for a freeze."""

        def tell(querying: bool) -> None:
            if (job := self.job) and (store := job.store) and not self._exit_snapshot:
                with job.tolerating_loss():
                    store.set(keys.QUERYING_GPU.format(job.rank), "1" * querying)

        tell(True)
        try:
            yield
        finally:
            tell(False)

    def check_in(self) -> None:
        """Samples this rank and publishes its snapshot, without waiting for a request."""
        if (job := self.job) and (store := job.store):
            with job.tolerating_loss():
                self.sampler.look()
                self._publish(store, self._snapshot(self._request))

    def publish_exit(self, raised: Raised | None) -> None:
        """Publishes this rank's final snapshot, which tells the other ranks how far it came.

        If this is rank 0 and it hosts the store, it waits up to 0.5 s for the others to read the snapshot.
        """
        if (job := self.job) is None or self._exit_snapshot:
            return
        state.current[ExitWatch].note_timeout(job)
        job.run_pending()
        with job.tolerating_loss():
            if (store := job.store) is None:
                return
            self.sampler.look()
            self._exit_snapshot = replace(self.sampler.snapshot(self._request, leaving=True), raised=raised)
            self._publish(store, self._exit_snapshot)
            store.add(keys.MAY_LOSE_STORE, int(not self._rank0_exit_snapshot))
            if job.rank == 0 and job.rendezvous.hosted_by_rank_0:  # The store ends with this process.
                store.set(keys.RANK0_EXIT_SNAPSHOT, self._exit_snapshot.encode())
                store.add(keys.SNAPSHOT_REQUEST)
                wait_until(lambda: store.count(keys.MAY_LOSE_STORE) >= store.count(keys.JOINED_COUNT), 2 * TICK_SECONDS)

    def _lead(self, job: Job, store: JobStore) -> None:
        """Runs one round as the leader: collects the snapshots, diagnoses them, and acts on a confirmed finding."""
        self.sampler.pay_attention()
        if (everyone := self._leader.collect(store, self._snapshot, job.has_formed)) is None:
            return
        for topic in rules.all_gathers_to_cancel(everyone):
            AllGather(store, topic).cancel()
        self._report(everyone, self._leader.confirm(store, everyone), store)

    def _diagnose_alone(self, job: Job | None) -> None:
        """Diagnoses without peers: with one process, before rank 0 has joined, or once the store is gone."""
        own = self.sampler.snapshot()
        alone = JobSnapshot(job.world_size if job else 1, {own.rank: own}, formed=bool(job and job.has_formed))
        if job and job.lost:
            alone.store_lost, silence = True, self._clock.now - self._contact_at
            alone.silent = {rank: silence for rank in range(job.world_size) if rank != job.rank}
            alone.store_node = self._rank0 if self._rank0 and job.rank >= self._rank0.local_size else None
            if job.lost.refused and job.rendezvous.hosted_by_rank_0 and job.rank != 0:
                if self._rank0_exit_snapshot:
                    alone.live[0] = self._rank0_exit_snapshot
                    del alone.silent[0]
                else:
                    alone.dead = {0}
        elif job and not alone.formed:
            for wait in own.waits:
                wait.members = [(0, 0), (job.rank, job.rank)] if wait.channel == JOIN and job.rank else wait.members
        finding = rules.diagnose(alone)
        previous, self._finding_alone = self._finding_alone, finding and finding.key
        if finding and finding.key != previous:
            self.sampler.find_origins({})
        self._report(alone, finding if self._finding_alone == previous else None, None)

    def _report(self, job: JobSnapshot, finding: Finding | None, store: JobStore | None) -> None:
        """Passes a confirmed finding to the policy, which stops the job, and prints notices about long waits."""
        if finding is None:
            self._note_hang_so_far(job, store)
        elif not self._awaits_a_better_report(job, finding, store):
            waits = [stall.wait.place for stall in finding.stalls]
            calls = [call.place for rank in finding.suspects if rank in job.live and (call := job.live[rank].call)]
            policy.stop_job(self._stop_request(job, finding), self.sampler, f"{finding.kind} {waits or calls}")
        is_quiet = "hangs" in settings.current.disable or policy.current_stop()
        for topic, text in () if is_quiet else explain.notices(job):
            if once.claim(topic, store):
                say(text)

    def _note_hang_so_far(self, job: JobSnapshot, store: JobStore | None) -> None:
        """Keeps a report ready in case the job is ended from outside before the hang's timeout."""
        finding = None if "hangs" in settings.current.disable else rules.hang_so_far(job)
        if not (finding and state.current.hang_so_far) or self._clock.now - self._noted_at >= _HEARTBEAT_SECONDS:
            self._noted_at = self._clock.now
            policy.note_hang_so_far(explain.explain(job, finding) if finding else None, store)

    def _awaits_a_better_report(self, job: JobSnapshot, finding: Finding, store: JobStore | None) -> bool:
        """Returns whether to delay a `rank_exited` finding.

        The failed rank, or its monitor process, knows more about the cause. That rank should also exit first, so that
        the launcher names it as the root cause.
        """
        if finding.kind != "rank_exited" or self.job is None:
            return False
        now = self._clock.now
        self._left_at = min(self._left_at, now)
        # Assume that the dead ranks have monitor processes if this rank has one.
        monitored = sorted(job.dead.intersection(finding.suspects)) if state.current[MonitorMemory].step else []
        if store is None:
            own = Exit(explain.describe(job, self.job.rank), None, [], 0, backend_error=finding.stalls[0].error)
            reporting.send_to_collector(self.job.launch, own)
            is_due = bool(monitored) and now - self._left_at < _MONITOR_SECONDS
            return is_due and not files.saved_for(settings.current.report_dir, self.job.launch)
        failure, is_done = store.get_many([keys.FAILURE, keys.ALERTS_DONE])
        exits = Gather(store, keys.EXIT).read(monitored)
        job.terminated = {rank for rank, each in exits.items() if Exit.of(each).was_terminated}
        if not failure:
            are_all_told = bool(job.terminated) and job.dead <= job.terminated and sigterm.has_come_while_held()
            return are_all_told or (len(exits) < len(monitored) and now - self._left_at < _MONITOR_SECONDS)
        self._alerted_at = min(self._alerted_at, now if is_done else self._left_at + settings.CALLBACK_SECONDS)
        is_there = not job.dead and not any(stall.error for stall in finding.stalls)
        return is_there and now - self._alerted_at < _EXIT_SECONDS

    def _stop_request(self, job: JobSnapshot, finding: Finding) -> StopRequest:
        known = [seen for rank in range(job.world_size) if rank not in job.dead and (seen := job.known(rank))]
        savers = [(seen.rank, seen.machine, seen.pid) for seen in known if seen.saving and not seen.left]
        able = {rank for rank, snapshot in job.live.items() if not snapshot.left}
        if seconds_left := _seconds_left(finding):  # A saver that holds the GIL is silent, but has time to come back.
            able.update(rank for rank, _, _ in savers)
        limit = max((stall.wait.limit for stall in finding.stalls), default=0)
        # A wait of our own stands in for a collective of the default group.
        default = self.sampler.groups.for_device("cuda")
        channels = [default.name if default and each.wait.all_gather else each.wait.channel for each in finding.stalls]
        # Upstream raises for a timeout, a peer that left and a failed start-up.
        would_raise = bool(channels) and all(map(_ends_in_an_error, finding.stalls, channels))
        may_be_caught = would_raise and finding.rule not in ("disagree", "ring")
        report = explain.explain(job, finding)
        return StopRequest(report, len(able), savers, limit, channels, may_be_caught, seconds_left)


def _seconds_left(finding: Finding) -> float:
    """Returns for how much longer the finding's waits would last without us."""
    # gloo fails as soon as the rank that has left closes its sockets, which may be a moment after we hear of it.
    is_on_gloo = any(stall.wait.channel.endswith("/gloo") for stall in finding.stalls)
    if any(map(_is_due, finding.stalls)) or (finding.rule == "left" and is_on_gloo):
        return 0.0
    return min((stall.wait.group_timeout - stall.seconds for stall in finding.stalls), default=math.inf)


def _is_due(stall: Stall) -> bool:
    """Returns whether the backend would have given up on this wait by now, without us."""
    return bool(stall.error) or stall.seconds >= stall.wait.group_timeout


def _ends_in_an_error(stall: Stall, channel: str) -> bool:
    """Returns whether we can make this wait raise an error in the script.

    That is always possible on gloo. A wait on the store raises only at its timeout, and NCCL aborts the process.
    """
    return channel.endswith("/gloo") or (_is_due(stall) and (channel == JOIN or channel.endswith("/new")))


class _Current:
    """Holds the detector of the current job."""

    detector: Detector | None = None


def _detector_of(job: Job | None) -> Detector:
    if (current := state.current[_Current]).detector is None or current.detector.job is not job:
        current.detector = Detector(job, watchdog_thread.current().clock)
    return current.detector


def on_tick(job: Job | None) -> None:
    """Handles the `TICK` event, on the watchdog thread. It may block on the store or CUDA, and may begin a stop."""
    _detector_of(job).tick()


def on_check_in(job: Job | None) -> None:
    """Publishes a snapshot now, because the training thread may be about to hold the GIL for a long time.

    Handles the `CHECK_IN` event, on the watchdog thread.
    """
    _detector_of(job).check_in()


def on_leave(job: Job, error: BaseException | None) -> None:
    """Waits for this rank's unfinished collectives, and then publishes its final snapshot.

    Handles the `LEAVE` event, on the script's thread, before the process group is destroyed. It blocks until the
    collectives finish or the job is stopped. torch's teardown would also wait for them, but with our extended timeout
    and with no watchdog to report a hang.
    """
    thread, rank, raised = watchdog_thread.current(), state.current, stacks.describe_error(error)
    # After a crash NCCL may abort its pending operations, so they are not waited for.
    has_crashed = error is not None and rank.is_exiting

    def has_unfinished() -> bool:
        channels = [c for c in job.groups.channels.values() if c.extended_to and (c.kind == "gloo" or not has_crashed)]
        answers: list[bool] = []
        if channels:
            thread.submit(lambda: answers.append(_detector_of(job).sampler.has_unfinished(channels, raised)), wait=3.0)
        return any(answers)

    has_waited = False
    while rank.stop.report is None and has_unfinished():
        has_waited = True
        time.sleep(0.05)
    if rank.stop.report is None:
        if job.pending:
            job.store_once_joined()
        thread.submit(lambda: _detector_of(job).publish_exit(raised), wait=3.0)
    elif has_waited and rank.stop.report.kind != "rank_exited":
        policy.make_stop_final()  # A peer hangs, and the script has no code left that could catch the error.
