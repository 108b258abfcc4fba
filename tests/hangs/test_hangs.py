"""Faults beyond jobs/faults: other routes into a hang, and the advice that each gets."""

import re
import sys

import pytest
from harness import Forker, free_port, launch, needs_recorder

BUG, RETRY = 70, 75
MODEL = "a = start(); model = a.prepare(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))"
STEP = "a.backward(model(torch.randn(8, 4)).sum())"


@pytest.mark.parametrize(
    "route",
    [
        "a.wait_for_everyone()",
        "PartialState().wait_for_everyone()",
        "import accelerate.utils; accelerate.utils.wait_for_everyone()",
        "with a.main_process_first(): pass",
    ],
)
def test_every_route_to_a_barrier_raises_with_the_report(run, route):
    outcome = run(f"""
        a = start()
        if rank == 0:
            threading.Event().wait()  # culprit
        try:
            {route}  # culprit
        except safe_accelerate.SafeAccelerateError as error:
            print("caught", error.report["kind"], error.report.suspects)
    """, TIMEOUT="2")  # fmt: skip
    outcome.assert_stopped("rank_late", [0])
    assert "caught rank_late [0]" in outcome.output
    assert outcome.codes == [RETRY, 0]  # rank 1 has caught it, and rank 0 idles on


@pytest.mark.parametrize(
    ("alone", "then", "advice"),
    [
        ("next(iter(loader))", "a.wait_for_everyone()", "leave this loader out of prepare()"),
        ("model(torch.randn(8, 4))", "a.wait_for_everyone()", "unwrap_model(model)"),
        ("a.gather_for_metrics(torch.ones(1))", "a.wait_for_everyone()", "Gather on all ranks"),
        ("a.wait_for_everyone()", "a.gather(torch.ones(1))", "one branch"),
    ],
)
def test_advice_fits_what_one_rank_did_alone(run, alone, then, advice):
    outcome = run(f"""
        {MODEL}
        loader = a.prepare(torch.utils.data.DataLoader(range(12), shuffle=True))
        for _ in range(3):
            {STEP}
        if rank == 0:
            {alone}  # culprit
        {then}  # culprit
    """, ranks=3)  # fmt: skip
    outcome.assert_stopped("collective_mismatch", [0])
    assert advice in outcome.report["advice"]
    assert outcome.codes == [BUG] * 3


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("norm", ["Identity", "BatchNorm1d"])
def test_unequal_batch_counts(run, ranks, norm):
    outcome = run(f"""
        {MODEL.replace("BatchNorm1d", norm)}
        for _ in range(4 + (rank == 1)):
            {STEP}  # culprit
        a.wait_for_everyone()  # culprit
    """, ranks=ranks)  # fmt: skip
    outcome.assert_stopped("collective_mismatch", [1] if ranks == 3 else [])
    assert "unequal batch counts" in outcome.report["advice"]


def test_a_sharded_save_on_one_rank(run):
    outcome = run("""
        a = start()
        class Sharded(torch.nn.Linear):
            def state_dict(self):
                return {"weight": a.gather(self.weight.data)}
        if rank == 0:
            a.save_model(Sharded(2, 2), "out")
        a.wait_for_everyone()  # culprit
    """, ranks=3)  # fmt: skip
    outcome.assert_stopped("collective_mismatch", [0])
    assert "saved or loaded state alone" in outcome.report["advice"]


def test_an_extra_barrier_is_found_among_legitimate_branches_and_helpers(run):
    outcome = run(f"""
        {MODEL.replace("BatchNorm1d", "Identity")}
        def sync():
            a.wait_for_everyone()
        for step in range(12):
            if rank == 0:
                sync()
            else:
                sync()
            if step == 4 and rank == 0:
                sync()  # culprit
        {STEP}
    """)  # fmt: skip
    outcome.assert_stopped("collective_mismatch")
    assert outcome.report["advice"].count("train.py:") == 2  # the helper's line and that one call of it


@pytest.mark.parametrize(
    "ring",
    [
        "dist.barrier(group=groups[rank])",
        "dist.recv(torch.ones(1), 1 - rank)",
        pytest.param("dist.recv(torch.ones(1), 1) if rank == 0 else a.wait_for_everyone()", marks=needs_recorder),
        "dist.new_group([0, 1]) if rank == 0 else a.wait_for_everyone()",
    ],
)
def test_a_ring_is_proved(run, ring):
    outcome = run(f"""
        a = start()
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        {ring}  # culprit
    """)
    outcome.assert_stopped("collective_mismatch", [])
    assert "wait for each other" in outcome.report["summary"]


