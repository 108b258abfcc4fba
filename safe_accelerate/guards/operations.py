"""Checks shapes and dtypes before `gather`, `reduce` and `broadcast` enter the backend, which would abort or garble.

The first rank to reach a collective posts what it is about to send, and later ranks compare. One that differs holds
back until the watchdog has confirmed it. A known signature waits for nobody, so its check can be skipped.
"""

import contextlib
import functools
import json
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.state import PartialState

from .. import reports, settings, signals
from ..diagnosis import explain
from ..diagnosis.snapshot import Collective, Hold
from ..diagnosis.stalls import what_differs
from ..messages import say
from ..patching.call import Call
from ..watch import rank, stacks
from ..watch.activity import Intent, activity
from ..watch.board import Board
from ..watch.channel import Channel
from ..watch.job import Job
from ..watch.store import StoreLost
from ..watch.waits import locate, wait_on
from . import comparing

_TIME_SHARE = 0.005
_TIME_SAVED_UP = 0.003
_MOST_SIGNATURES = 4096
_KEYS_KEPT = 64
_MOST_TIME_OWED = 2.0  # one slow answer must not blind the check for long
_CALLS_NEVER_SKIPPED = 200
_CONFIRMATION_SECONDS = 3.5
_VERDICT_SECONDS = 12.0
_WAKING_SECONDS = 10.0
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_dtype_and_shape = operator.attrgetter("dtype", "shape")

Signature = tuple[str, int | None, tuple[Any, ...]]  # the last fields of an Intent


def gather(call: Call) -> Any:
    return _guard(call, "all_gather", None)


def reduce(call: Call) -> Any:
    return _guard(call, "all_reduce", None)


def broadcast(call: Call) -> Any:
    return _guard(call, "broadcast", call.argument("from_process"))


def _guard(call: Call, op: str, root: int | None) -> Any:
    job = activity.job or rank.current_job()
    if job is None or activity.capturing_graph:
        return call()
    if activity.verdict is not None:
        activity.raise_if_stopped()
    try:
        tensors: list[torch.Tensor] = []
        if not _collect(call.argument("tensor"), tensors):
            return call()
        signature, checker = (op, root, tuple(map(_dtype_and_shape, tensors))), _checker_of(job)
        if signature in checker.skippable and time.monotonic() < checker.free_at:
            return call()
        channel = _channel_for(job, tensors)
        return checker.call(call, job, channel, signature) if channel else call()
    except RuntimeError as error:
        rank.explain_backend_error(error)
        raise


def _collect(data: object, tensors: list[torch.Tensor]) -> bool:
    """In the order in which accelerate sends them. False if there is anything else."""
    if isinstance(data, torch.Tensor):
        tensors.append(data)
        return type(data) in _PLAIN and not data.is_nested
    items = data.values() if isinstance(data, Mapping) else data if isinstance(data, list | tuple) else None
    return items is not None and all(_collect(item, tensors) for item in items)


def _channel_for(job: Job, tensors: list[torch.Tensor]) -> Channel | None:
    """None unless each will be sent as one numbered collective."""
    state = PartialState._shared_state
    # accelerate may believe that it is alone, and its debug mode raises an error of its own.
    if state.get("num_processes", 1) < 2 or state.get("debug") or not tensors:
        return None
    if any(tensor.layout is not torch.strided or tensor.is_complex() for tensor in tensors):
        return None
    channel = job.groups.for_device("cpu" if tensors[0].is_cpu else "cuda")
    return channel if channel and channel.counts_collectives else None


