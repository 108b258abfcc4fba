"""What we add to a step on NCCL, counted and not timed."""

import re

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


def test_steps_get_no_added_collective_and_no_added_wait_for_the_gpu(job):
    source = """
    from simulator import counters
    dist.all_reduce(ones(1), group=dist.new_group())
    before = counters.collectives, counters.host_waits
    torch.cuda._sleep(3 * SECOND)
    for number in range(4, 120):  # the drift check is at 10 and at 100
        step()
        a.gather(ones(2))
        if number == 20:
            print("host is ahead", not torch.cuda.current_stream().query())
    print("counted", rank, counters.collectives - before[0], counters.host_waits - before[1])
    """
    ours, upstream = job(source, ranks=2), job(source, ranks=2, upstream=True)
    ours.assert_healthy()
    counts = [sorted(re.findall(r"counted (\d) (\d+) (\d+)", outcome.output)) for outcome in (ours, upstream)]
    assert counts[0] == counts[1] and int(counts[0][1][1]) >= 3 * 116


def test_the_simulator_counts_a_wait_and_a_collective(job):
    source = """
    from simulator import counters
    value, before = ones(1), (counters.collectives, counters.host_waits)
    dist.all_reduce(value)
    value.item()
    assert (counters.collectives, counters.host_waits) == (before[0] + 1, before[1] + 1)
    """
    job(source, ranks=2, upstream=True).assert_finished()


COUNT_DUMPS = """
from safe_accelerate.compat import flight_recorder as recorder
calls = []
def counting(function):
    return lambda name: calls.append(name) or function(name)
"""


def test_a_long_wait_in_one_group_does_not_keep_dumping_the_recorder(job):
    source = """
recorder.entries = counting(recorder.entries)
side = dist.new_group(backend="gloo")
thread = threading.Thread(target=lambda: time.sleep(7 * rank) or dist.barrier(side))
thread.start()
for _ in range(80):
    time.sleep(0.1)
    step()
thread.join()
assert calls.count("gloo") <= 2, calls
"""
    job(COUNT_DUMPS + source, ranks=2).assert_healthy()


def test_on_rocm_the_status_is_not_read_while_training_goes_on(job, backend):
    source = """
torch.version.hip = "7.0"
time.sleep(0.3), step()
recorder.status = counting(recorder.status)
for _ in range(40):
    time.sleep(0.05)
    dist.all_reduce(ones(1))
assert "nccl" not in calls, calls
if rank == 1: a.gather(ones(1024)).sum().item()  # culprit
"""
    job(COUNT_DUMPS + source).assert_stopped("collective_mismatch", [1])
