"""Tells the user's lines in a stack from those of libraries, and prints them. It needs no torch."""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from ..report.schema import Place
from ..report.text import shorten

OURS, FRAMEWORK, STANDARD, INSTALLED, USER = range(5)

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
_FRAMEWORKS = ("torch", "accelerate", "transformers", "diffusers", "peft", "deepspeed", "safetensors", "wrapt")
# The file names that `exec`, dataclasses, torch.fx and other libraries give to code that they generate.
_GENERATED = ("<string>", "<eval_with_key>", "<attrs generated", "<decorator-gen", "<@beartype")
_MOST_FRAMES_SHOWN = 10


class Line(NamedTuple):
    """One frame of a stack. A stack is a list of them, innermost first."""

    file: str
    number: int
    function: str


class Folders(NamedTuple):
    """The locations of a process's frameworks and script.

    Frameworks are recognized by folder, since they are often installed from a checkout and not in site-packages.
    """

    frameworks: tuple[str, ...]
    script: str | None

    @classmethod
    def here(cls) -> "Folders":
        script, *files = (getattr(sys.modules.get(name), "__file__", None) for name in ("__main__", *_FRAMEWORKS))
        return cls(
            tuple(os.path.dirname(str(file)) + os.sep for file in files if str(file).endswith("__init__.py")), script
        )

    def owner(self, file: str) -> int:
        """Returns whose code the file is: OURS, FRAMEWORK, STANDARD, INSTALLED or USER.

        Generated code, and the copy of multiprocessing that datasets uses, count as STANDARD.
        """
        if file.startswith(_OUR_FOLDER):
            return OURS
        if file.startswith(tuple(self.frameworks)):
            return INSTALLED if file == self.script else FRAMEWORK
        # A program that is run with `python -c` has no file, and is itself "<string>".
        if (is_generated(file) and self.script) or "/multiprocess/" in file:
            return STANDARD
        if "site-packages" in file or "dist-packages" in file:
            return INSTALLED
        return STANDARD if file.startswith((_STANDARD_FOLDER, "<frozen")) else USER


def is_generated(file: str) -> bool:
    """Returns whether the code was compiled from a string. It has no lines to show, but it may be the user's."""
    return file.startswith(_GENERATED)


@functools.cache
def owner(file: str) -> int:
    return Folders.here().owner(file)


def users_lines(stack: Iterable[Line], folders: Folders | None = None) -> list[Line]:
    """Returns the user's lines or, if there are none, those of installed packages, since the program may be one."""
    owned = [((folders.owner if folders else owner)(line.file), line) for line in stack]
    return [line for who, line in owned if who == USER] or [line for who, line in owned if who == INSTALLED]


def as_place(line: Line) -> Place:
    return Place(line.file, line.number, shorten(linecache.getline(line.file, line.number).strip(), 200))


def place(stack: Iterable[Line], folders: Folders | None = None) -> Place | None:
    """Returns the user's innermost line in the stack, or None."""
    return next(map(as_place, users_lines(stack, folders)), None)


def format_stack(stack: list[Line], whole: bool = False, folders: Folders | None = None) -> list[str]:
    """Returns the stack as lines of text, outermost first, without our own frames.

    Unless `whole` is set, only the user's frames and the innermost frame are included.
    """
    inner = list(takewhile(lambda line: owner(line.file) in (OURS, STANDARD), stack))
    ours = [depth for depth, line in enumerate(inner) if owner(line.file) == OURS]
    stack = [line for line in stack[max(ours, default=0) :] if owner(line.file) != OURS]
    if not whole:
        users = users_lines(stack, folders)[: _MOST_FRAMES_SHOWN - 1]
        stack = users if stack[:1] == users[:1] else stack[:1] + users
    return [f"{(at := as_place(line))} in {line.function}   {shorten(at.source, 80)}".rstrip() for line in stack[::-1]]
