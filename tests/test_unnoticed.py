"""A healthy job cannot tell that we are there: not by its threads, its output or its memory."""

import subprocess
import sys

import pytest
import torch
from harness import job_environment, needs_torch_2_6
from sweeps import differential

pytestmark = pytest.mark.teardown


def test_our_threads_are_not_listed(run):
    outcome = run("""
        import logging
        logging.basicConfig(format="%(threadName)s %(message)s")
        a = start()
        a.prepare(torch.utils.data.DataLoader(sorted(map(str, range(64)), reverse=rank == 1)))
        for _ in range(2):
            a.wait_for_everyone()
            time.sleep(1)
        assert threading.enumerate() == [threading.main_thread()] and threading.active_count() == 1
        a.end_training()
    """)
    outcome.assert_finished()
    assert outcome.report["kind"] == "data_mismatch"  # so they have logged


BLOCKED_OUTPUT = {
    "a full pipe": """
        unread, pipe = os.pipe()
        os.set_blocking(pipe, False)
        os.write(pipe, bytes(2**20))
        os.set_blocking(pipe, True)
        os.dup2(pipe, 2)
    """,
    "a log handler that never returns": """
        import logging
        logging.root.addHandler(handler := logging.Handler())
        handler.emit = lambda record: threading.Event().wait()
    """,
}


@pytest.mark.parametrize("name", BLOCKED_OUTPUT)
def test_a_warning_that_cannot_be_printed_blocks_nothing(run, name):
    outcome = run(f"""{BLOCKED_OUTPUT[name]}
        a = start()
        a.prepare(torch.utils.data.DataLoader(sorted(map(str, range(64)), reverse=rank == 1)))
        for _ in range(2):
            a.wait_for_everyone()
            time.sleep(1)
        a.end_training()
    """)
    outcome.assert_finished()
    assert outcome.report["kind"] == "data_mismatch"


def test_a_warning_that_is_stuck_in_a_log_handler_as_the_script_ends_does_not_block_the_exit(start):
    job = start("""
        import logging
        from safe_accelerate.log import say
        logging.root.addHandler(handler := logging.Handler())
        entered = threading.Event()
        handler.emit = lambda record: (entered.set(), threading.Event().wait())
        threading.Thread(target=say, args=["a warning"], daemon=True).start()  # as the watchdog does
        entered.wait()
    """, ranks=1)  # fmt: skip
    job.finish(30).assert_finished()


def test_a_warning_that_cannot_be_written_leaves_the_exit_code_alone():
    env = job_environment(SAFE_ACCELERATE_TIMOUT="1", PYTHONUNBUFFERED="")
    command = [sys.executable, "-c", "import safe_accelerate"]
    assert b"TIMOUT" in subprocess.run(command, env=env, capture_output=True, timeout=60).stderr
    with open("/dev/full", "w") as full:
        assert subprocess.run(command, env=env, stderr=full, timeout=60).returncode == 0


def test_a_job_that_can_start_no_thread_goes_on_without_ours(run):
    run("""
        threading.stack_size(2**46)
        set_seed(0)
        a = start()
        a.backward(torch.ones(1, requires_grad=True).sum())
    """, ranks=1).assert_healthy()  # fmt: skip


@pytest.mark.parametrize(
    "tokens",
    [
        "TensorDataset(torch.from_file('tokens', shared=True, size=2**26, dtype=torch.int32).view(2**16, -1))",
        "numpy.asarray(numpy.memmap('tokens', numpy.int32, 'r', shape=(2**16, 2**10)))",
    ],
    ids=["torch", "numpy"],
)
def test_a_mapped_dataset_is_not_read(run, tokens):
    run(f"""
        import numpy, psutil
        from torch.utils.data import DataLoader, TensorDataset
        a = start()
        with open("tokens", "ab") as file:
            file.truncate(2**28)
        a.prepare(DataLoader({tokens}))
        assert [each.rss for each in psutil.Process().memory_maps() if each.path.endswith("tokens")] == [0]
        a.end_training()
    """).assert_healthy()


