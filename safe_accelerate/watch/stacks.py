"""Reads stacks, and tells the user's lines from everyone else's."""

import functools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

from ..diagnosis.report import Place
from ..diagnosis.snapshot import Raised
from ..diagnosis.wording import digest, shorten

OURS, FRAMEWORK, STANDARD, INSTALLED, USER = range(5)

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
_FRAMEWORKS = ("torch", "accelerate", "transformers", "diffusers", "peft", "deepspeed", "safetensors", "wrapt")
_DEBUGGER = re.compile(r"(^|[/\\])(bdb\.py|pdb\.py|pydevd\.py)$")
_SAVING = {"save", "save_state", "save_model", "save_pretrained", "save_file", "_save_checkpoint"}
_MOST_FRAMES_SHOWN = 10
_MOST_FRAMES_TO_A_USER, _MOST_FRAMES_BETWEEN_USERS = 256, 24


class Line(NamedTuple):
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


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first, as everything here is."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def lines(frame: FrameType | None) -> list[Line]:
    return [Line(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in frames(frame)]


def lines_of_error(error: BaseException) -> list[Line]:
    walked = list(traceback.walk_tb(error.__traceback__))
    inner = [Line(frame.f_code.co_filename, number or 0, frame.f_code.co_name) for frame, number in reversed(walked)]
    return inner + (lines(walked[0][0].f_back) if walked else [])


def users_lines(stack: Iterable[Line]) -> list[Line]:
    """A training program may itself be an installed package."""
    owned = [(owner(line.file), line) for line in stack]
    return [line for who, line in owned if who == USER] or [line for who, line in owned if who == INSTALLED]


def as_place(line: Line) -> Place:
    return Place(line.file, line.number, shorten(linecache.getline(line.file, line.number).strip(), 200))


def place(stack: Iterable[Line]) -> Place | None:
    return next(map(as_place, users_lines(stack)), None)


def branches(stack: Iterable[Line]) -> list[str]:
    """The `if` and `else` lines that the user's frames stand under."""
    return [header for line in users_lines(stack)[:3] for header in _conditions_above(line.file, line.number)]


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
    """The same on hosts that keep the script in different folders."""
    return digest([(os.path.basename(line.file), line.number) for line in site])


def here() -> Place | None:
    return next(map(as_place, call_site(1)), None)


def framework_functions(stack: Iterable[Line]) -> set[str]:
    return {line.function for line in stack if owner(line.file) == FRAMEWORK}


def is_saving(stack: Iterable[Line]) -> bool:
    return not _SAVING.isdisjoint(framework_functions(stack))


def is_in_debugger(stack: Iterable[Line]) -> bool:
    """At a prompt, and not merely started by a debugger, whose `run` stays on the stack."""
    prompts = ("interaction", "do_wait_suspend", "_do_wait_suspend")
    return any(line.function in prompts and _DEBUGGER.search(line.file) for line in stack)


def spell(stack: list[Line], whole: bool = False) -> list[str]:
    """Outermost first: the user's frames and, if it is not theirs, the innermost."""
    inner = list(takewhile(lambda line: owner(line.file) in (OURS, STANDARD), stack))
    ours = [depth for depth, line in enumerate(inner) if owner(line.file) == OURS]
    stack = [line for line in stack[max(ours, default=0) :] if owner(line.file) != OURS]
    if not whole:
        users = users_lines(stack)[: _MOST_FRAMES_SHOWN - 1]
        stack = users if stack[:1] == users[:1] else stack[:1] + users
    return [f"{(at := as_place(line))} in {line.function}   {shorten(at.source, 80)}".rstrip() for line in stack[::-1]]


def describe_error(error: BaseException | None) -> Raised | None:
    """None for exceptions that are only control flow."""
    if not isinstance(error, Exception | KeyboardInterrupt) or isinstance(error, StopIteration):
        return None
    described = traceback.TracebackException(type(error), error, None)
    described.__notes__ = None
    text = list(described.format_exception_only())[-1].strip().partition("\n")[0]
    text = re.sub(r"tensor\(.*", "tensor(...)", text)  # a report holds no tensor values
    return Raised(shorten(text, 200), place(lines_of_error(error)))
