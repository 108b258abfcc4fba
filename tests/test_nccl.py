"""The hang checks on real NCCL. Two or three ranks share one GPU by each claiming to be a host of its own."""

import sys

import pytest
import torch
from harness import free_port, launch

pytestmark = pytest.mark.gpu

START = """
        import safe_accelerate, sys, time, threading
        from datetime import timedelta
        import torch
        from accelerate import Accelerator, InitProcessGroupKwargs
        a = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=20))])
        rank, ones = a.process_index, lambda *shape: torch.ones(shape, device=a.device)
        assert torch.distributed.get_backend() == "nccl" and safe_accelerate.status()["hangs.recorder"] == "on"
        model = a.prepare(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64)))
        loader = a.prepare(torch.utils.data.DataLoader(range(12), shuffle=True))
        for _ in range(3):
            a.backward(model(ones(8, 64)).sum())
        a.wait_for_everyone()
"""
END = """
        a.wait_for_everyone()
        torch.cuda.synchronize()
        a.end_training()
"""


@pytest.fixture
def run_on_nccl(script):
    def run(source):
        path, port, shared = (
            script(f"{START}        {source}{END}", prelude=""),
            free_port(),
            torch.cuda.device_count() < 3,
        )
        commands = [
            [
                "env",
                f"RANK={rank}",
                f"LOCAL_RANK={0 if shared else rank}",
                *[f"NCCL_HOSTID=host{rank}"] * shared,
                sys.executable,
                path,
            ]
            for rank in range(3)
        ]
        env = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NCCL_SOCKET_IFNAME": "lo"}
        outcome = launch(commands, path.parent, env).finish(seconds=170)
        outcome.assert_names_culprits(path)
        return outcome

    return run


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("if rank == 1: a.gather(ones(1024)).sum().item()  # culprit", "collective_mismatch"),
        ("if rank == 1: next(iter(loader))  # culprit", "collective_mismatch"),
        ("if rank == 1: model(ones(8, 64)).sum().item()  # culprit", "collective_mismatch"),
        ("a.gather(ones(5 + (rank == 1)))  # culprit", "collective_mismatch"),
        ("a.prepare(torch.nn.Linear(2, 2 + (rank == 1)))  # culprit", "model_mismatch"),
        ("if rank == 1: sys.exit()", "rank_exited"),
        ("if rank == 1: threading.Event().wait()  # culprit", "rank_late"),
    ],
)
def test_fault(run_on_nccl, fault, kind):
    run_on_nccl(fault).assert_stopped(kind, [1])


@pytest.mark.parametrize(
    "source",
    [
        "until = time.time() + 26 * (rank == 1)\n        while time.time() < until: ones(8).sum().item()",
        "torch.distributed.all_reduce(ones(1), async_op=True) if rank else time.sleep(8) or a.reduce(ones(1))",
        "graph = torch.cuda.CUDAGraph()\n        with torch.cuda.graph(graph): time.sleep(6); ones(4) + 1",
    ],
    ids=["working past the timeout", "async", "graph capture"],
)
def test_healthy(run_on_nccl, source):
    run_on_nccl(source).assert_healthy()