def test_a_mismatch_in_a_subgroup_stops_the_ranks_outside_it(run):
    outcome = run("""
        a = start()
        trio = dist.new_group([1, 2, 3])
        if rank == 3:
            dist.broadcast(torch.ones(1), 1, group=trio)  # culprit
        elif rank:
            dist.all_reduce(torch.ones(1), group=trio)  # culprit
        work(80)
    """, ranks=4)  # fmt: skip
    outcome.assert_stopped("collective_mismatch", [3])


@needs_recorder
def test_the_line_of_an_async_collective_is_where_it_began(run):
    outcome = run("""
        a = start()
        if rank == 0:
            pending = dist.all_reduce(torch.ones(1), async_op=True)  # culprit
            pending.wait()
        a.wait_for_everyone()  # culprit
    """)
    outcome.assert_stopped("collective_mismatch")


def test_the_root_of_a_chain_of_waits_is_blamed(run):
    outcome = run("""
        a = start()
        pair = dist.new_group([1, 2])
        if rank == 2:
            threading.Event().wait()  # culprit
        if rank:
            dist.barrier(group=pair)  # culprit
        if rank < 2:
            a.wait_for_everyone()  # culprit
    """, ranks=3, TIMEOUT="3")  # fmt: skip
    outcome.assert_stopped("rank_late", [2])


def test_prepare_on_one_rank(run):
    outcome = run("""
        a = start()
        if rank == 0:
            a.prepare(torch.nn.Linear(2, 2))  # culprit
        a.wait_for_everyone()  # culprit
    """, ranks=3)  # fmt: skip
    outcome.assert_stopped("collective_mismatch", [0])
    assert "prepared a model alone" in outcome.report["advice"]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        ("a.gather(torch.ones((2, 3) if odd else (3, 2)))", "[2, 3]"),
        ("a.gather_for_metrics({'x': torch.ones(1), 'y': [torch.ones(5 + odd)]})", "pad_across_processes"),
        ("a.reduce(torch.ones(2, dtype=torch.float64 if odd else torch.float32))", "float64"),
        ("broadcast(torch.ones(7 + odd))", "[8]"),
        ("broadcast(torch.ones(7), from_process=odd)", "from_process"),
    ],
)
def test_unlike_tensors_never_reach_the_backend(run, call, says):
    outcome = run(f"""
        from accelerate.utils import broadcast
        a, odd = start(), int(rank == 1)
        {call}  # culprit
        time.sleep(60)  # one rank may get through a broadcast
    """, ranks=3)  # fmt: skip
    outcome.assert_stopped("collective_mismatch")
    # The two ranks that a broadcast leaves behind are a tie.
    assert outcome.report["suspects"] in ([[1], []] if "broadcast" in call else [[1]])
    assert says in outcome.output
    assert outcome.codes == [BUG] * 3


def test_tensors_are_still_checked_after_some_ranks_have_used_send(run):
    outcome = run(
        """
        a = start()
        dist.send(torch.ones(1), 1) if rank == 0 else rank == 1 and dist.irecv(torch.ones(1), 0).wait()
        a.gather(torch.ones(3 + (rank == 0)))  # culprit
    """,
        ranks=3,
    )
    outcome.assert_stopped("collective_mismatch", [0])
    assert outcome.codes == [BUG] * 3


def test_a_short_last_batch_is_caught_in_a_loop_too_tight_to_check_every_call(run):
    outcome = run("""
        a = start()
        for step in range(1500):
            a.gather(torch.ones(5 if step == 1499 and rank == 1 else 8))  # culprit
    """, ranks=3)  # fmt: skip
    outcome.assert_stopped("collective_mismatch", [1])


@pytest.mark.parametrize("store", ["launcher", "rank 0"])
@pytest.mark.parametrize(
    ("leave", "code", "says"),
    [
        ("sys.exit()", BUG, "leave together"),
        ("a.end_training(); work(4); sys.exit()", BUG, "leave together"),
        ("raise KeyError('no such ' + 'label')", BUG, "KeyError: 'no such label'"),
        ("os.kill(os.getpid(), signal.SIGKILL)", RETRY, "killed"),
    ],
)
@pytest.mark.teardown
def test_a_rank_that_leaves_is_named_and_the_backends_error_is_kept(run, store, leave, code, says):
    outcome = run(f"""
        {MODEL}
        for step in range(9):
            if step == 5 and rank == 0:
                {leave}
            a.reduce(torch.ones(1))  # culprit
    """, ranks=3, store=store)  # fmt: skip
    outcome.assert_stopped("rank_exited", [0])
    assert says in outcome.report["summary"] + outcome.report["advice"]
    assert outcome.codes[1:] == [code, code]
    if "SIGKILL" in leave:
        assert re.search(r"SafeAccelerateError: rank_exited: .*gloo", outcome.output)
        assert "gloo" in outcome.report["backend_error"]


