"""The supervisor's own decisions. These commands import no torch, so an attempt takes a moment."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from harness import launch
from harness.supervised import COMMAND, supervise

from safe_accelerate.report import history

ALERTS = {"SAFE_ACCELERATE_ON_FAILURE": "cat >> alerts"}
HEAD = """
import os, signal, subprocess, sys, time
from safe_accelerate.system.supervisor_link import send
with open("attempts", "a") as file:
    file.write(".")
attempt = os.path.getsize("attempts")
def train(began, ended):
    send("first step", began=began, offset=0)
    send("step", step=ended)
"""


@pytest.fixture
def start(tmp_path):
    def start(source, *options, env=None):
        (tmp_path / "job.py").write_text(HEAD + textwrap.dedent(source))
        return supervise(tmp_path / "job", sys.executable, tmp_path / "job.py", options=options, env=env)

    return start


def attempts(outcome):
    return (outcome.folder / "attempts").stat().st_size


def report(folder, *options):
    done = subprocess.run([*COMMAND, "report", *options], cwd=folder, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("source", "options", "code", "count"),
    [
        ("pass", (), 0, 1),
        ("attempt > 1 or os.kill(os.getpid(), 9)", (), 0, 2),
        ("sys.exit(3)", (), 75, 3),
        ("train(0, 13); os._exit(1)", (), 75, 4),
        ("train(attempt, attempt + 1); os._exit(attempt < 7)", (), 0, 7),
        ("train(None, [0, 9, 4, 6, 2, 5][attempt]); os._exit(attempt < 5)", (), 0, 5),
        ("train(None, 9); os._exit(1)", (), 75, 4),
        ("train(attempt, attempt + 1); os._exit(1)", ("--max-restarts", "2"), 75, 3),
        ("train(*[0, 900, 1, 2, 3, 4, 5][attempt - 1 :][:2]); os._exit(attempt < 6)", (), 0, 6),
        ("subprocess.run(['sh', '-c', 'kill -9 $$' * (attempt == 1)], check=True)", (), 0, 2),
        ("import not_installed", (), 70, 1),
        ("import argparse; argparse.ArgumentParser().parse_args(['--typo'])", (), 70, 1),
        ("os.execv(sys.executable, [sys.executable, 'no_such_script.py'])", (), 70, 1),
        ("train(0, 1); os._exit(2 * (attempt == 1))", (), 0, 2),
        ("assert attempt > 1", ("--retry-exit-code", "1"), 0, 2),
        ("if attempt == 1: raise ConnectionError('429 Too Many Requests')", (), 0, 2),
    ],
    ids=[
        "healthy",
        "killed once",
        "no report",
        "no further",
        "further each time",
        "an unknown first step",
        "the same number of steps",
        "max-restarts",
        "a later stage",
        "a driver whose child is killed",
        "a failed import",
        "wrong arguments",
        "a mistyped script",
        "that exit code after a step",
        "retry-exit-code",
        "a busy server",
    ],
)
def test_the_verdict(start, source, options, code, count):
    outcome = start(source, *options, env=ALERTS).finish()
    assert (outcome.codes, attempts(outcome)) == ([code], count), outcome.output
    alerts = (outcome.folder / "alerts").read_text().splitlines() if count > (not code) else []
    assert len(alerts) == len(outcome.reports) == count - (not code), outcome.output
    assert f"  attempt {count} " in outcome.output and ("has finished" in outcome.output) == (not code)


def test_a_healthy_job_leaves_no_file_and_a_helpers_error_is_no_failure(start):
    outcome = start("subprocess.run([sys.executable, '-c', 'import optional_thing'])", env=ALERTS).finish()
    assert outcome.codes == [0] and os.listdir(outcome.folder) == ["attempts"], outcome.output


@pytest.mark.parametrize(
    ("command", "words"), [(["no-such-launcher"], "cannot run no-such-launcher"), ([], "name the")]
)
def test_a_command_that_cannot_run(tmp_path, command, words):
    outcome = supervise(tmp_path / "job", *command).finish()
    assert outcome.codes == [70] and words in outcome.output and "Traceback" not in outcome.output


def test_the_job_gets_the_import_the_settings_and_its_own_sitecustomize(start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    show = "import sys, sitecustomize; it = sys.modules['safe_accelerate'].settings.current; "
    show += "print('seen', sitecustomize.MARK, it.rescue, it.resume, 'torch' in sys.modules)"
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}", "SAFE_ACCELERATE_RESUME": "0"}
    assert (
        "seen theirs True False False"
        in start(f"subprocess.run([sys.executable, '-c', {show!r}])", env=env).finish().output
    )


KILLED = """
report = {"kind": "rank_exited", "summary": "was killed", "advice": "", "retryable": True, "step": 5, "fatal": True}
train(0, 5)
if attempt == 1:
    send("report", report=report)
    {}
