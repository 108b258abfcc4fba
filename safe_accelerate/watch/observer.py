"""Looks at this rank on every tick, and describes it when asked. Runs on the watchdog's thread alone."""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import replace

from .. import settings
from ..diagnosis.causes import cause_among, label
from ..diagnosis.snapshot import BarrierSite, Hold, LocalCall, Snapshot
from . import neighbours, recorder, stacks, threads, waits
from .activity import activity
from .effort import Meter
from .groups import Channel, Groups, device_name
from .job import Job
from .recorder import History
from .stacks import Line
from .threads import Sighting

STALL_SECONDS = 0.6
_MOVING_STALL_SECONDS = 1.5  # for an unfinished collective behind a thread that moves on
_LOOK_ANYWAY_SECONDS = 5.0  # NCCL's status misses some sends
_BUSY_CPU_SHARE = 0.1
_ATTENTION_SECONDS = 3.0
_SHARE_TICKS = 120
_CLOSER_LOOKS = 16


class Ages:
    """How long each of some facts has been true without a break."""

    def __init__(self) -> None:
        self.since: dict[Hashable, float] = {}

    def update(self, facts: Iterable[Hashable], now: float) -> None:
        self.since = {fact: self.since.get(fact, now) for fact in facts}


class Observer:
    def __init__(self, job: Job | None) -> None:
        self.job = job
        self.groups = job.groups if job else Groups()
        self.now = 0.0
        self.survey: waits.Survey | None = None  # while something seems unfinished
        self._ages = Ages()
        self._wait_ages = Ages()
        self._meter = Meter()
        self._cpu: deque[tuple[float, float]] = deque(maxlen=4)
        self._waiting: deque[bool] = deque(maxlen=_SHARE_TICKS)
        self._threads: dict[int, Sighting] = {}
        self._spots: dict[int, Hashable] = {}
        self._progress: Hashable = ()
        self._main_stack: Hashable = ()
        self._moved_at = self._patient_at = self._sampled_at = self._asked_at = -float("inf")
        self._statuses: dict[tuple[str, str], tuple[str, str]] = {}
        self._dump: tuple[object, dict[str, History]] = (None, {})
        self._origins: dict[tuple[str, int], list[Line]] = {}

    def look(self, now: float) -> None:
        self.now = now
        counts = tuple(channel.count() for channel in self.groups.channels.values())
        self._read_statuses()
        self._threads = threads.sight_all(self.groups.python_backends())
        if activity.main_thread not in self._threads:
            activity.main_thread = threading.main_thread().ident or 0
        main = self._threads.get(activity.main_thread)

        self._progress = ("progress", counts, activity.backwards)
        self._main_stack = ("main", self._progress, *(main.stack if main else ()))
        self._spots = {t: ("spot", t, seen.frame_id, seen.stack[0], counts) for t, seen in self._threads.items()}
        unfinished = [("unfinished", key, ended) for key, (begun, ended) in self._statuses.items() if begun != ended]
        declared = [("declared", wait.channel, wait.number) for wait in list(activity.declared.values())]
        facts = [self._progress, self._main_stack, *self._spots.values(), *list(activity.running.values())]
        self._ages.update([*facts, *unfinished, *declared], now)
        self._cpu.append((time.monotonic(), time.process_time() - time.thread_time()))

        still = {t: seen for t, seen in self._threads.items() if self._age(self._spots[t]) >= STALL_SECONDS}
        needed = STALL_SECONDS if activity.main_thread in still else _MOVING_STALL_SECONDS
        signs: list[Hashable] = [fact for fact in unfinished if self._age(fact) >= needed]
        signs += [fact for fact in declared if self._age(fact) >= STALL_SECONDS]
        signs += [self._spots[thread] for thread, seen in still.items() if self._may_be_waiting(seen)]
        on_nccl = any(kind == "nccl" for kind, _ in self._statuses)
        if on_nccl and not signs and self._age(self._progress) >= _LOOK_ANYWAY_SECONDS:
            signs.append(self._progress)
        if signs or activity.failure or threads.fatal_error(main):
            self.survey = self._survey(still, min(map(self._age, signs), default=0))
        else:
            self.survey = None
            self._wait_ages.update([], now)

        recorded_wait = main and unfinished and (on_nccl or main.is_in_backward)
        self._waiting.append(
            bool(recorded_wait or (main and (main.op or (self._may_be_waiting(main) and not self.busy))))
        )
        self._measure_effort()

    def _may_be_waiting(self, seen: Sighting) -> bool:
        return bool(seen.op) or (seen.is_in_backward and not all(c.recorded for c in self.groups.channels.values()))

    def has_unfinished(self, channels: list[Channel]) -> bool:
        if all(begun == ended for begun, ended in self._statuses.values()):
            return False
        histories = self._histories()
        return any(histories[channel.name].unfinished for channel in channels if channel.name in histories)

    def _age(self, fact: Hashable) -> float:
        return self.now - self._ages.since.get(fact, self.now)

    def _read_statuses(self) -> None:
        channels = [channel for channel in self.groups.channels.values() if channel.recorded]
        kinds = {channel.kind for channel in channels}
        self._statuses = {(kind, name): pair for kind in kinds for name, pair in recorder.status(kind).items()}
        gloo = [channel for channel in channels if channel.kind == "gloo" and channel.counts_collectives]
        if "gloo" not in {kind for kind, _ in self._statuses} and any(channel.count() > 1 for channel in gloo):
            self.groups.give_timeouts_back()  # collectives ran and none was recorded, so the recorder is off after all

    @property
    def busy(self) -> bool:
        (start, used_before), (end, used) = self._cpu[0], self._cpu[-1]
        return used - used_before > _BUSY_CPU_SHARE * (end - start)

    def _histories(self) -> dict[str, History]:
        # An entry is retired a moment apart from the status changing, so an early dump is not kept for long.
        state = (self._statuses, self._progress, self._age(self._progress) >= STALL_SECONDS)
        if state != self._dump[0] and not activity.capturing_graph:  # a dump would spoil the capture
            recorded = [channel for channel in self.groups.channels.values() if channel.recorded]
            found: dict[str, History] = {}
            for kind in {channel.kind for channel in recorded}:
                groups = [channel.group for channel in recorded if channel.kind == kind]
                found |= {f"{group}/{kind}": history for group, history in recorder.histories(kind, groups).items()}
            self._dump = state, found
        return self._dump[1] if state == self._dump[0] else {}

    def _survey(self, still: dict[int, Sighting], seconds_so_far: float) -> waits.Survey:
        self.groups.own_the_timeouts()  # the script may have set a new one
        found = waits.survey(self.groups, self.job.rank if self.job else 0, self._histories(), still, self.busy)
        if failure := activity.failure:
            number = failure.number and (found.entered.get(failure.channel) or failure.number)
            found.add(replace(failure, number=number), activity.main_thread)
            found.records.pop(failure.channel, None)
        self._wait_ages.update(
            [(w.channel, w.number or self._progress) for w in found.waits.values()], self.now - seconds_so_far
        )
        for wait, since in zip(found.waits.values(), self._wait_ages.since.values(), strict=True):
            wait.seconds = self.now - since
            if record := found.records.get(wait.channel):
                wait.origin_unsure = record not in self._origins
                if origin := self._origins.get(record):
                    wait.cause = cause_among(stacks.framework_functions(origin)) or wait.cause
                    wait.place, wait.branches = stacks.place(origin) or wait.place, stacks.branches(origin)
        return found

    def find_origins(self) -> None:
        """Slow, so it is done only once a stop is decided."""
        for kind, record in self.survey.records.values() if self.survey else ():
            if (kind, record) not in self._origins and not activity.capturing_graph:
                self._origins[kind, record] = []
                self._origins |= {(kind, n): [Line(*line) for line in at] for n, at in recorder.origins(kind).items()}
        self.look(self.now)

    @property
    def is_stalled(self) -> bool:
        """This rank has something that only the whole scene can judge."""
        return bool(self.survey and self.survey.waits) or self._longest_call() >= 1

    def _longest_call(self) -> float:
        return max(map(self._age, list(activity.running.values())), default=0) if not self.busy or self._is_still else 0

    @property
    def _is_still(self) -> bool:
        return self._age(self._main_stack) >= 1

    def expect_questions(self) -> None:
        self._asked_at = self.now

    def _measure_effort(self) -> None:
        if activity.patience_left():
            self._patient_at = self.now
        if self.now - self._asked_at > _ATTENTION_SECONDS and not self.is_stalled:
            self._meter.rest()
            return
        known = {thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)}
        foreign = self._spots.keys() - known  # CUDA's backward has threads of its own
        computing = {*foreign, *list(activity.running), *(self.survey.issuers if self.survey else ())}
        if not all(map(self._age, [self._main_stack, *(self._spots[t] for t in computing & self._spots.keys())])):
            self._moved_at = self.now
        limit = settings.current.limit(min((c.timeout for c in self.groups.channels.values()), default=60.0))
        if self._meter.is_due(self.now, limit):
            could_spin = bool(activity.running or (self.survey and self.survey.waits))
            spins = could_spin and self._moved_at <= self._sampled_at
            spins = spins and not (self.busy and self._moves_on_a_closer_look(computing))
            store_port = self.job.meeting.address.port if self.job and self.job.meeting.address else None
            self._meter.sample(self.now, spins, store_port)
            self._sampled_at = self.now

    def _moves_on_a_closer_look(self, computing: set[int]) -> bool:
        """A loop spends most of its time on one line, where a few ticks in a row may well find it."""
        before = {t: seen.stack for t, seen in self._threads.items() if t in computing}
        for _ in range(_CLOSER_LOOKS):
            time.sleep(0.001)
            sightings = threads.sight_all(self.groups.python_backends())
            if any(t in sightings and sightings[t].stack != stack for t, stack in before.items()):
                return True
        return False

    @property
    def idle(self) -> float:
        if not self._meter.is_sure:
            return 0.0
        return min(self._age(self._progress), self.now - max(self._meter.worked_at, self._patient_at))

    def is_saving(self) -> bool:
        """A save that waits on a peer cannot finish, so it does not count."""
        held = self.survey.held if self.survey else {}
        return any(
            not held.get(thread) and (thread in activity.saving or stacks.is_saving(seen.stack))
            for thread, seen in self._threads.items()
        )

    def snapshot(self, bell: int = 0, leaving: bool = False, with_threads: bool = False) -> Snapshot:
        """As of the last look."""
        all_lines = {thread: seen.stack for thread, seen in self._threads.items()}
        main, main_lines = self._threads.get(activity.main_thread), all_lines.get(activity.main_thread, [])
        fatal = threads.fatal_error(main)
        raised = activity.fatal or stacks.describe_error(fatal or threads.error_being_handled(activity.main_thread))
        snapshot = Snapshot(
            rank=self.job.rank if self.job else 0,
            host=socket.gethostname(),
            device=device_name(),
            machine=neighbours.machine(),
            pid=os.getpid(),
            bell=bell,
            left=leaving,
            crashed=fatal is not None,
            busy=self.busy,
            idle=self.idle,
            patient=activity.patience_left(),
            saving=self.is_saving(),
            debugging=any(map(stacks.is_in_debugger, all_lines.values())),
            call=self._call(),
            raised=None if activity.failure else raised,
            place=stacks.place(main_lines),
            seconds_in_place=self._age(self._main_stack),
            stack=stacks.spell(main_lines),
            backwards=activity.backwards,
            steps=activity.steps,
            waiting_share=sum(self._waiting) / max(len(self._waiting), 1),
        )
        if main and main.op:
            snapshot.passing_through = label(cause_among(stacks.framework_functions(main_lines)), main.op)
        if found := self._survey({}, 0) if leaving else self.survey:
            snapshot.waits = [] if leaving else list(found.waits.values())
            snapshot.entered = found.entered
            channels = found.collectives if leaving else found.waits
            snapshot.collectives = {name: found.collectives.get(name, []) for name in channels}
            snapshot.free = found.held.get(activity.main_thread, Hold.NONE) == Hold.NONE
            snapshot.all_blocked = found.blocks_every_thread(self._threads)
            snapshot.barriers = [
                BarrierSite(tuple(map(stacks.as_place, site)), *counts)
                for site, counts in list(activity.barriers.items())
            ]
        if with_threads:
            names = {thread.ident: thread.name for thread in threading.enumerate()}
            snapshot.threads = {names.get(t, str(t)): stacks.spell(at, whole=True) for t, at in all_lines.items()}
        return snapshot

    def _call(self) -> LocalCall | None:
        thread, running = max(list(activity.running.items()), key=lambda item: self._age(item[1]), default=(0, None))
        if running is None:
            return None
        # The line that made the call, and not a hook inside it.
        stack = self._threads[thread].stack if thread in self._threads else []
        guards = [
            depth
            for depth, line in enumerate(stack)
            if stacks.owner(line.file) == stacks.OURS and line.function.startswith("guarded_")
        ]
        return LocalCall(running.name, self._age(running), running.limit, stacks.place(stack[min(guards, default=0) :]))
