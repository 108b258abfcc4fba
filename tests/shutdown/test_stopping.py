"""What happens between the verdict and the exit."""

import gzip
import json

import pytest

pytestmark = pytest.mark.teardown
HANG = "a.gather(torch.ones(1)) if rank == 0 else a.wait_for_everyone()"


def test_callbacks_run_on_every_rank_before_any_exits(run):
    outcome = run(f"""
        @safe_accelerate.on_failure
        def broken(report):
            raise ValueError("a bad callback")
        @safe_accelerate.on_failure
        def slow(report):
            time.sleep(5 * rank)
            print("callback", rank, report.kind, threading.current_thread() is threading.main_thread(), peer.status())
        safe_accelerate.on_failure(lambda: print("no argument", rank))
        import psutil
        a = start()
        peer = psutil.Process(int(a.gather(torch.tensor([os.getpid()]))[0]))
        {HANG}
    """)
    outcome.assert_stopped("collective_mismatch")
    for rank in (0, 1):
        assert f"callback {rank} collective_mismatch False" in outcome.output
        assert f"no argument {rank}" in outcome.output
    assert "zombie" not in outcome.output


def test_a_loop_that_swallows_errors_does_not_outlive_the_verdict(run):
    outcome = run(f"""
        a = start()
        while True:
            try:
                {HANG}
            except RuntimeError:
                time.sleep(0.01)
    """)
    outcome.assert_stopped("collective_mismatch")
    assert outcome.codes == [70, 70]


def test_a_save_that_holds_the_gil_finishes_before_any_rank_exits(run):
    outcome = run("""
        import psutil
        a = start()
        pids = a.gather(torch.tensor([os.getpid()])).tolist()
        class Slow:
            def __reduce__(self):
                ctypes.PyDLL(None).sleep(9)
                print("peers", {psutil.Process(pid).status() == "zombie" for pid in pids})
                return dict, ()
        if rank == 0:
            a.save(Slow(), "state.pt")
        a.gather(torch.ones(1)) if rank == 1 else a.wait_for_everyone()
    """, ranks=3)  # fmt: skip
    outcome.assert_stopped("collective_mismatch")
    assert "peers {False}" in outcome.output
    assert (outcome.folder / "state.pt").stat().st_size


def test_a_rank_that_wakes_after_the_store_has_gone_adds_no_second_report(run):
    outcome = run(
        """
        a = start()
        a.wait_for_everyone()
        if rank == 2:
            sys.exit()
        if rank == 1:
            ctypes.PyDLL(None).sleep(9)
        a.wait_for_everyone()
    """,
        ranks=3,
        store="rank 0",
    )
    outcome.assert_stopped("rank_exited", [2])
    assert outcome.codes == [70, 70, 0]


def test_loader_workers_and_other_children_end_with_their_rank(run):
    run(f"""
        a = start()
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
        child = subprocess.Popen(["sleep", "600"])
        {HANG}
    """).assert_stopped("collective_mismatch")


def test_the_report_is_complete_and_holds_no_secrets(run):
    outcome = run(f"""
        import logging
        logging.basicConfig(filename="job.log")
        a = start()
        password = "hunter" + "2"
        {HANG}  # \x1b[2J
    """, env={"SLURM_JOB_ID": "47/11", "API_KEY": "hunter2"})  # fmt: skip
    outcome.assert_stopped("collective_mismatch", [])
    (path,) = (outcome.folder / "safe_accelerate_reports").iterdir()
    assert path.name.endswith("-job47_11.json")
    assert outcome.report["schema"] == 1
    assert [(each["rank"], each["device"][:3]) for each in outcome.report["ranks"]] == [(0, "cpu"), (1, "cpu")]
    assert all(each["host"] for each in outcome.report["ranks"])
    assert "hunter2" not in json.dumps(outcome.report)
    printed = outcome.output[outcome.output.index("safe_accelerate: ") : outcome.output.index("Full report")]
    assert "\x1b" not in printed


def test_an_unwritable_report_folder_does_not_hide_the_report(run):
    outcome = run(f"a = start(); {HANG}", REPORT_DIR="train.py/reports")
    assert outcome.codes == [70, 70]
    assert "ranks disagree" in outcome.output
    assert "could not be saved" in outcome.output


def test_finally_blocks_and_exit_handlers_run_and_open_files_are_flushed(run):
    outcome = run("""
        import atexit
        atexit.register(print, "exit handler", rank)
        a = start(timeout=4)
        (metrics := open(f"metrics {rank}", "w")).write("loss")
        try:
            time.sleep(600) if rank else dist.all_reduce(torch.ones(1))
        finally:
            time.sleep(3)
            print("finally", rank)
    """)
    outcome.assert_stopped("rank_late", [1])
    assert {"finally 0", "exit handler 0", "exit handler 1"} <= set(outcome.output.splitlines())
    assert [path.read_text() for path in outcome.folder.glob("metrics *")] == ["loss", "loss"]


def test_clean_up_that_hangs_does_not_outlive_its_deadline(run):
    run(f"""
        import atexit
        atexit.register(time.sleep, 600)
        a = start()
        try:
            {HANG}
        finally:
            time.sleep(600 * rank)
    """).assert_stopped("collective_mismatch")


def test_a_compressed_file_that_is_open_is_left_whole(run):
    outcome = run(f"""
        import gzip
        a = start()
        print("step 1", file=(log := gzip.open(f"{{rank}}.gz", "wt")))
        {HANG}
    """)
    outcome.assert_stopped("collective_mismatch")
    assert gzip.decompress((outcome.folder / "1.gz").read_bytes()) == b"step 1\n"


@pytest.mark.parametrize(
    ("fault", "kind"), [(HANG, "collective_mismatch"), ("a.prepare(torch.nn.Linear(2, 2 + rank))", "model_mismatch")]
)
def test_a_callback_that_cannot_save_leaves_the_last_checkpoint(run, fault, kind):
    outcome = run(f"""
        from accelerate.utils import ProjectConfiguration
        a = start(project_config=ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=1))
        a.prepare(torch.nn.Linear(2, 2))
        a.save_state()
        a.wait_for_everyone()
        safe_accelerate.on_failure(lambda: a.save_state())
        {fault}
    """)
    outcome.assert_stopped(kind)
    assert (outcome.folder / "out/checkpoints/checkpoint_0/model.safetensors").exists()


def test_training_stands_still_while_callbacks_run(run):
    outcome = run("""
        a = start()
        pair = dist.new_group([0, 1])
        (weight := torch.zeros(1)).grad = torch.ones(1)
        optimizer = torch.optim.SGD([weight], 1)
        @safe_accelerate.on_failure
        def save():
            before = weight.item()
            time.sleep(1)
            print(rank, "has trained:", before != 0, "goes on:", weight.item() != before)
        while rank == 2:
            optimizer.step()
            time.sleep(0.001)
        dist.barrier(pair) if rank else dist.all_reduce(torch.ones(9), group=pair)
    """, ranks=3)  # fmt: skip
    outcome.assert_stopped("collective_mismatch")
    assert "2 has trained: True goes on: False" in outcome.output
