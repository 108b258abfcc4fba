"""A resumed job on NCCL ends with the bits of one that never stopped."""

import pytest
from harness import needs, programs
from harness.gpus import SLEEPING, GpuForker, selecting
from harness.resumes import resume

pytestmark = pytest.mark.gpu
ENV = SLEEPING | {"SAFE_ACCELERATE_TRANSPORT": "native", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"noise": "tn", "ranks": 3, "width": 200}, id="three ranks", marks=pytest.mark.core),
        pytest.param({"goes_on": "continue", "precision": "fp16", "workers": 1, "noise": "t"}, id="fp16"),
        pytest.param({"is_sharded": True, "accumulation": 2, "samples": 16}, id="FSDP2"),
        pytest.param({"goes_on": "stateful"}, id="stateful", marks=needs("torchdata")),
    ],
)
def test_a_loop(forker, tmp_path, backend, job):
    result = resume(forker, tmp_path / "job", [6], env=ENV | selecting(backend), last=10, device="cuda", **job)
    assert result.has_same_samples and result.has_same_bits and not result.reports, result.said
    assert "restored the order of the samples" in result.said


@pytest.mark.parametrize("loader", ["prepared", "dispatched"])
def test_a_long_skip_by_continue(forker, tmp_path, loader):
    job = {"goes_on": "continue", "loader": loader, "samples": 1400, "batch": 1, "accumulation": 100, "device": "cuda"}
    result = resume(forker, tmp_path / "job", [13], env=ENV, last=14, **job)
    assert result.has_same_samples and result.has_same_bits and not result.reports, result.said


def test_an_epoch_that_is_begun_again(forker, tmp_path, backend):
    job = {"samples": 20, "goes_on": "again", "device": "cuda", "env": ENV | selecting(backend)}
    twin, again = resume(forker, tmp_path / "job", [6], last=12, **job).seen
    assert [each[2:] for each in again] == [each[6:10] for each in twin]


def test_ranks_that_resume_from_different_steps(job):
    outcome = job("""
        a.save_state("early")
        step()
        a.save_state("late")
        a.wait_for_everyone()
        a.load_state("late" if rank == 1 else "early")
        for _ in range(600):
            step()
            time.sleep(0.05)
    """)
    outcome.assert_stopped("checkpoint_fault", [1])


@needs("peft")
class TestTrainer:
    @pytest.fixture(scope="class")
    @classmethod
    def forker(cls):
        return GpuForker(programs.WITH_LIBRARIES)

    def test_fp16_with_augmentation(self, forker, tmp_path, backend):
        job = {"goes_on": "trainer", "precision": "fp16", "noise": "t", "device": "cuda"}
        assert resume(forker, tmp_path / "job", [6], env=ENV | selecting(backend), last=10, **job).has_same_bits
