"""Explains a failed save: its path, its cause, the free space and what is still intact."""

import errno
import os
import re
import resource
from collections.abc import Callable
from pathlib import Path

from ..errors import SafeAccelerateError
from ..report import causes
from ..report.causes import Cause
from ..runtime import stacks
from ..shutdown import explained
from ..system import disk, signals
from ..watchdog import backend_errors
from . import listing

_WRITERS_WORDS = re.compile(r"inline_container\.cc|PytorchStreamWriter|iostream error|I/O error|IoError|os error \d+")
_ADVICE = {
    errno.ENOSPC: "Free some space, keep fewer checkpoints, or save to another disk.",
    errno.EDQUOT: "Free some space, keep fewer checkpoints, or ask for a larger quota.",
    errno.EFBIG: "A file has reached the limit on its size (`ulimit -f`, or the file system's own).",
    errno.EIO: "The disk or the network file system has failed. A retry may well succeed.",
    errno.ESTALE: "The disk or the network file system has failed. A retry may well succeed.",
}
_BLOCK = 2**16
MAY_BE_TORN = "What it has written is still there, and may be torn."


def explain_failed_save(
    error: Exception, path: Path, last_file: Path | None = None, what_is_intact: Callable[[], str] | None = None
) -> None:
    """Attaches a cause and advice to a failed save's error, for the job's report. The caller re-raises the error.

    Only I/O errors are explained, unless `what_is_intact` is given. That callback describes what has survived the save.
    """
    if any(isinstance(it, SafeAccelerateError) for it in (error, error.__cause__)) or signals.is_from_a_handler(error):
        return
    text = stacks.text_and_lines(error)[0]
    if backend_errors.is_lost_contact(error):
        return
    # An error with a recognized cause, such as running out of memory, keeps its own explanation.
    if not _is_from_a_writer(error) and (not what_is_intact or causes.of_error(text).what != "failed"):
        return
    with signals.suppress(OSError):
        number = error_number(error, last_file or path.absolute())
        words = getattr(error, "strerror", None) or (os.strerror(number) if number else text)
        detail = f"{words}; {disk.free_bytes(path.absolute()) / 1e9:,.2f} GB are free"
        outcome = what_is_intact() if what_is_intact else MAY_BE_TORN
        advice = f"{_ADVICE.get(number or 0, 'Its traceback is in the log.')}\n{outcome}"
        state, retryable = causes.of_error(text).state, number in (errno.EIO, errno.ESTALE)
        cause = Cause(f"could not save {path}", state, advice, retryable, detail, "checkpoint_fault")
        # A script may try one format, catch the error, and save in another.
        explained.explain(error, cause, warn_if_caught=number in _ADVICE)


def _is_from_a_writer(error: Exception) -> bool:
    return isinstance(error, OSError) or bool(_WRITERS_WORDS.search(f"{error} {error.__context__}"))


def error_number(error: Exception, file: Path) -> int | None:
    """Returns the errno with which writing `file` failed, or None if unknown.

    torch's writer drops the errno, so it may have to be inferred from the file's size and the free space.
    """
    if isinstance(error, OSError) and error.errno:
        return error.errno
    if found := re.search(r"(?:os error|Os \{ code:) (\d+)", str(error)):
        return int(found[1])
    if not _is_from_a_writer(error):
        return None
    if (version := listing.version_of(file)) and 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[
        0
    ] <= version.size + _BLOCK:
        return errno.EFBIG
    # A file system may refuse a large write while it still has a few blocks free.
    if disk.has_room(file.parent, 16 * _BLOCK):
        return None
    return errno.ENOSPC if disk.free_bytes(file) < 16 * _BLOCK else errno.EDQUOT
