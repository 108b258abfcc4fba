"""Notices that torchrun has gone. Its ranks have sessions of their own, so they would train on, unseen."""

import contextlib
import os
import socket

import psutil

from ..report.schema import Report, Row
from ..system import processes


class Launcher:
    """The torchrun that has started this process, if one has."""

    def __init__(self) -> None:
        self._process = _find() if "TORCHELASTIC_RUN_ID" in os.environ else None

    @property
    def is_gone(self) -> bool:
        # A process that ends gives up its children. Asking /proc would be a quarter of a tick's work.
        return self._process is not None and os.getppid() != self._process.pid and processes.has_ended(self._process)

    def report(self, rows: list[Row]) -> Report:
        assert self._process
        summary = f"the launcher (torchrun, pid {self._process.pid}) on {socket.gethostname()} is gone"
        advice = (
            "It was killed, or has crashed. Its ranks end too, or they would keep their GPUs with nobody watching.\n"
            "To stop a job, send its launcher SIGTERM, which it passes on."
        )
        return Report.of("rank_exited", summary, advice, rows, retryable=True, suspect_hosts=[socket.gethostname()])


def _find() -> psutil.Process | None:
    """Shells may lie in between. Another Python is a rank, whose own child may be meant to outlive it."""
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if "TORCHELASTIC_RUN_ID" not in parent.environ():
                return parent if processes.is_launcher(parent) else None
            if os.path.basename(parent.exe()).startswith("python"):
                break
    return None
