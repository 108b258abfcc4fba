"""Code that we did not write: it must train to the same bits, and a hang planted in it must be named."""

import pytest
from harness import Forker, needs, programs

pytestmark = [needs("peft"), pytest.mark.xdist_group("downstream")]


@pytest.fixture(scope="module")
def forker():
    return Forker(programs.LIBRARIES)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_same_bits_and_a_planted_hang(run, name):
    source = programs.source_of(name)
    run(source, STRICT="1").assert_same_bits(run(source, upstream=True))
    run(source.replace("# planted", "# culprit"), env={"BUG": 1}).assert_stopped("collective_mismatch")


# Its other scripts need GPUs: on CPU ranks they fail or hang without us.
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", ["test_script", "test_sync", "test_ops", "test_cli"])
def test_accelerates_own_scripts_pass_wherever_they_pass_without_us(forker, tmp_path, name):
    programs.assert_passes_as_upstream(forker, tmp_path, name, {"ACCELERATE_USE_CPU": "1"})
