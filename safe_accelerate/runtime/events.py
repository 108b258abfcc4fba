"""The events that guards and the watchdog emit. A feature subscribes to one with a row in `patching/table.py`."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic, ParamSpec

from .. import settings
from ..compat import dynamo
from ..log import contain
from ..patching.call import Call, conditions
from ..patching.installer import import_function
from ..patching.table import NO_BACKWARD_YET, NO_STEP_YET, SUBSCRIPTIONS, SUPERVISED
from ..report.schema import Report
from ..store.client import StoreLost
from ..store.job_store import JobStore
from ..system import supervisor_link
from .epochs import Epoch
from .groups import Channel
from .job import Job
from .records import Batch, RescueSave

P = ParamSpec("P")
_import = functools.cache(import_function)  # at the first event, so that a script pays only for what it reaches
_AT_FIRST: tuple[str, ...] = "", NO_BACKWARD_YET, NO_STEP_YET
_AT_FIRST += (SUPERVISED,) * supervisor_link.is_supervised()
conditions.update(_AT_FIRST)
_events: list["Event[...]"] = []


def switch(condition: str, holds: bool) -> None:
    """Turns the handlers and patches whose rows name `condition` on or off. Any thread may call this."""
    if holds != (condition in conditions):
        (conditions.add if holds else conditions.discard)(condition)
        for event in _events:
            event.forget_handlers()


def _reset_after_fork() -> None:
    for condition in [*conditions, *_AT_FIRST]:
        switch(condition, condition in _AT_FIRST)


os.register_at_fork(after_in_child=_reset_after_fork)


class Event(Generic[P]):
    """An event, whose handlers are called in the table's order.

    Handlers are skipped if their feature is disabled or their condition does not hold.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._rows = [row for row in SUBSCRIPTIONS if row.event == name]
        self._imported: dict[Callable[P, None], str] = {}  # with their names
        self._imported_for: settings.Settings | None = None
        _events.append(self)

    def forget_handlers(self) -> None:
        """Makes the next emission work out the list of handlers again."""
        self._imported_for = None

    def _names(self) -> list[str]:
        rows = [row for row in self._rows if row.only_while in conditions]
        return [row.handler for row in rows if row.feature not in settings.current.disable]

    def handlers(self) -> list[Callable[P, None]]:
        """Imports and returns the handlers that are subscribed now."""
        return list(map(_import, self._names()))

    def _import_all(self) -> None:
        now, names, imported = settings.current, self._names(), {}
        for name in names:
            try:
                imported[_import(name)] = name
            except Exception as error:
                contain(error, name)
        # An import may fail only for a moment, as with too many open files.
        self._imported, self._imported_for = imported, now if len(imported) == len(names) else None
        if names != self._names():  # Another thread has switched a condition meanwhile.
            self.forget_handlers()

    @dynamo.only_inlined(callees=True)
    def emit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls the handlers on this thread. A bug in one is logged, and the other handlers still run.

        A SafeAccelerateError, or an error from a signal handler, is raised to the caller.
        """
        if self._imported_for is not settings.current:
            self._import_all()
        for handler in (names := self._imported):
            try:
                handler(*args, **kwargs)
            except StoreLost:
                continue  # This is not a bug in the handler, and the watchdog will notice the loss itself.
            except Exception as error:
                contain(error, names[handler])

    def make_call(self: "Event[Call]", call: Call) -> Any:
        """Offers the call to each handler until one makes it, or else makes it here. Returns the call's result.

        A handler's errors propagate, and are treated like the errors of the guard that called this.
        """
        if self._imported_for is not settings.current:
            self._import_all()
        for handler in self._imported:
            handler(call)
            if call.is_made:
                return call.result
        return call()


# These are emitted on the thread that makes the guarded call. The job is None if there is only one process.
# INIT comes before `init_process_group`, whose arguments a handler may change. The ExitStack is closed when it returns.
INIT: Event[Call, Job | None, ExitStack] = Event("init")
GROUPS_CHANGED: Event[Job, list[Channel]] = Event("groups_changed")  # takes the channels that have gone
LAUNCH: Event[Any, Job | None] = Event("launch")  # accelerate's PartialState knows its processes and device
ACCELERATOR: Event[Any] = Event("accelerator")  # after `Accelerator.__init__`; takes the accelerator
PREPARE: Event[Job] = Event("prepare")  # before `Accelerator.prepare`
PREPARED: Event[Any] = Event("prepared")  # after `Accelerator.prepare`; takes the accelerator
DDP: Event[Job, Any] = Event("ddp")  # a DistributedDataParallel is being made
EPOCH: Event[Epoch, Any] = Event("epoch")  # before a loader begins an epoch; takes the loader too
EPOCH_END: Event[Epoch, bool] = Event("epoch_end")  # takes whether the loader has run out, and was not left early
SHUFFLE: Event[Any] = Event("shuffle")  # before torch's iterator first asks its sampler in an epoch; takes the iterator
# Before a loader gives a batch; takes its dataset, and whether it is known to have none left.
FETCH: Event[Any, bool] = Event("fetch")
FETCHED: Event[Batch] = Event("fetched")  # after a loader has returned a batch
BEFORE_BACKWARD: Event[Any, Any] = Event("before_backward")  # takes the accelerator and the loss
BACKWARD: Event[Job, bool] = Event("backward")  # after a backward pass; takes whether it synced gradients
AFTER_BACKWARD: Event[Any] = Event("after_backward")  # also with one process; takes the accelerator
CLIP: Event[Any] = Event("clip")  # after `clip_grad_norm_`; takes the norm
STEP: Event[Job, Any, int] = Event("step")  # before a step; takes accelerate's optimizer and its step, from 1
AFTER_STEP: Event[Any] = Event("after_step")  # takes accelerate's optimizer; also emitted for a skipped step
# After each of the first 32 steps since the latest `prepare`, and then after steps that are about 3% apart.
SAMPLED_STEP: Event[[]] = Event("sampled_step")
# Before a barrier on the default group, while `wants_barrier_event` is set. A handler may append functions to the list,
# which are called after the barrier.
BARRIER: Event[Job, list[Callable[[], None]]] = Event("barrier")
BEFORE_SAVE: Event[bool] = Event("before_save")  # before weights are saved; takes whether it is a checkpoint
SAVE: Event[Call] = Event("save")  # in place of a call that saves, if the handler makes it
SAVED: Event[Call, Path] = Event("saved")  # after `save_state`; takes the folder too
LOAD: Event[Call] = Event("load")  # likewise for `load_state`
WRITE: Event[Call] = Event("write")  # likewise for `torch.save`
LOADED: Event[Any, Path] = Event("loaded")  # after `load_state`; takes the accelerator and the folder
TRAIN: Event[Call] = Event("train")  # in place of `Trainer.train`, if the handler makes it
TRAINED: Event[[]] = Event("trained")  # after `Trainer.train` has returned
# The weights hold a NaN. It takes the id of such a parameter, or None if the NaN dates from the start or a load.
NONFINITE_WEIGHTS: Event[int | None] = Event("nonfinite_weights")
TRAINER_RESUME: Event[Any, Path] = Event("trainer_resume")  # before Trainer loads its optimizer from that folder
SKIP: Event[Any, Any] = Event("skip")  # after `skip_first_batches`; takes the loader and its copy
LEAVE: Event[Job, BaseException | None] = Event("leave")  # before the group is destroyed; takes the script's error
ERROR: Event[Exception] = Event("error")  # the script has not caught this error, and no stop is under way
SHUT_DOWN: Event[[]] = Event("shut_down")  # the process exits, or `uninstall` was called
WORKER: Event[[]] = Event("worker")  # in a loader's worker process, as it starts

# These are emitted on our own threads: the first three on the watchdog thread, and the next two on side threads.
TICK: Event[Job | None] = Event("tick")  # four times a second, or twice while short steps keep ending
CHECK_IN: Event[Job | None] = Event("check_in")  # the training thread may be about to hold the GIL for long
ASKED: Event[Job, JobStore] = Event("asked")  # some rank has added to the store's snapshot request
STOPPING: Event[Report] = Event("stopping")  # on the rank that reports a hang; a handler may add to the report
RESCUE: Event[Report, JobStore | None] = Event("rescue")  # the job has failed; the alerts wait for the handler
# Before the script's save in a rescue, on the thread that makes it. The ExitStack is closed after that save.
RESCUE_SAVE: Event[RescueSave, ExitStack] = Event("rescue_save")
