"""Lets the processes on a host wait until a dead rank's monitor has run the ON_FAILURE command.

A container or a Slurm step ends with its launcher, and that kills the monitor and the command. The launcher waits only
for its ranks, so those that are left have to stay.
"""

import contextlib
import socket
from collections.abc import Iterator

from .. import settings
from ..report.text import digest
from ..system import signals
from ..system.clock import wait_until


def _address(launch: str) -> str:
    """The name of a socket that has no file. It goes with the monitor, so nobody waits for one that was killed."""
    return f"\0safe_accelerate command {digest(launch)}"


@contextlib.contextmanager
def marked(launch: str) -> Iterator[None]:
    """Makes `wait` block for as long as this block runs, if there is a command."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mark:
        with contextlib.suppress(OSError):
            if settings.current.on_failure:
                mark.bind(_address(launch))
        yield


def wait(launch: str) -> None:
    """Returns at once unless a monitor of that launch on this host has yet to finish the command."""
    with signals.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        wait_until(lambda: probe.connect_ex(_address(launch)) != 0, settings.CALLBACK_SECONDS)
