"""The guards on real NCCL, where the host runs ahead of the device and a waiting rank spins."""

import textwrap

import pytest
from conftest import PRELUDE
from harness.gpus import start_on_gpus

pytestmark = pytest.mark.gpu

START = """
a = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=TIMEOUT))])
assert dist.get_backend() == "nccl"
size, ones = a.num_processes, lambda *shape: torch.ones(shape, device=a.device)
"""
TRAIN = """
set_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
loader = torch.utils.data.DataLoader(range(12), shuffle=True)
model, optimizer, loader = a.prepare(model, torch.optim.SGD(model.parameters(), 0.01), loader)
def step(through=model):
    a.backward(through(torch.randn(8, 64, device=a.device) + rank).sin().sum())
    optimizer.step()
    optimizer.zero_grad()
for _ in range(3):
    step()
a.wait_for_everyone()
print("FAULT NOW")
"""
END = """
a.wait_for_everyone()
torch.cuda.synchronize()
dist.destroy_process_group()
"""


@pytest.fixture
def run(script, tmp_path_factory):
    def run(source, ranks=3, timeout=60, before=TRAIN, after=END, after_fault=45, **env):
        path = script(f"TIMEOUT = {timeout}" + START + before + textwrap.dedent(source) + after, prelude=PRELUDE)
        env.setdefault("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))  # one probe serves many tests
        outcome = start_on_gpus(path, ranks, env).finish(seconds=150, after_fault=after_fault)
        if "SAFE_ACCELERATE" not in env:
            outcome.assert_names_culprits(path)
        return outcome

    return run


PROVABLE = {
    "gather on one rank": ("if rank == 1: a.gather(ones(1024)).sum().item()  # culprit", "collective_mismatch"),
    "loader on one rank": ("if rank == 1: next(iter(loader))  # culprit", "collective_mismatch"),
    "forward on one rank": ("if rank == 1: model(ones(8, 64)).sum().item()  # culprit", "collective_mismatch"),
    "host runs ahead": (
        "if rank == 1:\n    dist.all_reduce(ones(2**20))  # culprit\n    ones(3) + 1",
        "collective_mismatch",
    ),
    "one more backward": (
        "loss = model(ones(8, 64)).sum()\nif rank == 1: a.backward(loss)  # culprit",
        "collective_mismatch",
    ),
    "shapes differ": ("a.gather(ones(5 + (rank == 1)))  # culprit", "collective_mismatch"),
    "models differ": ("a.prepare(torch.nn.Linear(2, 2 + (rank == 1)))  # culprit", "model_mismatch"),
    "ring": (
        "pair = dist.new_group([0, 1])\nif rank < 2: dist.barrier(pair)\nif rank == 1: dist.barrier(pair)  # culprit",
        "collective_mismatch",
    ),
    "rank returns": ("if rank == 1: sys.exit()", "rank_exited"),
    "rank raises": ("if rank == 1: 1 / 0  # culprit", "rank_exited"),
    "rank is killed": ("if rank == 1: os.kill(os.getpid(), signal.SIGKILL)", "rank_exited"),
}


@pytest.mark.parametrize("name", PROVABLE)
def test_a_provable_fault_does_not_wait_for_the_timeout(run, name):
    source, kind = PROVABLE[name]
    run(source).assert_stopped(kind, [1])


def test_upstream_alone_hangs(run):
    assert run(PROVABLE["gather on one rank"][0], after_fault=10, SAFE_ACCELERATE="0").hung


def test_the_first_collective_differs(run):
    source = 'print("FAULT NOW")\nif rank == 1: a.gather(ones(1024)).sum().item()  # culprit'
    run(source, before="").assert_stopped("collective_mismatch", [1])


def test_an_idle_rank_is_late(run):
    run("if rank == 1: threading.Event().wait()  # culprit", timeout=15).assert_stopped("rank_late", [1])


def test_a_rank_never_comes_to_the_first_collective(run):
    source = 'print("FAULT NOW")\nif rank == 1: threading.Event().wait()  # culprit'
    run(source, before="", timeout=15).assert_stopped("rank_late", [1])


def test_a_rank_freezes(run):
    outcome = run("if rank == 1: ctypes.PyDLL(None).sleep(25)", timeout=15)
    outcome.assert_stopped("rank_frozen", [1])


def test_a_device_that_stops_is_not_the_scripts_fault(run):
    source = "if rank == 1: torch.cuda._sleep(10**12)\na.reduce(ones(64)).sum().item()  # culprit"
    run(source, ranks=2, timeout=15).assert_stopped("transport_fault", [])


def test_replicas_drift(run):
    outcome = run("for _ in range(8):\n    step(model.module)", ranks=2)
    outcome.assert_finished()
    assert outcome.report["kind"] == "replica_drift"


HEALTHY = {
    "working on the GPU past the timeout": """
        until, matrix = time.time() + 22 * (rank == 1), ones(4096, 4096)
        while time.time() < until:
            (matrix @ matrix).sum().item()
    """,
    "working on the host past the timeout": "work(22 * (rank == 1))",
    "async": """
        if rank == 0:
            time.sleep(7)
        pending = dist.all_reduce(ones(4), async_op=True)
        if rank == 1:
            time.sleep(9)
        pending.wait()
    """,
    "a barrier meets an all-reduce": "time.sleep(4 * rank); dist.barrier() if rank else dist.all_reduce(ones(1))",
    "graph capture": """
        graph, values = torch.cuda.CUDAGraph(), ones(4)
        with torch.cuda.graph(graph):
            time.sleep(6)
            dist.all_reduce(values)
        for _ in range(3):
            time.sleep(2 * rank)
            graph.replay()
        assert values.tolist() == [8] * 4
        del graph
    """,
    "sends": """
        for _ in range(2):
            time.sleep(3 * rank)
            (dist.recv if rank else dist.send)(ones(2**22), 1 - rank)
            torch.cuda.synchronize()
            time.sleep(3 * (1 - rank))
            both = [dist.P2POp(op, ones(2**20), 1 - rank) for op in (dist.isend, dist.irecv)]
            for pending in dist.batch_isend_irecv(both):
                pending.wait()
            step()
    """,
    "uneven collectives": """
        time.sleep(3 * rank)
        dist.all_gather([ones(3), ones(5)], ones(3 + 2 * rank))
        dist.all_to_all_single(ones(2 + 2 * rank), ones(3), [1 + rank] * 2, [1, 2])
        with dist._coalescing_manager(device=a.device):
            dist.all_reduce(ones(3))
            dist.all_reduce(ones(5))
        assert len(accelerate.utils.gather_object(["x" * 99 * rank])) == 2
    """,
    "groups of both backends": """
        groups = dist.new_group(backend="gloo"), dist.new_group(), dist.new_group(backend="cpu:gloo,cuda:nccl")
        for number, group in enumerate(groups):
            time.sleep(3 * (rank == number % 2))
            dist.all_reduce(ones(4), group=group)
            dist.barrier(group)
    """,
    "uneven inputs joined": """
        with a.join_uneven_inputs([model], even_batches=False):
            for _ in range(1 + 2 * rank):
                time.sleep(2)
                step()
    """,
    "loader workers": """
        for batch in a.prepare(torch.utils.data.DataLoader(range(8), num_workers=2, pin_memory=True)):
            a.gather_for_metrics(batch)
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(run, name):
    run(HEALTHY[name], ranks=2, timeout=15, before="import accelerate" + TRAIN, after_fault=None).assert_healthy()


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_one_rank_saves_after_the_other_has_left(run, slow_rank):
    source = f"if rank == {slow_rank}:\n    work(5)\n    a.save_model(model, 'model')\n"
    run(source + "dist.destroy_process_group()", ranks=2, after="").assert_healthy()


def test_a_rank_works_before_the_first_collective(run):
    run("work(8 * rank)", ranks=2, before="", SAFE_ACCELERATE_TIMEOUT="4").assert_healthy()


def test_blocking_wait(run):
    run("time.sleep(7 * rank); step()", ranks=2, TORCH_NCCL_BLOCKING_WAIT="1").assert_healthy()


def test_the_same_bits_and_random_streams(run):
    source = """
        import hashlib
        for _ in range(12):
            step()
        tensors = [*model.parameters(), torch.get_rng_state(), torch.cuda.get_rng_state()]
        bits = b"".join(each.detach().cpu().numpy().tobytes() for each in tensors)
        print(f"checksum {rank} {hashlib.sha256(bits).hexdigest()}\\n", end="")
    """
    run(source, ranks=2, SAFE_ACCELERATE_STRICT="1").assert_same_bits(run(source, ranks=2, SAFE_ACCELERATE="0"))
