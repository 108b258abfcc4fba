"""examples/train.sbatch on a real Slurm of one node, which the test starts on loopback."""

import getpass
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from harness import free_port, job_environment, rescues

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]
SBATCH = Path(__file__).parents[2] / "examples" / "train.sbatch"
HOST = socket.gethostname().partition(".")[0]
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
TRAIN = """
import os, signal, time, torch
from accelerate import Accelerator
a, run = Accelerator(cpu=True), int(os.environ.get("SLURM_RESTART_COUNT", 0))
model = a.prepare(torch.nn.Linear(2, 2))
for step in range(9):
    if step == 5 and a.process_index == 1 and str(run) in os.environ.get("FAULTY_RUNS", "0"):  # in each attempt
        {}
    if step == 7 and {}:
        raise KeyError("a bug")
    a.backward(model(torch.ones(2)).sum())
a.end_training()
print("finished")
"""


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


@pytest.fixture(scope="module")
def slurm():
    """Runs one of Slurm's commands."""
    assert shutil.which("slurmctld"), "install Debian's slurmctld, slurmd, slurm-client and munge"
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        values = {"host": HOST, "ports": [free_port(), free_port()], "user": getpass.getuser(), "folder": folder}
        (folder / "slurm.conf").write_text(CONFIGURATION.format(**values))
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = job_environment(SLURM_CONF=str(folder / "slurm.conf"), PATH=path, RANKS_PER_NODE="2")
        env["SAFE_ACCELERATE_ON_FAILURE"] = "cat >> alerts"

        def run(*command, **options):
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, **options).stdout

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemons = [subprocess.Popen(["munged", "-F", "-f", f"--socket={folder}/munge.socket", *files])]
        try:
            wait_until((folder / "munge.socket").exists, 30)
            daemons += [subprocess.Popen([daemon, "-D"], env=env) for daemon in ("slurmctld", "slurmd")]
            wait_until(lambda: "idle" in run("sinfo"), 60)
            yield run
        finally:
            run("scancel", "--me", "--signal=KILL", "--full")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)


