"""Broken jobs on NCCL, where the host runs ahead of the device and a waiting rank spins."""

import pytest
import torch

pytestmark = pytest.mark.gpu
simulated = pytest.mark.simulated
needs_hooks = pytest.mark.skipif(not hasattr(torch.distributed.ProcessGroup, "register_pre_hook"), reason="no hooks")

SHORT = 6  # a timeout
GROUPS = """
groups, value = [dist.new_group(), dist.new_group()], ones(4)
for group in groups:
    dist.all_reduce(value, group=group)
torch.cuda.synchronize()
"""
# Each fault is on rank 1. A line marked `innocent` is where a host blocks, and must not be named.
PROVABLE = {
    "gather on one rank": (
        """
        if rank == 1:
            total = a.gather(ones(1024))  # culprit
            total.sum().item()  # innocent
        """,
        "called gather alone",
    ),
    "loader on one rank": ("if rank == 1: next(iter(loader))  # culprit", "shuffled DataLoader alone"),
    "forward on one rank": (
        """
        if rank == 1:
            scores = model(ones(8, 64))  # culprit
            scores.cpu()  # innocent
        """,
        "unwrap_model",
    ),
    "host runs ahead into the barrier": ("if rank == 1: dist.all_reduce(ones(2**20))  # culprit", "same order"),
    "one more backward": (
        "loss = model(ones(8, 64)).sum()\nif rank == 1: a.backward(loss)  # culprit",
        "number of batches",
    ),
    "one more plain backward": (
        """
        loss = model(ones(8, 64)).sum()
        if rank == 1:
            loss.backward()  # culprit
            (2 * ones(3).requires_grad_()).sum().backward()  # innocent
            loss.item()  # innocent
        """,
        "number of batches",
    ),
    "behind a long queue": (
        """
        torch.cuda._sleep(4 * SECOND)
        a.reduce(ones(4))  # innocent
        if rank == 1:
            dist.all_gather_into_tensor(ones(12), ones(4))  # culprit
        """,
        "",
    ),
    "after a send": (
        """
        if rank < 2:
            (dist.recv if rank else dist.send)(ones(4), 1 - rank)
        if rank == 1:
            a.gather(ones(1024))  # culprit
        """,
        "called gather alone",
    ),
    "shapes differ": ("a.gather(ones(5 + (rank == 1)))  # culprit", "different shapes"),
    "sizes differ in a raw call": ("dist.all_reduce(ones(5 + (rank == 1)))  # culprit", "different sizes"),
    "ring of barriers": (
        "pair = dist.new_group([0, 1])\nif rank < 2: dist.barrier(pair)\nif rank == 1: dist.barrier(pair)  # culprit",
        "",
    ),
    "ring through synchronize": (
        GROUPS + "if rank == 1:\n    dist.all_reduce(value, group=groups[0], async_op=True)  # culprit\n"
        "    torch.cuda.synchronize()  # innocent",
        "",
    ),
}
RINGS_ON_A_STREAM = {
    "groups in another order": """
for group in groups[:: -1 if rank == 1 else 1]:
    dist.all_reduce(value, group=group)  # culprit
value.sum().item()  # innocent
""",
    "a group that the others skip": """
if rank == 1:
    dist.all_reduce(value, group=groups[0])  # culprit
    value.sum().item()  # innocent
""",
}


def assert_proved(outcome, kind="collective_mismatch"):
    outcome.assert_stopped(kind, [1])
    assert "deadlock found" in outcome.report["summary"] or kind != "collective_mismatch"
    assert not [row for row in outcome.report["ranks"] if "innocent" in row.get("source", "")], outcome.output


@pytest.mark.parametrize("name", PROVABLE)
@pytest.mark.core
def test_a_mismatch_is_proved_and_its_own_line_named(job, name):
    source, advice = PROVABLE[name]
    assert_proved(outcome := job(source, spin="on one rank" in name))
    assert advice in outcome.report["advice"], outcome.output


@needs_hooks
@pytest.mark.parametrize("name", RINGS_ON_A_STREAM)
def test_a_ring_on_a_stream_is_proved(job, name):
    assert_proved(job(GROUPS + RINGS_ON_A_STREAM[name]))


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("a.prepare(torch.nn.Linear(2, 2 + (rank == 1)))  # culprit", "model_mismatch"),
        ("if rank == 1: sys.exit()", "rank_exited"),
        ("if rank == 1: 1 / 0  # culprit", "rank_exited"),
        ("if rank == 1: os.kill(os.getpid(), signal.SIGKILL)", "rank_exited"),
    ],
)
def test_another_provable_fault(job, source, kind):
    assert_proved(job(source), kind)


