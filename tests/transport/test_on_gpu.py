"""The probe, the ladder and the weights on real NCCL."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness.gpus import start_on_gpus

pytestmark = pytest.mark.gpu

NO_NETWORK = {"NCCL_SOCKET_IFNAME": "absent0"}
JOB = f"""
import os, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import safe_accelerate
import torch
import torch.distributed as dist
from accelerate import Accelerator
from models import awkward, bits

rank, variables = int(os.environ["RANK"]), set(os.environ)
dist.init_process_group("nccl")
assert dist.group.WORLD.bound_device_id or not torch.cuda.is_initialized()  # newer torch binds one by itself
assert not [name for name in set(os.environ) - variables if name.startswith("NCCL_")]
accelerator = Accelerator()
assert accelerator.gather(torch.tensor([rank], device=accelerator.device)).tolist() == [0, 1]
assert accelerator.state.backend == dist.get_backend() == sys.argv[1]
model = awkward(rank, accelerator.device)
torch.nn.parallel.DistributedDataParallel(model, device_ids=[accelerator.device])
assert bits(model) == bits(awkward(0))
accelerator.wait_for_everyone()
dist.destroy_process_group()
"""


@pytest.fixture
def run(script):
    def run(backend, as_hosts=None, **env):
        return start_on_gpus(script(JOB, prelude=""), 2, env, [backend], as_hosts).finish(170)

    return run


def test_the_probe_passes_and_the_weights_arrive(run, tmp_path):
    run("nccl", SAFE_ACCELERATE_TRANSPORT="gloo-weights").assert_healthy()
    (verdict,) = tmp_path.glob("cache/safe_accelerate/*.json")  # only a probe that ran to its end leaves one
    assert json.loads(verdict.read_text())["cure"] == {}


def test_gloo_carries_cuda_tensors(run):
    run("gloo", SAFE_ACCELERATE_TRANSPORT="gloo").assert_healthy()


def test_a_job_whose_nccl_cannot_connect_finishes_on_gloo(run):
    assert "DistBackendError" in run("nccl", False, SAFE_ACCELERATE="0", **NO_NETWORK).output
    outcome = run("gloo", False, **NO_NETWORK)
    outcome.assert_finished()
    assert outcome.report["kind"] == "transport_fault"
    assert "SAFE_ACCELERATE_TRANSPORT=gloo" in outcome.report["advice"]


def test_across_machines_it_stops_and_names_the_setting(run):
    outcome = run("nccl", True, **NO_NETWORK)
    outcome.assert_stopped("transport_fault")
    assert "SAFE_ACCELERATE_TRANSPORT=gloo" in outcome.report["advice"]


def test_the_doctor_finds_a_sound_machine():
    command = [sys.executable, "-m", "safe_accelerate", "doctor", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=170).stdout)
    assert found["devices"]