"""


@pytest.mark.parametrize(
    ("then", "count"),
    [("import optional_thing", 2), ("pass", 2), ("send('left')", 1), ("send('step', step=9)", 1)],
    ids=["a later error", "a wrapper hides the exit code", "the script has caught it", "the job trains on"],
)
def test_a_ranks_report_decides(start, then, count):
    outcome = start(KILLED.replace("{}", then)).finish()
    assert (outcome.codes, attempts(outcome)) == ([0], count), outcome.output


def test_a_script_that_exits_with_0_after_sigterm_has_not_finished(start):
    job = start("signal.signal(15, lambda *_: sys.exit()); print('running'); time.sleep(60)")
    job.wait_for("running")
    os.kill(job.pids[0], signal.SIGTERM)
    assert job.finish().codes == [75]


def test_a_tee_of_the_output_outlives_each_attempt(tmp_path):
    (folder := tmp_path / "job").mkdir()
    command = [*COMMAND, "supervise", "sh", "-c", "echo line; [ -e met ] || { touch met; exit 1; }"]
    assert launch([["bash", "-c", 'exec "$@" > >(cat > log)', "bash", *command]], folder).finish().codes == [0]
    assert (folder / "log").read_text() == "line\nline\n"


def test_no_process_is_left_behind(start):
    outcome = start("""
        subprocess.Popen(["sh", "-c", "trap '' TERM; setsid sleep 600 & echo $! > orphan"]).wait()
    """).finish()
    assert outcome.codes == [0] and not psutil.pid_exists(int((outcome.folder / "orphan").read_text()))


WAITS = """
send("rank", member=[0, 1, "launch"]) if {is_rank} else None
signal.signal(signal.SIGUSR2, lambda *_: print("has had USR2"))
print("running")
while True:
    time.sleep(0.05)
"""


@pytest.mark.parametrize("is_rank", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_signals_are_passed_on_and_the_job_is_not_started_again(start, number, is_rank):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("the tests run with that signal ignored")
    (job := start(WAITS.format(is_rank=is_rank))).wait_for("running")
    os.kill(job.pids[0], signal.SIGUSR2)
    job.wait_for("has had USR2")
    os.kill(job.pids[0], number)
    outcome = job.finish()
    assert (outcome.codes, attempts(outcome), outcome.reports) == ([75], 1, []), outcome.output
    assert f"ended by {number.name}" in outcome.output


def test_ranks_get_the_signal_before_their_launcher_which_would_kill_them(start):
    (job := start("""
        if len(sys.argv) == 1:
            rank = subprocess.Popen([sys.executable, __file__, "rank"], start_new_session=True)
            signal.signal(signal.SIGTERM, lambda *_: rank.kill())
            sys.exit(rank.wait())
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("has saved"), sys.exit(1)))
        send("rank", member=[0, 1, "launch"])
        print("running")
        time.sleep(60)
    """)).wait_for("running")  # fmt: skip
    os.kill(job.pids[0], signal.SIGTERM)
    assert (outcome := job.finish()).codes == [75] and "has saved" in outcome.output


def test_the_job_ends_if_the_supervisor_is_killed(start):
    (job := start(WAITS.format(is_rank=False))).wait_for("running")
    os.kill(job.pids[0], signal.SIGKILL)
    job.wait_until_gone(20)


def test_the_next_morning(start):
    source = "train([0, 0, 10][attempt], 13 * attempt); os._exit(attempt == 1)"
    first = start(source, "--max-restarts=0").finish()
    assert first.codes == [75] and report(first.folder, "--last", "--exit-code")[0] == 75
    second = start(source).finish()
    assert second.codes == [0] and "after 2 attempts" in second.output and "lost 3 steps and" in second.output
    code, shown = report(second.folder, "--last", "--exit-code")
    assert code == 0 and shown.startswith("The job has finished") and "==" not in shown
    assert "attempt 1   steps 0 to 13 " in shown and "attempt 2   steps 10 to 26" in shown
    assert "rank_exited" in report(second.folder)[1] and len(json.loads(report(second.folder, "--json")[1])) == 1
    assert "after its first attempt" in start(source).finish().output


def test_a_file_of_attempts_that_was_cut_short_or_is_from_a_later_version(tmp_path):
    history.append(
        file := history.file_of(tmp_path, "job"), history.Entry(None, 0, 9, 1, 8, 0, 5, "\x1b[2J", None, False)
    )
    line = file.read_text()
    file.write_text(line.replace("{", '{"new": 1, ') + line[:40])
    ((entry,),) = history.runs(file)
    assert "steps 0 to 5" in (table := history.table([entry])) and "\x1b" not in table


def test_kubernetes_termination_log(tmp_path):
    mount = "mount -t tmpfs none /dev && mknod -m 666 /dev/null c 1 3 && touch /dev/termination-log"
    if subprocess.run(["sh", "-c", f"unshare --mount sh -c '{mount}'"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs unshare, and the right to mount")
    (folder := tmp_path / "job").mkdir()
    inside = ["unshare", "--mount", "sh", "-c", f'{mount} && "$@"; echo code $?; cp /dev/termination-log log', "sh"]
    outcome = launch([[*inside, *COMMAND, "supervise", sys.executable, "-c", "{}['label']"]], folder).finish()
    log = (folder / "log").read_text()
    assert "code 70" in outcome.output and log.startswith("rank_exited: ") and "KeyError" in log.partition("\n")[0]


def test_the_manifest_fails_the_job_for_the_exit_code_of_a_bug():
    yaml = pytest.importorskip("yaml")
    spec = yaml.safe_load((Path(__file__).parents[2] / "examples/job.yaml").read_text())["spec"]
    (container,), rule = spec["template"]["spec"]["containers"], spec["podFailurePolicy"]["rules"][0]
    assert container["command"][:3] == ["safe-accelerate", "supervise", "--"]
    assert rule["onExitCodes"] == {"containerName": container["name"], "operator": "In", "values": [70]}
