"""A job that dies, with no hang, leaves one true report and one alert."""

import contextlib
import os
import signal
import socket
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest
from harness.failures import (
    ALERT,
    CALLBACKS,
    DEATHS,
    UNTIL_TICKS_ARE_SKIPPED,
    alerts,
    assert_death_is_named,
    assert_one_report_and_alert,
)

from safe_accelerate.failures import post_mortem
from safe_accelerate.report import causes
from safe_accelerate.system import processes
from safe_accelerate.system.clock import wait_until

pytestmark = pytest.mark.teardown
LOOP = """
a = start()
model = a.prepare(torch.nn.Linear(2, 2))
for step in range(9):
    if step == 5:
        print("FAULT NOW")
        {}
    a.backward(model(torch.ones(2)).sum())
a.end_training()
"""
LOADER = """
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        if index == 21:
            {}
        return torch.ones(2)
a = start()
model, loader = a.prepare(torch.nn.Linear(2, 2), torch.utils.data.DataLoader(Samples(), num_workers=1))
for batch in loader:
    a.backward(model(batch).sum())
"""


def dying(death, rank, others="pass"):
    mark = "  # culprit" * (death not in ("kill", "abrupt exit"))
    return LOOP.format(f"if rank == {rank}:\n            {DEATHS[death][0]}{mark}\n        {others}")


@pytest.mark.parametrize("death", DEATHS)
def test_one_process(run, death):
    assert_death_is_named(run(CALLBACKS + dying(death, 0), ranks=1, env=ALERT), death, 0, 5, 1)


@pytest.mark.parametrize(
    ("death", "others"), [("error", "pass"), ("ecc", "time.sleep(60)"), ("kill", "time.sleep(60)"), ("crash", "pass")]
)
def test_one_rank_of_several_whose_launcher_ends_the_rest(run, death, others):
    outcome = run(CALLBACKS + dying(death, 1, others), ranks=3, env=ALERT, store="torchrun")
    assert_death_is_named(outcome, death, 1, 5, 3)
    assert outcome.seconds_after_fault < 30


@pytest.mark.parametrize("death", ["gpu memory", "kill"])
def test_the_rank_that_hosts_the_store(run, death):
    outcome = run(CALLBACKS + dying(death, 0), ranks=3, env=ALERT, store="rank 0")
    assert_death_is_named(outcome, death, 0, 5, 3)
    assert outcome.codes[1:] == [75 if death == "kill" else 70] * 2


@pytest.mark.parametrize("death", ["gpu memory", "kill"])
def test_all_ranks_at_once(run, death):
    outcome = run(CALLBACKS + LOOP.format(DEATHS[death][0]), ranks=3, env=ALERT)
    report = assert_one_report_and_alert(outcome)
    assert DEATHS[death][1].removeprefix("was") in report["summary"] and outcome.codes == [DEATHS[death][3]] * 3
    assert outcome.output.count("once:") == (death != "kill")


@pytest.mark.parametrize("death", ["kill", "abrupt exit"])
def test_a_python_that_cannot_open_a_pidfd(run, death):
    source = "vars(os).pop('pidfd_open', None)" + CALLBACKS + dying(death, 0)
    assert_death_is_named(run(source, ranks=1, env=ALERT), death, 0, 5, 1)


def test_a_crash_has_its_line_though_a_library_handles_another_fatal_signal(run):
    outcome = run("""
        signal.signal(signal.SIGFPE, lambda *_: print("its own handler"))
        a = start()
        signal.raise_signal(signal.SIGFPE)
        ctypes.string_at(0)  # culprit
    """, ranks=1)  # fmt: skip
    assert "SIGSEGV" in outcome.report["summary"] and "its own handler" in outcome.output


@pytest.mark.upstream
@pytest.mark.parametrize("death", DEATHS)
def test_upstream_gives_the_same_exit_code(run, death):
    assert run(dying(death, 0), ranks=1, upstream=True).codes == [DEATHS[death][3]]


def test_a_rank_that_needs_no_peer_finishes_after_anothers_error(run):
    outcome = run("""
        a = start()
        a.wait_for_everyone()
        if rank == 1:
            1 / 0  # culprit
        work(3)
        print("saved alone")
    """, env=ALERT)  # fmt: skip
    assert_one_report_and_alert(outcome, suspects=[1])
    assert outcome.codes == [0, 1] and "saved alone" in outcome.output


