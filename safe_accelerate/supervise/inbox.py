"""Receives the supervisor's signals, and the messages from the job's processes on this host, with one `select`."""

import contextlib
import json
import os
import select
import signal
import socket
import struct
from collections.abc import Iterator
from typing import Any

from ..system import supervisor_link

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_CREDENTIALS = struct.Struct("iII")  # the sender's pid, user and group
_LARGEST_MESSAGE = 2**17


class Inbox:
    """The supervisor's socket. The constructor installs signal handlers, so create only one, on the main thread."""

    def __init__(self) -> None:
        self.name = os.urandom(8).hex()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(supervisor_link.address_of(self.name))
        self._socket.setblocking(False)
        self._signals, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        for number in (*PASSED_ON, signal.SIGCHLD):
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGCHLD:  # nohup ignores SIGHUP.
                signal.signal(number, lambda *_: None)

    def wait(self, seconds: float) -> tuple[list[int], list[dict[str, Any]]]:
        """Waits up to `seconds` for a message, signal or child exit. Returns signals to forward, and messages."""
        select.select([self._socket.fileno(), self._signals], [], [], seconds)
        numbers = b""
        with contextlib.suppress(BlockingIOError):
            numbers = os.read(self._signals, 4096)
        return [each for each in numbers if each in PASSED_ON], list(self._messages())

    def _messages(self) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(BlockingIOError):
            while True:
                data, extras, *_ = self._socket.recvmsg(_LARGEST_MESSAGE, socket.CMSG_SPACE(_CREDENTIALS.size))
                pid, user, _group = _CREDENTIALS.unpack(extras[0][2])
                # Any user can send to an abstract socket. Root accepts all, since its job may have switched users.
                if user == os.getuid() or not os.getuid():
                    with contextlib.suppress(ValueError, TypeError):
                        yield json.loads(data) | {"sender": pid}
