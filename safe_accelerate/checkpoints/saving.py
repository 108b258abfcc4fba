"""One save, from the staging folder to the deletion of older checkpoints."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn

from ..compat import checkpoint_files
from ..errors import SafeAccelerateError
from ..log import say
from ..patching.call import Call
from ..runtime import backend_errors, lifecycle, policy, reporting, state
from ..system import atomic, signals
from ..system.clock import wait_until
from . import debris, faults, finite
from .savers import Alone, RankEnded, Together, Verdict
from .staging import Destination, Staging
from .writers import Writers, typed_like

_REPORT_SECONDS = 3.0
Redirect = Callable[[Staging], AbstractContextManager[object]]  # makes the call write to the staging folder


class _Running(list[tuple[Staging, Writers]]):
    """The saves that are being written."""


class _InBackground(set[object]):
    """The functions that have been seen to leave a thread behind, which may go on writing."""


def inside_running_save(path: Any, is_checkpoint: bool) -> Any:
    """The path to use if it is part of a save that is under way. A second checkpoint of the same name is no part."""
    for staging, _ in state.current[_Running]:
        if (whole := Path(os.path.abspath(path))).is_relative_to(staging.project):
            return path
        if whole.is_relative_to(staging.given) and not (is_checkpoint and whole == staging.given):
            return typed_like(path, staging.folder / whole.relative_to(staging.given))
    return None


def staged_parents() -> list[Path]:
    """What the running saves have in place of their parent folder. A rescue may begin while one is blocked."""
    return [staging.parent for staging, _ in state.current[_Running]]


def say_once(text: str) -> None:
    job = state.current.job
    with job.tolerating_loss() if job else contextlib.nullcontext():
        if policy.claim_report("saving in place", job.store if job else None):
            say(text)


def in_place(call: Call, path: Path, why: str | None = None) -> None:
    """Saves as upstream does."""
    if why:
        say_once(f"{path} is saved in place, so a kill during a save can leave it torn: {why}")
    try:
        call()
    except Exception as error:
        faults.explain_failed_save(error, path, [], is_kept=False)
        raise
    state.current.saved_paths.append(path)


def save(call: Call, destination: Destination, redirect: Redirect, ranks: int = 1, all_call: bool = False) -> bool:
    """Makes the call. `ranks` may take part in it. Returns whether this rank's files are in place."""
    name = destination.path.absolute().name
    savers: Alone | None = Alone(folder_name := debris.new_name(name, destination.prefix))
    if call.hook.original in state.current[_InBackground] or not policy.may_act():
        savers = None
    elif ranks > 1:
        try:
            with signals.deferred():
                job = lifecycle.current_job()
                savers = Together.join(job, name, folder_name, all_call) if job else None
        except RankEnded:
            _raise_for_ended_rank(call, destination)
    if savers is None:
        in_place(call, destination.path)
        return True
    try:
        with contextlib.ExitStack() as stack:
            for _, writers in state.current[_Running]:  # as when a signal handler saves
                stack.enter_context(writers.paused())
            return _Save(call, Staging(destination, savers.folder_name), savers).run(redirect)
    except OSError as error:
        call.error = error  # a failed commit is a failed save, and no bug of ours
        raise


def _raise_for_ended_rank(call: Call, destination: Destination) -> NoReturn:
    """The script must not take this save for done, and delete the one before."""
    job, failure = state.current.job, None

    def is_reported() -> bool:
        nonlocal failure
        policy.raise_stop_error()
        with job.tolerating_loss() if job else contextlib.nullcontext():
            failure = job and job.store and reporting.shared_failure(job.store)
        return bool(failure) and not policy.may_stop_hangs()

    wait_until(is_reported, _REPORT_SECONDS)
    error = call.error = RuntimeError(f"another rank has ended, so {destination.path} is not saved")
    raise error from SafeAccelerateError(failure) if failure else None