def test_a_rank_whose_teardown_waits_for_a_core_still_exits_before_the_others(run):
    source = """
        a = start()
        pids = a.gather(torch.tensor([os.getpid()])).tolist()
        class SlowTeardown:
            def __del__(self, now=time.monotonic, kill=os.kill, write=os.write, pids=pids):
                write(self.pipe[1], b"\\n" * 3)
                until = now() + 7
                while now() < until:
                    pass
                for each in self.rivals:
                    kill(each.pid, 9)
                kill(pids[0], 0)
                write(1, b"rank 0 is still there")
        if rank == 1:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            sys.last = last = SlowTeardown()
            last.pipe, spin = os.pipe(), "read line; while :; do :; done"
            last.rivals = [subprocess.Popen(spin, shell=True, stdin=last.pipe[0]) for _ in range(3)]
            1 / 0  # culprit
        a.wait_for_everyone()
    """
    (outcome := run(source)).assert_stopped("rank_exited", [1])
    assert "rank 0 is still there" in outcome.output


def test_callbacks_come_before_exit_handlers_and_after_the_group_has_gone(run):
    outcome = run("""
        import atexit
        a = start()
        atexit.register(print, "tracker closed", rank)
        safe_accelerate.on_failure(lambda: print("alerted", rank))
        a.end_training()
        if rank == 0:
            1 / 0  # culprit
    """, env=ALERT, store="rank 0")  # fmt: skip
    assert_one_report_and_alert(outcome, suspects=[0])
    assert outcome.output.index("alerted 0") < outcome.output.index("tracker closed 0")


def test_a_workers_own_error_and_line_are_named_and_only_one_traceback_is_printed(run):
    outcome = run(LOADER.format("raise KeyError('label')  # culprit"), env=ALERT)
    report = assert_one_report_and_alert(outcome, suspects=[1])
    assert report["summary"].endswith("KeyError: 'label'") and report["ranks"][1]["phase"] == "data"
    assert "[rank0]: Traceback" not in outcome.output and outcome.codes == [70, 1]


def test_a_killed_worker_is_worth_a_retry(run):
    report = assert_one_report_and_alert(run(LOADER.format(DEATHS["kill"][0]), env=ALERT), suspects=[1])
    assert "lost a loader worker" in report["summary"] and "memory" not in report["summary"] and report["retryable"]


def test_a_worker_that_dies_as_its_batch_is_fetched_is_a_lost_worker_too(run):
    outcome = run("""
        import multiprocessing.resource_sharer as sharer
        a = start()
        def hang_up(_):
            sharer._ResourceSharer._serve = lambda self: self._listener._listener.accept()[0].close()
        list(torch.utils.data.DataLoader([torch.ones(2)], num_workers=1, worker_init_fn=hang_up))  # culprit
    """, ranks=1)  # fmt: skip
    assert "lost a loader worker" in outcome.report["summary"] and outcome.report["retryable"]


def test_unlike_sizes_that_make_gloo_abort_are_a_bug_in_the_script(run):
    outcome = run("""
        a = start()
        a.wait_for_everyone()
        dist.broadcast(torch.ones(64 if rank == 0 else 8), 0)  # culprit
        a.wait_for_everyone()
    """, env=ALERT)  # fmt: skip
    report = assert_one_report_and_alert(outcome, "collective_mismatch")
    assert not report["retryable"] and outcome.codes == [70, -6]


def test_an_abort_on_a_native_thread_is_placed_at_the_main_threads_line(run):
    outcome = run("""
        a, libc = start(), ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None), time.sleep(60)  # culprit
    """, ranks=1)  # fmt: skip
    assert "SIGABRT" in outcome.report["summary"] and outcome.codes == [-6]


# As Python 3.14 writes it. The stack of the main thread comes last but for the native one.
ABORT_LOG = """Fatal Python error: Aborted

{} 0x00007f15209746c0 [side] (most recent call first):
  File "/job/side.py", line 3 in run

Thread 0x00007f1520d9f740 [python] (most recent call first):
  File "/lib/torch/distributed/distributed_c10d.py", line 9 in broadcast

Current thread's C stack trace (most recent call first):
  Binary file "/lib/x86_64-linux-gnu/libc.so.6", at abort+0xd3 [0x7f1520dca472]

Extension modules: torch._C (total: 1)
"""


