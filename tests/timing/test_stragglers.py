"""Where a step's time goes, and which rank is steadily slow."""

import time

import pytest
from cli.test_cli import cli, status_of
from harness import needs_recorder, timing

from safe_accelerate.runtime.records import Pace
from safe_accelerate.timing.stragglers import explain

ABOUT = {"place": None, "host": "node", "device": "cpu"}


def verdict(*waiting):
    """Each rank's share in six windows."""
    windows = {rank: [Pace(1.0, 0.0, share) for share in shares] for rank, shares in enumerate(waiting)}
    return explain(windows, dict.fromkeys(windows, ABOUT))


@pytest.mark.parametrize(
    ("waiting", "slow", "ratio"),
    [([0.5, 0.5, 0.0], [2], 2), ([0.0, 0.0, 0.75, 0.75], [0, 1], 4), ([0.2, 0.6], [0], 2)],
)
def test_a_steadily_slow_rank(waiting, slow, ratio):
    report = verdict(*([share] * 6 for share in waiting))
    assert (report.suspects, report["ratio"]) == (slow, ratio)


@pytest.mark.parametrize(
    "waiting",
    [
        [[0.25] * 6, [0.0] * 6],
        [[0.6] * 6, [0.55] * 6],
        [[0.9] * 5 + [0.0], [0.0] * 5 + [0.9]],
        [[0.0, 0.0, 1.0, 1.0, 1.0, 0.0], [0.0] * 6],
    ],
    ids=["a quarter", "a slow link", "turns", "one long evaluation"],
)
def test_no_straggler(waiting):
    assert verdict(*waiting) is None


@needs_recorder
@pytest.mark.parametrize(("part", "advice"), [("compute", "loader is not the cause"), ("data", "its data loader")])
def test_a_slow_rank_is_warned_of_and_never_raises(start, part, advice):
    job = start(timing.job(window=2, **{part: "0.3 if rank == 2 else 0.02"}), ranks=3, STRICT=1)
    job.wait_for("Full report")
    report = timing.stop(job).report
    assert (report["kind"], report["suspects"], report["fatal"]) == ("straggler", [2], False)
    assert report["ratio"] > 1.5 and report["suspect_hosts"] and advice in report["advice"]


@needs_recorder
def test_ranks_that_take_turns(start):
    job = start(timing.job(window=2, compute="0.3 if step % 3 == rank else 0.02"), ranks=3)
    job.wait_for("running", 3)
    time.sleep(16)
    timing.stop(job).assert_healthy()


@needs_recorder
@pytest.mark.parametrize(("data", "compute"), [(0.3, 0.02), (0, 0.3)])
def test_status_gives_the_shares_and_says_when_the_loader_is_the_limit(start, data, compute):
    job = start(timing.job(data=data, compute=compute))
    job.wait_for("running", 2)
    time.sleep(4)
    found, text = status_of(job), cli("status", job.port).stdout
    assert (found["loader_is_the_limit"], found["waited_for"]) == (bool(data), [])
    assert ("loader is the limit" in text) == bool(data) and "% compute" in text and "not working" not in text
    for entry in found["ranks"]:
        assert entry["step_seconds"] >= 0.3 and entry["data_share" if data else "compute_share"] > 0.5
    timing.stop(job).assert_healthy()