def test_parameters_may_differ_in_their_names_alone(run):
    run("""
        a = start()
        model = torch.nn.Sequential()
        model.add_module(f"worker{rank}", torch.nn.Linear(4, 4))
        model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(12):
            a.backward(model(torch.randn(2, 4)).sum())
            optimizer.step()
        a.wait_for_everyone()
        a.end_training()
    """).assert_healthy()


def test_the_runner_leaves_the_script_as_main_for_a_late_save(run):
    run("""
        with open("saves.py", "w") as file:
            print("import atexit, pickle", "class Progress: pass", file=file, sep="\\n")
            print("atexit.register(lambda: pickle.dumps(Progress()) and print('saved'))", file=file)
        assert subprocess.check_output([sys.executable, "-m", "safe_accelerate.run", "saves.py"]) == b"saved\\n"
    """, ranks=1).assert_healthy()  # fmt: skip


@pytest.mark.parametrize("seed", range(6))
def test_a_random_job_does_as_it_does_upstream(forker, seed):
    plan = differential.make_plan(seed)
    if torch.__version__ < "2.8" and "subgroup timeout" in str(plan):
        pytest.skip("this torch does not finish the job without us either")
    result, details = differential.compare(forker, plan)
    assert result.startswith("equal"), details


def test_the_comparison_sees_a_difference(forker, monkeypatch):
    monkeypatch.setattr(forker, "env", {"SAFE_ACCELERATE_TIMEOUT": "soon"})
    assert differential.compare(forker, differential.make_plan(0) | {"ranks": 1, "steps": []})[0] == "different"


def test_a_stop_finds_the_open_files_without_breaking_another_threads_tuple(run):
    """CPython raises SystemError if something else holds a tuple that it is still building."""
    run(
        """
        from safe_accelerate.shutdown import cleanup
        errors, done = [], threading.Event()
        def build_tuples():
            while not done.is_set():
                try:
                    tuple(time.sleep(0) for _ in range(3))
                except SystemError as error:
                    errors.append(error)
        lists = [[] for _ in range(200_000)]
        (thread := threading.Thread(target=build_tuples)).start()
        (file := open("log.txt", "w")).write("kept")
        for _ in range(5):
            cleanup.flush_files()
        done.set(), thread.join()
        assert not errors and open("log.txt").read() == "kept", errors
    """,
        ranks=1,
    ).assert_healthy()


@pytest.mark.parametrize(("upstream", "searches"), [(False, 0), (True, 2)], ids=["ours", "upstream"])
def test_a_step_searches_for_no_module_and_lomo_still_works(run, upstream, searches):
    source = f"""
        import pathlib
        from unittest import mock
        from accelerate.utils import is_lomo_available
        a, weight = start(), torch.nn.Parameter(torch.ones(1))
        weight.grad, optimizer = torch.ones(1), a.prepare(torch.optim.SGD([weight], lr=1))
        optimizer.step()
        with mock.patch("importlib.util.find_spec", return_value=None) as search:
            optimizer.step()
        assert search.call_count == {searches} and weight == -1

        pathlib.Path("site/lomo_optim-1.dist-info").mkdir(parents=True)
        pathlib.Path("site/lomo_optim-1.dist-info/METADATA").write_text("Name: lomo_optim")
        pathlib.Path("site/lomo_optim.py").write_text("from torch.optim import Adam as AdaLomo, Rprop as Lomo")
        sys.path.append(os.path.abspath("site"))
        assert is_lomo_available()
        a.prepare(torch.optim.Rprop([weight])).step()  # for LOMO, accelerate's step does nothing
        assert weight == -1
    """
    run(source, ranks=1, upstream=upstream).assert_healthy()


@needs_torch_2_6
def test_no_parameter_has_a_weak_reference_that_would_keep_a_sharded_model_from_moving(run):
    run("""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        a = start()
        model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        optimizer = a.prepare(torch.optim.SGD(model.parameters(), lr=0.01))
        safe_accelerate.on_rescue(lambda: None)
        for _ in range(3):
            a.backward(model(torch.ones(4)).sum())
            optimizer.step(), optimizer.zero_grad(), a.save_state("out")
            model.to("cpu")
        a.end_training()
    """).assert_healthy()
