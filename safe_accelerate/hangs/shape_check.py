"""Checks shapes and dtypes before the collectives of accelerate, DDP and FSDP2.

On a mismatch the backend would abort or return wrong data. The first rank to reach a collective posts in the store what
it is about to send, and later ranks compare. A rank that differs stays out of the backend until the watchdog has
confirmed the mismatch. A call whose signature this rank has seen before waits for no peer unless it differs, and its
check is skipped when checks take too much time.

The public functions are guards from `patching/table.py`. Each runs on the caller's thread and returns the original
call's result. It may block while it waits for peers, and raises if the job is stopped.
"""

import contextlib
import inspect
import json
import operator
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..compat import ddp, huggingface, patch_targets
from ..compat.torch_internals import PLAIN
from ..hooks import lifecycle
from ..log import say
from ..patching.call import Call
from ..runtime import stacks, state
from ..runtime.between_features import RescueStatus, StepTimes
from ..runtime.groups import Channel
from ..runtime.job import Job
from ..runtime.records import Blocking
from ..shutdown import policy
from ..store import keys, once
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system import signals
from ..system.clock import TimeBudget
from ..tensors import nested
from ..watchdog import backend_errors
from ..watchdog.peers import PeerWait
from . import sharded_modules
from .diagnosis import explain
from .diagnosis.snapshot import Collective
from .diagnosis.wait_graph import what_differs
from .rank_waits import Planned

_MOST_SIGNATURES = 4096
_KEYS_KEPT = 64
_CALLS_NEVER_SKIPPED = 200
_CONFIRMATION_SECONDS = 3.5
_DIAGNOSIS_SECONDS = 12.0
_WAKING_SECONDS = 10.0
_dtype_and_shape = operator.attrgetter("dtype", "shape")

Signature = tuple[Any, ...]  # the operation, its root, each tensor's dtype and shape, and whatever else tells it apart


def gather(call: Call) -> Any:
    """Checks the tensors that are passed to accelerate's `gather`."""
    return _guard(call, "all_gather", None)


def reduce(call: Call) -> Any:
    """Checks the tensors that are passed to accelerate's `reduce`."""
    return _guard(call, "all_reduce", None)


def broadcast(call: Call) -> Any:
    """Checks the tensors and the source rank that are passed to accelerate's `broadcast`."""
    return _guard(call, "broadcast", call.argument("from_process"))


def ddp_buffers(call: Call) -> Any:
    """Checks DDP's broadcast of buffers on gloo, because a buffer may have grown on only some ranks."""
    if timer := state.current[StepTimes].wait_timer:
        return timer(ddp_buffers, call)
    if not (on_gloo := _whole_job_on_gloo(call.args[0].process_group)):
        return call()
    return _check_hidden(call, *on_gloo, ("broadcast", None, tuple(ddp.buffer_buckets(call.argument))))


def fsdp_all_gather(call: Call) -> Any:
    """Logs FSDP2's all-gather of a module's shards, and checks it on gloo, since some ranks may have skipped it."""
    shard, group = map(call.argument, patch_targets.FSDP_SHARD_AND_GROUP)
    sharded_modules.note(group, call.caller())
    if not (on_gloo := _whole_job_on_gloo(group)):
        return call()
    checker = _checker_of(on_gloo[0])
    before, checker.last_shard = checker.last_shard, _dtype_and_shape(shard)
    # Every shard's size has been seen before, so the signature includes the previous shard. A new order of modules then
    # counts as a new signature.
    return _check_hidden(call, *on_gloo, ("all_gather", None, (checker.last_shard,), before))


def _whole_job_on_gloo(group: Any) -> tuple[Job, Channel] | None:
    """Returns the job and the group's channel if the group uses only gloo and has all ranks, or else None.

    Only gloo needs this check, because it aborts on different sizes. NCCL hangs, and the flight recorder then shows the
    sizes.
    """
    job = state.current.job
    match job.groups.of(group) if job and state.current.stop.report is None else []:
        case [channel] if job and channel.kind == "gloo" and channel.counts_collectives:
            return (job, channel) if channel.members == job.groups.default[0].members else None
    return None


def _check_hidden(call: Call, job: Job, channel: Channel, signature: Signature) -> Any:
    """Checks and makes a collective that DDP or FSDP2 issues internally."""
    checker = _checker_of(job)
    if not signature[2] or (signature in checker.skippable and time.monotonic() < checker.budget.free_at):
        return call()
    return checker.call(call, job, channel, signature)


