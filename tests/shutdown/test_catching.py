"""What upstream lets a script catch stays catchable, and a script's own error is never taken for a fault."""

import pytest
import torch
from harness import needs_recorder, needs_torch_2_8

pytestmark = pytest.mark.teardown
BOTH = [pytest.param(False, id="ours"), pytest.param(True, id="upstream", marks=pytest.mark.upstream)]
RECOVERIES = {
    "a timeout": """
        a = start(timeout=4)
        a.wait_for_everyone()
        try:
            time.sleep(7) if rank else a.wait_for_everyone()
        except RuntimeError as error:
            print("caught", "Timed out" in str(error))
            time.sleep(2)
    """,
    "a peer that left": """
        a = start()
        a.wait_for_everyone()
        try:
            rank or a.gather(torch.ones(1))
        except RuntimeError as error:
            print("caught True")
            time.sleep(2)
        a.end_training()
    """,
    "a start-up that failed": """
        try:
            rank or start(timeout=3)
        except RuntimeError as error:
            print("caught True")
            time.sleep(1)
    """,
    "a timeout, and then a new group": """
        a = start(timeout=4)
        a.wait_for_everyone()
        try:
            time.sleep(7) if rank else a.wait_for_everyone()
        except RuntimeError:
            print("caught True")
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        dist.all_reduce(total := torch.ones(1))
        dist.barrier()
        assert total == 2
        dist.destroy_process_group()
    """,
    "a timeout on work that is polled": """
        a = start(timeout=4)
        a.wait_for_everyone()
        if rank:
            time.sleep(9)
        else:
            barrier = dist.barrier(async_op=True)
            while not barrier.is_completed():
                time.sleep(0.1)
            try:
                barrier.wait()
            except RuntimeError:
                print("caught True")
    """,
    "a timeout in a plain backward": """
        a = start(timeout=4)
        loss = (model := a.prepare(torch.nn.Linear(2, 2)))(torch.ones(2)).sum()
        try:
            time.sleep(7) if rank else loss.backward()
        except RuntimeError as error:
            print("caught", "Timed out" in str(error))
    """,
    "a timeout in prepare": """
        a = start(timeout=4)
        a.wait_for_everyone()
        try:
            time.sleep(7) if rank else a.prepare(torch.nn.Linear(2, 2))
        except RuntimeError as error:
            print("caught", "Timed out" in str(error))
    """,
    "a timeout, and then a wait on a group with a longer one": """
        a = start(timeout=4)
        patient = dist.new_group(timeout=timedelta(minutes=5))
        try:
            time.sleep(12) if rank else a.wait_for_everyone()
        except RuntimeError:
            print("caught True")
        dist.barrier(patient)
    """,
    "a timeout in a child that then exits well": """
        def train():
            a = start(timeout=4)
            a.wait_for_everyone()
            try:
                time.sleep(7) if rank else a.wait_for_everyone()
            except RuntimeError:
                sys.exit(0)
        (child := torch.multiprocessing.get_context("fork").Process(target=train)).start()
        child.join()
        print("caught", child.exitcode == 0)
        assert child.exitcode == 0
    """,
    "a subgroup's timeout in backward": """
        a = start()
        a.wait_for_everyone()
        group = dist.new_group(timeout=timedelta(seconds=4))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
        loss = model(torch.ones(2)).sum()
        try:
            time.sleep(8) if rank else a.backward(loss)
        except RuntimeError:
            print("caught True")
        a.wait_for_everyone()
        a.end_training()
    """,
    "a start-up that failed, and then a save alone": """
        from accelerate.utils import ProjectConfiguration
        try:
            rank or dist.init_process_group("gloo", timeout=timedelta(seconds=3))
        except RuntimeError:
            os.environ["WORLD_SIZE"] = "1"
            del os.environ["RANK"], os.environ["LOCAL_RANK"]
            a = start(project_config=ProjectConfiguration("out", automatic_checkpoint_naming=True))
            a.prepare(torch.nn.Linear(2, 2))
            print("caught", bool(os.listdir(a.save_state())))
    """,
}


@pytest.mark.parametrize("upstream", BOTH)
@pytest.mark.parametrize("name", RECOVERIES)
def test_a_rank_that_catches_the_error_is_left_to_finish(run, name, upstream):
    (outcome := run(RECOVERIES[name], upstream=upstream)).assert_finished()
    assert "caught True" in outcome.output


@pytest.mark.parametrize("wait", ["dist.barrier()", "time.sleep(7) if rank else dist.barrier()"], ids=["ok", "late"])
def test_a_destroyed_group_gives_its_port_up(run, wait):
    run(f"""
        import contextlib, socket
        dist.init_process_group("gloo", timeout=timedelta(seconds=4))
        dist.barrier()
        with contextlib.suppress(RuntimeError):
            {wait}
        time.sleep(1.5)
        dist.destroy_process_group()
        with socket.socket() as probe:
            assert rank or probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"])))
    """, store="rank 0").assert_finished()  # fmt: skip


