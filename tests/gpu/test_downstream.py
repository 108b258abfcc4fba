"""Code that we did not write, on NCCL: it must train to the same bits, and a hang planted in it must be named."""

import re
from pathlib import Path

import pytest
from harness import needs, programs
from harness.gpus import GpuForker, selecting

pytestmark = [needs("peft"), pytest.mark.gpu, pytest.mark.timeout(300), pytest.mark.xdist_group("downstream")]

DEMO = Path(__file__).parents[2] / "examples" / "train_unet.py"
SCRIPTS = ["script", "sync", "ops", "distributed_data_loop", "ddp_comm_hook", "merge_weights"]


@pytest.fixture(scope="module")
def forker():
    modules = [*programs.MODULES, "diffusers.models.unets.unet_2d", "sklearn.datasets"]
    env = {"ON_GPU": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", "SAFE_ACCELERATE_TRANSPORT": "native"}
    return GpuForker(modules, env)


@pytest.mark.parametrize("name", programs.PROGRAMS | programs.PLUGINS)
def test_same_bits_and_a_planted_hang(run, backend, name):
    source, env = programs.source_of(name), selecting(backend)
    run(source, env=env, STRICT="1").assert_same_bits(run(source, env=env, upstream=True))
    run(source.replace("# planted", "# culprit"), env=env | {"BUG": 1}).assert_stopped("collective_mismatch")


@pytest.mark.simulated  # cuDNN's convolutions need not give the same bits twice
def test_the_demo(run, backend):
    options = {"env": selecting(backend), "args": ["--images=256", "--epochs=1"]}
    ours, upstream = run(DEMO, STRICT="1", **options), run(DEMO, upstream=True, **options)
    ours.assert_healthy()
    states = [sorted(re.findall(r"rank \d: weights and RNG state \w+", each.output)) for each in (ours, upstream)]
    assert states[0] == states[1] and len(states[0]) == 2

    options["args"].append("--bug")
    (planted := run(DEMO, **options)).assert_stopped("collective_mismatch")
    assert planted.report["ranks"][0]["source"] == "batch = next(iter(valid_loader))"


@pytest.mark.parametrize("name", SCRIPTS)
def test_accelerates_own_scripts_pass_wherever_they_pass_without_us(forker, tmp_path, backend, name):
    programs.assert_passes_as_upstream(forker, tmp_path, f"test_{name}", selecting(backend))
