"""Looks at this rank on every tick, and describes it when asked. Runs on the watchdog's thread alone."""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from dataclasses import replace

import torch

from .. import settings
from ..diagnosis.causes import cause_among, label
from ..diagnosis.snapshot import NEVER, BarrierSite, Hold, LocalCall, Snapshot
from ..messages import contained
from . import interpreter, neighbours, stacks, threads, waits
from .activity import activity
from .channel import Channel
from .dumps import Announcer, Dumps, Key
from .effort import Meter
from .groups import Groups, device_name
from .history import History
from .job import Job
from .origins import Origins
from .sampler import Sampler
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
    def __init__(self, job: Job | None, announce_gpu_query: Announcer = nullcontext) -> None:
        self.job = job
        self.groups = job.groups if job else Groups()
        self.now = 0.0
        self.survey: waits.Survey | None = None  # while something seems unfinished
        self._ages = Ages()
        self._wait_ages = Ages()
        self._meter, self._meter_works = Meter(), True
        self._cpu: deque[tuple[float, float]] = deque(maxlen=4)
        self._waiting: deque[bool] = deque(maxlen=_SHARE_TICKS)
        self._sampler = Sampler(self.groups.python_backends)
        self._threads = self._sampler.sightings
        self._progress: Hashable = ()
        self._main_stack: Hashable = ()
        self._counts: tuple[int, ...] = ()
        self._counted_at = 0.0  # when they last changed
        self._patient_at = self._sampled_at = self._asked_at = -float("inf")
        self._dumps = Dumps(self.groups, announce_gpu_query)
        self._origins = Origins(self._dumps)
        self._stalled: list[Key] = []
        self._errors: dict[str, str] = {}
        self._wanted_origins: dict[str, int] | None = None

    def look(self, now: float) -> None:
        self.now = now
        counts = tuple(channel.count() + channel.p2p_calls for channel in self.groups.channels.values())
        self._dumps.read_statuses(is_quiet=counts == self._counts and self._age(self._progress) >= STALL_SECONDS)
        self._counted_at = self._counted_at if counts == self._counts else now
        self._counts, self._errors, statuses = counts, self.groups.errors(), self._dumps.statuses
        self.groups.own_the_store_timeout()
        self._look_at_threads()
        if activity.main_thread not in self._threads:
            activity.main_thread = threading.main_thread().ident or 0
        main = self.main

        self._progress = ("progress", counts, activity.backwards)
        self._main_stack = ("main", self._progress, *(main.stack if main else ()))
        unfinished = [("unfinished", key, ended) for key, (begun, ended) in statuses.items() if begun != ended]
        declared = [("declared", wait.channel, wait.number) for wait in list(activity.declared.values())]
        facts = [self._progress, self._main_stack, *list(activity.running.values())]
        self._ages.update([*facts, *unfinished, *declared], now)
        self._cpu.append((time.monotonic(), time.process_time() - time.thread_time()))

        needed = STALL_SECONDS if self._still_for(activity.main_thread) >= STALL_SECONDS else _MOVING_STALL_SECONDS
        self._stalled = [fact[1] for fact in unfinished if self._age(fact) >= needed]
        ages = [self._age(fact) for fact in unfinished if fact[1] in self._stalled]
        ages += map(self._age, declared)
        ages += [self._still_for(t) for t in self._sampler.in_torch if self._may_be_waiting(self._threads[t])]
        signs = [age for age in ages if age >= STALL_SECONDS]
        on_nccl = any(name != "gloo" for name, _ in statuses)
        if on_nccl and not signs and self._age(self._progress) >= _LOOK_ANYWAY_SECONDS:
            signs.append(self._age(self._progress))
        if signs or self._errors or activity.failure or threads.fatal_error(main):
            still = {t: seen for t, seen in self._threads.items() if self._still_for(t) >= STALL_SECONDS}
            # A group whose last two operations ended out of order looks unfinished for good, and so dates nothing.
            self.survey = self._survey(still, min([*signs, self._age(self._progress)]) if signs else 0)
        else:
            self.survey = self._wanted_origins = None
            self._wait_ages.update([], now)

        recorded_wait = main and unfinished and (on_nccl or main.is_in_backward)
        self._waiting.append(
            bool(recorded_wait or (main and (main.op or (self._may_be_waiting(main) and not self.busy))))
        )
        self._meter_works = False
        with contained("the work meter"):  # the rank is then not seen to work, and is waited for as upstream would
            self._measure_effort()
            self._meter_works = True

    def _look_at_threads(self) -> None:
        wanted = {activity.main_thread, threading.main_thread().ident or 0, *activity.running, *activity.saving}
        is_asked = self.now - self._asked_at <= _ATTENTION_SECONDS
        self._sampler.look(self.now, wanted, bool(is_asked or self.survey or self._stalled or activity.failure))

    def _still_for(self, thread: int) -> float:
        return min(self._sampler.still_for(thread), self.now - self._counted_at)

    def _may_be_waiting(self, seen: Sighting) -> bool:
        return bool(seen.op) or (seen.is_in_backward and not all(c.recorded for c in self.groups.channels.values()))

    def has_unfinished(self, channels: list[Channel]) -> bool:
        may_hide_a_send = any(channel.kind == "nccl" and channel.p2p_calls for channel in channels)
        if not may_hide_a_send and all(begun == ended for begun, ended in self._dumps.statuses.values()):
            return False
        histories = self._histories(force=True)
        known = [histories[channel.name] for channel in channels if channel.name in histories]
        return any(each.unfinished or each.unfinished_p2p for each in known)

    def _age(self, fact: Hashable) -> float:
        return self.now - self._ages.since.get(fact, self.now)

    @property
    def busy(self) -> bool:
        (start, used_before), (end, used) = self._cpu[0], self._cpu[-1]
        return used - used_before > _BUSY_CPU_SHARE * (end - start)

    def _histories(self, force: bool) -> dict[str, History]:
        return self._dumps.histories(self.now, self._stalled, self._age(self._progress) >= STALL_SECONDS, force)

    def _survey(self, still: dict[int, Sighting], seconds_so_far: float, leaving: bool = False) -> waits.Survey:
        self.groups.own_the_timeouts()  # the script may have set a new one
        histories = self._histories(force=bool(leaving or self._errors or activity.failure))
        found = waits.survey(self.groups, self.job.rank if self.job else 0, histories, still, self.busy)
        if failure := activity.failure:
            number = failure.number and (found.entered.get(failure.channel) or failure.number)
            found.add(replace(failure, number=number), activity.main_thread)
        for name, error in self._errors.items():
            if channel := self.groups.channels.get(name):
                found.add_error(channel, error)
        # A wait that NCCL has given up on is timed from then, which gives a peer's death the time to show.
        keys = {
            name: (name, wait.number or found.identities.get(name, self._progress), bool(self._errors))
            for name, wait in found.waits.items()
        }
        self._wait_ages.update(keys.values(), self.now - (0 if self._errors else seconds_so_far))
        for name, wait in found.waits.items():
            wait.seconds = self.now - self._wait_ages.since[keys[name]]
        self._origins.apply(found, self._wanted_origins)
        return found

    def find_origins(self, numbers: dict[str, int]) -> None:
        """Of these collectives, by channel, and on other channels of the oldest unfinished one."""
        if numbers != self._wanted_origins:
            self._wanted_origins = numbers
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
        was_quiet, self._asked_at = self.now - self._asked_at > _ATTENTION_SECONDS, self.now
        if was_quiet:
            self._look_at_threads()

    def _measure_effort(self) -> None:
        if activity.patience_left():
            self._patient_at = self.now
        if self.now - self._asked_at > _ATTENTION_SECONDS and not self.is_stalled:
            self._meter.rest()
            return
        limit = settings.current.limit(min((c.timeout for c in self.groups.channels.values()), default=60.0))
        if self._meter.is_due(self.now, limit):
            store_port = self.job.meeting.address.port if self.job and self.job.meeting.address else None
            self._meter.sample(self.now, self._threads_at_work, store_port)
            self._sampled_at = self.now

    def _threads_at_work(self, busy: set[int]) -> set[int] | None:
        """By native id, those that have run Python since the last sample. None if no thread can be spinning."""
        python = {t.ident: t.native_id for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}
        python[threading.main_thread().ident] = os.getpid()  # after a fork, older Pythons keep the parent's
        moved = {thread for thread in self._threads if self.now - self._still_for(thread) > self._sampled_at}
        if interpreter.main_thread_has_run():
            moved.add(threading.main_thread().ident or 0)
        main = self.main
        is_blocked = bool(activity.running or (self.survey and self.survey.waits))
        on_cuda = torch.cuda.is_initialized()
        if not (is_blocked or on_cuda):
            return None
        # CUDA's backward has threads of its own, which Python does not know by their native ids.
        in_doubt = {thread for thread in self._threads if thread not in python or python[thread] in busy} - moved
        moved |= self._moving_on_a_closer_look(in_doubt) if busy else set()
        if moved - python.keys():
            return None
        at_work = {python[thread] or 0 for thread in moved}
        computing = {activity.main_thread, *list(activity.running), *(self.survey.issuers if self.survey else ())}
        if not on_cuda:
            return None if moved & computing else set()
        # NCCL's proxy threads spin too while an operation is unfinished.
        waits_in_backward = main and main.is_in_backward and activity.main_thread not in moved
        spins = (busy & set(python.values())) - at_work
        return at_work if spins or waits_in_backward or is_blocked else None

    def _moving_on_a_closer_look(self, doubted: set[int]) -> set[int]:
        """A loop spends most of its time on one line, where a few ticks in a row may well find it."""
        moved: set[int] = set()
        for _ in range(_CLOSER_LOOKS if doubted else 0):
            time.sleep(0.001)
            frames = threads.current_frames(self.groups.python_backends())
            moved |= {t for t in doubted & frames.keys() if stacks.lines(frames[t]) != self._threads[t].stack}
            del frames
        return moved

    @property
    def idle(self) -> float:
        if self._meter_works and not self._meter.is_sure:
            return 0.0
        return min(self._age(self._progress), self.now - max(self._meter.worked_at, self._patient_at))

    @property
    def main(self) -> Sighting | None:
        return self._threads.get(activity.main_thread)

    @property
    def is_debugging(self) -> bool:
        return any(seen.is_in_debugger for seen in self._threads.values())

    def is_saving(self) -> bool:
        """A save that waits on a peer cannot finish, so it does not count."""
        held = self.survey.held if self.survey else {}
        return any(
            not held.get(thread) and (thread in activity.saving or seen.is_saving)
            for thread, seen in self._threads.items()
        )

    def snapshot(self, bell: int = 0, leaving: bool = False, with_threads: bool = False) -> Snapshot:
        """As of the last look."""
        main_lines = main.stack if (main := self.main) else []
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
            spinning=self._meter.is_spinning and torch.cuda.is_initialized(),
            gpu_idle=min(self.now - self._meter.gpu_worked_at, NEVER),
            patient=activity.patience_left(),
            saving=self.is_saving(),
            debugging=self.is_debugging,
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
        if found := self._survey({}, 0, leaving=True) if leaving else self.survey:
            snapshot.waits = [] if leaving else list(found.waits.values())
            snapshot.entered = found.entered
            channels = found.collectives if leaving else found.waits
            snapshot.collectives = {name: found.collectives.get(name, []) for name in channels}
            snapshot.free = found.held.get(activity.main_thread, Hold.NONE) == Hold.NONE
            issuers = found.possible_issuers(self._threads)
            snapshot.all_blocked = all(found.held.get(thread) == Hold.CERTAIN for thread in issuers)
            snapshot.all_still = all(self._still_for(thread) >= STALL_SECONDS for thread in issuers)
            snapshot.barriers = [
                BarrierSite(tuple(stacks.as_place(stacks.Line(*line)) for line in site), *counts)
                for site, counts in list(activity.barriers.items())
            ]
        if with_threads:
            names = {thread.ident: thread.name for thread in threading.enumerate()}
            for thread, seen in self._threads.items():
                snapshot.threads[names.get(thread, str(thread))] = stacks.spell(seen.stack, whole=True)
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