@pytest.mark.parametrize(
    "source", [PROVABLE["gather on one rank"][0], GROUPS + RINGS_ON_A_STREAM["groups in another order"]]
)
@pytest.mark.upstream
def test_upstream_alone_hangs(job, source):
    assert job(source, after_fault=4, upstream=True).hung


@pytest.mark.core
def test_the_first_collective_differs(job):
    assert_proved(job('print("FAULT NOW")\nif rank == 1: a.gather(ones(1024)).sum().item()  # culprit', before=""))


@simulated
def test_a_broadcast_that_ended_on_its_root_is_still_named(job):
    source = "if rank == 1: dist.broadcast(ones(4), 1)  # culprit"
    assert_proved(job(source, env={"SIMULATED_ROOT_BUFFER": 64}))


@simulated
def test_a_host_that_is_blocked_inside_nccl_is_seen_to_wait(job):
    source = "if rank == 1: dist.reduce_scatter_tensor(ones(1), ones(3))  # culprit"
    assert_proved(job(source, env={"SIMULATED_RUNTIME_CONNECT": 1}))


@simulated
def test_all_hosts_are_blocked_inside_nccl(job):
    source = "dist.reduce(ones(4), 0) if rank == 1 else dist.reduce_scatter_tensor(ones(1), ones(3))  # culprit"
    assert_proved(job(source, env={"SIMULATED_RUNTIME_CONNECT": 1}))


def test_a_group_that_one_rank_splits_off_alone(job):
    first = "dist.init_process_group('nccl', device_id=torch.device('cuda', int(os.environ['LOCAL_RANK'])))"
    assert_proved(job("if rank == 1: dist.split_group(split_ranks=[[0, 1]])  # culprit", first=first))


AT_THE_TIMEOUT = {
    "idle": ("if rank == 1: threading.Event().wait()  # culprit", "rank_late", [1], "asleep"),
    "frozen": ("if rank == 1: ctypes.PyDLL(None).sleep(14)", "rank_frozen", [1], "No Python runs"),
    "a kernel hangs": (
        "value = ones(4)\nif rank == 1: torch.cuda._sleep(10**13)\nvalue.sum().item()  # culprit",
        "rank_late",
        [1],
        "kernel",
    ),
    "a kernel hangs before a collective": (
        "if rank == 1: torch.cuda._sleep(10**13)\ntotal = a.reduce(ones(64))  # culprit\ntotal.sum().item()",
        "transport_fault",
        [],
        "kernel",
    ),
    "groups in another order, with waits": (
        GROUPS + "for group in groups[:: -1 if rank == 1 else 1]:\n"
        "    dist.all_reduce(value, group=group, async_op=True).wait()  # culprit\nvalue.sum().item()",
        "collective_mismatch",
        [1],
        "different orders",
    ),
    "a receive is never answered, and a later send is": (
        """
        for turn in range(2):
            if rank == 0 and turn == 0:
                dist.send(ones(4), 1)
            elif rank == 1:
                arrival = dist.irecv(value := ones(4), 0)  # culprit
                dist.isend(ones(4), 2).wait()
                arrival.wait()
                value.sum().item()
        if rank == 2:
            dist.recv(ones(4), 1), dist.recv(ones(4), 1)
        """,
        "collective_mismatch",
        None,
        "",
    ),
}


@pytest.mark.parametrize("name", AT_THE_TIMEOUT)
def test_a_fault_that_cannot_be_proved_ends_at_the_timeout(job, name):
    source, kind, suspects, advice = AT_THE_TIMEOUT[name]
    outcome = job(source, TIMEOUT=SHORT, spin="kernel" in name)
    outcome.assert_stopped(kind, suspects)
    assert advice in outcome.report["advice"], outcome.output


def test_a_subgroups_own_timeout_gets_a_report_since_no_script_could_catch_it(job):
    source = f"""
    group = dist.new_group(timeout=timedelta(seconds={SHORT}))
    dist.barrier(group)
    if rank == 1:
        threading.Event().wait()  # culprit
    dist.barrier(group)
    """
    job(source, ranks=2).assert_stopped("rank_late", [1])