@pytest.mark.parametrize(
    ("heading", "backend", "function", "cause"),
    [
        ("Thread", "nccl", "broadcast", causes.ABORTED_ON_NCCL),
        ("Thread", "gloo", "broadcast", causes.UNLIKE_SIZES),
        ("Current thread", "nccl", "run", causes.of_signal("SIGABRT", False)),
    ],
    ids=["NCCL's watchdog", "gloo's thread", "a Python thread"],
)
def test_the_native_stack_in_a_crashs_log_is_not_taken_for_a_python_thread(heading, backend, function, cause):
    stack = post_mortem._stack_in(log := ABORT_LOG.format(heading))
    assert [line.function for line in stack] == [function]
    assert post_mortem._cause({"backends": [backend], "oom_kills": processes.oom_kills()}, log, 6, stack) == cause


@pytest.fixture
def small_cgroup():
    own = processes._oom_file()
    folder = Path(own.parent if own else "/nowhere", f"test-{uuid.uuid4().hex}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs a memory cgroup that it may write to")
    limit = next((each for each in ("memory.limit_in_bytes", "memory.max") if (folder / each).exists()), None)
    try:
        if limit is None or psutil.swap_memory().total:
            pytest.skip("needs the memory controller, and no swap")
        (folder / limit).write_text(str(2**28))
        yield folder
    finally:
        assert wait_until(lambda: is_removed(folder), 30)


def is_removed(cgroup):
    with contextlib.suppress(OSError):  # It is busy until the last thread of its processes has gone.
        cgroup.rmdir()
    return not cgroup.exists()


def test_host_memory_is_named_on_the_kernels_evidence(run, small_cgroup):
    source = f"open({str(small_cgroup / 'cgroup.procs')!r}, 'w').write(str(os.getpid()))"
    outcome = run(source + LOOP.format("b'1' * 2**30"), ranks=1, env=ALERT)
    assert "was killed for lack of host memory at step 5" in assert_one_report_and_alert(outcome)["summary"]


@pytest.mark.parametrize(
    "leave",
    [
        "sys.exit(4)",
        "os._exit(0)",
        "os.execv('/bin/sleep', ['sleep', '1'])",
        "signal.signal(15, lambda *_: os._exit(143)); os.kill(os.getpid(), 15)",
    ],
)
def test_leaving_on_purpose_is_no_failure(run, leave):
    outcome = run(CALLBACKS + LOOP.format(leave), ranks=1, env=ALERT)
    assert (outcome.output, outcome.reports, outcome.leftovers) == ("FAULT NOW\n", [], [])