class _Save:
    """This rank's part in one save."""

    def __init__(self, call: Call, staging: Staging, savers: Alone) -> None:
        self._call, self._staging, self._savers, self._writers = call, staging, savers, Writers(staging)
        self._deleted: list[Path] = []

    def run(self, redirect: Redirect) -> bool:
        staging, savers, threads = self._staging, self._savers, set(threading.enumerate())
        try:
            try:
                staging.open(savers.wait_for_set_up)
            except RankEnded:
                _raise_for_ended_rank(self._call, staging.destination)
            if staging.why_in_place:
                in_place(self._call, staging.destination.path, staging.why_in_place)
            else:
                self._write(redirect)
        except BaseException as error:
            try:
                self._explain(error)  # while its files are still there
            finally:
                is_secondary = isinstance(error.__context__, RankEnded) or backend_errors.is_lost_contact(error)
                savers.fail(has_a_rank_ended=is_secondary or isinstance(error, SafeAccelerateError))
            self._drop()
            raise
        with signals.deferred():
            is_in_place = self._finish()
        if is_in_place:
            state.current.saved_paths.append(staging.destination.path)
        if is_in_place and any(not each.daemon for each in set(threading.enumerate()) - threads):
            self._keep_staged_path()
        return is_in_place

    def _write(self, redirect: Redirect) -> None:
        running, own = state.current[_Running], (self._staging, self._writers)
        try:
            running.append(own)
            with redirect(self._staging), self._writers.wrapped():
                self._call()
        finally:
            running.remove(own)
        if not self._staging.is_intact:
            raise self._staging.lost()
        self._deleted = self._staging.deleted()
        for path in set(self._writers.written):  # only this host can flush what it has written
            atomic.flush(path)

    def _finish(self) -> bool:
        staging, savers = self._staging, self._savers
        try:
            verdict = savers.finish_writing()
        except RankEnded:
            savers.fail(has_a_rank_ended=True)
            if not staging.why_in_place:
                _raise_for_ended_rank(self._call, staging.destination)
            return True
        if verdict is Verdict.FAILED:
            self._drop()
        elif verdict is Verdict.UNKNOWN and not staging.why_in_place:
            staging.copy_into_place()
        elif verdict in (Verdict.WHOLE, Verdict.SHORT):
            self._commit(may_delete=verdict is Verdict.WHOLE)
        return verdict not in (Verdict.FAILED, Verdict.LEAVE)

    def _commit(self, may_delete: bool) -> None:
        staging, savers = self._staging, self._savers
        try:
            if savers.lacks_main and all(
                checkpoint_files.is_rng_state(name) or (staging.folder / name).is_dir() for name in staging.new_names()
            ):
                debris.remove(staging.root)  # in a failing job it would become the newest checkpoint, or spoil it
                return savers.fail()
            has_committed = staging.commit()
        except OSError as error:
            savers.fail()
            savers.finish_committing(False)
            self._explain(error)
            raise
        if is_committed := savers.finish_committing(has_committed):
            staging.delete(finite.may_be_deleted(self._deleted) if may_delete else [])
        elif is_committed is False:
            self._explain(lost := staging.lost())
            raise lost
        elif not has_committed and not wait_until(lambda: not staging.is_intact, _REPORT_SECONDS):
            _raise_for_ended_rank(self._call, staging.destination)
        return None

    def _drop(self) -> None:
        if self._savers.have_all_stopped_writing():
            debris.remove(self._staging.root)

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not self._staging.why_in_place:
            as_given = self._writers.as_given
            if isinstance(error, OSError) and isinstance(error.filename, str):
                error.filename = as_given(error.filename)
            if any(isinstance(each, str) and each != as_given(each) for each in error.args):
                error.args = tuple(as_given(each) if isinstance(each, str) else each for each in error.args)
            faults.explain_failed_save(error, self._staging.destination.path, self._writers.written, is_kept=True)

    def _keep_staged_path(self) -> None:
        """A thread may still be writing to it. Later saves are made in place."""
        staging = self._staging
        state.current[_InBackground].add(self._call.hook.original)
        with signals.suppress(OSError):
            staging.parent.mkdir(parents=True, exist_ok=True)
            staging.folder.symlink_to(staging.target)
            atexit.register(debris.remove, staging.root)
        say_once("checkpoints are saved in place from now on: the save has started a thread that outlives it")
