"""Reads stacks as plain data, and works out what they show a rank to be doing.

Frames are never kept, because a frame would keep its tensors alive.
"""

import functools
import itertools
import linecache
import math
import os
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch

from .. import settings
from ..compat import c10d, data_loader, frames, huggingface
from ..report.schema import Place, Row
from ..report.text import digest, runs, shorten
from ..system import background, interpreter, signal_log, sigterm
from ..system.interpreter import outwards
from . import state
from .between_features import RescueStatus
from .groups import Groups
from .records import Raised, Wait
from .user_code import FRAMEWORK, INSTALLED, OURS, STANDARD, USER, Line, as_place, owner, place, users_lines

_MOST_FRAMES_TO_A_USER, _MOST_FRAMES_BETWEEN_USERS = 256, 24
_ENDING_SECONDS = {signal.SIGINT: 60, signal.SIGTERM: 600}  # for which a script may be winding up after each


PlainSite = tuple[tuple[str, int, str], ...]


def lines(frame: FrameType | None) -> list[Line]:
    """Returns the stack from `frame` outwards. All stacks in this module are ordered innermost first."""
    make = tuple.__new__  # `Line()` would run Python for each frame of each of hundreds of threads
    return [make(Line, (it.f_code.co_filename, it.f_lineno or 0, it.f_code.co_name)) for it in outwards(frame)]


def lines_of_error(error: BaseException) -> list[Line]:
    """Returns the full stack at which the error was raised, including the callers of the frame that caught it."""
    walked = list(traceback.walk_tb(error.__traceback__))
    inner = [Line(frame.f_code.co_filename, number or 0, frame.f_code.co_name) for frame, number in reversed(walked)]
    return inner + (lines(walked[0][0])[1:] if walked else [])


@functools.lru_cache(maxsize=256)
def _conditions_above(file: str, number: int) -> list[str]:
    found, indent = [], sys.maxsize
    for at in range(number, 0, -1):
        text = linecache.getline(file, at)
        code = text.lstrip()
        if code and not code.startswith(("#", ")")) and len(text) - len(code) < indent:
            indent = len(text) - len(code)
            if re.match(r"(if|elif|else)\b(?! __name__)", code):
                found.append(f"`{shorten(code.partition('  #')[0].strip(), 60)}` at {Place(file, at)}")
            if indent == 0 or code.startswith("def "):
                break
    return found


def call_site(depth: int = 3) -> tuple[Line, ...]:
    """Returns up to `depth` of the user's lines that led to this call, innermost first."""
    return tuple(map(Line._make, plain_call_site(sys._getframe(1), depth)))


def plain_call_site(frame: FrameType | None, depth: int = 3) -> PlainSite:
    """Returns the same as `call_site` from `frame` outwards, as plain tuples, which are cheap enough for barriers."""
    users: PlainSite = ()
    installed: PlainSite = ()
    steps_left = _MOST_FRAMES_TO_A_USER
    while frame is not None and steps_left:
        steps_left -= 1
        code = frame.f_code
        if (who := owner(code.co_filename)) == USER:
            users += ((code.co_filename, frame.f_lineno, code.co_name),)
            steps_left = _MOST_FRAMES_BETWEEN_USERS if len(users) < depth else 0
        elif who == INSTALLED and len(installed) < depth:
            installed += ((code.co_filename, frame.f_lineno, code.co_name),)
        frame = frame.f_back
    return users or installed


def site_name(site: Iterable[Line]) -> str:
    """Returns a name for the call site that is the same on hosts that keep the script in different folders."""
    return digest([(os.path.basename(line.file), line.number) for line in site])


def here() -> Place | None:
    """Returns the user's line that led to this call, or None."""
    return next(map(as_place, call_site(1)), None)


def framework_functions(stack: Iterable[Line]) -> set[str]:
    return {line.function for line in stack if owner(line.file) == FRAMEWORK}


