"""Reads stacks as plain data, and tells the user's lines from others. A kept frame would keep tensors alive."""

import functools
import linecache
import os
import re
import socket
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Sequence
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

import torch

from .. import settings
from ..compat import c10d, frames, huggingface
from ..report.schema import Place
from ..report.text import digest, runs, shorten
from ..system import background, interpreter
from ..system.interpreter import outwards
from . import state
from .groups import Groups
from .records import Raised, Wait

OURS, FRAMEWORK, STANDARD, INSTALLED, USER = range(5)

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
_FRAMEWORKS = ("torch", "accelerate", "transformers", "diffusers", "peft", "deepspeed", "safetensors", "wrapt")
_MOST_FRAMES_SHOWN = 10
_MOST_FRAMES_TO_A_USER, _MOST_FRAMES_BETWEEN_USERS = 256, 24


class Line(NamedTuple):
    """One frame of a stack."""

    file: str
    number: int
    function: str


PlainSite = tuple[tuple[str, int, str], ...]


@functools.cache
def owner(file: str) -> int:
    if file.startswith(_OUR_FOLDER):
        return OURS
    # By folder and not by site-packages, since frameworks are often installed from a checkout.
    packages = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    if any(path and path.endswith("__init__.py") and file.startswith(path[: -len("__init__.py")]) for path in packages):
        return FRAMEWORK
    if "site-packages" in file or "dist-packages" in file:
        return INSTALLED
    return STANDARD if file.startswith((_STANDARD_FOLDER, "<frozen")) else USER


def lines(frame: FrameType | None) -> list[Line]:
    """A stack's frames, innermost first, as everything here is."""
    return [Line(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in outwards(frame)]


def lines_of_error(error: BaseException) -> list[Line]:
    walked = list(traceback.walk_tb(error.__traceback__))
    inner = [Line(frame.f_code.co_filename, number or 0, frame.f_code.co_name) for frame, number in reversed(walked)]
    return inner + (lines(walked[0][0].f_back) if walked else [])


def users_lines(stack: Iterable[Line]) -> list[Line]:
    """The lines that are the user's. A training program may itself be an installed package."""
    owned = [(owner(line.file), line) for line in stack]
    return [line for who, line in owned if who == USER] or [line for who, line in owned if who == INSTALLED]


def as_place(line: Line) -> Place:
    return Place(line.file, line.number, shorten(linecache.getline(line.file, line.number).strip(), 200))


def place(stack: Iterable[Line]) -> Place | None:
    return next(map(as_place, users_lines(stack)), None)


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


def locate(wait: Wait, stack: list[Line]) -> Wait:
    """Gives a wait the cause, the user's line and the `if` and `else` lines that this stack shows."""
    wait.cause, wait.place = wait.cause or cause_of(stack), place(stack)
    wait.branches = [each for line in users_lines(stack)[:3] for each in _conditions_above(line.file, line.number)]
    return wait


def device_name() -> str:
    """Asks CUDA nothing: it may be the thing that is stuck."""
    return str(huggingface.shared_state().get("device") or ("cuda" if torch.cuda.is_initialized() else "cpu"))


def about_this_rank(site: Sequence[Line], **more: Any) -> dict[str, Any]:
    """What `Row.of` needs."""
    return {"host": socket.gethostname(), "device": device_name(), "place": next(map(as_place, site), None), **more}


def format_stack(stack: list[Line], whole: bool = False) -> list[str]:
    """Outermost first: the user's frames and, if it is not theirs, the innermost."""
    inner = list(takewhile(lambda line: owner(line.file) in (OURS, STANDARD), stack))
    ours = [depth for depth, line in enumerate(inner) if owner(line.file) == OURS]
    stack = [line for line in stack[max(ours, default=0) :] if owner(line.file) != OURS]
    if not whole:
        users = users_lines(stack)[: _MOST_FRAMES_SHOWN - 1]
        stack = users if stack[:1] == users[:1] else stack[:1] + users
    return [f"{(at := as_place(line))} in {line.function}   {shorten(at.source, 80)}".rstrip() for line in stack[::-1]]


def describe_error(error: BaseException | None) -> Raised | None:
    """An error's text and line. None for exceptions that are only control flow."""
    if not isinstance(error, Exception | KeyboardInterrupt) or isinstance(error, StopIteration):
        return None
    described = traceback.TracebackException(type(error), error, None)
    described.__notes__ = None
    text = list(described.format_exception_only())[-1].strip().partition("\n")[0]
    text = re.sub(r"tensor\(.*", "tensor(...)", text)  # a report holds no tensor values
    return Raised(shorten(text, 200), place(lines_of_error(error)))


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
        for each in outwards(frame):
            if each.f_code in hidden and each.f_back:
                found[thread] = each.f_back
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
