"""ON_FAILURE for an error before `Accelerator()`, and ON_REPORT for every report."""

import json
import subprocess
import sys

import pytest
from harness import job_environment

NAN = """
a = start()
model = torch.nn.Linear(2, 2)
model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for step in range(12):
    a.backward(model(torch.ones(2) / (step != 7)).square().sum())
    optimizer.step()
{}
a.end_training()
"""


def kinds_in(file):
    return [json.loads(line)["kind"] for line in file.read_text().splitlines()] if file.exists() else []


@pytest.mark.parametrize("setting", ["ON_FAILURE", "ON_REPORT"])
def test_an_early_error_on_all_ranks_alerts_once(run, setting):
    source = "raise ConnectionError('429 Too Many Requests')  # culprit"
    outcome = run(source, store="torchrun", fresh=True, **{setting: "sleep 1; cat >> alerts"})
    assert "before Accelerator()" in outcome.report["summary"] and outcome.report["retryable"], outcome.output
    assert kinds_in(outcome.folder / "alerts") == ["rank_exited"] and 1 in outcome.codes


@pytest.mark.parametrize(
    ("source", "env"),
    [("1 / 0", {}), ("raise KeyboardInterrupt", {"SAFE_ACCELERATE_ON_FAILURE": "touch alerts"})],
    ids=["nobody listens", "Ctrl-C"],
)
def test_otherwise_an_early_end_is_left_alone(tmp_path, source, env):
    command = [sys.executable, "-c", f"import safe_accelerate\n{source}"]
    done = subprocess.run(command, cwd=tmp_path, env=job_environment(**env), capture_output=True, timeout=60)
    assert done.returncode and not list(tmp_path.iterdir())


def test_on_report_runs_for_a_warning_and_for_a_failure_and_on_failure_only_for_that(run):
    commands = {"ON_REPORT": "sleep 1; cat >> reports", "ON_FAILURE": "cat >> failures"}
    (warned := run(NAN.format(""), **commands)).assert_finished()
    assert kinds_in(warned.folder / "reports") == ["nonfinite"] and not kinds_in(warned.folder / "failures")
    killed = run(NAN.format("time.sleep(3); rank and os.kill(os.getpid(), 9); time.sleep(9)"), **commands)
    assert kinds_in(killed.folder / "reports") == ["nonfinite", "rank_exited"], killed.output
    assert kinds_in(killed.folder / "failures") == ["rank_exited"]
