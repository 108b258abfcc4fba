"""Checkpoints on NCCL, where the ranks that do not save run ahead of their GPUs."""

import pytest
from harness import needs, programs
from harness.gpus import SLEEPING, GpuForker, selecting
from sweeps import kill_points

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("callers", ["True", "rank == 0"])
@pytest.mark.core
def test_a_healthy_save(job, callers):
    outcome = job(f"""
        for number in range(3):
            torch.cuda._sleep(SECOND * (rank == 1 and number == 1))
            step()
            if {callers}:
                a.save_state(f"out/checkpoint-{{number}}")
                assert os.path.exists(f"out/checkpoint-{{number}}/random_states_{{rank}}.pkl")
    """)
    outcome.assert_healthy()
    files = 2 + (3 if callers == "True" else 1)
    assert [len(list(each.iterdir())) for each in (outcome.folder / "out").iterdir()] == [files] * 3


@pytest.mark.parametrize("limit", [1, None], ids=["rotated", "saved over"])
def test_the_old_copy_goes_although_a_ranks_gpu_is_behind(job, limit):
    outcome = job(f"""
        a.project_configuration.set_directories("out")
        a.project_configuration.automatic_checkpoint_naming = a.project_configuration.total_limit = {limit}
        for number in range(3):
            torch.cuda._sleep(SECOND * (rank == 1 and number == 1))
            step()
            a.save_state("out/latest")
    """)
    outcome.assert_healthy()
    assert len(list(outcome.folder.rglob("optimizer.bin"))) == 1 and not list(outcome.folder.glob(".*"))


def test_a_collective_in_one_ranks_hook_is_still_a_mismatch(job):
    job("""
        a.register_save_state_pre_hook(lambda *_: rank or a.gather(ones(3)).tolist())  # culprit
        a.save_state("out/checkpoint-1")
    """).assert_stopped("collective_mismatch", [0])


@pytest.mark.parametrize(("style", "point"), [("numbered", [1, 3]), ("latest", [0, 5])])
def test_a_restart_after_a_kill_has_the_same_bits(forker, backend, style, point):
    result, output = kill_points.Sweep(forker, style, backend=backend).kill_at(point)
    assert result == "ok", output


@pytest.mark.parametrize("store", ["rank 0", "launcher"])
def test_a_rank_that_runs_on_to_its_next_save_after_the_main_rank_has_died_in_its_clean_up(forker, backend, store):
    sweep = kill_points.Sweep(forker, "latest", backend=backend)
    last = max(event for rank, event in sweep.points if rank == 0)
    for event in (last - 14, last - 10):
        result, output = sweep.kill_at([0, event], store=store, delays={1: 0.9})
        assert result == "ok", output


@needs("peft")
class TestSharded:
    @pytest.fixture(scope="class")
    @classmethod
    def forker(cls):
        return GpuForker(programs.WITH_LIBRARIES)

    @pytest.mark.parametrize(("style", "victim"), programs.SHARDED_KILLS)
    def test_fsdp2(self, forker, script, backend, style, victim):
        env = selecting(backend) | SLEEPING | {"ON_GPU": 1, "SAFE_ACCELERATE_TRANSPORT": "native"}
        programs.assert_restarts_after_a_kill(forker, script, "FSDP2 plugin", style, victim, env)


def test_a_rank_that_hangs_in_a_save_ends_the_job_at_the_scripts_timeout(job):
    source = """
        a.register_save_state_pre_hook(lambda *_: rank or time.sleep(600))  # culprit
        a.save_state("out/checkpoint-1")
        step()
    """
    job(source, ranks=2, timeout=8, store="torchrun").assert_stopped("rank_late", [0])


@pytest.mark.parametrize(
    ("fault", "kind"), [("a.gather(ones(1)).tolist()", "collective_mismatch"), ("sys.exit()", "rank_exited")]
)
@pytest.mark.parametrize("seconds_of_work", [0, 16], ids=["hung", "working"])
def test_after_the_scripts_timeout_a_stop_waits_only_for_a_save_that_works(job, fault, kind, seconds_of_work):
    source = f"""
        a.register_save_state_pre_hook(lambda *_: work({seconds_of_work}) if {seconds_of_work} else time.sleep(600))
        if rank == 0:
            a.save_state("out/checkpoint-1")
        time.sleep(1)
        rank == 1 and {fault}
    """
    (outcome := job(source, timeout=8, store="torchrun")).assert_stopped(kind)
    assert (outcome.folder / "out/checkpoint-1/optimizer.bin").exists() == bool(seconds_of_work)
