"""Ways for a rank to die, and what each must lead to. The CPU tests, the GPU tests and the soak share them."""

import json
import re

ALERT = {"SAFE_ACCELERATE_ON_FAILURE": "cat >> alerts"}
# By name: the line, words of the summary, whether a retry may help, and the exit code that upstream gives.
DEATHS = {
    "error": ("raise KeyError('no such label')", "KeyError: 'no such label'", False, 1),
    "gpu memory": ("raise torch.OutOfMemoryError('CUDA out of memory.')", "ran out of GPU memory", False, 1),
    "ecc": ("raise RuntimeError('CUDA error: uncorrectable ECC error')", "GPU hardware error", True, 1),
    "kill": ("os.kill(os.getpid(), signal.SIGKILL)", "was killed", True, -9),
    "crash": ("ctypes.string_at(0)", "crashed with SIGSEGV", False, -11),
    "abrupt exit": ("os._exit(3)", "exited abruptly with code 3", True, 3),
}
CALLBACKS = """
safe_accelerate.on_failure(lambda report: print("once:", report.summary), once=True)
safe_accelerate.on_failure(lambda report: print("each on", rank))
"""
# For a job with `step()`. It ends once each rank's watchdog has skipped a few ticks.
UNTIL_TICKS_ARE_SKIPPED = """
def skipped(own=safe_accelerate.runtime.state.current):
    return own.heartbeats - own[safe_accelerate.runtime.between_features.StepTimes].samples[0]
before = skipped()
while not a.gather(torch.tensor([skipped() - before], device=a.device)).min() >= 3:
    step()
    time.sleep(0.02)
"""


def alerts(outcome):
    """The reports that the command has been given."""
    file = outcome.folder / "alerts"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def assert_one_report_and_alert(outcome, kind="rank_exited", suspects=None):
    outcome.assert_stopped(kind, suspects)
    assert [alert["summary"] for alert in alerts(outcome)] == [outcome.report["summary"]], outcome.output
    return outcome.report


def assert_death_is_named(outcome, death, rank, step, ranks):
    """For a job with ALERT and CALLBACKS."""
    line, says, retryable, code = DEATHS[death]
    report = assert_one_report_and_alert(outcome, suspects=[rank])
    assert says in report["summary"] and f"at step {step}" in report["summary"], outcome.output
    assert (report["retryable"], report["step"], outcome.codes[rank]) == (retryable, step, code), outcome.output
    assert report["suspect_hosts"] == [report["ranks"][rank]["host"]] and report["ranks"][rank]["pid"]
    assert "memory" not in report["summary"] or "memory" in line
    alive = [each for each in range(ranks) if each != rank or line.startswith("raise")]
    assert sorted(map(int, re.findall(r"each on (\d)", outcome.output))) == alive, outcome.output
    assert outcome.output.count("once:") == bool(alive), outcome.output
