"""Everything the library says goes through here."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .diagnosis.wording import printable
from .errors import SafeAccelerateError

logger = logging.getLogger("safe_accelerate")
_bugs_logged: set[str] = set()


def say(text: str, level: int = logging.WARNING) -> None:
    text = "\n".join(printable(line) for line in f"safe_accelerate: {text}".split("\n"))
    logger.log(level, "%s", text)
    if _would_go_unseen(level):
        print(text, file=sys.stderr, flush=True)


def _would_go_unseen(level: int) -> bool:
    """Scripts often mute logging on all ranks but one, and any rank may be the one that speaks for the job."""
    if logger.handlers or logger.level:
        return False  # the user has routed this logger on purpose
    handlers = [handler for handler in logging.root.handlers if handler.level <= level]
    off_screen = all(isinstance(handler, logging.FileHandler | logging.NullHandler) for handler in handlers)
    return not logger.isEnabledFor(level) or (bool(logging.root.handlers) and off_screen)


def log_bug(where: str) -> None:
    """Log the exception being handled as a bug of ours, once for each `where`."""
    if where not in _bugs_logged:
        _bugs_logged.add(where)
        logger.exception("safe_accelerate: internal error in %s; the job goes on without that check", where)


@contextmanager
def contained(where: str) -> Iterator[None]:
    """Keep a bug of ours out of the user's job."""
    try:
        yield
    except SafeAccelerateError:
        raise
    except Exception:
        log_bug(where)
