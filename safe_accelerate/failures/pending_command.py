"""Lets the processes on a host wait until a dead rank's monitor has run the ON_FAILURE command.

A container or a Slurm step ends with its launcher, and that kills the monitor and the command. The launcher waits only
for its ranks, so those that are left have to stay.
"""

import contextlib
import socket
from collections.abc import Iterator

from .. import settings
from ..store import once
from ..system import signals
from ..system.clock import wait_until


@contextlib.contextmanager
def marked(launch: str) -> Iterator[None]:
    """Makes `wait` block in the other processes on this host while the block runs, if ON_FAILURE is set."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mark:
        if settings.current.commands:
            once.claim_on_host(f"command {launch}", mark)
        yield


def wait(launch: str) -> None:
    """Blocks while a monitor of this launch on this host has yet to finish the command, up to CALLBACK_SECONDS."""
    with signals.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        address = once.address_on_host(f"command {launch}")
        wait_until(lambda: probe.connect_ex(address) != 0, settings.CALLBACK_SECONDS)
