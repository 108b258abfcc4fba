import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import free_port, job_environment

from safe_accelerate.cli.status import parse_address
from safe_accelerate.report import files

STORED = Path(__file__).parents[1] / "stored" / "report-schema-1.json"
LOOP = """
    a = start()
    model = torch.nn.Linear(2, 2)
    model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(10**6):
        if step == 3:
            print("running")
        {pause}
        a.backward(model(torch.ones(2)).sum())
        optimizer.step()
        if a.reduce(torch.tensor(float(os.path.exists("stop"))), "sum"):
            break
    a.end_training()
"""


def cli(*arguments, **options):
    command = [sys.executable, "-m", "safe_accelerate", *map(str, arguments)]
    return subprocess.run(command, env=job_environment(), capture_output=True, text=True, timeout=60, **options)


def status_of(job, *arguments):
    """Asks again if the machine was too busy for every rank to answer in time."""
    for _ in range(5):
        jobs = json.loads(cli("status", "--json", *arguments).stdout)["jobs"]
        found = next((each for each in jobs if each["address"].endswith(f":{job.port}")), None)
        if found and all("seconds" in entry for entry in found["ranks"]):
            break
    return found


@pytest.mark.parametrize(("pause", "slow"), [("time.sleep(0.2)", []), ("time.sleep(0.4 * (rank == 2))", [2])])
def test_status_of_a_running_job(start, pause, slow):
    job = start(LOOP.format(pause=pause), ranks=3, store="rank 0")
    job.wait_for("running", 3)
    time.sleep(8)
    found = status_of(job)
    assert found["waited_for"] == slow
    assert all(entry["step"] >= 3 and entry["file"] == str(job.script) for entry in found["ranks"])
    assert f"Job at 127.0.0.1:{job.port}, 3 ranks" in cli("status", f"127.0.0.1:{job.port}").stdout
    (job.folder / "stop").touch()
    job.finish().assert_healthy()


def test_status_of_a_hung_job(start):
    job = start(LOOP.format(pause="if step == 3 and rank == 1: threading.Event().wait()"), ranks=3)
    job.wait_for("running", 3)
    time.sleep(5)
    found = status_of(job, f"tcp://127.0.0.1:{job.port}", "--stacks")
    assert found["waited_for"] == [1]
    assert [entry["state"] for entry in found["ranks"]][::2] == ["backward (gradient sync)"] * 2
    assert (found["ranks"][1]["state"], found["ranks"][1]["step"]) == ("not working", 3)
    assert "threading.Event().wait()" in found["ranks"][1]["source"]
    assert all(entry["seconds"] > 2 for entry in found["ranks"])
    assert found["ranks"][1]["stacks"]["MainThread"][-1].startswith("threading.py")
    os.kill(job.pids[1], signal.SIGSTOP)
    assert "no answer" in cli("status", job.port).stdout


def test_watch_follows_a_job_to_its_end(start):
    job = start(LOOP.format(pause="time.sleep(0.1)"), store="rank 0")
    job.wait_for("running", 2)
    command = [sys.executable, "-m", "safe_accelerate", "status", f"127.0.0.1:{job.port}", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        steps = [json.loads(watcher.stdout.readline())["jobs"][0]["ranks"][0]["step"] for _ in range(3)]
        (job.folder / "stop").touch()
        watcher.communicate(timeout=60)
    assert steps[0] < steps[-1]
    assert watcher.returncode == 0


def test_status_with_no_job_there():
    done = cli("status", f"127.0.0.1:{free_port()}")
    assert done.returncode == 1
    assert "no job's store answers" in done.stderr
    done = cli("status", "node:port")
    assert done.returncode == 2
    assert "is not HOST:PORT" in done.stderr


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        (" Node7:123 ", ("node7", 123)),
        ("tcp://[::1]:5/", ("::1", 5)),
        ("node", ("node", 29500)),
        ("9", ("localhost", 9)),
    ],
)
def test_addresses(typed, address):
    assert parse_address(typed) == address


def test_a_stored_report_still_opens_whole():
    assert files.load(STORED) == json.loads(STORED.read_text())
    assert "ranks 1-2   wait_for_everyone" in cli("report", STORED).stdout


def test_reports_come_newest_first_and_control_characters_stay_text(tmp_path):
    (folder := tmp_path / "safe_accelerate_reports").mkdir()
    for name, moment in (("a\x1b[2J", "2030-01-02T00:00:00+00:00"), ("b", "2030-01-02T03:00:00+02:00")):
        report = json.loads(STORED.read_text()) | {"time": moment, "summary": f"about {name}\n\x07"}
        report["ranks"][0] |= {"source": "x\x1b]0;title\x07\x9b", "file": "/a/\rb\u202e.py"}
        (folder / f"{name}.json").write_text(json.dumps(report), encoding="utf-8-sig")
    done = cli("report", cwd=tmp_path)
    assert done.stdout.index("about b") < done.stdout.index("about a\\x1b[2J")
    assert done.stdout.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (STORED.read_bytes()[:200], "truncated"),
        (b"", "truncated"),
        (b"\x80\x04\x95 a pickle", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"model_type": "gpt2"}', "not a safe_accelerate report"),
        (b'{"schema": 1, "kind": 5}', "'kind' is missing or is not a str"),
        (b'{"schema": 2}', "upgrade"),
        (None, "too large"),
    ],
    ids=range(8),
)
def test_a_bad_file_gets_a_clear_error_and_hides_no_good_one(tmp_path, content, error):
    (tmp_path / "good.json").write_bytes(STORED.read_bytes())
    (tmp_path / "rank_late-20261225-143821.json").write_bytes(content or b"")
    if content is None:
        os.truncate(tmp_path / "rank_late-20261225-143821.json", files.LARGEST_REPORT + 1)
    done = cli("report", tmp_path)
    assert done.returncode == 1
    assert error in done.stderr
    assert "rank_late-20261225-143821.json" in done.stderr
    assert "ranks disagree" in done.stdout


