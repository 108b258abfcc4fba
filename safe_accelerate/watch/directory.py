"""Lets `status` find this user's jobs on this host.

Each rank holds an anonymous in-memory file named after its store. It shows in /proc, only to the same user, and is
gone with the process, so nothing is ever left to clean up.
"""

import contextlib
import ctypes
import glob
import os
import re
from typing import BinaryIO

from .store import Address

_CLOSE_ON_EXEC = 1


def list_job(address: Address) -> BinaryIO | None:
    with contextlib.suppress(AttributeError, OSError):  # Linux only, and some sandboxes forbid it
        # conda's Python is built without os.memfd_create.
        name = f"safe_accelerate {address.host} {address.port}".encode()
        if (descriptor := ctypes.CDLL(None).memfd_create(name, _CLOSE_ON_EXEC)) >= 0:
            return os.fdopen(descriptor, "rb", buffering=0)
    return None


def find_jobs() -> list[Address]:
    found = set()
    for process in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError):
            for link in os.scandir(f"{process}/fd") if os.stat(process).st_uid == os.getuid() else ():
                with contextlib.suppress(OSError):
                    if match := re.match(r"/memfd:safe_accelerate (\S+) (\d+)", os.readlink(link)):
                        found.add(Address(match[1], int(match[2])))
    return sorted(found)
