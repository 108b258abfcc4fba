"""What the kernel can tell about the TCP sockets of this process and its children. It changes none of them."""

import contextlib
import ctypes
import glob
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_BYTES = struct.Struct("=120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info
_PORT = struct.Struct("!2xH")
_LISTENING = 10
# Linux's sock_diag interface, which `ss` uses too.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _INFO = 4, 20, 1, 2
_HEADER, _ATTRIBUTE, _ANSWER_BYTES = struct.Struct("=IHH8x"), struct.Struct("=HH"), 72
_ALL_STATES, _ANY_COOKIE = 0xFFFFFFFF, b"\xff" * 8


class Traffic(NamedTuple):
    """The bytes that one connection has sent and received so far."""

    name: object  # tells the connection from others
    ports: tuple[int, ...]
    moved: int


class _Socket(NamedTuple):
    """A row of /proc/net/tcp."""

    family: int
    addresses: tuple[bytes, ...]  # the local one first, as in `ports`
    ports: tuple[int, ...]
    state: int


def own_traffic() -> Iterator[Traffic]:
    """Yields the traffic of each of this process's sockets.

    It calls libc directly, because wrapping a descriptor in a Python socket object would change the socket.
    """
    libc = ctypes.CDLL(None)
    for link in glob.glob("/proc/self/fd/*"):
        descriptor, buffer = int(os.path.basename(link)), ctypes.create_string_buffer(256)
        size = ctypes.c_uint32(len(buffer))
        if libc.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, buffer, ctypes.byref(size)) == 0:
            moved = sum(_BYTES.unpack_from(buffer))
            ports = []
            for get_name in (libc.getsockname, libc.getpeername):
                get_name(descriptor, buffer, ctypes.byref(ctypes.c_uint32(len(buffer))))
                ports.append(_PORT.unpack_from(buffer)[0])
            yield Traffic((descriptor, *ports), tuple(ports), moved)


def traffic_of(children: Iterable[int]) -> Iterator[Traffic]:
    """Yields the traffic of each connection that these processes hold and this one does not."""
    for each in _sockets_of(children):
        with contextlib.suppress(OSError, struct.error):  # A sandbox may lack the interface.
            if each.state != _LISTENING:
                yield Traffic(each[:3], each.ports, _ask_the_kernel(each))


def is_any_listening(children: Iterable[int]) -> bool:
    """Returns whether these processes listen on a socket that this one does not hold."""
    return any(each.state == _LISTENING for each in _sockets_of(children))


def _inodes(pid: int) -> set[str]:
    found = set()
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(link)).startswith("socket:["):
                found.add(target.removeprefix("socket:[").removesuffix("]"))
    return found


def _sockets_of(children: Iterable[int]) -> Iterator[_Socket]:
    wanted = set[str]().union(*map(_inodes, children))
    wanted -= _inodes(os.getpid()) if wanted else set()
    for family, table in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")) if wanted else ():
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/self/net", table).read_text().splitlines()[1:]):
                if row[9] in wanted:
                    hosts, ports = zip(*(end.split(":") for end in row[1:3]), strict=True)
                    numbers = tuple(int(port, 16) for port in ports)
                    yield _Socket(family, tuple(map(_address, hosts)), numbers, int(row[3], 16))


def _address(text: str) -> bytes:
    """Decodes an address that is printed as words of 32 bits in the machine's byte order."""
    return b"".join(struct.pack("=I", int(text[at : at + 8], 16)) for at in range(0, len(text), 8))


def _ask_the_kernel(about: _Socket) -> int:
    """Returns the bytes that one connection has moved, or 0 if it has ended."""
    request = struct.pack("=BBBxI", about.family, socket.IPPROTO_TCP, 1 << (_INFO - 1), _ALL_STATES)
    request += struct.pack("!HH16s16s4x", *about.ports, *about.addresses) + _ANY_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(0.5)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _REQUEST) + request)
        answer = kernel.recv(8192)
    at = _HEADER.size + _ANSWER_BYTES
    while _HEADER.unpack_from(answer)[1] == _BY_FAMILY and at < len(answer):
        length, kind = _ATTRIBUTE.unpack_from(answer, at)
        if kind == _INFO:
            return sum(_BYTES.unpack_from(answer, at + _ATTRIBUTE.size))
        at += max(length + 3, _ATTRIBUTE.size) // 4 * 4
    return 0