def cause_of(stack: Iterable[Line]) -> str:
    """Returns what led the script into a collective: a key of `frames.CAUSES`, or an empty string."""
    functions = framework_functions(stack)
    return next((cause for cause, names in frames.CAUSES.items() if not functions.isdisjoint(names)), "")


def phase_of(stack: Iterable[Line]) -> str:
    """Returns what Trainer or a loader is doing: a key of `frames.PHASES`, or an empty string."""
    functions = framework_functions(stack)
    return next((phase for phase, names in frames.PHASES.items() if not functions.isdisjoint(names)), "")


def branches_of(stack: list[Line]) -> list[str]:
    """Returns the `if`, `elif` and `else` lines that enclose the user's three innermost lines, with their source."""
    return [each for line in users_lines(stack)[:3] for each in _conditions_above(line.file, line.number)]


def locate(wait: Wait, stack: list[Line]) -> Wait:
    """Fills in the wait's cause, place, branches and phase from the stack, and returns the same wait."""
    wait.cause, wait.place = wait.cause or cause_of(stack), place(stack)
    wait.branches, wait.phase = branches_of(stack), phase_of(stack)
    return wait


def device_name() -> str:
    """Returns this rank's device without querying the CUDA driver, which may be what is stuck."""
    return str(huggingface.shared_state().get("device") or ("cuda" if torch.cuda.is_initialized() else "cpu"))


def about_this_rank(site: Sequence[Line], **more: Any) -> dict[str, Any]:
    """Returns the fields that `Row.of` needs to describe this rank, together with `more`."""
    own = own_row("", next(map(as_place, site), None))
    return {"host": own.host, "device": own.device, "place": own.place, "pid": own.pid, "step": own.step, **more}


def own_row(doing: str, at: Place | None, phase: str = "") -> Row:
    """Returns this rank's row for a report."""
    rank = member.rank if (member := state.current.membership) else 0
    return Row(rank, doing, at, socket.gethostname(), device_name(), os.getpid(), state.current.step, phase)


class _StepsAtSignals(dict[float, int]):
    """The step at which each signal came, by its time."""


def signal_received(within_steps: float = math.inf) -> str | None:
    """Returns "SIGINT" or "SIGTERM" if a Python handler of the script has recently received that signal, or None.

    A signal that was first seen more than `within_steps` steps ago does not count.
    """
    for number, seconds in _ENDING_SECONDS.items():
        is_for_us = number == signal.SIGTERM and (sigterm.has_been_deferred() or state.current[RescueStatus].is_on)
        if (at := signal_log.came_at(number)) is None or is_for_us:
            continue
        steps = state.current.step - state.current[_StepsAtSignals].setdefault(at, state.current.step)
        if time.monotonic() - at < seconds and steps <= within_steps:
            return number.name
    return None


def text_and_lines(error: BaseException) -> tuple[str, list[Line]]:
    """Returns the error's type and first line as text, and its stack.

    For an error in a loader's worker, these are the worker's own and not those of torch's wrapper.
    """
    if isinstance(error.__cause__, RuntimeError) and data_loader.is_about_a_worker(error.__cause__):
        return text_and_lines(error.__cause__)
    if data_loader.has_lost_a_worker(error):
        return f"{type(error).__name__}: DataLoader worker (pid unknown) exited unexpectedly", lines_of_error(error)
    described = traceback.TracebackException(type(error), error, None)
    described.__notes__ = None
    text, inner = data_loader.original_error(error) or (list(described.format_exception_only())[-1], [])
    text = re.sub(r"tensor\(.*", "tensor(...)", text.strip().partition("\n")[0])  # a report holds no tensor values
    return shorten(text, 200), [*map(Line._make, inner), *lines_of_error(error)]


def describe_error(error: BaseException | None) -> Raised | None:
    """Returns the error's text and the user's line, or None for an exception that is only control flow."""
    if not isinstance(error, Exception | KeyboardInterrupt) or isinstance(error, StopIteration):
        return None
    text, stack = text_and_lines(error)
    return Raised(text, place(stack), state.current.step)