def saved(folder, kind, minute, **more):
    report = json.loads(STORED.read_text()) | {
        "kind": kind,
        "summary": kind,
        "time": f"2026-12-25T10:{minute:02}:00+00:00",
    }
    (folder / f"{kind}-20261225-10{minute:02}00.json").write_text(json.dumps(report | more))


@pytest.mark.parametrize(
    ("job", "env", "code", "shown"),
    [
        ("7", {}, 75, "rank_late"),
        (" 8", {}, 70, "collective_mismatch"),
        ("9", {}, 0, "No reports of job 9"),
        ("7", {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}, 0, "No reports of job 7"),
    ],
)
def test_the_exit_code_is_that_of_the_jobs_last_failure(tmp_path, monkeypatch, job, env, code, shown):
    saved(tmp_path, "rank_late", 1, job_id="7", retryable=True)
    saved(tmp_path, "seed_mismatch", 2, job_id="7")
    saved(tmp_path, "collective_mismatch", 3, job_id="8", retryable=False)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    done = cli("report", tmp_path, "--last", "--job", job, "--exit-code")
    assert (done.returncode, done.stderr, done.stdout.count("==")) == (code, "", bool(code))
    assert shown in done.stdout


def test_a_short_list_and_the_suspect_hosts(tmp_path):
    saved(tmp_path, "rank_late", 1, suspect_hosts=["node2", "node1"])
    saved(tmp_path, "seed_mismatch", 2)
    assert [line.split()[-1] for line in cli("report", tmp_path, "--list").stdout.splitlines()] == [
        "seed_mismatch",
        "rank_late",
    ]
    assert cli("report", tmp_path, "--last", "--hosts").stdout == "node1,node2\n"
    assert cli("report", STORED, "--hosts").stdout.strip() == json.loads(STORED.read_text())["ranks"][0]["host"]
    assert "empty" in cli("report", "--job", "").stderr


def test_status_finds_a_job_of_one_process(start):
    job = start("""
        a = start()
        for _ in range(3):
            a.backward(torch.ones(1, requires_grad=True).sum())
        time.sleep(2.5), print("running"), time.sleep(60)
    """, ranks=1)  # fmt: skip
    job.wait_for("running")
    command = [sys.executable, "-m", "safe_accelerate", "status", "--stacks"]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    own = shown.partition(f"Job of one process, pid {job.pids[0]}\n")[2].partition("Job ")[0]
    assert "step 3" in own and 'print("running")' in own and "the training thread" in own, shown


def test_a_hang_after_a_slow_step_is_not_blamed_on_the_rank_that_was_slow(start):
    pause = "time.sleep(24 * (step == 2 and rank == 0)); step == 3 and rank == 1 and threading.Event().wait()"
    (job := start(LOOP.format(pause=pause))).wait_for("running", 2)
    time.sleep(4)
    assert status_of(job, job.port)["waited_for"] == [1]


@pytest.mark.parametrize(
    ("program", "arguments", "variable"),
    [
        ([Path(sys.executable).with_name("safe-accelerate")], ["supervise", "--", "touch", "ran"], "_TIMEOUT"),
        ([sys.executable, "-m", "safe_accelerate"], ["report"], "_DISABLE"),
        ([sys.executable, "-msafe_accelerate"], ["doctor"], ""),
    ],
)
def test_a_bad_setting_ends_the_command_in_one_line(tmp_path, program, arguments, variable):
    env = job_environment(**{f"SAFE_ACCELERATE{variable}": "soon"})
    options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True, "timeout": 60}
    done = subprocess.run([*program, *arguments], **options)
    assert done.returncode == 70 and not (tmp_path / "ran").exists()
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"safe_accelerate: SAFE_ACCELERATE{variable} takes ") and line.endswith("not 'soon'")
    assert subprocess.run([*program, "--help"], **options).returncode == 0


def test_a_bad_setting_raises_at_a_scripts_import(tmp_path):
    (tmp_path / "train.py").write_text("import safe_accelerate")
    options = {"env": job_environment(SAFE_ACCELERATE_TIMEOUT="soon"), "capture_output": True, "text": True}
    for arguments in (["train.py"], ["-m", "train"], ["-m", "safe_accelerate.run", "train.py"]):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, timeout=60, **options)
        assert done.returncode == 1 and "ValueError: SAFE_ACCELERATE_TIMEOUT takes" in done.stderr
