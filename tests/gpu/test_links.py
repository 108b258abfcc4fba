"""The probe, the ladder and the doctor, with faults that real GPUs can be given too."""

import json

import pytest
from harness import run_doctor
from harness.gpus import selecting

pytestmark = pytest.mark.gpu

NO_NETWORK = {"NCCL_SOCKET_IFNAME": "absent0"}
CURES_PINNED = {"NCCL_P2P_DISABLE": 0, "NCCL_CUMEM_ENABLE": 1, "NCCL_CUMEM_HOST_ENABLE": 1, "NCCL_SHM_DISABLE": 0}
JOB = """
from harness.models import awkward, bits
variables = set(os.environ)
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


def test_the_probe_passes_and_the_weights_arrive(run, backend, tmp_path):
    outcome = run(JOB, args=["nccl"], env=selecting(backend), TRANSPORT="gloo-weights")
    outcome.assert_finished()
    assert not outcome.reports  # under load there may be a notice that the probe is slow
    (verdict,) = tmp_path.glob("cache/safe_accelerate/*.json")  # only a probe that ran to its end leaves one
    assert json.loads(verdict.read_text())["cure"] == {}


def test_gloo_carries_cuda_tensors(run):
    run(JOB, args=["gloo"], TRANSPORT="gloo").assert_healthy()


def test_a_job_whose_nccl_cannot_connect_finishes_on_gloo(run, start, probes):
    env = NO_NETWORK | CURES_PINNED | {"NCCL_HOSTID": ""}
    upstream = run('dist.init_process_group("nccl"); dist.barrier()', env=env, upstream=True)
    assert "NCCL" in upstream.output.rpartition("Traceback")[2]
    outcome = start(JOB, args=["gloo"], env=env).finish(170)
    outcome.assert_finished()
    assert outcome.report["kind"] == "transport_fault"
    assert "SAFE_ACCELERATE_TRANSPORT=gloo" in outcome.report["advice"]


def test_the_doctor_probes_each_pair_of_a_sound_machine(tmp_path):
    _, text = run_doctor(tmp_path, "--json", SIMULATED_GPUS="2")
    found = json.loads(text)
    count = len(found["devices"])
    assert count and [pair["result"] for pair in found["pairs"]] == ["passed"] * (count * (count - 1) // 2)
    assert not found["recommended"] and "GPU-" not in text


@pytest.mark.simulated
def test_the_doctor_finds_a_broken_pair_and_its_cure(tmp_path, forker, probes):
    fault = {"SIMULATED_LINK_FAULT": "corrupt", "SIMULATED_LINK_NEEDS": "NCCL_P2P_DISABLE"}
    code, text = run_doctor(
        tmp_path, SIMULATED_GPUS="2", **fault, **{name: str(each) for name, each in forker.env.items()}
    )
    assert code == 1 and "GPU 0 <-> GPU 1" in text and "wrong values" in text and "NCCL_P2P_DISABLE=1" in text