@pytest.mark.teardown
def test_an_error_from_an_unguarded_collective_still_gets_a_report(run):
    outcome = run("""
        a = start()
        if rank == 1:
            time.sleep(0.5)
            os._exit(3)
        dist.all_reduce(torch.ones(1))  # culprit
    """)
    outcome.assert_stopped("rank_exited", [1])
    assert outcome.codes == [RETRY, 3]


@pytest.mark.parametrize("cleanup", ["finally: a.end_training()", "except RuntimeError: sys.exit(1)"])
@pytest.mark.teardown
def test_clean_up_after_an_unguarded_error_does_not_hide_the_report(run, cleanup):
    outcome = run(f"""
        a = start()
        if rank == 1:
            os._exit(3)
        try: dist.all_reduce(torch.ones(1))  # culprit
        {cleanup}
    """)
    outcome.assert_stopped("rank_exited", [1])


@pytest.mark.teardown
def test_a_crash_behind_a_thread_that_keeps_the_process_alive(script):
    path = script("""
        a = start()
        if rank == 1:
            threading.Thread(target=time.sleep, args=[600]).start()
            raise KeyError("no such label")  # culprit
        a.wait_for_everyone()
    """)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    outcome = launch([["env", f"RANK={rank}", sys.executable, path] for rank in range(2)], path.parent, shared).finish()
    outcome.assert_stopped("rank_exited", [1])
    outcome.assert_names_culprits(path)
    assert outcome.codes == [BUG, BUG]


@needs_recorder
@pytest.mark.teardown
def test_a_rank_that_leaves_with_a_collective_pending_is_still_watched(run):
    outcome = run("""
        a = start(timeout=4)
        if rank == 1:
            threading.Event().wait()  # culprit
        dist.all_reduce(torch.ones(1), async_op=True)
        a.end_training()
    """)
    outcome.assert_stopped("rank_late", [1])


def test_an_earlier_process_groups_history_is_forgotten(run):
    outcome = run("""
        for attempt in range(2):
            dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/{attempt}", rank=rank, world_size=2)
            if attempt == 0:
                dist.all_reduce(torch.ones(1))
            elif rank == 0:
                dist.barrier()  # culprit
            dist.destroy_process_group()
    """)
    outcome.assert_stopped("rank_exited", [1])


@pytest.mark.teardown
def test_the_backends_own_timeout_gets_a_report(run):
    outcome = run("""
        a = start(timeout=4)
        if rank == 1:
            work(60)
        dist.recv(torch.ones(1), 1)  # culprit
    """)  # fmt: skip
    outcome.assert_stopped("rank_late", [1])
    assert "Timed out" in outcome.report["backend_error"]


@pytest.mark.parametrize("store", ["launcher", "rank 0"])
@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_joins(run, store, absent):
    outcome = run(f"""
        if rank == {absent}:
            sys.exit()
        Accelerator(cpu=True)  # culprit
    """, ranks=3, store=store, TIMEOUT="3")  # fmt: skip
    outcome.assert_stopped("rank_late", [absent])
    assert "never joined" in outcome.report["advice"]


def test_a_rank_that_works_for_ever_ends_at_max_wait(run):
    outcome = run("""
        a = start()
        if rank == 1:
            work(600)
        a.wait_for_everyone()  # culprit
    """, TIMEOUT="2", MAX_WAIT="6")  # fmt: skip
    outcome.assert_stopped("rank_late", [1])
    assert "MAX_WAIT" in outcome.report["advice"]


@pytest.mark.parametrize(
    "idling",
    [
        "while True: print('still here'); time.sleep(0.05)",
        "with safe_accelerate.patience(2): time.sleep(600)",
        "subprocess.run(['sleep', '600'])",
        "while open(sys.executable, 'rb', 0).read(8000): time.sleep(0.1)",
    ],
)
def test_idling_is_not_work(run, idling):
    outcome = run(f"""
        a = start()
        if rank == 1:
            {idling}  # culprit
        a.wait_for_everyone()
    """, TIMEOUT="3")  # fmt: skip
    outcome.assert_stopped("rank_late", [1])


SPIN = "lock = ctypes.c_int(0); libc = ctypes.CDLL(None); libc.pthread_spin_init(ctypes.byref(lock), 0)"


