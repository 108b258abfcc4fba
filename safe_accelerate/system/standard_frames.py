"""The files and functions of Python's standard library by which a stack shows what a thread waits for.

`multiprocess`, the copy of multiprocessing that datasets uses, counts as part of it. Stacks are innermost first.
"""

import re
from collections.abc import Sequence
from typing import TypeVar

Frame = tuple[str, int, str]  # its file, line and function
Stack = Sequence[Frame]
AnyFrame = TypeVar("AnyFrame", bound=Frame)

_MULTIPROCESSING = r"/multiprocess(ing)?/"


def _depth_of(stack: Stack, file: str, function: str = ".*") -> int | None:
    """Returns the position of the innermost frame that matches both patterns, or None."""
    matches = (re.fullmatch(function, name) and re.search(file + r"\.py$", path) for path, _, name in stack)
    return next((depth for depth, match in enumerate(matches) if match), None)


def _has(stack: Stack, file: str, function: str = ".*") -> bool:
    return _depth_of(stack, file, function) is not None


def forks_a_worker(file: str) -> bool:
    """Returns whether a fork that is made in this file starts a child of multiprocessing."""
    return file.endswith("/popen_fork.py")


def since_the_fork(stack: list[AnyFrame]) -> list[AnyFrame]:
    """Returns the stack of a child of multiprocessing without the frames that it has inherited from its parent."""
    return stack[: _depth_of(stack, _MULTIPROCESSING + "process", "_bootstrap")]


def is_in_a_pool(stack: Stack) -> bool:
    """Returns whether the stack is that of a pool's or an executor's worker, or of a thread that calls either."""
    return _has(stack, f"({_MULTIPROCESSING}pool|/concurrent/futures/\\w+)")


def is_in_multiprocessing(stack: Stack) -> bool:
    """Returns whether any of the frames belongs to multiprocessing or to an executor."""
    return _has(stack, f"({_MULTIPROCESSING}|/concurrent/futures/)\\w+")


def runs_for_an_executor(stack: Stack) -> bool:
    return _has(stack, "/concurrent/futures/thread", "_worker")


def is_idle_in_an_executor(stack: Stack) -> bool:
    return runs_for_an_executor(stack[:1])


def manages_an_executors_processes(stack: Stack) -> bool:
    return _has(stack, "/concurrent/futures/process", "run")


def joins_threads_at_exit(stack: Stack) -> bool:
    return _has(stack, "/threading", "_shutdown")


def joins_children_at_exit(stack: Stack) -> bool:
    depth = _depth_of(stack, _MULTIPROCESSING + "util", "_exit_function")
    return bool(depth and _has(stack[depth - 1 : depth], _MULTIPROCESSING + "process", "join"))


def reads_from_a_queue(stack: Stack) -> bool:
    """Returns whether the thread waits, with no timeout, for an item from one of multiprocessing's queues or pipes."""
    return _has(stack[:1], _MULTIPROCESSING + "connection", "_recv") and not _has(stack, _MULTIPROCESSING + "managers")


def waits_for_a_subprocess(stack: Stack) -> bool:
    return _has(stack, "/subprocess")


def waits_for_sockets(stack: Stack) -> bool:
    """Returns whether the thread waits in an event loop or a selector, other than for a child process."""
    return _has(stack[:1], "/selectors") and not _has(stack[1:2], f"({_MULTIPROCESSING}connection|/subprocess)")


def accepts_connections(stack: Stack) -> bool:
    """Returns whether the thread runs a server, other than those by which multiprocessing's processes talk."""
    is_server = _has(stack, "", "serve_forever|accept|wait_for_termination")
    is_server = is_server or _has(stack, "/(uvicorn/server|grpc/_server|aiohttp/web)")
    return is_server and not _has(stack, _MULTIPROCESSING + "(managers|resource_sharer)")