@needs_recorder
def test_a_timeout_that_accelerate_filled_in_does_not_lengthen_the_scripts(run):
    run("""
        dist.init_process_group("gloo", timeout=timedelta(seconds=4))
        a = Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")])
        threading.Event().wait() if rank else a.wait_for_everyone()
    """).assert_stopped("rank_late", [1])


@pytest.mark.parametrize("then", ["a.wait_for_everyone()", "dist.all_reduce(torch.ones(1))", "time.sleep(600)"])
def test_it_is_stopped_if_it_needs_the_group_again_or_idles(run, then):
    run(f"""
        a = start()
        a.wait_for_everyone()
        while rank == 0:
            try:
                a.gather(torch.ones(1))
            except RuntimeError:
                try:
                    {then}
                except RuntimeError:
                    time.sleep(0.1)
    """, TIMEOUT=3).assert_stopped("rank_exited", [1])  # fmt: skip


@pytest.mark.parametrize("upstream", BOTH)
@pytest.mark.skipif("2.7" <= torch.__version__ < "2.8", reason="on torch 2.7 this job hangs without us too")
def test_a_collective_that_nobody_waits_for_may_fail(run, upstream):
    run("""
        a = start()
        a.wait_for_everyone()
        time.sleep(1) if rank else dist.all_reduce(torch.ones(1), async_op=True)
        a.end_training()
    """, upstream=upstream).assert_finished()  # fmt: skip


@pytest.mark.parametrize("upstream", BOTH)
@needs_torch_2_8  # Earlier releases raise no error here.
def test_a_rank_may_catch_the_error_of_a_store_that_has_gone(run, upstream):
    outcome = run("""
        import psutil
        a = start()
        host = a.gather(torch.tensor([os.getpid()]))[0].item()
        while rank and psutil.pid_exists(host):
            time.sleep(0.1)
        try:
            rank and dist.new_group([1])
        except RuntimeError as error:
            print("caught", isinstance(error, dist.DistNetworkError))
            time.sleep(2)
    """, store="rank 0", upstream=upstream)  # fmt: skip
    outcome.assert_finished()
    assert "caught True" in outcome.output


def test_the_scripts_own_error_may_read_like_the_backends(run):
    run("""
        def hook(gradient):
            raise RuntimeError(text)
        a = start()
        (weight := torch.ones(1, requires_grad=True)).register_hook(hook)
        for text in ("Socket Timeout", "[gloo/transport/tcp/pair.cc] Connection closed by peer"):
            try:
                a.backward(weight.sum())
            except RuntimeError as error:
                assert str(error) == text
            a.wait_for_everyone()
        a.end_training()
    """).assert_healthy()


@needs_recorder
def test_a_group_with_no_timeout_takes_the_scripts_longer_one(run):
    source = """
        a = start(timeout=900)
        a.wait_for_everyone()
        dist.distributed_c10d.default_pg_timeout = timedelta(seconds=3)
        group = dist.new_group()
        time.sleep(5 * rank)
        dist.barrier(group)
        a.end_training()
    """
    run(source).assert_healthy()
    assert "Timed out" in run(source, upstream=True).output


@needs_recorder
@pytest.mark.parametrize("wait", ["dist.all_reduce(torch.ones(1), group=group)", "dist.new_group()"])
def test_a_group_with_no_timeout_takes_the_scripts_shorter_one(run, wait):
    run(f"""
        a = start(timeout=4)
        group = dist.new_group()
        if rank == 1:
            threading.Event().wait()  # culprit
        {wait}  # culprit
    """).assert_stopped("rank_late", [1])


def test_a_note_on_an_error_does_not_take_its_place_in_the_report(run):
    outcome = run("""
        a = start()
        if rank == 1:
            (error := ValueError("a bad sample")).__notes__ = ["while reading shard 7"]
            raise error  # culprit
        a.wait_for_everyone()
    """)
    assert "ValueError: a bad sample" in str(outcome.report)


def test_a_rank_whose_wait_is_ended_before_it_has_heard_of_the_stop_raises_our_error(run):
    outcome = run("""
        a = start()
        validation = a.prepare(torch.utils.data.DataLoader(range(8), shuffle=True))
        try:
            a.wait_for_everyone() if rank else next(iter(validation))
        except RuntimeError as error:
            print("ours:", isinstance(error, safe_accelerate.SafeAccelerateError))
    """, store="torchrun")  # fmt: skip
    outcome.assert_stopped("collective_mismatch")
    assert outcome.output.count("ours: True") == 2, outcome.output
