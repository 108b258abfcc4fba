"""Reads stacks as plain data, and what they show of a rank. A kept frame would keep tensors alive."""

import functools
import itertools
import linecache
import math
import os
import re
import signal
import socket
import sys
import threading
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
    """A stack's frames, innermost first, as everything here is."""
    make = tuple.__new__  # `Line()` would run Python for each frame of each of hundreds of threads
    return [make(Line, (it.f_code.co_filename, it.f_lineno or 0, it.f_code.co_name)) for it in outwards(frame)]


def lines_of_error(error: BaseException) -> list[Line]:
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
                found.append(str(Place(file, at)))
            if indent == 0 or code.startswith("def "):
                break
    return found


def call_site(depth: int = 3) -> tuple[Line, ...]:
    """The user's line that led to this call, and its callers."""
    return tuple(map(Line._make, plain_call_site(sys._getframe(1), depth)))


def plain_call_site(frame: FrameType | None, depth: int = 3) -> PlainSite:
    """The same from that frame outwards, in plain tuples, which are cheap enough for every barrier."""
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
    """A call site's name, the same on hosts that keep the script in different folders."""
    return digest([(os.path.basename(line.file), line.number) for line in site])


def here() -> Place | None:
    return next(map(as_place, call_site(1)), None)


def framework_functions(stack: Iterable[Line]) -> set[str]:
    return {line.function for line in stack if owner(line.file) == FRAMEWORK}


def cause_of(stack: Iterable[Line]) -> str:
    """What has led the script into a collective: one of `frames.CAUSES`, or empty."""
    functions = framework_functions(stack)
    return next((cause for cause, names in frames.CAUSES.items() if not functions.isdisjoint(names)), "")


def phase_of(stack: Iterable[Line]) -> str:
    """What Trainer or a loader is doing: one of `frames.PHASES`, or empty."""
    functions = framework_functions(stack)
    return next((phase for phase, names in frames.PHASES.items() if not functions.isdisjoint(names)), "")


def branches_of(stack: list[Line]) -> list[str]:
    """The `if` and `else` lines that the user's lines stand under."""
    return [each for line in users_lines(stack)[:3] for each in _conditions_above(line.file, line.number)]


def locate(wait: Wait, stack: list[Line]) -> Wait:
    """Gives a wait the cause, the user's line and the `if` and `else` lines that this stack shows."""
    wait.cause, wait.place = wait.cause or cause_of(stack), place(stack)
    wait.branches, wait.phase = branches_of(stack), phase_of(stack)
    return wait


def device_name() -> str:
    """Asks CUDA nothing: it may be the thing that is stuck."""
    return str(huggingface.shared_state().get("device") or ("cuda" if torch.cuda.is_initialized() else "cpu"))


def about_this_rank(site: Sequence[Line], **more: Any) -> dict[str, Any]:
    """What `Row.of` needs."""
    own = own_row("", next(map(as_place, site), None))
    return {"host": own.host, "device": own.device, "place": own.place, "pid": own.pid, "step": own.step, **more}


def own_row(doing: str, at: Place | None, phase: str = "") -> Row:
    rank = member.rank if (member := state.current.membership) else 0
    return Row(rank, doing, at, socket.gethostname(), device_name(), os.getpid(), state.current.step, phase)


class _StepsAtSignals(dict[float, int]):
    """The step at which each signal came, by its time."""


def signal_received(within_steps: float = math.inf) -> str | None:
    """The signal by which this rank has lately been told to end, if a handler in Python takes it."""
    for number, seconds in _ENDING_SECONDS.items():
        is_for_us = number == signal.SIGTERM and (sigterm.has_been_deferred() or state.current[RescueStatus].is_on)
        if (at := signal_log.came_at(number)) is None or is_for_us:
            continue
        steps = state.current.step - state.current[_StepsAtSignals].setdefault(at, state.current.step)
        if time.monotonic() - at < seconds and steps <= within_steps:
            return number.name
    return None


def text_and_lines(error: BaseException) -> tuple[str, list[Line]]:
    """An error's type and first line, and its stack. For a loader's worker, its own and not torch's wrapping."""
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
    """An error's text and line. None for exceptions that are only control flow."""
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
        """Whether it is at a prompt, and not merely started by a debugger, whose `run` stays on the stack."""
        return any(at.function in frames.DEBUGGER_PROMPTS and frames.DEBUGGER_FILE.search(at.file) for at in self.stack)

    @property
    def may_wait_for_work(self) -> bool:
        """Whether it may be in `Work.wait`, which has no frame, so that only the caller's source shows it."""
        is_plain = self.op is None and owner(self.stack[0].file) != STANDARD
        return is_plain and bool(re.search(r"\bwait\w*\(", as_place(self.stack[0]).source))

    def wait(self, groups: Groups, rank: int) -> Wait | None:
        """Its wait, as far as the stack alone can tell."""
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
    """The frames of the script's threads, less a Python backend's, which would hide the operation."""
    hidden = {getattr(method, "__code__", None) for cls in python_backends for method in vars(cls).values()}
    found = interpreter.current_frames()
    for thread in [threading.get_ident(), *background.running]:
        found.pop(thread, None)
    for thread, frame in found.items() if hidden else ():
        for each, caller in itertools.pairwise(outwards(frame)):
            if each.f_code in hidden:
                found[thread] = caller
    return found


def stack_of(thread: int) -> list[Line]:
    return lines(scripts_frames().get(thread))


def error_being_handled() -> BaseException | None:
    """The error that the training thread is handling, if any."""
    error = interpreter.current_error(state.current.training_thread)
    caught_in = error and error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename
    return error.__context__ if error and isinstance(caught_in, str) and owner(caught_in) == OURS else error


def fatal_error(main: ThreadSample | None) -> BaseException | None:
    """The error that the script has died of, while the process lives on for the sake of another thread."""
    return getattr(sys, "last_value", None) if main and is_joining_threads(main.stack) else None


def is_joining_threads(stack: list[Line]) -> bool:
    """Whether it joins the other threads, as the main one does once the script has ended."""
    return any(at.function == frames.JOINING_THREADS and owner(at.file) == STANDARD for at in stack[-1:])
