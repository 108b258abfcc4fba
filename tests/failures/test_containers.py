"""As in a pod or a Slurm step: once the first process has ended, everything else is killed."""

import signal
import subprocess
import sys

import psutil
import pytest
from harness import launch
from harness.failures import alerts, assert_one_report_and_alert

CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
LOCAL = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", *LOCAL]
SLOW_ALERT = {"SAFE_ACCELERATE_ON_FAILURE": "sleep 4; cat >> alerts"}
KILLED = """
a = start()
time.sleep(1)
a.wait_for_everyone()
print("FAULT NOW")
if rank == a.num_processes - 1:
    os.kill(os.getpid(), signal.SIGKILL)
{}
"""
HEALTHY = """
a = start()
time.sleep(1)
print("running")
while True:
    time.sleep(0.02)
    a.wait_for_everyone()
"""


@pytest.fixture(autouse=True, scope="module")
def needs_namespaces():
    if subprocess.run(" ".join([*CONTAINER, "true"]), shell=True, capture_output=True, timeout=30).returncode:
        pytest.skip("needs unshare, and the right to make a PID namespace")


def launch_entry_point(path, env):
    """Runs the script under `supervise`, as the container's first process."""
    return launch(
        [[*CONTAINER, sys.executable, "-m", "safe_accelerate", "supervise", "--max-restarts=0", sys.executable, path]],
        path.parent,
        env,
    )


def terminate_first_process(job):
    psutil.Process(job.pids[0]).children()[0].terminate()


@pytest.mark.parametrize(
    "survivor",
    ["time.sleep(600)", "a.wait_for_everyone()", "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(3)"],
    ids=["notices nothing", "gets an error", "finishes"],
)
def test_a_survivor_stays_until_the_command_for_a_killed_rank_is_done(script, survivor):
    path = script(KILLED.format(survivor))
    outcome = launch([[*CONTAINER, *TORCHRUN, "--nproc-per-node=2", path]], path.parent, SLOW_ALERT).finish(170)
    assert "was killed" in assert_one_report_and_alert(outcome, suspects=[1])["summary"]
    assert outcome.seconds_after_fault < 25  # torchrun would kill the survivor after 30 s.


def test_sigterm_ends_a_healthy_job_at_once(script):
    path = script(HEALTHY)
    job = launch([[*CONTAINER, *TORCHRUN, "--nproc-per-node=2", path]], path.parent, SLOW_ALERT)
    job.wait_for("running", 2, seconds=150)
    terminate_first_process(job)
    outcome = job.finish(seconds=15)
    assert (outcome.codes, outcome.reports, alerts(outcome)) == ([1], [], []), outcome.output
    assert f"got signal: {signal.SIGTERM:d}" in outcome.output


def test_the_entry_point_waits_for_the_command_of_a_job_with_no_survivor(script):
    outcome = launch_entry_point(script(KILLED.format("")), SLOW_ALERT).finish(170)
    assert [alert["summary"] for alert in alerts(outcome)] == [outcome.report["summary"]], outcome.output
    assert outcome.codes == [75] and "was killed" in outcome.report["summary"]


def test_the_entry_point_passes_sigterm_on_and_waits_for_the_rescue(script):
    path = script("""
        a = start()
        optimizer = a.prepare(torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters(), 0.1))
        safe_accelerate.on_rescue(lambda: (time.sleep(4), print("has saved")))
        while True:
            a.backward(model(torch.ones(2)).sum())
            optimizer.step()
            print("running")
            time.sleep(0.2)
    """)
    (job := launch_entry_point(path, {})).wait_for("running", seconds=150)
    terminate_first_process(job)
    outcome = job.finish()
    assert outcome.codes == [75] and outcome.report["kind"] == "preempted" and "has saved" in outcome.output
