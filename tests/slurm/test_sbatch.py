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
a = Accelerator(cpu=True)
model = a.prepare(torch.nn.Linear(2, 2))
for step in range(9):
    if step == 5 and a.process_index == 1 and "SLURM_RESTART_COUNT" not in os.environ:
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
    def __init__(self, slurm, folder, fault, has_a_bug=False, command=("train.py",)):
        (folder / "train.py").write_text(TRAIN.format(fault, has_a_bug))
        self.slurm, self.folder = slurm, folder
        self.id = slurm("sbatch", "--parsable", SBATCH, *command, cwd=folder).strip()

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self.slurm("scontrol", "show", "job", self.id))[1]

    def wait_for_its_end(self):
        wait_until(lambda: self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED"))
        return self["JobState"], self["ExitCode"], int(self["Restarts"])

    def wait_for_the_requeue_and_let_it_run(self):
        wait_until(lambda: self["ExcNodeList"] == HOST or self["JobState"] == "FAILED")
        wait_until(lambda: "held" not in self["Reason"].lower())
        assert (self["ExcNodeList"], self["Restarts"]) == (HOST, "1"), self.output
        # There is no other node to go to.
        self.slurm("scontrol", "update", f"JobId={self.id}", "ExcNodeList=")

    @property
    def output(self):
        return (self.folder / f"slurm-{self.id}.out").read_text()

    @property
    def alerts(self):
        file = self.folder / "alerts"
        return [json.loads(line)["summary"] for line in file.read_text().splitlines()] if file.exists() else []


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("raise RuntimeError('CUDA error: uncorrectable ECC error')", "hardware error"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed"),
    ],
    ids=["ECC", "killed"],
)
def test_a_fault_of_the_host_is_requeued_without_that_host(slurm, tmp_path, fault, says):
    (job := Submitted(slurm, tmp_path, fault)).wait_for_the_requeue_and_let_it_run()
    assert job.wait_for_its_end() == ("COMPLETED", "0:0", 1), job.output
    assert job.output.count("finished") == 2 and [says in alert for alert in job.alerts] == [True]


def test_a_bug_is_not_requeued_though_an_earlier_run_of_the_job_was(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, "raise RuntimeError('CUDA error: uncorrectable ECC error')", has_a_bug=True)
    job.wait_for_the_requeue_and_let_it_run()
    assert job.wait_for_its_end() == ("FAILED", "70:0", 1), job.output
    assert len(job.alerts) == 2 and "a bug" in job.alerts[1]


def test_a_cancelled_job_alerts_nobody(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, "open('running', 'w').close(); time.sleep(600)")
    wait_until((tmp_path / "running").exists)
    slurm("scancel", job.id)
    assert job.wait_for_its_end()[::2] == ("CANCELLED", 0)
    assert not job.alerts and not (tmp_path / "reports").exists(), job.output


@pytest.mark.parametrize("preemption", [["scontrol", "requeue"], ["scancel", "--signal=TERM"]], ids=" ".join)
def test_a_preempted_job_saves_and_goes_on_from_there(slurm, tmp_path, preemption):
    given = {"pause": 0.2, "steps": 40, "every": 100, "workers": 1, "fault": ["step", 3, 0, "open('running', 'a')"]}
    job = Submitted(slurm, tmp_path, "pass", command=[rescues.JOB, json.dumps(given)])
    wait_until((tmp_path / "running").exists)
    slurm(*preemption, job.id)
    assert job.wait_for_its_end() == ("COMPLETED", "0:0", 1), job.output
    (step,) = set(re.findall(r"Rescued: all ranks saved step (\d+)", job.output))  # `report` shows it again
    assert f"began at step {step}" in job.output and job.output.count("checksum") == 2
