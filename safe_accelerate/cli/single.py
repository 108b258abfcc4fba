"""Finds this user's single-process jobs for `status`.

Such a job has no store, so its state is read from the in-memory files that it keeps for its monitor process.
"""

import contextlib
import json
import os
import sys
from typing import Any

from ..report.schema import Row
from ..runtime.records import STATE_FILE, STEP_BYTES, STEP_FILE, Membership
from ..system import memory_file, processes


def find_all(with_stacks: bool) -> list[dict[str, Any]]:
    """Returns a summary of each single-process job, in the format that `status` uses for jobs with several ranks."""
    found = []
    for pid in processes.of_this_user():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            paths = {name: path for path, name in memory_file.held_by(pid)}
            known = json.loads(memory_file.MemoryFile.read_from(pid, STATE_FILE)) if STATE_FILE in paths else None
            # The monitor and the process's forks hold the same files.
            if known and (row := Row.decode(known["row"])).pid == pid and Membership(*known["member"]).world_size == 1:
                found.append(_summarise(row._replace(step=_step_in(paths[STEP_FILE])), known, with_stacks))
    return found


def _step_in(path: str) -> int:
    with open(path, "rb") as file:
        return int.from_bytes(os.pread(file.fileno(), STEP_BYTES, 0), sys.byteorder)


def _summarise(row: Row, known: dict[str, Any], with_stacks: bool) -> dict[str, Any]:
    entry = row._replace(state="last seen at").as_entry()
    entry |= {"stacks": {"the training thread": known["stack"]}} if with_stacks else {}
    job = {"address": f"pid {row.pid}", "world_size": 1, "settings": known["settings"]}
    return job | {"waited_for": [], "loader_is_the_limit": False, "ranks": [entry]}