class ThreadSample:
    """One thread's stack at one moment, and the operation of torch.distributed that it is in."""

    def __init__(self, frame: FrameType) -> None:
        self.stack, self.frame_id, self.operation = lines(frame), id(frame), frames.operation_in(frame)
        self.function, self.op = self.stack[0].function, self.operation and self.operation.op

    @property
    def is_in_backward(self) -> bool:
        return self.function in frames.BACKWARD and owner(self.stack[0].file) == FRAMEWORK

    @functools.cached_property
    def is_saving(self) -> bool:
        return not frames.SAVING.isdisjoint(framework_functions(self.stack))

    @functools.cached_property
    def is_in_debugger(self) -> bool:
        """Whether the thread is at a debugger's prompt, and not merely running under a debugger."""
        return any(at.function in frames.DEBUGGER_PROMPTS and frames.DEBUGGER_FILE.search(at.file) for at in self.stack)

    @property
    def may_wait_for_work(self) -> bool:
        """Whether the thread may be in `Work.wait`. That has no Python frame, so the caller's source is searched."""
        is_plain = self.op is None and owner(self.stack[0].file) != STANDARD
        return is_plain and bool(re.search(r"\bwait\w*\(", as_place(self.stack[0]).source))

    def wait(self, groups: Groups, rank: int) -> Wait | None:
        """Returns what the thread is waiting in, as far as its stack shows, or None. It does not block."""
        if (call := self.operation) is None:
            return None
        if call.op == "new_group" and call.timeout:
            timeout = call.timeout.total_seconds()
            wait = Wait.of(f"{call.group}/new", 1, call.op, runs(call.ranks or ()), timeout)
            wait.has_user_timeout = timeout != c10d.timeout_in_seconds(None, call.backend)
            if not wait.has_user_timeout and (inherited := groups.users_default_timeout()):
                wait.limit = settings.current.limit(min(inherited, timeout))
            return wait if call.ranks else None
        if (channel := groups.for_device(call.device, call.group) if call.group else None) is None:
            return None
        wait = channel.wait(channel.number(), call.op)
        wait.has_user_timeout |= call.timeout is not None or self.function == "monitored_barrier"
        if channel.may_be_connecting:
            wait.number, wait.connecting = 1, settings.current.connect_limit
        return wait.between(rank, call.peer) if call.op in ("send", "recv") else wait


def scripts_frames(python_backends: Iterable[type] = ()) -> dict[int, FrameType]:
    """Returns the innermost frame of each thread, by id, except for the caller and our background threads.

    Frames inside a backend written in Python are skipped, since they would hide the operation.
    """
    hidden = {getattr(method, "__code__", None) for cls in python_backends for method in vars(cls).values()}
    found = interpreter.current_frames()
    for thread in list(background.running):
        found.pop(thread, None)
    for thread, frame in found.items() if hidden else ():
        for each, caller in itertools.pairwise(outwards(frame)):
            if each.f_code in hidden:
                found[thread] = caller
    return found


def stack_of(thread: int) -> list[Line]:
    return lines(scripts_frames().get(thread))


def error_being_handled() -> BaseException | None:
    """Returns the error that the training thread is handling, or None."""
    error = interpreter.current_error(state.current.training_thread)
    caught_in = error and error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename
    return error.__context__ if error and isinstance(caught_in, str) and owner(caught_in) == OURS else error


def fatal_error(main: ThreadSample | None) -> BaseException | None:
    """Returns the script's uncaught error if the process is only still alive to join other threads, or else None."""
    return getattr(sys, "last_value", None) if main and is_joining_threads(main.stack) else None


def is_joining_threads(stack: list[Line]) -> bool:
    """Returns whether the stack is that of a main thread that joins the other threads after the script has ended."""
    return any(at.function == frames.JOINING_THREADS and owner(at.file) == STANDARD for at in stack[-1:])