@pytest.mark.parametrize(
    ("fault", "kind", "says"),
    [
        ("a.gather(torch.ones(1))", "collective_mismatch", "gather"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank_exited", "was killed"),
    ],
    ids=["a hang", "a kill"],
)
def test_a_fault_after_many_short_steps(run, fault, kind, says):
    source = (
        "a = start(); model = a.prepare(torch.nn.Linear(2, 2)); step = lambda: a.backward(model(torch.ones(2)).sum())"
    )
    outcome = run(f"{source}{UNTIL_TICKS_ARE_SKIPPED}rank == 1 and {fault}\nstep()", ranks=3, env=ALERT)
    assert says in assert_one_report_and_alert(outcome, kind, [1])["summary"]


SIGNALLED = """
{}
a = start()
print("running")
while True:
    time.sleep(0.02 * rank)
    a.wait_for_everyone()
"""


@pytest.mark.parametrize(
    ("number", "first"),
    [
        (signal.SIGINT, CALLBACKS),
        (signal.SIGTERM, ""),
        (signal.SIGHUP, ""),
        (signal.SIGTERM, CALLBACKS),
        (signal.SIGTERM, CALLBACKS + "signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))"),
        (signal.SIGTERM, CALLBACKS + "signal.signal(signal.SIGTERM, lambda *_: 1 / 0)"),
    ],
    ids=["Ctrl-C", "SIGTERM", "SIGHUP", "callbacks", "a handler that exits", "a handler that raises"],
)
def test_a_healthy_job_that_is_told_to_end_alerts_nobody(start, number, first):
    (job := start(SIGNALLED.format(first), env=ALERT)).wait_for("running", 2)
    time.sleep(0.5)
    job.send(signal.SIGSTOP)  # so that no rank can see another go before it has its own signal
    job.send(number)
    job.send(signal.SIGCONT)
    outcome = job.finish(seconds=15)
    assert not outcome.hung and not (outcome.reports or alerts(outcome) or outcome.leftovers), outcome.output
    assert "once:" not in outcome.output and "each on" not in outcome.output
    assert outcome.codes == [-number] * 2 or number == signal.SIGINT or "signal.signal" in first


@pytest.mark.parametrize(("first", "env"), [(CALLBACKS, {}), ("", ALERT)], ids=["callbacks", "a command"])
def test_sigterm_ends_a_rank_with_alerts_even_while_a_native_call_has_the_gil(start, first, env):
    source = "a = start(); time.sleep(0.6); print('running')\nwhile True: ctypes.PyDLL(None).system(b'sleep 60')"
    job = start(first + source, env=env)
    job.wait_for("running", 2)
    time.sleep(0.5)
    for pid in job.pids:
        os.kill(pid, signal.SIGTERM)
    assert job.finish(seconds=30, ignoring=[2]).codes == [-15, -15]


def test_a_held_sigterm_does_not_crash_a_rank_whose_threads_are_busy(run):
    """Reading their frames from the handler crashes about half of these children."""
    run("""
        from safe_accelerate.system import sigterm
        def descend(depth):
            return depth and descend(depth - 1)
        def work():
            while True:
                descend(400)
        for _ in range(30):
            if (child := os.fork()) == 0:
                sigterm.start_logging(os.open(os.devnull, os.O_WRONLY))
                sigterm.hold()
                threading.Thread(target=work, daemon=True).start()
                subprocess.run(["sh", "-c", f"sleep 0.01; kill {os.getpid()}"])
                os._exit(not sigterm.has_come_while_held())
            assert os.waitpid(child, 0)[1] == 0
    """, ranks=1).assert_healthy()  # fmt: skip


HOLDING = """
from safe_accelerate.system import sigterm
a = start()
while not sigterm.is_held():
    time.sleep(0.05)
a.wait_for_everyone()
def sigterm_to_a_native_thread():
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, getattr(libc, "raise"), ctypes.c_void_p(signal.SIGTERM))
    libc.pthread_join(thread, None)
"""


def test_a_held_sigterm_ends_a_rank_though_a_thread_without_python_has_taken_it(run):
    outcome = run(CALLBACKS + HOLDING + "sigterm_to_a_native_thread(); time.sleep(600)", env=ALERT)
    assert outcome.codes == [-15, -15] and not outcome.reports, outcome.output


def test_a_rank_that_holds_its_sigterm_does_not_blame_a_peer_that_had_it_first(run):
    source = """
pids = accelerate.utils.gather_object([os.getpid()])
while rank and safe_accelerate.system.processes.state_of(pids[0]) != "gone":
    time.sleep(0.005)
sigterm_to_a_native_thread()
a.wait_for_everyone() if rank else time.sleep(600)
"""
    outcome = run(CALLBACKS + HOLDING + "import accelerate" + source, env=ALERT)
    assert (outcome.codes, outcome.reports, alerts(outcome)) == ([-15, -15], [], [])
    assert not any(words in outcome.output for words in ("safe_accelerate", "Traceback", "each on")), outcome.output


def test_a_script_that_sets_the_default_action_has_had_no_sigterm(run):
    source = "signal.signal(signal.SIGTERM, signal.SIG_DFL); time.sleep(2); a.end_training()"
    run(CALLBACKS + HOLDING + source, env=ALERT).assert_healthy()


def test_a_rank_that_alone_is_preempted_is_worth_a_retry(run):
    handler = "signal.signal(signal.SIGTERM, lambda *_: sys.exit())"
    outcome = run(handler + LOOP.format("rank and os.kill(os.getpid(), signal.SIGTERM)"), env=ALERT)
    assert "left after SIGTERM" in assert_one_report_and_alert(outcome, suspects=[1])["summary"]
    assert outcome.codes == [75, 0]


def test_ctrl_c_on_one_rank_ends_the_others_and_alerts_nobody(run):
    outcome = run(CALLBACKS + LOOP.format("rank and os.kill(os.getpid(), signal.SIGINT)"), env=ALERT)
    assert not outcome.hung and not outcome.reports and not alerts(outcome) and "once:" not in outcome.output
    assert "rank 1" in outcome.output and "was interrupted" in outcome.output


@pytest.mark.parametrize(("number", "first"), [(signal.SIGHUP, ""), (signal.SIGTERM, CALLBACKS)], ids=["HUP", "TERM"])
def test_a_hung_job_that_is_ended_before_its_timeout_gets_its_report(start, number, first):
    first += "\nfrom safe_accelerate.hangs.diagnosis import rules; rules.HUNG_SO_FAR = 2"
    job = start(first + LOOP.format("rank and threading.Event().wait()  # culprit"), env=ALERT)
    job.wait_for("FAULT NOW", 2)
    deadline = time.monotonic() + 60
    prefix = f"safe_accelerate/{job.store.get('safe_accelerate/job').decode().split(chr(34))[1]}/"
    while not job.store.check([prefix + "has_stalled"]) and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(1)
    job.send(number)
    outcome = job.finish()
    assert "ended from outside" in assert_one_report_and_alert(outcome, "rank_late", [1])["summary"]
    outcome.assert_names_culprits(job.script)
    assert outcome.output.count("once:") == (number == signal.SIGTERM)


def test_a_lost_node_is_named_and_the_link_is_not_blamed(start):
    first = "import socket; socket.gethostname = lambda: f'node{rank // 2}'"
    job = start(SIGNALLED.format(first), ranks=4, env=ALERT | {"LOCAL_WORLD_SIZE": "2"})
    job.wait_for("running", 4)
    time.sleep(1.5)
    for process in job._processes():
        if process.environ().get("RANK") in ("0", "1"):  # their monitors
            process.kill()
    job.store = None
    for pid in job.pids[:2]:
        os.kill(pid, signal.SIGKILL)
    report = assert_one_report_and_alert(outcome := job.finish(), suspects=[0, 1])
    assert report["suspect_hosts"] == ["node0"] and "node is lost" in report["summary"]
    assert outcome.codes[2:] == [75, 75] and "IOMMU" not in outcome.output


@pytest.mark.parametrize("fault", ["1 / 0", "a.gather(torch.ones(1))"])
def test_under_observe_the_command_runs_and_callbacks_do_not(start, fault):
    job = start(
        CALLBACKS + LOOP.format(f"rank and {fault}"), env={"SAFE_ACCELERATE_ON_FAILURE": "echo paged"}, OBSERVE=1
    )
    job.wait_for("paged")
    outcome = job.finish(after_fault=1) if "gather" in fault else job.finish()
    assert outcome.output.count("paged") == len(outcome.reports) == 1 and "once:" not in outcome.output


def test_a_hang_and_an_error_of_ours_alert_once(run):
    for fault, kind in [
        ("rank and a.gather(torch.ones(1))", "collective_mismatch"),
        ("a.prepare(torch.nn.Linear(2, 2 + rank))", "model_mismatch"),
    ]:
        assert_one_report_and_alert(outcome := run(CALLBACKS + LOOP.format(fault), env=ALERT), kind)
        assert (outcome.output.count("once:"), outcome.output.count("each on")) == (1, 2)


@pytest.mark.parametrize(("command", "says"), [("exit 9", "exited with 9"), ("sleep 600 | cat", "was killed")])
def test_a_command_that_fails_or_hangs_is_named_and_does_not_outlast_the_limit(run, command, says):
    source = "safe_accelerate.settings.CALLBACK_SECONDS = 3" + LOOP.format("rank and a.gather(torch.ones(1))")
    outcome = run(source, ON_FAILURE=command)
    outcome.assert_stopped("collective_mismatch")
    assert says in outcome.output and outcome.codes == [70, 70]


def test_no_rank_waits_for_a_command_whose_monitor_has_been_killed(start):
    job = start(dying("kill", 1), ON_FAILURE="kill -KILL $PPID")
    assert job.finish(after_fault=20).codes == [75, -9]


def test_the_reports_text_never_reaches_the_shell(run):
    outcome = run(LOOP.format("raise ValueError('$(touch hit) `touch hit` \\x1b[2J')"), ranks=1, env=ALERT)
    assert "$(touch hit)" in assert_one_report_and_alert(outcome)["summary"]
    assert not (outcome.folder / "hit").exists() and "\x1b" not in outcome.output.partition("safe_accelerate: ")[2]


def test_the_script_cannot_notice_the_monitor(run):
    run("""
        tee = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        kept, _ = os.dup(1), os.dup2(tee.stdin.fileno(), 1)
        a = start()
        assert safe_accelerate.status()["failures"] == "on" and "failures.monitor" not in safe_accelerate.status()
        os.dup2(kept, 1)
        tee.communicate(timeout=30)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if (child := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        assert os.wait() == (child, 9)
        try:
            sys.exit(f"there is another child: {os.wait()}")
        except ChildProcessError:
            a.end_training()
    """, env=ALERT).assert_healthy()  # fmt: skip


def test_children_that_are_terminated_at_once_are_not_taken_for_the_rank(run):
    run(CALLBACKS + textwrap.dedent("""
        import multiprocessing
        a = start()
        for _ in range(10):
            (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])).start()
            child.terminate()
            child.join(20)
            assert child.exitcode == -15
        time.sleep(1.5)
        a.wait_for_everyone()
        a.end_training()
    """), env=ALERT).assert_healthy()  # fmt: skip


@pytest.mark.parametrize(("ending", "reports"), [("raise", 1), ("sys.exit(2)", 0)])
def test_a_rank_that_torch_has_forked(run, ending, reports):
    outcome = run(f"""
        def train(_):
            a = start()
            try:
                1 / 0
            except ZeroDivisionError:
                {ending}
        torch.multiprocessing.start_processes(train, start_method="fork")
    """, ranks=1, env=ALERT)  # fmt: skip
    assert len(outcome.reports) == len(alerts(outcome)) == reports and outcome.codes == [1]


def test_an_error_some_steps_after_a_signal_that_the_script_has_survived_is_reported(run):
    source = "signal.signal(signal.SIGINT, print)" + LOOP.replace(
        "range(9):", "range(9):\n    step or (os.kill(os.getpid(), 2), time.sleep(1))"
    )
    assert_one_report_and_alert(run(source.format("1 / 0"), ranks=1, env=ALERT))


def test_failures_can_be_disabled(run):
    outcome = run(LOOP.format("1 / 0"), ranks=1, env=ALERT, DISABLE="failures")
    assert (outcome.codes, outcome.reports, alerts(outcome)) == ([1], [], [])


@pytest.mark.parametrize(
    ("log", "status", "changes", "what"),
    [
        ("", None, {}, "was killed"),
        ("", None, {"is_sigterm_logged": False}, None),
        ("", 9, {"is_sigterm_logged": False}, "was killed by SIGKILL"),
        ("", 9, {"signal": "SIGTERM"}, None),
        ("", 15, {}, None),
        ("Stack (most recent call first):", None, {}, None),
        ("Fatal Python error: Bus error", None, {}, "crashed with SIGBUS"),
        ("", 6, {}, "crashed with SIGABRT"),
        ("", 6, {"backends": ["nccl"]}, "was aborted by a native thread"),
        ("", 2 << 8, {}, "exited abruptly with code 2"),
    ],
)
def test_what_is_said_where_the_exit_status_has_been_lost(log, status, changes, what):
    known = {"signal": None, "is_sigterm_logged": True, "backends": ["gloo"], "oom_kills": processes.oom_kills()}
    cause = post_mortem._cause(known | changes, log, status, [])
    assert (cause and cause.what) == what


@pytest.mark.parametrize(
    ("text", "what", "retryable"),
    [
        ("torch.AcceleratorError: CUDA error: out of memory", "ran out of GPU memory", False),
        ("RuntimeError: [enforce fail] DefaultCPUAllocator: can't allocate memory", "ran out of host memory", False),
        ("RuntimeError: CUDA error: uncorrectable NVLink error detected", "met a GPU hardware error", True),
        ("RuntimeError: CUDA error: device-side assert triggered", "had a kernel fail", False),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", "lost a loader worker to a", False),
        ("OSError: [Errno 116] Stale file handle: 'a'", "met a storage error", True),
        ("ValueError: the ECC error column is out of memory order", "failed", False),
    ],
)
def test_causes(text, what, retryable):
    assert causes.of_error(text).what.startswith(what) and causes.of_error(text).retryable == retryable


def test_reports_stay_where_they_were_at_the_import(run):
    outcome = run("os.mkdir('inner'); os.chdir('inner')" + LOOP.format("1 / 0"), ranks=1, fresh=True)
    assert len(list((outcome.folder / "safe_accelerate_reports").glob("*.json"))) == 1
    assert socket.gethostname() in outcome.report["summary"]
