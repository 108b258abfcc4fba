"""The real launchers, with nothing warmed up."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import accelerate
import pytest
import torch
from harness import Forker, free_port, launch, needs, needs_recorder, needs_torch_2_6, programs, rescues
from packaging.version import Version
from sweeps import preemptions

pytestmark = pytest.mark.timeout(180)  # This is the default limit. The marker makes these slow tests start first.
ROOT = Path(__file__).parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOCAL = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
HANG = "a = start(); a.gather(torch.ones(1)) if a.is_main_process else a.wait_for_everyone()  # culprit"


def finish(path, *commands, env=None):
    outcome = launch(commands, path.parent, env).finish(seconds=170)
    outcome.assert_names_culprits(path)
    return outcome


def test_torchrun_shows_the_report_as_the_root_cause(script):
    path = script(HANG)
    outcome = finish(path, [*TORCHRUN, *LOCAL, "--nproc-per-node=2", path])
    outcome.assert_stopped("collective_mismatch")
    root_cause = outcome.output.partition("Root Cause")[2]
    assert "ranks disagree at step" in root_cause
    assert re.search(r"exitcode\s*: 70", root_cause)


def test_the_rank_that_raised_stays_torchruns_root_cause(script):
    path = script("a = start(); a.wait_for_everyone(); 1 / (1 - rank); a.wait_for_everyone()  # culprit")
    outcome = finish(path, [*TORCHRUN, *LOCAL, "--nproc-per-node=2", path])
    outcome.assert_stopped("rank_exited", [1])
    assert re.search(r"rank\s*: 1 .*\n\s*exitcode\s*: 1 ", outcome.output.partition("Root Cause")[2]), outcome.output
    assert "safe_accelerate/" not in outcome.output


def test_ranks_and_their_workers_end_when_torchrun_has_gone(script):
    path = script("""
        a = start()
        for batch in torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork"):
            batch or print("running")
            time.sleep(0.1)
            a.wait_for_everyone()
    """)
    (job := launch([[*TORCHRUN, *LOCAL, "--nproc-per-node=2", path]], path.parent)).wait_for("running", 2, seconds=150)
    os.kill(job.pids[0], signal.SIGKILL)
    job.wait_until_gone(seconds=30)
    (outcome := job.finish()).assert_stopped("rank_exited", [])
    assert "the launcher (torchrun" in outcome.report["summary"] and outcome.report["retryable"]


@pytest.mark.parametrize("name", ["train.sh", "torchrun"])
def test_only_torchrun_is_a_launcher_whose_end_ends_a_rank(tmp_path, name):
    (tmp_path / "rank.py").write_text(textwrap.dedent("""
        import os, time
        from safe_accelerate.hangs.launcher import Launcher
        launcher, parent = Launcher(), os.getppid()
        open("up", "w").close()
        while os.getppid() == parent:
            time.sleep(0.1)
        print("gone:", launcher.is_gone)
    """))  # fmt: skip
    (tmp_path / name).write_text(
        f"TORCHELASTIC_RUN_ID=1 {sys.executable} rank.py &\nuntil [ -e up ]; do sleep 0.1; done"
    )
    job = launch([["sh", name]], tmp_path)
    job.wait_until_gone(seconds=60)
    assert job.finish().output == f"gone: {name == 'torchrun'}\n"


@needs_recorder
def test_reading_the_recorders_stacks_imports_no_compiler(script):
    path = script("""
        import sys, torch, torch.distributed as dist
        from safe_accelerate.compat import flight_recorder as recorder
        recorder.turn_on()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        print("began in", recorder.origins("gloo", {0})[0][-1][2], "torch._inductor" in sys.modules)
    """, prelude="")  # fmt: skip
    assert "began in <module> False" in finish(path, [sys.executable, path]).output


def test_a_restart_inherits_neither_the_last_attempts_stop_nor_its_addresses(script):
    path = script("""
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        time.sleep(attempt * (rank == 0) * 2)
        a = start()
        if attempt == 0 and rank == 1:
            sys.exit()
        time.sleep(attempt * rank * 3)
        a.wait_for_everyone()  # culprit
        print("finished attempt", attempt)
        a.end_training()
    """)
    outcome = finish(path, [*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", "--max-restarts=1", path])
    outcome.assert_finished()
    assert (outcome.output.count("finished attempt"), outcome.output.count("keys of its own")) == (2, 1)
    assert outcome.report["kind"] == "rank_exited"


def test_accelerate_launch_guards_a_script_that_cannot_be_edited(script):
    path = script("""
        import sys, torch, sibling
        from accelerate import Accelerator
        print("arguments", sys.argv[1:], __name__)
        a = Accelerator(cpu=True)
        a.gather(torch.ones(1)) if a.is_main_process else a.wait_for_everyone()  # culprit
    """, prelude="")  # fmt: skip
    path.with_name("sibling.py").touch()
    (path.parent / "elsewhere").mkdir()
    # Its multi-GPU route starts local ranks without MPI, and cpu=True keeps them on the CPU.
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, "-m", "safe_accelerate.run", path]
    outcome = launch([[*command, "-m", "two words", "--help"]], path.parent / "elsewhere").finish(seconds=170)
    outcome.assert_stopped("collective_mismatch")
    outcome.assert_names_culprits(path)
    assert outcome.output.count("arguments ['-m', 'two words', '--help'] __main__") == 2


@pytest.mark.parametrize("healthy", [True, False])
@pytest.mark.parametrize(
    "launcher", ["debug_launcher(train)", "notebook_launcher(train, num_processes=2, use_port=PORT)"]
)
def test_launchers_that_fork(run, launcher, healthy):
    outcome = run(f"""
        from accelerate import debug_launcher, notebook_launcher
        PORT = "{free_port()}"
        def train():
            a = start()
            a.prepare(torch.nn.Linear(2, 2))
            if a.is_main_process and not {healthy}:
                a.gather(torch.ones(1))  {"" if healthy else "# culprit"}
            a.wait_for_everyone()
            time.sleep(a.process_index * 2)
        set_seed(0)
        {launcher}
        print("the notebook goes on")
    """, ranks=1)  # fmt: skip
    if healthy:
        outcome.assert_healthy()
    else:
        outcome.assert_stopped("collective_mismatch")
        assert outcome.codes == [1]  # the launcher raised in the parent, which we left alive


def test_a_spawned_rank_is_watched_in_its_exit_handlers_and_runs_them_all(script):
    path = script("""
        import atexit
        set_seed(0)  # while the child imports this, it does not know that it is one
        def train(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", timedelta(seconds=120), 2, rank)
            dist.barrier()
            atexit.register(print, "cleaned up", rank)
            if rank == 0:
                atexit.register(dist.barrier)
            else:
                dist.all_reduce(torch.ones(1))  # culprit
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
    """)
    outcome = finish(path, [sys.executable, path])
    outcome.assert_stopped("collective_mismatch")
    assert outcome.output.count("cleaned up") == 2


def test_two_hosts(script, two_hosts):
    prefixes, master, interface = two_hosts
    path = script(HANG)
    options = ["--nnodes=2", "--nproc-per-node=1", f"--master-addr={master}", f"--master-port={free_port()}"]
    agents = [[*prefix, *TORCHRUN, *options, f"--node-rank={node}", path] for node, prefix in enumerate(prefixes)]
    outcome = finish(path, *agents, env={"GLOO_SOCKET_IFNAME": interface})
    outcome.assert_stopped("collective_mismatch")
    assert all(outcome.codes)


@needs("diffusers")
def test_the_example_trains_to_the_same_bits_with_and_without_the_import(tmp_path):
    forker, checksums = Forker(programs.WITH_LIBRARIES), []
    for upstream in (True, False):
        (folder := tmp_path / str(upstream)).mkdir()
        example, arguments = ROOT / "examples" / "train_unet.py", ["--epochs=2", "--images=384"]
        outcome = forker.start(example, folder, args=arguments, upstream=upstream).finish(seconds=170)
        outcome.assert_healthy()
        assert not list(folder.iterdir())
        checksums.append(sorted(re.findall(r"rank \d: weights and RNG state \w+", outcome.output)))
    assert len(checksums[0]) == 2
    assert checksums[0] == checksums[1]


def test_a_built_wheel_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "safe_accelerate", source / "safe_accelerate")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    subprocess.run(pip, check=True, timeout=170)
    assert (tmp_path / "site" / "safe_accelerate" / "py.typed").exists()
    program = "import json, safe_accelerate as s, accelerate; print(json.dumps([s.__file__, s.status()]))"
    (folder := tmp_path / "elsewhere").mkdir()
    outcome = launch([[sys.executable, "-c", program]], folder, {"PYTHONPATH": str(tmp_path / "site")}).finish()
    file, states = json.loads(outcome.output.splitlines()[-1])
    assert file.startswith(str(tmp_path / "site"))
    off = [state for name, state in states.items() if state.startswith("off") and name != "hangs.recorder"]
    assert not [state for state in off if not (torch.__version__ < "2.6" and "needs torch>=2.6" in state)]


@pytest.mark.upstream
@needs_torch_2_6
def test_upstreams_restarts_read_the_last_attempts_addresses(tmp_path):
    (folder := tmp_path / "job").mkdir()
    assert preemptions.restarts(4, folder, {"SAFE_ACCELERATE": "0"}) < 4


@pytest.mark.skipif(Version(accelerate.__version__) < Version("1.16"), reason="it may not pass SIGTERM on")
def test_sigterm_to_accelerate_launch_is_saved_within_its_five_seconds(tmp_path):
    (folder := tmp_path / "job").mkdir()
    given = json.dumps({"pause": 0.1, "steps": 500, "workers": 1, "fault": ["step", 3, 0, "None"]})
    command = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1", rescues.JOB, given]
    (job := launch([command], folder)).wait_for("FAULT NOW", seconds=150)
    os.kill(job.pids[0], signal.SIGTERM)
    (outcome := job.finish()).assert_stopped("preempted")
    assert Path(outcome.report["rescue"]["paths"][0], "optimizer.bin").exists()