def _checker_of(job: Job) -> "ShapeChecker":
    if state.current[ShapeChecker].job_id is not job.id:
        state.current[ShapeChecker] = ShapeChecker(job.id)
    return state.current[ShapeChecker]


def _guard(call: Call, op: str, root: int | None) -> Any:
    """Checks and makes one of accelerate's collectives. A call that cannot be checked is made unchanged."""
    rank = state.current
    job = rank.job or lifecycle.current_job()
    if job is None or rank.is_capturing or ((rescue := rank[RescueStatus]).saves_alone_on and rescue.is_saving_alone):
        return call()
    if timer := rank[StepTimes].wait_timer:
        return timer(_guard, call, op, root)
    if rank.stop.report is not None:
        policy.raise_if_stopped()
    try:
        data = call.argument("tensor")
        tensors = [data] if type(data) is Tensor else nested.leaves(data)  # in the order in which they will be sent
        for tensor in tensors:
            if type(tensor) not in PLAIN or tensor.is_nested:
                return call()
        signature, checker = (op, root, tuple(map(_dtype_and_shape, tensors))), rank[ShapeChecker]
        if checker.job_id is not job.id:
            checker = _checker_of(job)
        if signature in checker.skippable and time.monotonic() < checker.budget.free_at:
            return call()
        channel = _channel_for(job, tensors)
        return checker.call(call, job, channel, signature) if channel else call()
    except RuntimeError as error:
        backend_errors.raise_if_peer_lost(error)
        raise


def _channel_for(job: Job, tensors: list[Tensor]) -> Channel | None:
    """Returns the channel that will carry these tensors, or None unless each is sent as one numbered collective."""
    shared = huggingface.shared_state()
    # accelerate may believe that it is alone, and its debug mode raises an error of its own.
    if shared.get("num_processes", 1) < 2 or shared.get("debug") or not tensors:
        return None
    if any(tensor.layout is not torch.strided or tensor.is_complex() for tensor in tensors):
        return None
    channel = job.groups.for_device("cpu" if tensors[0].is_cpu else "cuda")
    return channel if channel and channel.counts_collectives else None


