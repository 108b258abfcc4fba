"""Unusual but correct jobs. None may be stopped, blocked, changed or spoken to."""

import os
import signal
import time

import pytest
import torch
from harness import needs_recorder

pytestmark = pytest.mark.teardown


@needs_recorder
@pytest.mark.parametrize(
    "slow",
    [
        "work(7)",
        "t = threading.Thread(target=work, args=[7]); t.start(); t.join()",
        "subprocess.run([sys.executable, '-c', 'import time\\nt = time.time()\\n'"
        "'while time.time() < t + 7: sum(range(10**6)), time.sleep(0.02)'])",
        "[(open('shard', 'wb').write(bytes(50000)), time.sleep(0.1)) for _ in range(70)]",
        "with safe_accelerate.patience('1m'): time.sleep(7)",
        "with safe_accelerate.patience('1m'): ctypes.PyDLL(None).sleep(7)",
        "download()",
    ],
    ids=["cpu", "thread", "child", "disk", "patience", "patience holding the GIL", "network"],
)
def test_a_working_rank_is_waited_for_past_the_timeout(run, slow):
    run(f"""
        def download():
            import socket
            listener = socket.create_server(("127.0.0.1", 0))
            source = f"import socket, time; s = socket.create_connection({{listener.getsockname()}})\\n"
            source += "for _ in range(70): s.send(bytes(30000)); time.sleep(0.1)"
            subprocess.run(["setsid", "-f", sys.executable, "-c", source])
            connection = listener.accept()[0]
            while connection.recv(65536): pass
        a = start(timeout=4)
        if rank == 1:
            {slow}
        a.gather(torch.ones(1))
        a.end_training()
    """).assert_healthy()


def test_an_idle_rank_may_be_waiting_for_a_working_one(run):
    run("""
        a = start()
        if rank == 1:
            work(6)
            open("done", "w").close()
        while rank == 2 and not os.path.exists("done"):
            time.sleep(0.5)
        a.wait_for_everyone()
        a.end_training()
    """, ranks=3, TIMEOUT="3").assert_healthy()  # fmt: skip


def test_a_long_wait_gets_one_line_and_no_file(run):
    outcome = run("""
        a = start()
        if rank == 2:
            time.sleep(35)
        a.wait_for_everyone()
        a.end_training()
    """, ranks=3)  # fmt: skip
    outcome.assert_finished()
    (notice,) = [line for line in outcome.output.splitlines() if "safe_accelerate" in line]
    assert "ranks 0-1 waited" in notice
    assert "for rank 2 (not working, train.py:" in notice
    assert not outcome.reports


@pytest.mark.parametrize(
    "call",
    [
        "dist.barrier(group=short)",
        "dist.all_reduce(torch.ones(1), group=short)",
        "dist.monitored_barrier(group=spare, timeout=timedelta(seconds=5))",
    ],
)
def test_a_timeout_that_the_script_gave_stays_its_own_to_catch(run, call):
    outcome = run(f"""
        a = start()
        short, spare = dist.new_group(timeout=timedelta(seconds=5)), dist.new_group()
        if rank == 0:
            try:
                {call}
            except RuntimeError as error:
                print("caught", type(error).__name__)
        dist.barrier(group=dist.new_group(timeout=timedelta(seconds=60)))
        a.end_training()
    """, TIMEOUT="2")  # fmt: skip
    outcome.assert_healthy()
    assert "caught" in outcome.output


@needs_recorder
def test_operations_that_ended_out_of_order_do_not_age_a_later_wait(run):
    run("""
        a = start()
        side = dist.new_group()
        for each in [dist.all_reduce(torch.ones(size), group=side, async_op=True) for size in (2**24, 1)]:
            each.wait()
        time.sleep(8)
        time.sleep(3 * rank)
        pending, until = dist.all_reduce(torch.ones(1), async_op=True), time.monotonic() + 1.4
        while time.monotonic() < until:
            time.sleep(0.05)
            time.sleep(0.07)
        pending.wait()
        a.end_training()
    """, TIMEOUT=8, MAX_WAIT=8).assert_healthy()  # fmt: skip


@needs_recorder
def test_a_late_timeout_lengthens_the_first(run):
    run("""
        PartialState(cpu=True, timeout=timedelta(seconds=4))
        a = start(timeout=60)
        time.sleep(7 * rank)
        a.wait_for_everyone()
        a.end_training()
    """).assert_healthy()


def test_time_in_which_the_whole_job_was_suspended_does_not_count(start):
    job = start("""
        a = start()
        print("waiting")
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.1)
        a.wait_for_everyone()
        a.end_training()
    """, TIMEOUT="8")  # fmt: skip
    job.wait_for("waiting", 2)
    for action, seconds in ((0, 1), (signal.SIGSTOP, 9), (signal.SIGCONT, 1.5)):
        for pid in job.pids:
            os.kill(pid, action)
        time.sleep(seconds)
    (job.folder / "go").touch()
    job.finish().assert_healthy()


