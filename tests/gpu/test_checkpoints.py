"""Checkpoints on NCCL, where the ranks that do not save run ahead of their GPUs."""

import kill_points
import pytest
from harness import needs, programs
from harness.gpus import SLEEPING, GpuForker, selecting

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("callers", ["True", "rank == 0"])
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


def test_a_collective_in_one_ranks_hook_is_still_a_mismatch(job):
    job("""
        a.register_save_state_pre_hook(lambda *_: rank or a.gather(ones(3)).tolist())  # culprit
        a.save_state("out/checkpoint-1")
    """).assert_stopped("collective_mismatch", [0])


@pytest.mark.parametrize(("style", "point"), [("numbered", [1, 3]), ("latest", [0, 5])])
def test_a_restart_after_a_kill_has_the_same_bits(forker, backend, style, point):
    result, output = kill_points.Sweep(forker, style, backend=backend).kill_at(point)
    assert result == "ok", output


@needs("peft")
@pytest.mark.xdist_group("sharded")
class TestSharded:
    @pytest.fixture(scope="class")
    def forker(self):
        forker = GpuForker(programs.MODULES)
        yield forker
        forker.close()

    def test_fsdp2(self, run, backend):
        source = programs.source_of("FSDP2 plugin").replace(
            "        finish(", programs.SHARDED_SAVES + "        finish("
        )
        env = selecting(backend) | SLEEPING | {"ON_GPU": 1, "VICTIM": 1}
        programs.assert_sharded_saves(run(source, env=env, TRANSPORT="native"), 1)
