"""Samples this rank on every watchdog tick, and describes it in a snapshot on request."""

import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace

import torch

from .. import settings
from ..log import contained
from ..patching.call import is_stand_in
from ..runtime import stacks, state, user_code
from ..runtime.between_features import RescueStatus, StepTimes
from ..runtime.groups import Channel, Groups
from ..runtime.job import Job
from ..runtime.records import Blocking, Raised, Wait
from ..runtime.stacks import ThreadSample
from ..runtime.user_code import Line
from ..system import interpreter, processes
from ..system.clock import Clock
from ..watchdog.watchdog_thread import TICK_SECONDS
from . import sharded_modules, workers
from .diagnosis.advice import label
from .diagnosis.snapshot import NEVER, BarrierSite, LocalCall, Snapshot, Worker
from .dumps import Announcer, Dumps, History, Key
from .rank_waits import Origins, RankWaits
from .thread_sampler import ThreadSampler
from .work_meter import WorkMeter

STALL_SECONDS = 0.6
_MOVING_STALL_SECONDS = 1.5  # used instead while the training thread keeps moving
_LOOK_ANYWAY_SECONDS = 5.0  # NCCL's recorder status misses some sends, so look for waits after this long anyway.
_LONE_STALL_SECONDS = 5.0  # without progress, outside any collective
_BUSY_CPU_SHARE = 0.1
_ATTENTION_SECONDS = 3.0
_SHARE_TICKS = 120
_WORKERS_SECONDS = 2.0  # between two looks at the forked workers


