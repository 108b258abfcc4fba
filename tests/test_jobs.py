"""Whole scripts in jobs/: each says in its EXPECT table how it must end."""

import ast
from pathlib import Path

import accelerate
import pytest
from harness import needs_recorder
from packaging.version import Version

pytestmark = pytest.mark.teardown
JOBS = Path(__file__).with_name("jobs")
FAULTS, HEALTHY = (sorted((JOBS / folder).glob("*.py")) for folder in ("faults", "healthy"))
NO_PYTHON_RUNS = "stuck_holding_the_gil"


def expectation(path):
    tables = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Assign))
    return next(ast.literal_eval(node.value) for node in tables if getattr(node.targets[0], "id", "") == "EXPECT")


def options(path):
    expect = expectation(path)
    out_of_reach = expect["suspects"] if path.stem in ("rank_frozen", "rank_never_joins") else []
    return {"ranks": expect.get("ranks", 2), "env": expect.get("env")}, out_of_reach


def marked(path):
    marks = [needs_recorder] if "outlives_the_group_timeout" in path.stem else []
    if path.stem == "ranks_each_train_alone" and Version(accelerate.__version__) < Version("1.16"):
        marks.append(pytest.mark.skip(reason="older accelerate does not run these ranks alone"))
    return pytest.param(path, id=path.stem, marks=marks)


@pytest.mark.parametrize("path", [marked(path) for path in FAULTS + HEALTHY])
def test_job_ends_as_expected(start, path):
    expect, (launch, out_of_reach) = expectation(path), options(path)
    job = start(path, fresh=True, **launch)
    outcome = job.finish(ignoring=out_of_reach)
    if expect["ends"] == "ok":
        outcome.assert_finished()
        assert outcome.output.count("RANK DONE") == launch["ranks"]
    if path.stem == NO_PYTHON_RUNS:
        assert outcome.codes == [-14]
        assert 'train.py", line 14 in <module>' in outcome.output
        return
    if "kind" in expect:
        assert outcome.report["kind"] in expect["kind"]
        assert outcome.report["suspects"] == expect["suspects"]
        outcome.assert_names_culprits(job.script)
    else:
        outcome.assert_healthy()
    if expect["ends"] == "error":
        outcome.assert_stopped(outcome.report["kind"])
    for words in expect.get("says", []):
        assert words in outcome.output


@pytest.mark.parametrize(
    "name",
    [
        "gather_on_main",
        "rank_frozen",
        "rank_never_joins",
        "rank_stuck_in_user_code",
        "shuffled_loader_on_main",
        "stuck_holding_the_gil",
        "stuck_in_backward",
        "stuck_in_set_seed",
        "uneven_batches",
        "validation_on_main",
    ],
)
@pytest.mark.upstream
def test_upstream_hangs(run, name):
    path = JOBS / "faults" / f"{name}.py"
    assert run(path, upstream=True, after_fault=4, **options(path)[0]).hung


@pytest.mark.parametrize(
    "name", ["buffers_in_another_order", "gather_dtypes_differ", "replicas_drift", "seeds_differ", "splits_differ"]
)
@pytest.mark.upstream
def test_upstream_notices_nothing(run, name):
    path = JOBS / "faults" / f"{name}.py"
    outcome = run(path, upstream=True, **options(path)[0])
    assert "Traceback" not in outcome.output
    assert not outcome.hung
    assert 1 not in outcome.codes


@pytest.mark.upstream
def test_upstream_kills_a_rank_that_works_past_the_timeout(run):
    outcome = run(JOBS / "healthy" / "validation_outlives_the_group_timeout.py", upstream=True)
    assert "Timed out" in outcome.output
    assert any(outcome.codes)
