"""Notices that torchrun has died. Each rank runs in its own process session, so it would otherwise keep training."""

import contextlib
import os
import socket

import psutil

from ..report.schema import Report, Row
from ..system import processes


class Launcher:
    """The torchrun process that started this process, if there is one."""

    def __init__(self) -> None:
        self._process = _find() if "TORCHELASTIC_RUN_ID" in os.environ else None

    @property
    def is_gone(self) -> bool:
        # A process gets a new parent when its parent ends. Check that first, because reading /proc would be a quarter
        # of a tick's work.
        return self._process is not None and os.getppid() != self._process.pid and processes.has_ended(self._process)

    def report(self, rows: list[Row]) -> Report:
        """Returns the report that the launcher is gone. Call this only if `is_gone` is true."""
        assert self._process
        summary = f"the launcher (torchrun, pid {self._process.pid}) on {socket.gethostname()} is gone"
        advice = (
            "It was killed, or has crashed. Its ranks end too, or they would keep their GPUs with nobody watching.\n"
            "To stop a job, send its launcher SIGTERM, which it passes on."
        )
        return Report.of("rank_exited", summary, advice, rows, retryable=True, suspect_hosts=[socket.gethostname()])


def _find() -> psutil.Process | None:
    """Returns the launcher among this process's ancestors, or None.

    Shells may lie in between. The search stops at another Python process, because that process is the rank, and its
    child may be meant to outlive it.
    """
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if "TORCHELASTIC_RUN_ID" not in parent.environ():
                return parent if processes.is_launcher(parent) else None
            if os.path.basename(parent.exe()).startswith("python"):
                break
    return None