class _Checker:
    def __init__(self) -> None:
        self.skippable: set[Signature] = set()  # the flight recorder would show these, should they hang
        self.free_at = 0.0  # when the time spent on checks will have been earned
        self._seen: set[Signature] = set()
        self._keys: deque[str] = deque()
        self._calls = 0
        self._unconfirmed: str | None = None  # the key of a new signature for which a peer was waited for in vain
        self._trusted = self._may_wait_for_host = True

    def call(self, call: Call, job: Job, channel: Channel, signature: Signature) -> Any:
        began, thread = time.monotonic(), threading.get_ident()
        is_new = self._note(signature, channel)
        try:
            activity.intents[thread] = intent = Intent(channel.name, channel.number() + 1, *signature)
            is_due = self._trusted and (self._calls <= _CALLS_NEVER_SKIPPED or began >= self.free_at)
            if not (is_new or is_due):
                return call()
            with signals.deferred():  # the check may wait for the other ranks, as the collective will
                self._check_if_possible(job, channel, intent, is_new)
                self._charge(0.0 if is_new else time.monotonic() - began)
                return call()
        finally:
            activity.intents.pop(thread, None)

    def _note(self, signature: Signature, channel: Channel) -> bool:
        """Whether it is new."""
        self._calls += 1
        if (is_new := signature not in self._seen) and len(self._seen) >= _MOST_SIGNATURES:
            self._seen.clear()
            self.skippable.clear()
        self._seen.add(signature)
        if self._calls > _CALLS_NEVER_SKIPPED and channel.recorded:
            self.skippable.add(signature)
        return is_new

    def _charge(self, seconds: float) -> None:
        now = time.monotonic()
        earned_at = max(self.free_at, now - _TIME_SAVED_UP / _TIME_SHARE) + seconds / _TIME_SHARE
        self.free_at = min(earned_at, now + _MOST_TIME_OWED)

    def _check_if_possible(self, job: Job, channel: Channel, intent: Intent, is_new: bool) -> None:
        if activity.verdict is not None:
            return  # the script has caught it, and nobody compares any more
        if self._trusted and (board := job.board_once_joined()):
            with job.tolerating_loss():
                self._check(job, board, channel, intent, is_new)
                return
        if is_new and job.host_is_silent and channel.kind == "gloo" and not settings.current.observe:
            self._check_when_the_host_wakes(job, channel, intent)

    def _check_when_the_host_wakes(self, job: Job, channel: Channel, intent: Intent) -> None:
        """gloo would wait for that rank too. If it does not answer in time, it is not waited for again."""
        if self._trusted and self._may_wait_for_host:
            self._may_wait_for_host = False
            with contextlib.suppress(StoreLost), _held(channel, intent), job.patient_board(_WAKING_SECONDS) as board:
                self._may_wait_for_host = True
                self._check(job, board, channel, intent, is_new=True)

    def _check(self, job: Job, board: Board, channel: Channel, intent: Intent, is_new: bool) -> None:
        key, ours = f"operation/{channel.name}/{intent.first_number}", intent.collectives()
        posted = json.dumps([job.rank, ours])
        first = board.swap(key, None, posted)
        arrived = board.add(f"{key}/new") if is_new else 0
        if first == posted:
            self._keys.extend([key, f"{key}/new"])
            if len(self._keys) > 2 * _KEYS_KEPT:
                board.delete([self._keys.popleft() for _ in range(_KEYS_KEPT)])

        if self._unconfirmed and board.count(self._unconfirmed) >= job.world_size:
            self._unconfirmed = None  # that peer was only slow

        first_rank, listed = json.loads(first)
        theirs = [Collective(number, op, dtype, tuple(shape), *rest) for number, op, dtype, shape, *rest in listed]
        if clash := next((pair for pair in zip(theirs, ours, strict=False) if what_differs(pair)), None):
            if not settings.current.observe:
                self._trusted = _hold_back(channel, intent, _VERDICT_SECONDS, lambda: False)
                job.why_shapes_unchecked = why = "the ranks count their collectives differently"
                if board.is_first("shapes unchecked"):
                    say(f"{why}, so shapes are no longer checked before a gather, reduce or broadcast")
            elif board.is_first(f"operation {stacks.site_name(site := stacks.call_site(1))}"):
                versions = {first_rank: clash[0], job.rank: clash[1]}
                reports.announce(explain.unlike_tensors(versions, job.rank, comparing.about_this_rank(site)))
        elif is_new and arrived < job.world_size and self._peers_may_skip(board, channel):
            # To a healthy peer this signature is new too, so it checks. gloo would have waited for it in any case.
            came = _hold_back(
                channel, intent, _CONFIRMATION_SECONDS, lambda: board.count(f"{key}/new") >= job.world_size
            )
            self._unconfirmed = None if came else f"{key}/new"

    def _peers_may_skip(self, board: Board, channel: Channel) -> bool:
        if self._calls <= _CALLS_NEVER_SKIPPED or channel.kind != "gloo" or settings.current.observe:
            return False
        return not self._unconfirmed and board.count("seats") == board.world_size


def _held(channel: Channel, intent: Intent) -> contextlib.AbstractContextManager[None]:
    """To the watchdog, this rank is already in the collective."""
    wait = locate(wait_on(channel, intent.first_number, intent.op, hold=Hold.LIKELY), stacks.lines(sys._getframe()))
    wait.cause = wait.cause or ("gather" if intent.op == "all_gather" else "")
    return activity.waiting(wait)


def _hold_back(channel: Channel, intent: Intent, seconds: float, may_go: Callable[[], bool]) -> bool:
    """Stay out of the backend, where the watchdog can compare what each rank means to send. False if time runs out."""
    began = time.monotonic()
    with _held(channel, intent):
        while not may_go():
            activity.raise_verdict()
            if (waited := time.monotonic() - began) > seconds:
                return False
            time.sleep(waited / 100)  # so the wait overshoots by 1% at most
    return True


@functools.lru_cache(maxsize=1)
def _checker_of(_job: Job) -> _Checker:
    return _Checker()
