"""Real NCCL. With one GPU, both ranks share it by posing as two hosts."""

import json
import sys
from pathlib import Path

import pytest
import torch
from harness import free_port, launch

pytestmark = pytest.mark.gpu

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
assert accelerator.state.backend == dist.get_backend() == sys.argv[1]
model = awkward(rank, accelerator.device)
torch.nn.parallel.DistributedDataParallel(model, device_ids=[accelerator.device])
assert bits(model) == bits(awkward(0))
assert accelerator.gather(torch.tensor([rank], device=accelerator.device)).tolist() == [0, 1]
accelerator.wait_for_everyone()
dist.destroy_process_group()
"""


def run_on_gpus(tmp_path, transport, backend):
    (folder := tmp_path / "job").mkdir()
    (folder / "train.py").write_text(JOB)
    shared = torch.cuda.device_count() < 2

    def command(rank):
        place = ["LOCAL_RANK=0", f"NCCL_HOSTID=host{rank}", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"]
        return [
            "env",
            f"RANK={rank}",
            *(place if shared else [f"LOCAL_RANK={rank}"]),
            sys.executable,
            "train.py",
            backend,
        ]

    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return launch(map(command, range(2)), folder, env | {"SAFE_ACCELERATE_TRANSPORT": transport}).finish(170)


def test_the_probe_passes_and_the_weights_arrive(tmp_path):
    run_on_gpus(tmp_path, "gloo-weights", "nccl").assert_healthy()
    (verdict,) = tmp_path.glob("cache/safe_accelerate/*.json")  # only a probe that ran to its end leaves one
    assert json.loads(verdict.read_text())["cure"] == {}


def test_gloo_carries_cuda_tensors(tmp_path):
    run_on_gpus(tmp_path, "gloo", "gloo").assert_healthy()