def test_suspension_inside_a_call_that_the_alarm_watches(start):
    job = start("""
        def seed(_):
            print("seeding")
            while not os.path.exists("go"):
                time.sleep(0.05)
        torch.manual_seed = seed
        set_seed(0)
        time.sleep(5)
    """, ranks=1, TIMEOUT="4")  # fmt: skip
    job.wait_for("seeding")
    os.kill(job.pids[0], signal.SIGSTOP)
    time.sleep(9)
    (job.folder / "go").touch()
    os.kill(job.pids[0], signal.SIGCONT)
    job.finish().assert_healthy()


@needs_recorder
def test_the_script_may_lengthen_its_timeout_later(run):
    run("""
        a = start(timeout=3)
        dist.distributed_c10d._set_pg_timeout(timedelta(minutes=10))
        time.sleep(7 * rank)
        a.wait_for_everyone()
        a.end_training()
    """).assert_healthy()


@pytest.mark.skipif(torch.__version__.startswith("2.7."), reason="this torch hangs here without us too")
def test_a_collective_that_is_never_awaited_still_finishes(run):
    run("""
        a = start()
        time.sleep(8 * rank)
        dist.all_reduce(torch.ones(1), async_op=rank == 0)
        a.end_training()
    """).assert_healthy()


def test_looking_at_threads_keeps_nothing_alive_and_cannot_deadlock(run):
    run("""
        import gc
        from safe_accelerate.watchdog import watchdog_thread
        class Garbage:
            def __init__(self):
                self.local, self.cycle = threading.local(), self
                self.local.value = 1
        def write():
            file = open("note", "w")
            file.write("x")
            time.sleep(1.5)
        set_seed(0)
        gc.set_threshold(10**6)  # or a collection might hide a cycle that holds the file
        write()
        gc.set_threshold(700)
        assert os.path.getsize("note") == 1
        watchdog_thread.TICK_SECONDS = 0.0002
        until = time.monotonic() + 4
        while time.monotonic() < until:
            [Garbage() for _ in range(50)]
    """, ranks=1).assert_healthy()  # fmt: skip


def test_a_look_at_a_rank_that_waits_for_its_worker_keeps_no_batch_alive(run):
    """A batch from a worker holds a file descriptor, which a command that the script starts would inherit."""
    run("""
        import gc, weakref
        a = start()
        def load(indices):
            time.sleep(2.5 * (rank == 0 and indices == [2]))
            return torch.ones(1)
        gc.set_threshold(10**7)
        loader = torch.utils.data.DataLoader(range(8), num_workers=1, collate_fn=load)
        batches = [weakref.ref(each) for each in a.prepare(loader)]
        a.wait_for_everyone()
        time.sleep(0.5)
        assert not any(each() is not None for each in batches)
        a.end_training()
    """).assert_healthy()


def test_no_finalizer_runs_while_another_threads_frames_are_read(run):
    """On Python 3.11 one that lets that thread return leaves the reader with freed memory."""
    run("""
        import gc
        from safe_accelerate.runtime import stacks
        class Garbage:
            def __del__(self):
                time.sleep(1e-5)
        def descend(depth):
            return descend(depth - 1) if depth else time.sleep(1e-5)
        def read():
            for number in range(4000):
                gc.collect(0), gc.set_threshold(5 + number % 55)
                garbage = Garbage()
                garbage.cycle, garbage = garbage, None
                stacks.stack_of(threading.main_thread().ident)
        (reader := threading.Thread(target=read)).start()
        while reader.is_alive():
            descend(400), descend(3)
    """, ranks=1).assert_healthy()  # fmt: skip


def test_a_script_with_its_own_group_is_not_alone(run):
    run("dist.init_process_group('gloo'); PartialState(); dist.destroy_process_group()").assert_healthy()


def test_a_rank_in_a_debugger_is_never_stopped(run):
    run("""
        import pdb
        a = start()
        if rank == 1:
            read, write = os.pipe()
            threading.Timer(7, os.write, [write, b"continue\\n"]).start()
            pdb.Pdb(stdin=os.fdopen(read), stdout=open(os.devnull, "w"), nosigint=True).set_trace()
        a.wait_for_everyone()
        a.end_training()
    """, TIMEOUT="2").assert_healthy()  # fmt: skip


