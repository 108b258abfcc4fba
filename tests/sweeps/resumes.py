"""Interrupts seeded random jobs one to three times, and compares each with its uninterrupted twin.

Each job runs with the import, with upstream alone, and with upstream and torchdata's stateful loader. It fails if one
of ours ends with other bits and has not said why beforehand.
"""

import argparse
import collections
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Forker
from harness.resumes import STEPS, resume

# The words with which a resume says why it will differ.
REASONS = ("draw other random numbers", "draws other random numbers", "are new ones", "have started anew")


def draw(seed):
    choose = random.Random(seed).choice
    goes_on = choose(["skip", "skip", "continue", "continue", "replay", "stateful", "trainer"])
    is_loop = goes_on != "trainer"
    loader = choose(["prepared"] * 5 + ["plain", "dispatched", "stream"]) if is_loop else "prepared"
    workers = choose([0, 0, 1, 2])
    job = {"goes_on": goes_on, "loader": "prepared" if goes_on == "stateful" else loader, "workers": workers}
    job |= {"ranks": choose([1, 2, 2, 3]), "accumulation": choose([1, 1, 2]), "samples": choose([8, 12, 20])}
    job |= {"noise": choose(["", "", "t", "np", "tnp"]), "is_persistent": bool(workers) and choose([0, 0, 0, 1]) == 1}
    job |= {"stops": sorted(random.Random(seed).sample(range(1, STEPS), choose([1, 1, 2, 3])))}
    job |= {"width": 200 if job["ranks"] == 3 else 8}
    if is_loop:
        job |= {name: choose([False, False, True]) for name in ("is_seedable", "has_generator", "sets_epoch")}
        job |= {"saves": choose(["after"] * 4 + ["before", "break"]), "evaluates": choose([False, True])}
        job |= {"has_extra_sample": job["loader"] == "prepared" and choose([False, False, True])}
        # A stateful loader's own state counts the batch in hand as trained on.
        job |= {"saves": "after"} if goes_on == "stateful" else {}
        # With no seed, ranks with a seedable sampler shuffle differently, and a second first attempt is another job.
        may_lack_a_seed = job["saves"] != "break" and (job["ranks"] == 1 or not job["is_seedable"])
        job |= {"seed": choose([0, 1, None if may_lack_a_seed else 2])}
    return job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="*", help="the seeds to run")
    parser.add_argument("--arms", nargs="*", default=["ours", "upstream", "torchdata"])
    options, counts = parser.parse_args(), collections.Counter()
    forker = Forker(["safe_accelerate", "torchdata.stateful_dataloader", "transformers.trainer"])

    def run(seed):
        job = draw(seed)
        for arm in options.arms:
            if arm == "torchdata" and (job["goes_on"] == "trainer" or job["loader"] != "prepared"):
                continue
            changes = {"goes_on": "stateful", "saves": "after"} if arm == "torchdata" else {}
            with tempfile.TemporaryDirectory() as folder:
                try:
                    result = resume(forker, Path(folder, "job"), upstream=arm != "ours", **job | changes)
                except AssertionError as error:
                    counts[arm, "failed"] += 1
                    print(seed, arm, "failed", job, str(error)[-1500:], flush=True)
                    continue
            is_in_order = result.has_same_samples or (job["loader"] == "stream" and job["is_persistent"])
            is_explained = arm == "ours" and is_in_order and any(it in result.said for it in REASONS)
            verdict = "same bits" if result.has_same_bits else "said why not" if is_explained else "other bits"
            verdict = "warned" if arm == "ours" and result.reports else verdict
            counts[arm, verdict] += 1
            counts[arm, "(same samples)"] += result.has_same_samples
            if arm == "ours" and verdict in ("other bits", "warned"):
                print(seed, verdict, "same samples" * result.has_same_samples, job, result.said[:400], flush=True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, options.only or range(options.first, options.first + options.jobs)))
    for (arm, verdict), count in sorted(counts.items()):
        print(f"{arm}: {verdict}: {count}")
    return any(counts["ours", each] for each in ("failed", "other bits", "warned"))


if __name__ == "__main__":
    sys.exit(main())
