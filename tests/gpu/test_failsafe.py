"""With a watchdog that has failed, the script's timeout ends a job on NCCL too, wherever its host has run to."""

import pytest
from sweeps import injection

pytestmark = pytest.mark.gpu

LOOK = "safe_accelerate.hangs.sampler:RankSampler.look"


@pytest.mark.parametrize(
    ("target", "how", "wait"),
    [
        (LOOK, "error", "backward"),
        (LOOK, "block", "all_reduce"),
        ("sys:_current_frames", "error", "barrier"),
        ("logging:Logger.makeRecord", "block", "gather"),
    ],
)
def test_a_hang_still_ends(forker, tmp_path, backend, target, how, wait):
    outcome = injection.run(forker, tmp_path, target, how, backend, wait)
    assert "injected" in outcome.output and outcome.codes[0], outcome.output


def test_a_healthy_job_still_finishes(forker, tmp_path, backend):
    (outcome := injection.run(forker, tmp_path, LOOK, "block", backend, "healthy")).assert_finished()
    assert "off: the watchdog has failed or is blocked" in outcome.output


def test_a_capture_that_fails_to_begin_does_not_blind_the_watchdog(job):
    source = """
    try:
        torch.cuda.CUDAGraph().capture_begin()  # the default stream cannot be captured
    except RuntimeError:
        if rank == 1:
            a.gather(ones(1024)).sum().item()  # culprit
    """
    job(source).assert_stopped("collective_mismatch", [1])
