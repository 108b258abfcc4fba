"""A rank that waits for stuck workers gets their stacks, and working ones notice nothing."""

import pytest
from harness.exits import HELD_LOCK

ON_THE_MAIN_RANK = "a = start()\nwith a.main_process_first():\n    rank or preprocess({})\n"


@pytest.mark.parametrize(
    ("pool", "ranks", "kind"),
    [("multiprocessing.Pool", 2, "rank_late"), ("concurrent.futures.ProcessPoolExecutor", 1, "stuck_call")],
)
def test_the_workers_own_line_is_named(run, pool, ranks, kind):
    outcome = run(HELD_LOCK + ON_THE_MAIN_RANK.format(pool), ranks=ranks, TIMEOUT=4)
    outcome.assert_stopped(kind, [0])
    assert "a forked worker is stuck at train.py" in outcome.report["summary"]
    assert outcome.report["ranks"][0]["file"].endswith("train.py") and "and 1 more" in outcome.output


@pytest.mark.upstream
def test_upstream_never_ends(run):
    assert run(HELD_LOCK + ON_THE_MAIN_RANK.format("multiprocessing.Pool"), 10, ranks=1, upstream=True).hung


def test_workers_that_are_forked_first_and_work_for_long_are_unchanged(run):
    source = """
def look(seconds):
    work(tokenize(seconds))
    handling = [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
    return handling, threading.active_count()
a = start()
with a.main_process_first():
    if rank == 0:
        with multiprocessing.Pool(1) as pool:
            start_a_thread()
            ours = pool.apply(look, [4])
if rank == 0:
    safe_accelerate.configure(disable="hangs")
    with multiprocessing.Pool(1) as pool:
        assert pool.apply(look, [0]) == ours
safe_accelerate.configure(disable=None)
(child := multiprocessing.Process(target=lambda: sys.exit(len(os.listdir("/proc/self/task"))))).start(), child.join()
assert child.exitcode == 1  # A child that is not a pool's worker has no thread of ours.
a.end_training()
"""
    run(HELD_LOCK.replace("# culprit", "") + source, TIMEOUT=2).assert_healthy()