@pytest.mark.parametrize(
    "collective", ["a.wait_for_everyone()", "torch.ops._c10d_functional.all_reduce(ones(4), 'sum', '0').sum().item()"]
)
def test_rank_0_never_comes_to_the_first_collective(job, collective):
    source = f'print("FAULT NOW")\nif rank == 0: threading.Event().wait()  # culprit\n{collective}  # culprit'
    job(source, ranks=2, before="", TIMEOUT=SHORT).assert_stopped("rank_late", [0])


def test_a_teardown_after_an_error_is_watched(job):
    source = """
    try:
        rank and threading.Event().wait()  # culprit
        dist.all_reduce(ones(4))
        raise ValueError
    finally:
        dist.destroy_process_group()
    """
    job(source, ranks=2, TIMEOUT=SHORT).assert_stopped("rank_late", [1])


@pytest.mark.core
def test_a_rank_that_crashes_with_a_collective_queued_still_ends(job):
    source = "if rank:\n    os._exit(0)\ndist.all_reduce(ones(4))\nraise ValueError"
    assert not job(source, ranks=2, TIMEOUT=SHORT).hung


def test_a_batch_of_sends_that_hangs_ends_no_later_than_upstream(job):
    source = """
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, value := ones(4), 1 - rank)]):
        work.wait()
    value.sum().item()
    """
    outcome = job(source, ranks=2, timeout=2 * SHORT)
    assert not outcome.hung and all(outcome.codes), outcome.output


@simulated
@pytest.mark.parametrize("machine", ["SIMULATED_GPU_IS_SHARED", "SIMULATED_MIG", "SIMULATED_GPU_BLOCKING_SYNC"])
def test_a_hung_kernel_is_no_work_on_other_machines_either(job, machine):
    source = AT_THE_TIMEOUT["a kernel hangs"][0]
    job(source, ranks=2, TIMEOUT=SHORT, env={machine: 1}, spin=True).assert_stopped("rank_late", [1])


@simulated
def test_a_rank_whose_watchdog_blocks_in_the_driver_is_not_blamed(job, backend):
    source = """
    if rank == 1:
        threading.Event().wait()  # culprit
    ones(2**24)
    dist.all_reduce(ones(4))
    torch.cuda.empty_cache() if rank == 0 else torch.cuda.synchronize()
    """
    outcome = job(source, TIMEOUT=SHORT, env={"SIMULATED_CONTEXT_LOCK": 1}, ignoring=[0])
    outcome.assert_stopped("rank_late", [1])
    assert ("GPU driver" in outcome.report["ranks"][0]["state"]) == (backend == "ProcessGroupNCCL")


LINK_DIES = """
import simulator
if rank == 1:
    simulator.break_link(with_error=True)
total = a.reduce(ones(4))  # culprit
total.sum().item()
print("went on")
"""


@simulated
def test_a_link_that_dies_is_reported_before_torch_aborts(job):
    outcome = job(LINK_DIES, ranks=2)
    outcome.assert_stopped("transport_fault", [])
    assert outcome.codes == [75, 75] and "asynchronous error" in outcome.report["backend_error"]
    assert "went on" not in outcome.output


@simulated
def test_a_peer_that_dies_on_another_host_is_named(job):
    first = "from safe_accelerate.system import processes; processes.pid_namespace = lambda: f'host{rank}'"
    source = "if rank == 1: os.kill(os.getpid(), signal.SIGKILL)\na.reduce(ones(4)).sum().item()  # culprit"
    job(source, first=first, env={"SIMULATED_NETWORK": 1}).assert_stopped("rank_exited", [1])


def test_replicas_drift(job):
    outcome = job("for _ in range(8):\n    step(model.module)", ranks=2)
    outcome.assert_finished()
    assert outcome.report["kind"] == "replica_drift" and "unwrapped model" in outcome.report["advice"]


@simulated
def test_gpu_models_that_round_differently_are_no_finding(job):
    source = "model.module[0].bias.data += rank * 1e-7\nfor _ in range(8):\n    step()"
    job(source, ranks=2, first="os.environ['SIMULATED_GPU_NAME'] = f'Model {rank}'", STRICT=1).assert_healthy()
