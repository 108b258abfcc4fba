"""Kills each rank at every file event of a save, with and without the import, and restarts the job."""

import argparse
import collections
import json
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Forker
from harness.gpus import SLEEPING, GpuForker, nccl_backends, selecting

JOB = Path(__file__).with_name("kill_points_job.py")
STYLES = ["numbered", "latest", "diffusers", "Trainer"]
MODULES = ["transformers.trainer", "diffusers.models.modeling_utils"]


class Sweep:
    """One style of script, in one arm. It starts with a run that nothing interrupts."""

    def __init__(self, forker, style, upstream=False, backend="gloo", ranks=2):
        self.forker, self.style, self.upstream, self.ranks = forker, style, upstream, ranks
        on_gpus = SLEEPING | {"ON_GPU": "1", "SAFE_ACCELERATE_TRANSPORT": "native"}
        self.env = {} if backend == "gloo" else selecting(backend) | on_gpus
        with tempfile.TemporaryDirectory() as scratch:
            (outcome := self.run(Path(scratch, "job"))).assert_healthy()
        self.checksums = checksums(outcome)
        counts = re.findall(r"saved (\d) 2 after (\d+) events", outcome.output)
        self.points = sorted([int(rank), event] for rank, count in counts for event in range(1, int(count) + 1))

    def run(self, folder, store="torchrun", **plan):
        folder.mkdir(exist_ok=True)
        arguments = [json.dumps(plan | {"style": self.style})]
        return self.forker.start(JOB, folder, self.ranks, self.env, arguments, self.upstream, store).finish()

    def kill_at(self, point, **plan):
        """What went wrong, or "ok", and the output. Ranks race for some steps, so an event may not come."""
        with tempfile.TemporaryDirectory() as scratch:
            killed = self.run(folder := Path(scratch, "job"), kill=point, **plan)
            if "FAULT NOW" not in killed.output:
                return "hung" if killed.hung else "failed" if any(killed.codes) else "not reached", killed.output
            again = self.run(folder)
            return self._judge(killed, again), f"{killed.codes}\n{killed.output}\n-- {again.codes}\n{again.output}"

    def kill_surely_at(self, point):
        """Some events come only on a rank that is early, and some only on one that is late."""
        for delays in ({}, {point[0]: 0.3}, {1 - point[0]: 0.3}, {}):
            if (found := self.kill_at(point, delays=delays))[0] != "not reached":
                break
        return found

    def _judge(self, killed, again):
        if killed.hung or again.hung:
            return "hung"
        if any(again.codes):
            return "the restart fails"
        if checksums(again) != self.checksums:
            return "other bits"
        callers = [0] if self.style == "diffusers" else range(self.ranks)
        returned = min(max(map(int, re.findall(rf"saved {rank} (\d)", killed.output)), default=0) for rank in callers)
        if int(re.search(r"began 0 at (\d)", again.output)[1]) < returned:
            return "a checkpoint is lost"
        return "debris" if any(_hidden_names(again.folder)) and not self.upstream else "ok"


def _hidden_names(folder):
    return (path for path in folder.rglob(".*") if "safe_accelerate_set_aside" not in path.parts)


def checksums(outcome):
    return sorted(re.findall(r"checksum \d \w+", outcome.output))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--styles", nargs="+", choices=STYLES, default=STYLES)
    parser.add_argument("--arms", nargs="+", choices=["upstream", "ours"], default=["upstream", "ours"])
    parser.add_argument("--backend", default="gloo", choices=["gloo", *nccl_backends()])
    options = parser.parse_args()
    forker, has_failed = (Forker if options.backend == "gloo" else GpuForker)(MODULES), False
    for style, arm in ((style, arm) for style in options.styles for arm in options.arms):
        sweep, tally = Sweep(forker, style, arm == "upstream", options.backend), collections.Counter()
        with ThreadPoolExecutor(3 * os.cpu_count()) as pool:
            for point, (result, output) in zip(sweep.points, pool.map(sweep.kill_surely_at, sweep.points), strict=True):
                tally[result] += 1
                if arm == "ours" and result not in ("ok", "not reached"):
                    has_failed = True
                    print(f"== {style}, rank {point[0]}, event {point[1]}: {result}\n{output}", flush=True)
        print(f"{style}, {arm}: {dict(tally)}", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