@pytest.mark.parametrize("without", [0, 1])
@pytest.mark.parametrize("how", ["safe_accelerate.uninstall()", "safe_accelerate.configure(disable='model, hangs')"])
def test_a_peer_may_run_without_us(run, without, how):
    run(f"""
        if rank == {without}:
            {how}
        set_seed(0)
        a = start()
        model = a.prepare(torch.nn.Linear(2, 2))
        a.backward(model(torch.ones(2)).sum())
        if rank == {without}:
            work(5)
        a.gather(torch.ones(1))
        a.end_training()
    """, TIMEOUT="3").assert_healthy()  # fmt: skip


@pytest.mark.parametrize("last", [0, 1])
def test_the_store_may_go_with_rank_0(run, last):
    run(f"""
        a = start()
        pair = dist.new_group([1, 2])
        a.wait_for_everyone()
        if rank == {last}:
            time.sleep(4)
        if rank:
            dist.barrier(group=pair)
        a.end_training()
    """, ranks=3, store="rank 0").assert_healthy()  # fmt: skip


def test_a_job_outlives_its_store(start):
    job = start("""
        a = start()
        model = torch.nn.Linear(2, 2)
        model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        print("running")
        for step in range(30):
            time.sleep(0.1)
            a.backward(model(torch.ones(2)).sum())
            optimizer.step()
            a.gather(torch.ones(step + 1))
        a.save({}, "state.pt")
        a.end_training()
    """)
    job.wait_for("running", 2)
    job.store = None
    job.finish().assert_healthy()


def test_a_process_group_can_be_made_again(run):
    run("""
        for attempt in range(3):
            dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/{attempt}", rank=rank, world_size=2)
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2 + attempt))
            time.sleep(1.5 * rank)
            dist.barrier()
            dist.destroy_process_group()
    """).assert_healthy()


def test_a_collective_in_an_exit_handler(run):
    run("""
        import atexit
        atexit.register(lambda: (time.sleep(4), dist.barrier()) if rank else None)
        a = start()
        if rank == 0:
            dist.barrier()
    """).assert_healthy()


def test_calls_that_pair_up_by_other_routes(run):
    run("""
        from accelerate.utils import broadcast
        a = start()
        x, y = torch.ones(2), torch.ones(3, 2)
        a.gather([x, y]) if rank else (a.gather(x), a.gather(y))
        a.gather(torch.tensor(1.0) if rank else torch.ones(1))
        a.reduce(y if rank else y.view(2, 3))
        broadcast(x) if rank else dist.broadcast(x, 0)
        for step in range(600):
            size = 9 if step == 500 else 3
            a.reduce(torch.ones(size))
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0) if rank == 1 else None
        a.gather(x), a.gather(y), a.gather(x)
        a.end_training()
    """, ranks=3).assert_healthy()  # fmt: skip


def test_a_forked_child_of_a_rank_is_not_that_rank(run):
    run("""
        import multiprocessing
        a = start()
        if rank == 0:
            child = multiprocessing.get_context("fork").Process(target=lambda: (set_seed(1), a.save({}, "x.pt")))
            child.start(), child.join()
            assert child.exitcode == 0
            time.sleep(4)
        a.wait_for_everyone()
        a.end_training()
    """).assert_healthy()


def test_the_scripts_own_alarm_is_left_alone(run):
    run("""
        rang = []
        signal.signal(signal.SIGALRM, lambda *_: rang.append(True))
        signal.alarm(1)
        set_seed(0)
        time.sleep(1.5)
        assert rang
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        set_seed(0)
        assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    """, ranks=1).assert_healthy()  # fmt: skip


def test_a_backward_that_works_is_not_stuck(run):
    run("""
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(lambda _: work(7))
        start().backward(weight.sum())
    """, ranks=1, TIMEOUT="1.5").assert_healthy()  # fmt: skip


def test_observe_reports_and_leaves_the_job_alone(run):
    outcome = run("""
        a = start()
        if rank == 1:
            time.sleep(7)  # culprit
        a.wait_for_everyone()
        a.gather(torch.ones(1, dtype=torch.int32 if rank else torch.float32))  # culprit
        model = torch.nn.Linear(2, 2)
        for name in ("scale", "shift")[:: 1 - 2 * rank]:
            model.register_buffer(name, torch.ones(1))
        a.prepare(model)  # culprit
        a.end_training()
    """, TIMEOUT="2", OBSERVE="on", STRICT="on")  # fmt: skip
    outcome.assert_finished()
    assert [report["kind"] for report in outcome.reports] == ["collective_mismatch", "model_mismatch", "rank_late"]


def test_the_number_of_keys_in_the_store_is_bounded(start):
    job = start("""
        a = start()
        for step in range(1500):
            a.gather(torch.ones(step + 1))
            set_seed(step)
            a.wait_for_everyone()
        a.end_training()
    """)
    store = job.store
    job.finish().assert_healthy()
    assert store.num_keys() < 300
