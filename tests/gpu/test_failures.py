"""Jobs that die on NCCL, where the peers of a dead rank get no error."""

import signal
import time

import pytest
from harness.failures import (
    ALERT,
    CALLBACKS,
    DEATHS,
    UNTIL_TICKS_ARE_SKIPPED,
    alerts,
    assert_death_is_named,
    assert_one_report_and_alert,
)
from harness.gpus import SLEEPING, selecting

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("store", ["torchrun", "launcher"])
@pytest.mark.parametrize("death", ["error", "ecc", "kill", "crash"])
@pytest.mark.core
def test_a_rank_dies(job, death, store):
    source = f"if rank == 1:\n    {DEATHS[death][0]}\nstep()\n"
    assert_death_is_named(job(source, first=CALLBACKS, env=ALERT, store=store), death, 1, 3, 3)


@pytest.mark.parametrize("store", ["torchrun", "launcher"])
def test_the_survivors_outlast_the_command_for_a_killed_rank(job, store):
    source = """
    open("pids", "a").write(f"{os.getpid()} " * (rank != 1))
    a.gather(ones(1)).tolist()
    rank == 1 and os.kill(os.getpid(), signal.SIGKILL)
    step(), torch.cuda.synchronize()
    """
    outcome = job(source, store=store, ON_FAILURE="sleep 5; kill -0 $(cat pids) && cat >> alerts")
    assert "was killed" in assert_one_report_and_alert(outcome, suspects=[1])["summary"]


def test_sigterm_ends_a_healthy_job_that_has_a_command_at_once(start, backend):
    source = """
        a = Accelerator()
        for number in range(10**9):
            a.gather(torch.ones(1, device=a.device)).tolist()
            number == 3 and print("running")
    """
    job = start(source, ranks=3, env=ALERT | selecting(backend) | SLEEPING, TRANSPORT="native")
    job.wait_for("running", 3)
    time.sleep(1)
    job.send(signal.SIGTERM)
    outcome = job.finish(seconds=10)
    assert (outcome.codes, outcome.reports, alerts(outcome), outcome.leftovers) == ([-15] * 3, [], [], [])


def test_a_hang_after_many_short_steps(job):
    outcome = job(UNTIL_TICKS_ARE_SKIPPED + "if rank == 1: a.gather(ones(1024)).sum().item()\nstep()\n")
    outcome.assert_stopped("collective_mismatch", [1])


def test_a_rank_that_connects_after_the_store_has_died_with_its_peer_is_not_blamed(job):
    source = """
    import psutil
    time.sleep(1 + 0.3 * rank)
    if rank == 0:
        for each in psutil.process_iter(["cwd", "environ"]):  # its monitor, which would name it
            if each.info["cwd"] == os.getcwd() and each.info["environ"].get("RANK") == "0" and each.pid != os.getpid():
                each.kill()
        os._exit(3)
    dist.recv(ones(1), 0)
    """
    outcome = job(source, ranks=2, store="rank 0", before="", env=ALERT)
    assert assert_one_report_and_alert(outcome, suspects=[0])["retryable"]


def test_all_ranks_run_out_of_memory(job):
    outcome = job(DEATHS["gpu memory"][0] + "  # culprit\n", first=CALLBACKS, env=ALERT)
    assert "ran out of GPU memory at step 3" in assert_one_report_and_alert(outcome)["summary"]
    assert outcome.codes == [1, 1, 1] and outcome.output.count("once:") == 1


LOADER = """
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 30
    def __getitem__(self, index):
        if index == 10:
            {}  # culprit
        return index
for batch in a.prepare(torch.utils.data.DataLoader(Samples(), num_workers=1)):
    step()
"""


@pytest.mark.parametrize(
    ("line", "kind", "says"),
    [
        ("raise OSError('truncated')", "rank_exited", "OSError: truncated"),
        ("threading.Event().wait()", "rank_late", "a loader worker is stuck"),
    ],
    ids=["raises", "is stuck"],
)
def test_a_loader_worker(job, line, kind, says):
    outcome = job(LOADER.format(line), env=ALERT, TIMEOUT=6 if kind == "rank_late" else 60)
    assert says in assert_one_report_and_alert(outcome, kind, [1])["summary"]


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("""
        for name in range(2 + (rank == 1)):
            a.gather(ones(1))  # culprit
        a.gather(ones(1))
        a.gather(ones(1))
        step()
        """, "more often than the others"),
        ("""
        def overflow(_):
            raise torch.OutOfMemoryError("CUDA out of memory")
        def failing(batch):
            (output := model(batch)).register_hook(overflow)
            return output
        for number in range(3):
            try:
                step(failing if (number, rank) == (1, 1) else model)
            except torch.OutOfMemoryError:
                pass
        """, "Rank 1 caught torch.OutOfMemoryError"),
        ("""
        if rank == 1:
            model.module.register_buffer("positions", ones(9))
        step()
        """, "a buffer has changed its size"),
    ],
    ids=["a metric more", "a swallowed error", "a buffer that grows"],
)  # fmt: skip
def test_advice(job, source, says):
    outcome = job(source)
    outcome.assert_stopped("collective_mismatch", [1])
    assert says in outcome.report["advice"], outcome.output
