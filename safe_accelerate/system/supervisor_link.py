"""Sends short messages to the `supervise` command that has started this job on this host, if there is one."""

import errno
import json
import os
import socket
from typing import Any

from . import signals

VARIABLE = "SAFE_ACCELERATE_SUPERVISOR"  # holds the name of its socket
_SECONDS_TO_SEND = 1.0


def is_supervised() -> bool:
    return bool(os.environ.get(VARIABLE))


def address_of(name: str) -> str:
    """Returns an address in Linux's abstract socket namespace, which needs no disk."""
    return f"\0safe_accelerate supervisor {name}"


def send(event: str, **fields: Any) -> bool:
    """Sends one message, blocking for at most a second, and returns whether it arrived. Any thread may call this."""
    if name := os.environ.get(VARIABLE):
        with signals.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(_SECONDS_TO_SEND)
            return bool(sender.sendto(json.dumps({"event": event, **fields}).encode(), address_of(name)))
    return False


def has_gone() -> bool:
    """Returns whether nothing listens at the supervisor's address."""
    with signals.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(address_of(os.environ.get(VARIABLE, ""))) == errno.ECONNREFUSED and is_supervised()
    return False
