"""Under an ASCII locale, and with paths that are not UTF-8, nothing of ours crashes or goes unsaid."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import job_environment, launch
from harness.failures import ALERT, assert_one_report_and_alert
from harness.programs import PRELUDE

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
STORED = Path(__file__).with_name("stored") / "report-schema-1.json"
FOLDERS = pytest.mark.parametrize("name", [b"caf\xc3\xa9", b"caf\xe9"], ids=["UTF-8", "Latin-1"])


def cli(*arguments):
    command = [sys.executable, "-m", "safe_accelerate", *map(str, arguments)]
    done = subprocess.run(command, env=job_environment(**ASCII), capture_output=True, encoding="ascii", timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def write_script(folder, source):
    folder.mkdir()
    (path := folder / "train.py").write_text(PRELUDE + source, encoding="utf-8")
    return path


@FOLDERS
@pytest.mark.parametrize("form", [[], ["--list"], ["--hosts"], ["--json"]], ids=str)
def test_report(tmp_path, name, form):
    report = json.loads(STORED.read_bytes()) | {"summary": "déjà vu", "suspect_hosts": ["déjà"]}
    (folder := tmp_path / os.fsdecode(name)).mkdir()
    (folder / "report.json").write_text(json.dumps(report))
    assert (r"d\u00e9j\u00e0" if form == ["--json"] else r"d\xe9j\xe0") in cli("report", folder, *form)


def test_status(start):
    job = start("a = start(); print('running')\ntime.sleep(600)  # déjà vu\n", store="rank 0")
    job.wait_for("running", 2)
    assert any(r"d\xe9j\xe0 vu" in cli("status", "--stacks", f"127.0.0.1:{job.port}") for _ in range(5))


@FOLDERS
@pytest.mark.parametrize("fault", ["raise KeyError('déjà vu')", "ctypes.string_at(0)"], ids=["an error", "a crash"])
def test_a_job_saves_fails_and_alerts(tmp_path, name, fault):
    source = f"""
import logging
logging.basicConfig(stream=sys.stdout)
a = start()
a.prepare(torch.nn.Linear(2, 2))
a.save_state("out"), a.save_state("out"), a.load_state("out")
{fault}  # déjà vu
"""
    path = write_script(tmp_path / os.fsdecode(name), source)
    outcome = launch([[sys.executable, path]], path.parent, ASCII | ALERT).finish()
    assert "déjà vu" in str(assert_one_report_and_alert(outcome)["ranks"]), outcome.output
    assert r"# d\xe9j\xe0 vu" in outcome.output.partition("safe_accelerate:")[2], outcome.output
    assert "Logging error" not in outcome.output


def test_the_monitor_encodes_paths_as_its_rank_does(tmp_path):
    path = write_script(tmp_path / "café", "a = start(); os.kill(os.getpid(), signal.SIGKILL)")
    outcome = launch([[sys.executable, "-X", "utf8", path]], path.parent, ASCII | ALERT).finish()
    assert "was killed" in assert_one_report_and_alert(outcome)["summary"]
