"""Logs our messages without blocking the script for long, and keeps our own bugs from ending the job."""

import atexit
import fcntl
import logging
import os
import re
import select
import stat
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TextIO

from .errors import SafeAccelerateError
from .report.text import printable
from .system import background, signals

_SECONDS_TO_WAIT = 2.0
_ROOM_TO_SPARE = 2 * select.PIPE_BUF  # for a formatter's additions, and the pipe's pages that are only partly used

logger = logging.getLogger("safe_accelerate")
_bugs_logged: set[str] = set()
_unsaid: dict[background.Task, float] = {}  # when each message was begun


def say(
    text: str, level: int = logging.WARNING, error: BaseException | None = None, on_a_new_line: bool = False
) -> None:
    """Logs a message from a background thread, and waits up to 2 s for it. Any thread may call this.

    `on_a_new_line` prints a newline first, since any rank may have left a progress bar unfinished.
    """
    text = "\n".join(printable(line) for line in text.split("\n"))
    now = time.monotonic()
    is_blocked = any(task.is_running and now - began >= _SECONDS_TO_WAIT for task, began in _unsaid.copy().items())
    _unsaid[task := background.Task(lambda: _log(text, level, error, on_a_new_line))] = now
    if task.wait(0 if is_blocked else _SECONDS_TO_WAIT):
        _unsaid.pop(task, None)


def finish() -> None:
    """Waits up to 1 s for pending messages, at exit.

    If a message is still stuck, the handlers get new locks, so that logging's shutdown does not wait for it.
    """
    deadline = time.monotonic() + _SECONDS_TO_WAIT / 2
    if not all(task.wait(deadline - time.monotonic()) for task in _unsaid.copy()):
        for handler in [*logger.handlers, *logging.root.handlers]:
            handler.createLock()
    _unsaid.clear()


def _log(text: str, level: int, error: BaseException | None, on_a_new_line: bool) -> None:
    details = (type(error), error, error.__traceback__) if error else None
    handlers = [*logger.handlers, *logging.root.handlers]
    streams = [getattr(handler, "stream", None) for handler in handlers]
    for encoding in (getattr(stream, "encoding", None) for stream in streams):
        with suppress(LookupError, TypeError):  # A handler drops a whole message if it cannot encode one character.
            text = text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
    record = logger.makeRecord(logger.name, level, __file__, 0, f"{logger.name}: %s", (text,), details)
    background.stay_unlisted()
    whole = logging.Formatter().format(record)
    is_logged = logger.isEnabledFor(level) and logger.hasHandlers()
    is_printed = _would_go_unseen(level) or (logger.isEnabledFor(level) and not is_logged)
    for stream in [*streams, sys.stderr] if is_printed else streams:
        while not _has_room(stream, len(whole.encode(errors="replace"))):
            time.sleep(0.05)
    is_on_screen = is_logged and not {id(sys.stderr), id(sys.stdout)}.isdisjoint(map(id, streams))
    if ahead := "\n" * (on_a_new_line and (is_printed or is_on_screen)) + (f"{whole}\n" if is_printed else ""):
        with suppress(AttributeError, OSError, ValueError), _own_stderr() as stderr:  # it may be closed
            stderr.write(ahead)
            stderr.flush()
    if is_logged:
        formats = [getattr(handler.formatter, "_fmt", None) or "" for handler in handlers]
        record.msg = "%s" if all(re.search(r"[({$]name\b", each) for each in formats) else record.msg
        logger.handle(record)


def _own_stderr() -> AbstractContextManager[TextIO]:
    """Opens a separate stream on stderr. Text left unflushed in the script's stream would make its exit code 120."""
    if (stderr := sys.stderr) is not sys.__stderr__ or stderr is None:
        return nullcontext(sys.stderr)
    return open(stderr.fileno(), "w", encoding=stderr.encoding, errors="backslashreplace", closefd=False)


def _has_room(stream: Any, size: int) -> bool:
    """Returns whether `size` bytes can be written without blocking.

    A write to a full pipe would keep the stream's lock, and so prevent the process from exiting.
    """
    try:
        descriptor, poll = stream.fileno(), select.poll()
        poll.register(descriptor, select.POLLOUT)
        events = poll.poll(0)
        if events != [(descriptor, select.POLLOUT)] or not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            return bool(events)
        unread = int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
        return not unread or unread + size + _ROOM_TO_SPARE <= fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
    except (AttributeError, OSError, TypeError, ValueError):  # The stream has no file descriptor.
        return True


def _would_go_unseen(level: int) -> bool:
    """Returns whether the script's logging set-up would keep a message of this level off the screen.

    Scripts often mute logging on all ranks but one, and any rank may be the one that reports for the job.
    """
    if logger.handlers or logger.level:
        return False  # the user has routed this logger on purpose
    handlers = [handler for handler in logging.root.handlers if handler.level <= level]
    off_screen = all(isinstance(handler, logging.FileHandler | logging.NullHandler) for handler in handlers)
    return not logger.isEnabledFor(level) or (bool(logging.root.handlers) and off_screen)


def contain(error: Exception, where: str) -> None:
    """Logs the error as a bug of ours, once for each `where`.

    A SafeAccelerateError, or an error from a signal handler, is meant for the script and is raised again.
    """
    if isinstance(error, SafeAccelerateError) or signals.is_from_a_handler(error):
        try:
            raise error
        finally:
            del error  # its traceback holds this frame, and the cycle would keep a destroyed group alive
    if where not in _bugs_logged:
        _bugs_logged.add(where)
        say(f"internal error in {where}; the job goes on without that check", logging.ERROR, error)


@contextmanager
def contained(where: str) -> Iterator[None]:
    """Passes any Exception from the block to `contain`, so that a bug of ours does not end the job."""
    try:
        yield
    except Exception as error:
        contain(error, where)


# It must run before logging's own exit handler. Once the exit has begun, it is too late to register it.
atexit.register(finish)
os.register_at_fork(after_in_child=_unsaid.clear)
