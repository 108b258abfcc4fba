"""What the benchmarks share: the tests' job harness, the three arms, and the statistics."""

import contextlib
import random
import statistics
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

from harness import Forker, free_port, launch, loopback_store  # noqa: E402, F401

DEBUG_SWITCHES = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "ACCELERATE_DEBUG_MODE": "1"}


@contextlib.contextmanager
def started(forker, script, arm, *arguments, ranks=2):
    """A job in one arm: "ours", "debug", or any other name for upstream."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "job")).mkdir()
        env = DEBUG_SWITCHES if arm == "debug" else {}
        job = forker.start(HERE / "jobs" / script, folder, ranks, env, arguments, upstream=arm != "ours")
        try:
            yield job
        finally:
            job.kill()


def with_interval(samples, summary=statistics.median):
    """The summary of the samples, and its 95% bootstrap interval."""
    draw = random.Random(0)
    redrawn = sorted(summary(draw.choices(samples, k=len(samples))) for _ in range(1000))
    return {"value": summary(samples), "low": redrawn[25], "high": redrawn[-26]}


def progress(text):
    print(f"  {text}", file=sys.stderr, flush=True)
