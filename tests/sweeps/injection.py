"""Makes each function that the watchdog calls raise, and then block, in a hung job. The timeout must still end it."""

import argparse
import collections
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Forker
from harness.gpus import SLEEPING, GpuForker, nccl_backends, selecting

JOB = Path(__file__).with_name("injection_job.py")
HOW = ["error", "block"]
SECONDS = 45  # the script's timeout is 6 s, and the one that we give the backend is 2 hours


def run(forker, folder, target, how, backend="gloo", wait="all_reduce"):
    """Rank 1 never comes, so only a launcher would end it."""
    (folder := Path(folder, "job")).mkdir()
    env = {} if backend == "gloo" else selecting(backend) | SLEEPING | {"SAFE_ACCELERATE_TRANSPORT": "native"}
    job = forker.start(JOB, folder, 2, env, [json.dumps([target, how, backend, wait])], fresh=True)
    return job.finish(after_fault=SECONDS, ignoring=[1], with_bugs=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gloo", choices=["gloo", *nccl_backends()])
    parser.add_argument("--parallel", type=int, default=12 * os.cpu_count())
    options = parser.parse_args()
    forker, tally = Forker() if options.backend == "gloo" else GpuForker(), collections.Counter()

    def attempt(case):
        with tempfile.TemporaryDirectory() as scratch:
            return run(forker, scratch, *case, options.backend)

    called = {line.split()[1] for line in attempt([None, "list"]).output.splitlines() if line.startswith("calls ")}
    cases, slowest = [(target, how) for target in sorted(called) for how in HOW], 0
    with ThreadPoolExecutor(options.parallel) as pool:
        for case, outcome in zip(cases, pool.map(attempt, cases), strict=True):
            result = "hung" if outcome.hung else "ended" if "injected" in outcome.output else "not reached"
            tally[result] += 1
            slowest = max(slowest, outcome.seconds_after_fault or 0)
            if outcome.hung or (outcome.seconds_after_fault or 0) > SECONDS / 2:
                print(f"== {case}: {result} after {outcome.seconds_after_fault}\n{outcome.output}", flush=True)
    print(f"{len(called)} functions: {dict(tally)}; the slowest took {slowest:.0f} s")
    return int(tally["hung"] > 0 or not tally["ended"])


if __name__ == "__main__":
    sys.exit(main())
