"""An unedited script on NCCL is taken to its end."""

from pathlib import Path

import pytest
from harness.gpus import SLEEPING, nccl_backends, selecting
from harness.supervised import KILL, assert_as_if_uninterrupted, supervise, torchrun, unedited

pytestmark = [pytest.mark.gpu, pytest.mark.simulated, pytest.mark.timeout(600)]


def test_a_loop_survives_a_kill_and_a_hang(forker, tmp_path):
    env = SLEEPING | selecting(nccl_backends()[-1]) | {"ON_GPU": "1", "SAFE_ACCELERATE_TRANSPORT": "native"}
    env |= {"SAFE_ACCELERATE_TIMEOUT": "20", "PYTHONPATH": str(Path(__file__).parents[1])}
    script = unedited("loop", {7: KILL, 13: "torch.distributed.barrier()"})
    command = [*torchrun("--nproc-per-node=2"), *script]
    outcome = supervise(tmp_path / "job", *command, options=["--retry-exit-code=1"], env=env).finish(550)
    assert_as_if_uninterrupted(outcome, forker, "loop", env=env)
    assert [each["kind"] for each in outcome.reports] == ["collective_mismatch", "rank_exited"]