class Submitted:
    def __init__(self, slurm, folder, fault, has_a_bug=False, command=("train.py",), options=()):
        (folder / "train.py").write_text(TRAIN.format(fault, has_a_bug))
        self.slurm, self.folder = slurm, folder
        self.id = slurm("sbatch", "--parsable", *options, SBATCH, *command, cwd=folder).strip()

    def update(self, change):
        self.slurm("scontrol", "update", f"JobId={self.id}", change)

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self.slurm("scontrol", "show", "job", self.id))[1]

    def wait_for_its_end(self):
        wait_until(lambda: self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED"))
        return self["JobState"], self["ExitCode"], int(self["Restarts"])

    def wait_for_the_requeue_and_let_it_run(self, restarts=1):
        wait_until(lambda: self["ExcNodeList"] == HOST or self["JobState"] == "FAILED")
        wait_until(lambda: "held" not in self["Reason"].lower())
        assert (self["ExcNodeList"], int(self["Restarts"])) == (HOST, restarts), self.output
        # There is no other node to go to.
        self.update("ExcNodeList=")

    @property
    def output(self):
        return (self.folder / f"slurm-{self.id}.out").read_text()

    @property
    def alerts(self):
        file = self.folder / "alerts"
        return [json.loads(line)["summary"] for line in file.read_text().splitlines()] if file.exists() else []


def test_a_fault_of_the_host_is_requeued_without_that_host(slurm, tmp_path):
    fault, says = "raise RuntimeError('CUDA error: uncorrectable ECC error')", "hardware error"
    (job := Submitted(slurm, tmp_path, fault)).wait_for_the_requeue_and_let_it_run()
    assert job.wait_for_its_end() == ("COMPLETED", "0:0", 1), job.output
    assert job.output.count("finished\n") == 3 and [says in alert for alert in job.alerts] == [True] * 3


def test_a_rank_that_is_killed_once_is_started_again_in_the_same_allocation(slurm, tmp_path):
    job = Submitted(
        slurm, tmp_path, "os.path.exists('met') or (open('met', 'w'), os.kill(os.getpid(), signal.SIGKILL))"
    )
    assert job.wait_for_its_end() == ("COMPLETED", "0:0", 0) and len(job.alerts) == 1, job.output


def test_a_bug_is_not_requeued_though_an_earlier_run_of_the_job_was(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, "raise RuntimeError('CUDA error: uncorrectable ECC error')", has_a_bug=True)
    job.wait_for_the_requeue_and_let_it_run()
    assert job.wait_for_its_end() == ("FAILED", "70:0", 1), job.output
    assert len(job.alerts) == 4 and "a bug" in job.alerts[-1]


def test_a_cancelled_job_is_not_requeued(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, "open('running', 'w').close(); time.sleep(600)")
    wait_until((tmp_path / "running").exists)
    slurm("scancel", job.id)
    assert job.wait_for_its_end()[::2] == ("CANCELLED", 0)
    assert all("got SIGTERM" in alert for alert in job.alerts) and "starting attempt" not in job.output, job.output


@pytest.mark.parametrize("preemption", [["scontrol", "requeue"], ["scancel", "--signal=TERM"]], ids=" ".join)
def test_a_preempted_job_saves_and_goes_on_from_there(slurm, tmp_path, preemption):
    given = {"pause": 0.2, "steps": 40, "every": 100, "workers": 1, "fault": ["step", 3, 0, "open('running', 'a')"]}
    job = Submitted(slurm, tmp_path, "pass", command=[rescues.JOB, json.dumps(given)])
    wait_until((tmp_path / "running").exists)
    slurm(*preemption, job.id)
    assert job.wait_for_its_end() == ("COMPLETED", "0:0", 1), job.output
    (step,) = set(re.findall(r"Rescued: all ranks saved step (\d+)", job.output))  # `report` shows it again
    assert f"began at step {step}" in job.output and job.output.count("checksum") == 2


def test_a_job_at_its_time_limit_saves_for_longer_than_torchruns_default_grace_and_is_requeued(slurm, tmp_path):
    slow_down = "given.pause = 1; open('running', 'a'); safe_accelerate.on_rescue(lambda: time.sleep(35))"
    given = {"steps": 200, "every": 1000, "fault": ["step", 3, "all", slow_down]}
    job = Submitted(slurm, tmp_path, "pass", command=[rescues.JOB, json.dumps(given)], options=["--time=60"])
    wait_until((tmp_path / "running").exists)
    job.update("TimeLimit=5")
    wait_until(lambda: job["Restarts"] == "1" or job["JobState"] == "FAILED")
    job.update("TimeLimit=60")
    assert job.wait_for_its_end() == ("COMPLETED", "0:0", 1), job.output
    (step,) = set(re.findall(r"Rescued: all ranks saved step (\d+)", job.output))
    assert f"began at step {step}" in job.output and job.output.count("checksum") == 2
    assert "the job has finished, after 2 attempts" in job.output


def test_the_requeues_have_a_limit_that_slurms_own_do_not_count_against(slurm, tmp_path):
    fault = "open(f'running{run}', 'w'); time.sleep(600)"
    job = Submitted(slurm, tmp_path, fault, options=["--export=ALL,FAULTY_RUNS=012,MOST_REQUEUES=1"])
    for run, ending in enumerate([["scontrol", "requeue"], *[["scancel", "--signal=TERM"]] * 2]):
        wait_until((tmp_path / f"running{run}").exists)
        slurm(*ending, job.id)
    assert job.wait_for_its_end() == ("FAILED", "75:0", 2), job.output


def test_a_task_that_does_not_end_does_not_keep_the_job_from_being_requeued(slurm, tmp_path):
    """The step's second task stands for a node on which torchrun waits for a rank that cannot die."""
    (stand_in := tmp_path / "torchrun").write_text(f"""#!/bin/sh
        [ "$SLURM_PROCID" = 0 ] && exec {sys.executable} -m torch.distributed.run "$@"
        until [ -n "$SLURM_RESTART_COUNT" ] && grep -q finished slurm-*.out; do sleep 1; done
    """)
    stand_in.chmod(0o755)
    path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = ["--ntasks-per-node=2", f"--export=ALL,NODE_WAIT=15,PATH={path}"]
    job = Submitted(slurm, tmp_path, "os.kill(os.getpid(), signal.SIGKILL)", options=options)
    job.wait_for_the_requeue_and_let_it_run()
    assert job.wait_for_its_end() == ("COMPLETED", "0:0", 1), job.output


def test_a_node_that_works_on_after_another_has_succeeded_is_left_alone(slurm, tmp_path):
    (stand_in := tmp_path / "torchrun").write_text('#!/bin/sh\n[ "$SLURM_PROCID" = 0 ] || { sleep 6; echo uploaded; }')
    stand_in.chmod(0o755)
    options = ["--ntasks-per-node=2", f"--export=ALL,NODE_WAIT=1,PATH={tmp_path}:{os.environ['PATH']}"]
    job = Submitted(slurm, tmp_path, "pass", options=options)
    assert job.wait_for_its_end() == ("COMPLETED", "0:0", 0) and "uploaded" in job.output, job.output