class ShapeChecker:
    """Runs the shape check for one job, and remembers the signatures that it has seen."""

    def __init__(self, job_id: object = None) -> None:
        self.job_id = job_id
        self.skippable: set[Signature] = set()  # If these hung, the flight recorder would show why.
        self.budget = TimeBudget(share=0.005, saved_up=0.003, longest_pause=2.0)
        self.why_off: str | None = None
        self.last_shard: object = None
        self._seen: set[Signature] = set()
        self._keys: deque[str] = deque()
        self._calls = 0
        self._unconfirmed: str | None = None  # the store key of a new signature that some peer did not confirm in time
        self._trusted = self._may_wait_for_rank0 = True

    def call(self, call: Call, job: Job, channel: Channel, signature: Signature) -> Any:
        """Compares the signature with the other ranks' if it is new or a check is due, and then makes the call."""
        began, thread, planned = time.monotonic(), threading.get_ident(), state.current[Planned]
        is_new, (op, root, tensors, *_) = self._note(signature, channel), signature
        ours = [
            Collective(number, op, str(dtype).removeprefix("torch."), tuple(shape) or (1,), op == "all_gather", root)
            for number, (dtype, shape) in enumerate(tensors, channel.number() + 1)
        ]
        try:
            planned[thread] = channel, ours
            is_due = self._trusted and (self._calls <= _CALLS_NEVER_SKIPPED or began >= self.budget.free_at)
            if not (is_new or is_due):
                return call()
            with signals.deferred():  # the check may wait for the other ranks, as the collective will
                self._check_if_possible(job, channel, ours, is_new)
                self.budget.charge(now := time.monotonic(), 0.0 if is_new else now - began)
                return call()
        finally:
            planned.pop(thread, None)

    def _note(self, signature: Signature, channel: Channel) -> bool:
        """Records the signature, and returns whether this rank sees it for the first time."""
        self._calls += 1
        if (is_new := signature not in self._seen) and len(self._seen) >= _MOST_SIGNATURES:
            self._seen.clear()
            self.skippable.clear()
        self._seen.add(signature)
        if self._calls > _CALLS_NEVER_SKIPPED and channel.recorded:
            self.skippable.add(signature)
        return is_new

    def _check_if_possible(self, job: Job, channel: Channel, ours: list[Collective], is_new: bool) -> None:
        # Once the script has caught a stop, no rank compares any more.
        if state.current.stop.report is not None or not self._trusted:
            return
        if store := job.store_once_joined():
            with job.tolerating_loss():
                self._check(job, store, channel, ours, is_new)
                return
        # Wait for a silent rank 0, as gloo would. If it does not answer in time, it is not waited for again.
        if is_new and job.is_rank0_silent and channel.kind == "gloo" and policy.may_act() and self._may_wait_for_rank0:
            self._may_wait_for_rank0 = False
            with contextlib.suppress(StoreLost), _entered(channel, ours[0]), job.slow_store(_WAKING_SECONDS) as store:
                self._may_wait_for_rank0 = True
                self._check(job, store, channel, ours, is_new=True)

    def _check(self, job: Job, store: JobStore, channel: Channel, ours: list[Collective], is_new: bool) -> None:
        """Posts this rank's collectives, or compares them with those of the first rank to post.

        On a mismatch this rank waits for the watchdog to stop the job. If no stop comes, the mismatch is put down to
        different numbering, and the check is turned off. Under OBSERVE a mismatch is only reported.
        """
        key, new_key = (each.format(channel.name, ours[0].number) for each in (keys.TENSORS, keys.TENSORS_ARE_NEW))
        first = store.swap(key, None, posted := json.dumps([job.rank, ours]))
        arrived = store.add(new_key) if is_new else 0
        if first == posted:
            self._keys.extend([key, new_key])
            if len(self._keys) > 2 * _KEYS_KEPT:
                store.delete([self._keys.popleft() for _ in range(_KEYS_KEPT)])
        if self._unconfirmed and store.count(self._unconfirmed) >= job.world_size:
            self._unconfirmed = None  # that peer was only slow
        first_rank, theirs = json.loads(first)
        if clash := next(filter(what_differs, zip(map(Collective.decode, theirs), ours, strict=False)), None):
            if policy.may_act():
                self._trusted = _hold_back(channel, ours[0], _DIAGNOSIS_SECONDS, lambda: False)
                self.why_off = "the ranks count their collectives differently"
                if once.claim("shapes unchecked", store):
                    say(f"{self.why_off}, so shapes are no longer checked before a gather, reduce or broadcast")
            elif once.claim(f"operation {stacks.site_name(site := stacks.call_site(1))}", store):
                versions = {first_rank: clash[0], job.rank: clash[1]}
                policy.announce(explain.unlike_tensors(versions, job.rank, stacks.about_this_rank(site)))
        elif is_new and arrived < job.world_size and self._peers_may_skip(store, channel):
            # In a healthy job the signature is new to every peer, so all of them check it. Waiting for them costs
            # nothing, because gloo would wait for them too.
            came = _hold_back(channel, ours[0], _CONFIRMATION_SECONDS, lambda: store.count(new_key) >= job.world_size)
            self._unconfirmed = None if came else new_key

    def _peers_may_skip(self, store: JobStore, channel: Channel) -> bool:
        """Returns whether peers may be skipping their checks, so that a new signature should wait for them."""
        if self._calls <= _CALLS_NEVER_SKIPPED or channel.kind != "gloo" or not policy.may_act():
            return False
        return not self._unconfirmed and store.count(keys.JOINED_COUNT) == store.world_size


def _entered(channel: Channel, first: Collective) -> AbstractContextManager[None]:
    """Tells the watchdog that this rank is already in the collective."""
    wait = channel.wait(first.number, str(first.op), blocking=Blocking.LIKELY)
    stacks.locate(wait, stacks.lines(inspect.currentframe()))
    wait.cause = wait.cause or ("gather" if first.op == "all_gather" else "")
    return state.current.waiting(wait)


def _hold_back(channel: Channel, first: Collective, seconds: float, may_go: Callable[[], bool]) -> bool:
    """Keeps this rank out of the backend, so that the watchdog can compare what each rank is about to send.

    Returns True once `may_go()` is true, and False if the wait gives up first. Raises if the job is stopped.
    """
    with _entered(channel, first):
        return PeerWait(seconds).until(may_go)
