"""Chooses the one process that does something, such as printing a warning or reporting a failure.

The store decides for the whole job. It may have gone with its rank, so a socket can decide for a host, and a file for
the processes that share a folder.
"""

import contextlib
import os
import socket
from pathlib import Path

from ..report.text import digest
from . import keys
from .client import StoreLost
from .job_store import JobStore

_claimed: dict[str, dict[str | None, object]] = {}  # by topic, and by attempt or None if there was no store


def claim(topic: str, store: JobStore | None = None, folder: Path | None = None) -> bool:
    """Returns True to the first caller with this topic, and False to the others. Any thread may call this.

    It checks this process's own claims first, then the store and then the folder, if those are given, and may block on
    either. If the store is lost, the folder decides, and with no folder this raises StoreLost. A folder that fails is
    skipped, since doing a thing twice is better than not doing it. A new attempt of a job may claim a topic again.
    """
    attempt = store.attempt if store else None
    attempts = _claimed.setdefault(topic, {})
    is_claimed = bool(attempts) and (attempt is None or None in attempts)
    # `setdefault` is atomic, so only one of two threads finds its own token there.
    if is_claimed or attempts.setdefault(attempt, token := object()) is not token:
        return False
    with contextlib.suppress(*[StoreLost] if folder else []):
        if store and store.add(keys.ONCE.format(digest(topic))) != 1:
            return False
    try:
        if folder:
            (folder / f".once-{digest(topic)}").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def address_on_host(topic: str) -> str:
    """Returns the topic's address in Linux's abstract socket namespace, which is freed when its holder exits."""
    return f"\0safe_accelerate {digest(topic)}"


def claim_on_host(topic: str, holder: socket.socket) -> bool:
    """Binds `holder`, an unbound Unix socket, to the topic, and returns whether it is the first on this host.

    Closing the socket releases the claim.
    """
    try:
        holder.bind(address_on_host(topic))
    except OSError:
        return False
    return True


os.register_at_fork(after_in_child=_claimed.clear)
