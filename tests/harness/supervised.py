"""Runs commands under `safe-accelerate supervise`."""

import json
import sys
import tempfile
from pathlib import Path

from .jobs import free_port, launch
from .rescues import checksums

JOB = Path(__file__).with_name("unedited_job.py")
COMMAND = [sys.executable, "-m", "safe_accelerate"]
KILL = "os.kill(os.getpid(), 9)"


def supervise(folder, *command, options=(), env=None):
    folder.mkdir(exist_ok=True)
    return launch([[*COMMAND, "supervise", *options, "--", *command]], folder, env)


def torchrun(*options):
    return [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}", *options]


def unedited(shape, faults=None):
    return [JOB, shape, json.dumps(faults or {})]


def steps_taken(folder):
    return list(map(int, (folder / "steps.log").read_text().split()))


def assert_as_if_uninterrupted(outcome, forker, shape, ranks=2, env=None):
    """No step was taken twice, and the bits are those of a run on upstream alone."""
    outcome.assert_finished()
    assert steps_taken(outcome.folder) == list(range(1, 21)) and not outcome.leftovers, outcome.output
    folder = Path(tempfile.mkdtemp(dir=outcome.folder.parent))
    control = forker.start(JOB, folder, ranks, env, unedited(shape)[1:], upstream=True).finish()
    assert checksums(outcome) == checksums(control) and len(checksums(control)) == ranks, outcome.output