def test_a_spinning_driver_is_not_work(run):
    outcome = run(f"""
        {SPIN}
        a = start()
        libc.pthread_spin_lock(ctypes.byref(lock))
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(lambda _: libc.pthread_spin_lock(ctypes.byref(lock)))
        a.backward(weight.sum())  # culprit
    """, ranks=1, TIMEOUT="3")  # fmt: skip
    outcome.assert_stopped("stuck_call", [0])


def test_a_backward_that_holds_the_gil_shows_its_stack(run):
    outcome = run("""
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(lambda _: ctypes.PyDLL(None).sleep(600))
        start().backward(weight.sum())
    """, ranks=1, TIMEOUT="1")  # fmt: skip
    assert outcome.codes == [-14]
    assert "in backward" in outcome.output


def test_the_timeout_holds_when_the_store_is_gone(start):
    job = start("""
        a = start(timeout=5)
        a.wait_for_everyone()
        print("running")
        if rank == 2:
            time.sleep(600)
        a.wait_for_everyone()
    """, ranks=3)  # fmt: skip
    job.wait_for("running", 3)
    job.store = None
    outcome = job.finish(ignoring=[2])
    outcome.assert_stopped("rank_late", [])
    assert "store is gone" in outcome.report["summary"]


def test_the_recorder_is_called_on_only_where_it_records(run):
    run("""
        from safe_accelerate.compat import flight_recorder as recorder
        a = start()
        a.wait_for_everyone()
        records = recorder._dump_function("gloo") is not None and bool(recorder.status("gloo"))
        assert records == (safe_accelerate.status()["hangs.recorder"] == "on")
        a.end_training()
    """).assert_healthy()


@pytest.fixture(scope="module")
def unrecorded():
    return Forker(env={"TORCH_FR_BUFFER_SIZE": "0"})


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("a.gather(torch.ones(1))", "collective_mismatch"), ("sys.exit()", "rank_exited"), (STEP, "collective_mismatch")],
)
def test_without_the_recorder_the_guards_still_see_it(unrecorded, script, fault, kind):
    path = script(f"""
        {MODEL.replace("BatchNorm1d", "Identity")}
        print(safe_accelerate.status()["hangs.recorder"])
        if rank == 1:
            {fault}
        a.wait_for_everyone()  # culprit
    """)
    outcome = unrecorded.start(path, path.parent, 3, {"SAFE_ACCELERATE_TIMEOUT": "5"}).finish()
    outcome.assert_stopped(kind, [1])
    outcome.assert_names_culprits(path)
    assert "off: " in outcome.output


SUSPEND_THE_HOST = """
        a = start()
        a.wait_for_everyone()
        if rank == 0:
            os.system(f"kill -STOP {os.getpid()}; sleep 4; kill -CONT {os.getpid()}")
        time.sleep(0.5 * bool(rank))
"""


def test_shapes_are_compared_though_the_stores_host_was_suspended(run):
    outcome = run(SUSPEND_THE_HOST + "        a.gather(torch.ones(3 + (rank == 0)))  # culprit", store="rank 0")
    outcome.assert_stopped("collective_mismatch", [])


@pytest.mark.parametrize("operation", ["gather", "reduce"])
def test_a_new_shape_is_compared_with_a_peer_that_skips_its_check(run, operation):
    outcome = run(f"""
        a = start()
        for step in range(1000):
            if step == 300:  # a peer that is slow once must not end the checks
                time.sleep(4.5 * (rank == 0))
                a.gather(torch.ones(9))
            a.{operation}(torch.ones(3 + (rank == 2 and step == 900)))  # culprit
    """, ranks=3)  # fmt: skip
    outcome.assert_stopped("collective_mismatch", [2])
    assert re.search("different (shapes|sizes)", outcome.report["advice"])


def test_a_suspended_host_is_no_fault(run):
    run(SUSPEND_THE_HOST + "        a.gather(torch.ones(3)); a.end_training()", store="rank 0").assert_healthy()


def test_a_frozen_rank_is_not_given_the_step_of_an_old_snapshot(run):
    outcome = run("""
        a = start()
        model, optimizer = a.prepare(it := torch.nn.Linear(2, 2), torch.optim.SGD(it.parameters()))
        for step in range(9):
            time.sleep(0.5 * (step == 2))
            if step == 6 and rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            a.backward(model(torch.ones(2)).sum()), optimizer.step()
    """, TIMEOUT=3, ignoring=[1])  # fmt: skip
    assert outcome.report["kind"] == "rank_frozen" and outcome.report["ranks"][1]["step"] is None, outcome.output
    assert outcome.report["step"] == 6