class RankSampler:
    """Tracks what this rank waits for, how long it has waited, and whether it is working.

    Only the watchdog thread takes samples and snapshots.
    """

    def __init__(self, job: Job | None, clock: Clock, announce_gpu_query: Announcer = nullcontext) -> None:
        self.job, self.clock, self.groups = job, clock, job.groups if job else Groups()
        self.rank_waits: RankWaits | None = None  # None unless some operation seems unfinished
        self.dumps = Dumps(self.groups, announce_gpu_query)
        self.was_saving = False  # `saving` in the last snapshot that was published
        self._exit_error: Raised | None = None
        self._origins = Origins(self.dumps)
        self._threads = ThreadSampler(clock, self.groups.python_backends)
        self._meter, self._meter_works = WorkMeter(clock), True
        self._since: dict[Hashable, float] = {}  # when `look` first saw each fact that still holds
        self._waits_since: dict[Hashable, float] = {}
        self._cpu: deque[tuple[float, float]] = deque(maxlen=4)
        self._waiting: deque[bool] = deque(maxlen=_SHARE_TICKS)
        self._progress: Hashable = ()
        self._main_stack: Hashable = ()
        self._counts: tuple[int, ...] = ()
        self._counted_at = self._looked_at = 0.0  # when the operation counts last changed; when `look` last ran
        self._patient_at = self._asked_at = -math.inf
        self._stalled_at = math.inf
        self._stalled: list[Key] = []
        self._errors: dict[str, str] = {}
        self._wanted_origins: dict[str, int] | None = None
        self._workers: tuple[float, list[Worker]] = -math.inf, []  # with the time at which they were read

    def look(self) -> None:
        """Samples the flight recorders, the threads' stacks and the resource usage, and updates `rank_waits`.

        This is cheap while the rank makes progress. Once the rank stalls, it may dump a recorder, which can block on
        CUDA.
        """
        rank, now = state.current, self.clock.now
        counts = tuple([channel.count() + channel.p2p_calls for channel in self.groups.channels.values()])
        self.dumps.read_statuses(is_quiet=counts == self._counts and self._age(self._progress) >= STALL_SECONDS)
        self._counted_at, self._looked_at = self._counted_at if counts == self._counts else now, now
        self._counts, self._errors, statuses = counts, self.groups.fatal_errors(), self.dumps.statuses
        self._look_at_threads()
        main, samples = self.main, self._threads.samples
        self._progress = ("progress", counts, rank.backwards)
        self._main_stack = ("main", self._progress, *(main.stack if main else ()))
        unfinished = [("unfinished", key, ended) for key, (begun, ended) in statuses.items() if begun != ended]
        declared = [("declared", wait.channel, wait.number) for wait in list(rank.declared_waits.values())]
        facts = [self._progress, self._main_stack, *list(rank.running.values()), *unfinished, *declared]
        self._since = {fact: self._since.get(fact, now) for fact in facts}
        self._cpu.append((now, time.process_time() - time.thread_time()))

        needed = STALL_SECONDS if self._still_for(rank.training_thread) >= STALL_SECONDS else _MOVING_STALL_SECONDS
        self._stalled = [fact[1] for fact in unfinished if self._age(fact) >= needed]
        ages = [self._age(fact) for fact in unfinished if fact[1] in self._stalled]
        ages += map(self._age, declared)
        ages += [self._still_for(thread) for thread in self._threads.in_torch if self._may_be_waiting(samples[thread])]
        signs = [age for age in ages if age >= STALL_SECONDS]
        on_nccl = any(name != "gloo" for name, _ in statuses)
        if on_nccl and not signs and self._age(self._progress) >= _LOOK_ANYWAY_SECONDS:
            signs.append(self._age(self._progress))
        if signs or self._errors or rank.failed_wait or stacks.fatal_error(main):
            still = {thread: each for thread, each in samples.items() if self._still_for(thread) >= STALL_SECONDS}
            # A group whose last two operations ended out of order looks unfinished forever, so a wait is never dated
            # earlier than the last progress.
            self.rank_waits = self._find_waits(still, min([*signs, self._age(self._progress)]) if signs else 0)
        else:
            self.rank_waits, self._wanted_origins, self._waits_since = None, None, {}

        recorded_wait = main and unfinished and (on_nccl or main.is_in_backward)
        in_a_call = main and (main.op or (self._may_be_waiting(main) and not self.busy))
        self._note_stall()
        self._waiting.append(is_waiting := bool(recorded_wait or in_a_call))
        is_for_data = rank.training_thread in rank.fetching
        rank[StepTimes].samples = (
            rank[StepTimes].samples[0] + 1,
            rank[StepTimes].samples[1] + (is_waiting and not is_for_data),
        )
        self._meter_works = False
        # If the meter fails, the rank is not seen to work, and is waited for as it would be without us.
        with contained("the work meter"):
            self._measure_work()
            self._meter_works = True

    def _note_stall(self) -> None:
        """Notes since when this rank has made no progress outside any collective, and has not been seen to compute."""
        rank, main = state.current, self.main
        after = min(_LONE_STALL_SECONDS, (settings.current.timeout or math.inf) / 5)
        is_quiet = self._age(self._progress) >= after and (not self.busy or self._age(self._main_stack) >= after)
        # A single process may be a server or a notebook, for which being idle is normal.
        is_training = is_quiet and main and (stacks.phase_of(main.stack) or (self.job and user_code.place(main.stack)))
        may_be_in_a_pool = is_quiet and not is_training and settings.current.timeout
        is_in_a_pool = may_be_in_a_pool and bool(self._forked_workers())
        is_stalled = (is_training or is_in_a_pool) and not (self.waits or rank.running or rank.is_exiting)
        is_stalled = is_stalled and "hangs" not in settings.current.disable
        self._stalled_at = min(self._stalled_at, self.clock.now) if is_stalled else math.inf

    def _forked_workers(self) -> list[Worker]:
        """Returns the forked workers that the training thread may be waiting for."""
        stack, (read_at, found) = self.main.stack if self.main else [], self._workers
        if workers.may_wait_for_one(stack) and not interpreter.has_script_ended():
            if self.clock.now - read_at >= _WORKERS_SECONDS:
                self._workers = self.clock.now, workers.waited_for()
            return self._workers[1]
        # A thread that polls its workers, as in `datasets.map`, is sometimes seen between two calls.
        return found if self.clock.now - read_at <= _WORKERS_SECONDS + TICK_SECONDS else []

    def _workers_waited_for(self, phase: str) -> list[Worker]:
        if phase and (found := workers.loader_worker_waited_for(state.current.training_thread)):
            return found
        return self._forked_workers() if self.idle and not self.waits else []

    def refresh(self) -> None:
        """Samples this rank unless the last sample is recent. A stop calls this, because ticks may not come then."""
        self.pay_attention()
        if self.clock.now - self._looked_at >= TICK_SECONDS:
            self.look()

    def pay_attention(self) -> None:
        """Follows all threads and measures work for the next 3 s, because some rank is asking about this rank."""
        was_asked, self._asked_at = self._is_asked, self.clock.now
        if not was_asked:
            self._look_at_threads()

    @property
    def _is_asked(self) -> bool:
        return self.clock.now - self._asked_at <= _ATTENTION_SECONDS

    def _look_at_threads(self) -> None:
        rank = state.current
        wanted = {rank.training_thread, threading.main_thread().ident or 0, *rank.running, *rank.saving}
        is_waiting = bool(self.rank_waits or self._stalled or rank.failed_wait or rank.stop.report)
        self._threads.look(wanted, self._is_asked or is_waiting, is_waiting)

    def _age(self, fact: Hashable) -> float:
        """Returns how many seconds `fact` has held, or 0 if it does not hold."""
        return self.clock.now - self._since.get(fact, self.clock.now)

    def _still_for(self, thread: int) -> float:
        """Returns the seconds since the thread last moved or this rank last began an operation."""
        return min(self._threads.still_for(thread), self.clock.now - self._counted_at)

    def _may_be_waiting(self, sample: ThreadSample) -> bool:
        return bool(sample.op) or (sample.is_in_backward and not all(c.recorded for c in self.groups.channels.values()))

    def has_unfinished(self, channels: list[Channel], exit_error: Raised | None) -> bool:
        """Returns whether any of these channels has an unfinished operation as the script leaves the group.

        `exit_error` is the error that the script leaves with, if any. Later snapshots include it.
        """
        self._exit_error = exit_error
        self.look()
        may_hide_a_send = any(channel.kind == "nccl" and channel.p2p_calls for channel in channels)
        if not may_hide_a_send and all(begun == ended for begun, ended in self.dumps.statuses.values()):
            return False
        histories = self._histories(force=True)
        return any((known := histories.get(c.name)) and (known.unfinished or known.unfinished_p2p) for c in channels)

    def _histories(self, force: bool) -> dict[str, History]:
        return self.dumps.histories(self.clock.now, self._stalled, self._age(self._progress) >= STALL_SECONDS, force)

    def _find_waits(self, still: dict[int, ThreadSample], seconds_so_far: float, leaving: bool = False) -> RankWaits:
        """Returns this rank's waits, each with its duration and source line.

        A wait that is seen for the first time counts as `seconds_so_far` old, or as new if the backend has failed.
        """
        failed, now = state.current.failed_wait, self.clock.now
        histories = self._histories(force=bool(leaving or self._errors or failed))
        found = RankWaits(self.groups, self.job.rank if self.job else 0, histories, still, self.busy)
        if failed:
            number = failed.number and (found.entered.get(failed.channel) or failed.number)
            found.add(replace(failed, number=number), state.current.training_thread)
        for name, error in self._errors.items():
            if channel := self.groups.channels.get(name):
                found.add_error(channel, error)
        since, began = {}, now - (0 if self._errors else seconds_so_far)
        for name, wait in found.waits.items():
            # A wait that NCCL has given up on is timed from the error, which leaves time to notice a dead peer.
            key: Hashable = name, wait.number or found.identities.get(name, self._progress), bool(self._errors)
            since[key] = self._waits_since.get(key, began)
            wait.seconds = now - since[key]
        self._waits_since = since
        self._origins.apply(found, self._wanted_origins)
        return found

    def find_origins(self, numbers: dict[str, int]) -> None:
        """Looks up the lines that began the collectives in `numbers`, which maps a channel to a number.

        On every other channel it looks up the oldest unfinished collective. Later snapshots include the lines.
        """
        if numbers != self._wanted_origins:
            self._wanted_origins = numbers
            self.look()

    def _measure_work(self) -> None:
        """Samples the work meter.

        That is slow, so it is done only while this rank is stalled or is being asked about.
        """
        if state.current.patience_left():
            self._patient_at = self.clock.now
        if not self._is_asked and not self.is_stalled:
            return self._meter.reset()
        timeout = min((channel.timeout for channel in self.groups.channels.values()), default=60)
        # During a stop, the other ranks may allow a save only a few seconds without work.
        limit = 0 if state.current.stop.report and self.is_saving else settings.current.limit(timeout)
        if self._meter.is_due(limit):
            address = self.job.rendezvous.address if self.job else None
            self._meter.sample(self._threads_at_work, address.port if address else None)
        return None

    def _threads_at_work(self, busy: set[int], seconds: float) -> set[int] | None:
        """Returns the native ids of the threads whose CPU time in the last `seconds` counts as work.

        This leaves out threads that may only be busy-waiting in CUDA or a backend. None means that all CPU time counts.
        """
        rank, main, main_thread = state.current, self.main, threading.main_thread().ident or 0
        native = {thread: each.native_id for thread, each in interpreter.python_threads().items()}
        native[main_thread] = os.getpid()  # after a fork, older Pythons keep the parent's
        moved = {thread for thread in self._threads.samples if self._still_for(thread) < seconds}
        moved |= {main_thread} if interpreter.main_thread_has_run() else set()
        is_blocked, on_cuda = bool(rank.running or self.waits), torch.cuda.is_initialized()
        if not (is_blocked or on_cuda):
            return None
        # CUDA's backward has threads of its own, which Python does not know by their native ids.
        in_doubt = {thread for thread in self._threads.samples if thread not in native or native[thread] in busy}
        moved |= self._threads.moving_on_a_closer_look(in_doubt - moved) if busy else set()
        if moved - native.keys():
            return None
        if not on_cuda:
            issuers = self.rank_waits.issuers if self.rank_waits else ()
            computing = {rank.training_thread, *list(rank.running), *issuers}
            return None if moved & computing else set()
        at_work = {native[thread] or 0 for thread in moved}
        # NCCL's proxy threads also busy-wait while an operation is unfinished.
        waits_in_backward = main and main.is_in_backward and rank.training_thread not in moved
        spins = (busy & set(native.values())) - at_work
        return at_work if spins or waits_in_backward or is_blocked else None

    @property
    def waits(self) -> dict[str, Wait]:
        return self.rank_waits.waits if self.rank_waits else {}

    @property
    def main(self) -> ThreadSample | None:
        """Returns the last sample of the training thread, which need not be Python's main thread."""
        return self._threads.samples.get(state.current.training_thread)

    @property
    def busy(self) -> bool:
        """Returns whether this process used over 10% of a core during the last few samples."""
        (start, used_before), (end, used) = self._cpu[0], self._cpu[-1]
        return end > start and used - used_before > _BUSY_CPU_SHARE * (end - start)

    @property
    def is_stalled(self) -> bool:
        """Returns whether this rank waits for a peer, is stuck in a guarded call, or has long made no progress."""
        is_in_a_long_call = any(self._age(call) >= 1 for call in list(state.current.running.values()))
        is_in_a_stuck_call = is_in_a_long_call and (not self.busy or self._age(self._main_stack) >= 1)
        return bool(self.waits) or is_in_a_stuck_call or self._stalled_at < math.inf

    @property
    def idle(self) -> float:
        """Returns the seconds without progress, work or `patience()`. This is 0 until the meter has enough samples."""
        return min(self._age(self._progress), self.without_work)

    @property
    def without_work(self) -> float:
        """Returns the seconds without work or `patience()`, however recently the rank has begun a collective."""
        if self._meter_works and not self._meter.is_sure:
            return 0.0
        return self.clock.now - max(self._meter.worked_at, self._patient_at)

    @property
    def is_debugging(self) -> bool:
        return any(sample.is_in_debugger for sample in self._threads.samples.values())

    @property
    def is_saving(self) -> bool:
        """Returns whether a save is under way. A save that waits for a peer cannot finish, so it does not count."""
        blocked, saving = self.rank_waits.blocked if self.rank_waits else {}, state.current.saving
        return any(not blocked.get(t) and (t in saving or each.is_saving) for t, each in self._threads.samples.items())

    def snapshot(self, request: int = 0, leaving: bool = False, with_threads: bool = False) -> Snapshot:
        """Describes this rank as of the last `look`.

        `request` is the number of the snapshot request being answered. `leaving` makes the final snapshot of a rank
        that is leaving the job. `with_threads` adds every thread's stack.
        """
        rank, samples = state.current, self._threads.samples
        main_lines = main.stack if (main := self.main) else []
        fatal = stacks.fatal_error(main)
        raised = self._exit_error or stacks.describe_error(fatal or stacks.error_being_handled())
        snapshot = Snapshot(
            rank=self.job.rank if self.job else 0,
            host=socket.gethostname(),
            device=stacks.device_name(),
            machine=processes.pid_namespace(),
            pid=os.getpid(),
            request=request,
            left=leaving,
            crashed=fatal is not None,
            busy=self.busy,
            idle=self.idle,
            spinning=self._meter.is_spinning and torch.cuda.is_initialized(),
            gpu_idle=min(self.clock.now - self._meter.gpu_worked_at, NEVER),
            patient=rank.patience_left(),
            saving=self.is_saving,
            debugging=self.is_debugging,
            call=self._call(),
            raised=None if rank.failed_wait else raised,
            passing_through=label(stacks.cause_of(main_lines), main.op) if main and main.op else "",
            place=user_code.place(main_lines),
            seconds_in_place=self._age(self._main_stack),
            stack=user_code.format_stack(main_lines),
            step=rank.step,
            phase=(phase := stacks.phase_of(main_lines)),
            workers=self._workers_waited_for(phase),
            stalled_for=max(self.clock.now - self._stalled_at, 0),
            stall_limit=settings.current.timeout,
            swallowed=rank.swallowed,
            errors_swallowed=rank.errors_swallowed,
            resumed=dict(rank.resumed),
            signal=stacks.signal_received(),
            has_callbacks=bool(rank.callbacks or rank[RescueStatus].is_on),
            local_size=int(size) if (size := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal() else 1,
            settings=settings.current.in_words() if self.job and self.job.rank == 0 else {},
            waiting_share=sum(self._waiting) / max(len(self._waiting), 1),
            pace=rank[StepTimes].pace,
            seconds_since_step=min(time.monotonic() - rank[StepTimes].stepped_at, NEVER),
        )
        if found := self._find_waits({}, 0, leaving=True) if leaving else self.rank_waits:
            snapshot.waits, snapshot.entered = [] if leaving else list(found.waits.values()), found.entered
            channels = found.collectives if leaving else found.waits
            snapshot.collectives = {name: found.collectives.get(name, []) for name in channels}
            snapshot.free = not found.blocked.get(rank.training_thread)
            issuers = found.possible_issuers(samples)
            snapshot.all_blocked = all(found.blocked.get(thread) == Blocking.CERTAIN for thread in issuers)
            snapshot.all_still = all(self._still_for(thread) >= STALL_SECONDS for thread in issuers)
            snapshot.issued = found.issued
            snapshot.gathered = {} if self._wanted_origins is None else sharded_modules.latest()
            snapshot.barriers = [
                BarrierSite(tuple(user_code.as_place(Line(*line)) for line in site), *counts)
                for site, counts in (list(self.job.barriers.items()) if self.job else ())
            ]
        if with_threads:
            self._threads.read_the_rest()
        names = {thread.ident: thread.name for thread in threading.enumerate()} if with_threads else {}
        for thread, sample in samples.items() if with_threads else ():
            snapshot.threads[names.get(thread, str(thread))] = user_code.format_stack(sample.stack, whole=True)
        return snapshot

    def _call(self) -> LocalCall | None:
        """Returns the guarded call that has been running longest, or None."""
        thread, call = max(list(state.current.running.items()), key=lambda item: self._age(item[1]), default=(0, None))
        if call is None:
            return None
        # Report the line that made the call, and not a user's hook that runs inside the call.
        stack = sample.stack if (sample := self._threads.samples.get(thread)) else []
        depth = next((depth for depth, line in enumerate(stack) if is_stand_in(line.file, line.function)), 0)
        return LocalCall(call.name, self._age(call), call.limit, user_code.place(stack[depth:]))
