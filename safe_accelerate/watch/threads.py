"""Where each thread is, as plain data. Holding a frame would keep the user's files and tensors alive."""

import functools
import gc
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from types import FrameType
from typing import Any, cast

import torch.distributed as dist

from .. import background
from . import history, stacks
from .groups import name_of
from .stacks import Line

HIDDEN_OPS = {
    "_distributed_broadcast_coalesced": "broadcast",
    "_sync_params_and_buffers": "broadcast",
    "_verify_param_shape_across_processes": "all_gather",
    "_pre_forward": "broadcast",  # of the rebuilt bucket order
}
_HIDING_FILES = ("parallel/distributed.py", "distributed/utils.py")
_DISPATCHING_FILES = ("torch/_ops.py", "torch/_library/autograd.py")
_CREATION = "_new_process_group_helper"
_P2P = {"send": "send", "isend": "send", "recv": "recv", "irecv": "recv"}
_PLAIN_ARGUMENTS = ("timeout", "backend", "group_name", "global_ranks_in_group")


@dataclass(eq=False)
class Sighting:
    stack: list[Line]
    frame_id: int
    op: str | None  # the operation of torch.distributed that it is in
    arguments: dict[str, Any]  # of that operation

    @property
    def function(self) -> str:
        return self.stack[0].function

    @property
    def is_in_backward(self) -> bool:
        is_framework = stacks.owner(self.stack[0].file) == stacks.FRAMEWORK
        return is_framework and self.function in ("_engine_run_backward", "backward")

    @functools.cached_property
    def is_saving(self) -> bool:
        return stacks.is_saving(self.stack)

    @functools.cached_property
    def is_in_debugger(self) -> bool:
        return stacks.is_in_debugger(self.stack)

    @property
    def may_wait_for_work(self) -> bool:
        """`Work.wait` has no frame of its own, so only the caller's source shows it."""
        line = self.stack[0]
        is_plain = self.op is None and stacks.owner(line.file) != stacks.STANDARD
        return is_plain and bool(re.search(r"\bwait\w*\(", stacks.as_place(line).source))

    @property
    def waits_for_all_streams(self) -> bool:
        return self.function == "synchronize" and self.stack[0].file.endswith("torch/cuda/__init__.py")


def _without_collecting(function: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Before Python 3.12, a garbage collection inside these functions deadlocks the interpreter (gh-106883)."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return function()
    # All in one native call, so that no other thread runs while the collector is off.
    steps: list[Callable[[], Any]] = [gc.isenabled, gc.disable, function, gc.enable]
    was_on, _, found, _ = list(map(operator.methodcaller("__call__"), steps))
    if not was_on:
        gc.disable()
    return cast(dict[int, Any], found)  # not a copy: it holds this very frame, and the caller has to break that cycle


def current_frames(python_backends: Iterable[type] = ()) -> dict[int, FrameType]:
    """Of the script's threads. A backend written in Python has frames that would hide the operation that called it."""
    hidden = {getattr(method, "__code__", None) for cls in python_backends for method in vars(cls).values()}
    frames = _without_collecting(sys._current_frames)
    for thread in [threading.get_ident(), *background.running]:
        frames.pop(thread, None)
    for thread, frame in frames.items() if hidden else ():
        for each in stacks.frames(frame):
            if each.f_code in hidden and each.f_back:
                frames[thread] = each.f_back
    return frames


def stack_of(thread: int) -> list[Line]:
    return stacks.lines(current_frames().get(thread))


def sight(frame: FrameType) -> Sighting:
    stack, holder = stacks.lines(frame), frame
    if "torch/distributed/" in stack[0].file:  # newer torch makes a group's backend a few calls further in
        holder = next((each for each in islice(stacks.frames(frame), 4) if each.f_code.co_name == _CREATION), frame)
    for inner in takewhile(lambda each: each.f_code.co_filename.endswith(_DISPATCHING_FILES), stacks.frames(frame)):
        if inner.f_code.co_name == "__call__":
            return Sighting(stack, id(frame), *_functional_collective(inner.f_locals))
    op = _blocking_op(holder.f_code.co_filename, holder.f_code.co_name)
    return Sighting(stack, id(frame), op, _arguments(holder.f_locals, op) if op else {})


def _functional_collective(variables: Any) -> tuple[str | None, dict[str, Any]]:
    """DTensor and compiled code call these operators, whose last argument is the group or its name."""
    space, _, name = str(variables.get("self")).partition(".")
    if not space.startswith("_c10d_functional") or not (op := history.op_named(name)) or not variables.get("args"):
        return None, {}
    group = variables["args"][-1]
    return op, {"group": group if isinstance(group, str) else name_of(group), "device": "cuda", "timeout": None}


def _blocking_op(file: str, function: str) -> str | None:
    if file.endswith("distributed_c10d.py"):
        return "new_group" if function == _CREATION else _P2P.get(function) or history.op_named(function)
    return HIDDEN_OPS.get(function) if file.endswith(_HIDING_FILES) else None


def _arguments(variables: Any, op: str) -> dict[str, Any]:
    owner = getattr(variables.get("self"), "process_group", None)
    group = variables.get("group") or variables.get("process_group") or owner
    found = {name: variables.get(name) for name in _PLAIN_ARGUMENTS} | {"group": name_of(group)}
    found["device"] = getattr(getattr(variables.get("tensor"), "device", None), "type", "cuda")
    if op in ("send", "recv"):
        name = "dst" if op == "send" else "src"
        found["peer"], peer_in_group = variables.get(name), variables.get(f"group_{name}")
        if found["peer"] is None and peer_in_group is not None and found["group"]:
            found["peer"] = dist.get_process_group_ranks(group or dist.group.WORLD)[peer_in_group]
    return found


def error_being_handled(thread: int) -> BaseException | None:
    found = _without_collecting(sys._current_exceptions).get(thread)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    if not isinstance(error, BaseException):
        return None
    caught_in = error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename
    return error.__context__ if caught_in and stacks.owner(caught_in) == stacks.OURS else error


def fatal_error(main: Sighting | None) -> BaseException | None:
    """The script has died of it, and the process lives on only for the sake of another thread."""
    return getattr(sys, "last_value", None) if main and is_joining_threads(main.stack) else None


def is_joining_threads(stack: list[Line]) -> bool:
    """As the main thread does once the script has ended."""
    return any(line.function == "_shutdown" and stacks.owner(line.file) == stacks.STANDARD for line in stack[-1:])
