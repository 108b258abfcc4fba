"""Words a failed save: its path, its cause and the free space."""

import errno
import os
import re
import resource
from collections.abc import Sequence
from pathlib import Path

from ..errors import SafeAccelerateError
from ..report import causes
from ..report.causes import Cause
from ..runtime import backend_errors, explained, stacks
from ..system import disk, signals

_WRITERS_WORDS = re.compile(r"inline_container\.cc|PytorchStreamWriter|iostream error|I/O error|IoError|os error \d+")
_ADVICE = {
    errno.ENOSPC: "Free some space, keep fewer checkpoints, or save to another disk.",
    errno.EDQUOT: "Free some space, keep fewer checkpoints, or ask for a larger quota.",
    errno.EFBIG: "A file has reached the limit on its size (`ulimit -f`, or the file system's own).",
    errno.EIO: "The disk or the network file system has failed. A retry may well succeed.",
    errno.ESTALE: "The disk or the network file system has failed. A retry may well succeed.",
}


def explain_failed_save(error: Exception, path: Path, written: Sequence[Path], is_kept: bool) -> None:
    """`is_kept`: the save was staged, so it has harmed nothing."""
    if any(isinstance(it, SafeAccelerateError) for it in (error, error.__cause__)) or signals.is_from_a_handler(error):
        return
    text, number = stacks.text_and_lines(error)[0], _error_number(error)
    is_from_a_writer = isinstance(error, OSError) or _WRITERS_WORDS.search(f"{text} {error.__context__}")
    if backend_errors.is_lost_contact(error) or not (is_from_a_writer or is_kept):
        return
    if not is_from_a_writer and causes.of_error(text).what != "failed":
        return  # such as a lack of memory
    with signals.suppress(OSError):
        free = disk.free_bytes(path.absolute())
        number = number or (_why_writing_fails(written, free) if is_from_a_writer else None)
        words = getattr(error, "strerror", None) or (os.strerror(number) if number else text)
        detail = f"{words}; {free / 1e9:,.2f} GB are free"
        outcome = "Earlier checkpoints are untouched." if is_kept else "What it has written may be torn."
        advice = f"{_ADVICE.get(number or 0, 'Its traceback is in the log.')} {outcome}"
        state, retryable = causes.of_error(text).state, number in (errno.EIO, errno.ESTALE)
        cause = Cause(f"could not save {path}", state, advice, retryable, detail, "checkpoint_fault")
        # A script may try one format, catch the error, and save in another.
        explained.explain(error, cause, warn_if_caught=number in _ADVICE)


def _error_number(error: BaseException | None) -> int | None:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    return int(found[1]) if (found := re.search(r"(?:os error|Os \{ code:) (\d+)", str(error))) else None


def _why_writing_fails(written: Sequence[Path], free: int) -> int | None:
    """torch's writer drops the error number, so one more block is written to the file that it failed on."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    try:
        if written and 0 <= limit <= written[-1].stat().st_size + 2**16:
            return errno.EFBIG
        for path in written[-1:]:
            with path.open("ab") as file:
                file.write(bytes(2**16))
    except OSError as error:
        return error.errno
    return None if free else errno.ENOSPC
