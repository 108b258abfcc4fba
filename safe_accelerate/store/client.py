"""Clients for a c10d store.

torch's own TCP client cannot serve a watchdog: it blocks for as long as a frozen server stays frozen, and prints C++
warnings when a finished job takes the store away. It also needs torch, which `status` has no time to import. So this
speaks the four requests that we need directly. Their encoding is the same in every torch that we support.
"""

import encodings.idna  # noqa: F401  (or our thread would import it as it connects, and a fork could find it half done)
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from ..system import signals

T = TypeVar("T")

# For a missing key, compare_set returns the expected value. Expecting this one reads a key without waiting for it.
_MISSING = "\0"
_VALIDATE, _SET, _COMPARE_SET, _ADD, _DELETE = b"\0", b"\1", b"\2", b"\4", b"\x08"
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_NUMBER = struct.Struct("=q")
_LARGEST_VALUE = 8 * 2**20  # the server's own limit
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_BATCH = 256  # requests sent before any answer is read; they must fit in the socket's buffers


class StoreLost(Exception):
    """The store does not answer."""

    def __init__(self, reason: str, refused: bool = False) -> None:
        super().__init__(reason)
        self.refused = refused  # the host answers, but the server is no longer there


class Address(NamedTuple):
    """Where a store listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Store(Protocol):
    """A client of a c10d store. No request waits for a key to appear, and any request may raise StoreLost."""

    def set(self, key: str, value: str) -> None: ...
    def add(self, key: str, amount: int = 1) -> int: ...
    def delete(self, names: Iterable[str]) -> None: ...
    def compare_set(self, requests: Sequence[tuple[str, str, str]]) -> list[str]: ...

    def close(self) -> None:
        return None

    def swap(self, key: str, expected: str | None, value: str) -> str:
        """Sets the key if it holds `expected`, or is missing if that is None. Returns the key's value afterwards."""
        return self.compare_set([(key, expected or "", value)])[0]

    def get_many(self, names: Iterable[str]) -> list[str | None]:
        """Returns the value of each key, or None for a key that is missing."""
        values = self.compare_set([(key, _MISSING, _MISSING) for key in names])
        return [None if value == _MISSING else value for value in values]

    def get(self, key: str) -> str | None:
        return self.get_many([key])[0]


def _sized(text: str) -> bytes:
    data = text.encode()
    return _NUMBER.pack(len(data)) + data


def _refuse_self_connection(connection: socket.socket) -> None:
    """Raises if the kernel has picked the absent server's port as ours, which would keep the server from it."""
    if connection.getsockname() == connection.getpeername():
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # frees the port at once
        connection.close()
        raise ConnectionRefusedError("no server listens there")


class TcpStore(Store):
    """A connection to a TCPStore, on which every request has a timeout. Any thread may use it."""

    def __init__(self, address: Address, timeout: float = 2.0) -> None:
        self._lock = threading.Lock()
        try:
            self._socket = socket.create_connection(address, timeout)
            _refuse_self_connection(self._socket)
        except (OSError, UnicodeError) as error:
            raise StoreLost(str(error), isinstance(error, ConnectionRefusedError)) from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._received = bytearray()
        self._exchange([_VALIDATE + _MAGIC], None)

    def set(self, key: str, value: str) -> None:
        self._exchange([_SET + _sized(f"/{key}") + _sized(value)], None)

    def add(self, key: str, amount: int = 1) -> int:
        return self._exchange([_ADD + _sized(f"/{key}") + _NUMBER.pack(amount)], self._read_number)[0]

    def delete(self, names: Iterable[str]) -> None:
        self._exchange([_DELETE + _sized(f"/{key}") for key in names], self._read_number)

    def compare_set(self, requests: Sequence[tuple[str, str, str]]) -> list[str]:
        encoded = [_COMPARE_SET + _sized(f"/{key}") + _sized(old) + _sized(new) for key, old, new in requests]
        return self._exchange(encoded, self._read_text)

    def close(self) -> None:
        self._socket.close()

    def _exchange(self, requests: Sequence[bytes], read: Callable[[], T] | None) -> list[T]:
        answers: list[T] = []
        with signals.deferred(), self._lock:  # a handler may use the store too
            try:
                for start in range(0, len(requests), _BATCH):
                    batch = requests[start : start + _BATCH]
                    self._socket.sendall(b"".join(batch), _NO_SIGPIPE)
                    answers += [read() for _ in batch] if read else []
            except BaseException as error:
                self.close()  # half an exchange would pair later requests with the wrong answers
                if isinstance(error, OSError):
                    raise StoreLost(str(error)) from error
                raise
        return answers

    def _read(self, size: int) -> bytearray:
        while len(self._received) < size:
            if not (data := self._socket.recv(65536)):
                raise ConnectionResetError("the store closed the connection")
            self._received += data
        wanted = self._received[:size]
        del self._received[:size]
        return wanted

    def _read_number(self) -> int:
        return int(_NUMBER.unpack(self._read(_NUMBER.size))[0])

    def _read_text(self) -> str:
        if not 0 <= (size := self._read_number()) <= _LARGEST_VALUE:
            raise ConnectionError("the server is not a c10d store")
        return self._read(size).decode(errors="replace")


class TorchStore(Store):
    """An adapter for any other kind of torch store, such as the FileStore behind `debug_launcher`."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def _call(self, method: str, *args: object) -> Any:
        if (store := self._store) is None:
            raise StoreLost("the store is closed")
        try:
            return getattr(store, method)(*args)
        except RuntimeError as error:
            signals.reraise_from_handler(error)
            raise StoreLost(str(error)) from error

    def set(self, key: str, value: str) -> None:
        self._call("set", key, value)

    def add(self, key: str, amount: int = 1) -> int:
        return int(self._call("add", key, amount))

    def delete(self, names: Iterable[str]) -> None:
        for key in names:
            self._call("delete_key", key)

    def compare_set(self, requests: Sequence[tuple[str, str, str]]) -> list[str]:
        return [self._call("compare_set", *request).decode(errors="replace") for request in requests]

    def close(self) -> None:
        self._store = None  # a FileStore deletes its file when the last reference goes
