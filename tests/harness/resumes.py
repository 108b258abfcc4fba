"""Runs resume_job.py without a stop, then in several attempts, and compares the two."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

JOB = Path(__file__).with_name("resume_job.py")
STEPS = 14


@dataclass
class Resumed:
    has_same_samples: bool
    has_same_bits: bool
    outcomes: list  # of the attempts that resume
    seen: list  # by attempt and by rank, from the first attempt on; that one is uninterrupted

    @property
    def said(self):
        """All that we have printed in the attempts that resume."""
        outputs = [each.output for each in self.outcomes]
        return " ".join(
            " ".join(it[it.index("safe_accelerate:") :].split()) for it in outputs if "safe_accelerate:" in it
        )

    @property
    def reports(self):
        return self.outcomes[-1].reports


def resume(forker, folder, stops, ranks=2, upstream=False, changed=None, env=None, between=None, last=STEPS, **shape):
    """The uninterrupted job saves the first checkpoint on its way, so that an unseeded one has a twin too.

    `changed` holds what differs in the attempts that resume. `between` is called with the folder before each of them.
    """
    folder.mkdir(parents=True)
    shape, changed = shape | {"stops": list(stops)}, dict(changed or {})

    def attempt(first, stop, end, count=ranks, is_upstream=upstream, **more):
        job = forker.start(JOB, folder, count, env, [json.dumps(shape | more), first, stop, end], is_upstream)
        (outcome := job.finish()).assert_finished()
        return outcome, [json.loads((folder / f"result-{rank}.json").read_text()) for rank in range(count)]

    outcome, twin = attempt(0, stops[0], last)
    assert "safe_accelerate" not in outcome.output, outcome.output
    if shape.get("saves") == "break":
        shutil.rmtree(folder / f"checkpoint-{stops[0]}")
        attempt(0, stops[0], stops[0])
    outcomes, seen = [], [[each["seen"] for each in twin]]
    for first, stop in zip(stops, [*stops[1:], 0], strict=True):
        if between:
            between(folder)
        outcome, results = attempt(first, stop, stop or last, **changed)
        outcomes.append(outcome)
        seen.append([each["seen"] for each in results])
    trained = [[batch for each in seen[1:] for batch in each[rank]] for rank in range(len(results))]
    has_same_samples = all(
        ours and ours == theirs[-len(ours) :] for ours, theirs in zip(trained, seen[0], strict=False)
    )
    has_same_bits = [each["weights"] for each in results] == [each["weights"] for each in twin]
    return Resumed(has_same_samples, has_same_bits, outcomes, seen)
