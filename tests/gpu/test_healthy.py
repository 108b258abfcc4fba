"""Jobs on NCCL that are slow or unusual, and correct."""

import pytest
import torch

pytestmark = pytest.mark.gpu
simulated = pytest.mark.simulated

SHORT = 6  # a timeout, which each slow rank outlasts
HEALTHY = {
    "sampling, with the host nearly always in one line": """
        value = ones(4)
        for _ in range(20 * (rank == 0)):
            torch.cuda._sleep(SECOND // 2)
            value.max().item()
    """,
    "working on the host": "work(10 * (rank == 1))",
    "working on another thread": """
        worker = threading.Thread(target=work, args=[10 * (rank == 1)])
        worker.start()
        worker.join()
    """,
    "groups in another order, on streams of their own": """
        groups, value = [dist.new_group(), dist.new_group()], ones(4)
        for group in groups:
            dist.all_reduce(value, group=group)
        torch.cuda._sleep(4 * SECOND)
        works = [dist.all_reduce(ones(4), group=group, async_op=True) for group in groups[:: 1 - 2 * rank]]
        torch.cuda.synchronize()
    """,
    "a gloo barrier between the halves of a collective": """
        side, other = dist.new_group(backend="gloo"), dist.new_group()
        dist.all_reduce(ones(4), group=other)
        if rank == 0:
            dist.all_reduce(ones(4), group=other)
            time.sleep(4)
        dist.barrier(side)
        if rank == 1:
            dist.all_reduce(ones(4), group=other)
    """,
    "two threads on the two backends of one group": """
        both = dist.new_group(backend="cpu:gloo,cuda:nccl")
        dist.all_reduce(ones(1), group=both)
        if rank == 0:
            saving = dist.all_reduce(torch.ones(1), group=both, async_op=True)
        torch.cuda._sleep(4 * SECOND)
        dist.all_reduce(ones(2), group=both)
        dist.all_reduce(ones(3), group=both)
        (dist.all_reduce(torch.ones(1), group=both, async_op=True) if rank else saving).wait()
    """,
    "a call that the backend refuses, on one rank": """
        if rank == 0:
            try:
                dist.all_reduce(ones(4).long(), dist.ReduceOp.BAND)
            except (RuntimeError, ValueError):
                pass
        torch.cuda._sleep(4 * SECOND)
        dist.all_reduce(ones(2))
        dist.all_reduce(ones(3))
    """,
    "async": """
        if rank == 0:
            time.sleep(3)
        pending = dist.all_reduce(ones(4), async_op=True)
        if rank == 1:
            time.sleep(4)
        pending.wait()
    """,
    "a barrier meets an all-reduce": "time.sleep(4 * rank); dist.barrier() if rank else dist.all_reduce(ones(1))",
    "graph capture": """
        graph, values = torch.cuda.CUDAGraph(), ones(4)
        with torch.cuda.graph(graph):
            time.sleep(2)
            dist.all_reduce(values)
        for _ in range(3):
            time.sleep(2 * rank)
            graph.replay()
        assert values.tolist() == [8] * 4
        del graph
        assert "CUDA graph" in safe_accelerate.status()["hangs.numbering"]
    """,
    "graphs that the ranks capture unequally": """
        graphs = [torch.cuda.CUDAGraph() for _ in range(1 + rank)]
        for graph in graphs:
            with torch.cuda.graph(graph):
                dist.all_reduce(ones(4))
        for length in range(1, 4):
            time.sleep(rank)
            a.gather(ones(length))
        assert safe_accelerate.status()["hangs.operations"] == "on"
        del graph, graphs
    """,
    "sends": """
        for _ in range(2):
            time.sleep(2 * rank)
            (dist.recv if rank else dist.send)(ones(2**22), 1 - rank)
            torch.cuda.synchronize()
            time.sleep(2 * (1 - rank))
            both = [dist.P2POp(op, ones(2**20), 1 - rank) for op in (dist.isend, dist.irecv)]
            for pending in dist.batch_isend_irecv(both):
                pending.wait()
            step()
    """,
    "uneven collectives": """
        time.sleep(3 * rank)
        from accelerate.utils import gather_object
        dist.all_gather([ones(3), ones(5)], ones(3 + 2 * rank))
        dist.all_to_all_single(ones(2 + 2 * rank), ones(3), [1 + rank] * 2, [1, 2])
        with dist._coalescing_manager(device=a.device):
            dist.all_reduce(ones(3))
            dist.all_reduce(ones(5))
        assert len(gather_object(["x" * 99 * rank])) == 2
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
def test_healthy(job, name):
    job(HEALTHY[name], ranks=2, after_fault=None, TIMEOUT=SHORT, spin="sampling" in name).assert_healthy()


QUEUE_WORK = """
value = ones(4)
def queue_work():
    for _ in range(20):
        torch.cuda._sleep(SECOND // 2)
        value.add_(1)
"""
ON_THE_GPU_ALONE = {
    "in one sync": "if rank == 0:\n    queue_work()\n    torch.cuda.synchronize()",
    "before a collective that all have queued": "queue_work()\na.reduce(value).sum().item()",
    "before a send that both have queued": """
(dist.recv if rank else dist.send)(ones(1), 1 - rank)
rank and queue_work()
(dist.recv if rank else dist.send)(ones(1), 1 - rank)
""",
    "in backward": """
loss = (ones(1).requires_grad_() * 2).sum()
queue_work()
loss.register_hook(lambda gradient: torch.cuda.synchronize())
a.backward(loss)
""",
}


@simulated
@pytest.mark.parametrize("name", ON_THE_GPU_ALONE)
def test_kernels_that_keep_finishing_are_work(job, name):
    job(QUEUE_WORK + ON_THE_GPU_ALONE[name], ranks=2, TIMEOUT=SHORT, spin=name == "in one sync").assert_healthy()


def test_a_collective_may_be_queued_behind_a_wait_for_a_working_rank(job):
    source = f"""
    pair, value = dist.new_group([1, 2]), ones(4)
    for seconds in (0, {SHORT + 4}):
        rank or work(seconds)
        dist.all_reduce(value)
        rank and dist.all_reduce(value, group=pair)
        value.sum().item()
    """
    job(source, TIMEOUT=SHORT).assert_healthy()


def test_a_captured_send_is_no_wait(job):
    source = f"""
    (exchange := dist.recv if rank else dist.send)(value := ones(4), 1 - rank)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        exchange(value, 1 - rank)
    graph.replay()
    torch.cuda.synchronize()
    time.sleep({SHORT + 6})
    """
    job(source, ranks=2, timeout=SHORT).assert_healthy()


@simulated
def test_without_nvml_a_host_that_keeps_returning_from_its_syncs_is_working(job):
    source = HEALTHY["sampling, with the host nearly always in one line"]
    job(source, ranks=2, TIMEOUT=SHORT, env={"SIMULATED_MIG": 1}, spin=True).assert_healthy()


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_one_rank_saves_after_the_other_has_left(job, slow_rank):
    source = f"if rank == {slow_rank}:\n    work(3)\n    a.save_model(model, 'model')\n"
    job(source + "dist.destroy_process_group()", ranks=2, after="").assert_healthy()


@pytest.mark.parametrize("env", [{}, {"TORCH_FR_BUFFER_SIZE": 0, "TORCH_NCCL_TRACE_BUFFER_SIZE": 0}])
@pytest.mark.core
def test_a_host_leaves_while_its_peer_is_slow_in_the_last_backward(job, env):
    source = """
    layers = torch.nn.Sequential(*[torch.nn.Linear(32, 32) for _ in range(4)])
    ddp = torch.nn.parallel.DistributedDataParallel(layers.to(a.device), bucket_cap_mb=0.001)
    for turn in range(3):
        if turn == 2 and rank == 0:
            layers[1].weight.register_hook(lambda gradient: time.sleep(4))
        a.backward(ddp(ones(8, 32)).sum())
    a.end_training()
    """
    outcome = job(source, ranks=2, after="", env=env)
    outcome.assert_finished()
    assert not outcome.reports


FIRST_COLLECTIVES = {
    "of the job": "",
    "of a subgroup": "a.wait_for_everyone()\ngroup = dist.new_group(timeout=timedelta(seconds=TIMEOUT))\n",
}


@pytest.mark.parametrize("name", FIRST_COLLECTIVES)
def test_rank_0_works_past_the_timeout_before_the_first_collective(job, name):
    source = f"""group = None\n{FIRST_COLLECTIVES[name]}
work(13 * (rank == 0))
dist.all_reduce(ones(1), group=group)
torch.cuda.synchronize()
time.sleep(1)
assert dist.distributed_c10d._get_default_store().timeout == timedelta(seconds=TIMEOUT)
"""
    job(source, ranks=2, timeout=9, before="").assert_healthy()


@pytest.mark.upstream
def test_upstream_kills_that_job(job):
    outcome = job(
        "work(13 * (rank == 0))",
        ranks=2,
        timeout=9,
        before="",
        after_fault=None,
        upstream=True,
        ignoring=[0],
        env={"TORCH_NCCL_DUMP_ON_TIMEOUT": 0, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100},
    )
    assert all(outcome.codes), outcome.output


@pytest.mark.parametrize("make", ["dist.new_group([0, 1])", "dist.split_group(split_ranks=[[0, 1]])"])
def test_a_rank_outside_a_new_group_works_past_the_timeout(job, make):
    first = "dist.init_process_group('nccl', device_id=torch.device('cuda', int(os.environ['LOCAL_RANK'])))"
    job(f"work(10 * (rank == 2))\n{make}", first=first, TIMEOUT=SHORT).assert_healthy()


@simulated
def test_a_slow_start_of_nccl_outlasts_the_timeout(job):
    job("", ranks=2, TIMEOUT=3, env={"SIMULATED_START_SECONDS": 8}).assert_healthy()


@simulated
def test_a_script_that_has_asked_to_survive_errors_is_left_to(job):
    source = """
    import simulator
    simulator.break_link(with_error=True)
    dist.all_reduce(ones(4), async_op=True)
    time.sleep(4 if rank else 10)  # it outlives its peer too
    os._exit(0)
    """
    # After an error, torch holds up new collectives for four times its wait for a dump.
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 0, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100}
    outcome = job(source, ranks=2, env=env)
    outcome.assert_finished()
    assert not outcome.reports


@simulated
def test_such_a_script_is_stopped_at_the_timeout_if_it_hangs_for_a_dead_peer(job):
    source = """
    import simulator
    simulator.break_link()
    if rank:
        time.sleep(1)
        os._exit(0)
    dist.all_reduce(ones(4))
    torch.cuda.synchronize()
    """
    outcome = job(source, ranks=2, TIMEOUT=6, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": 0})
    assert (outcome.codes[0], outcome.report["kind"], outcome.report["suspects"]) == (75, "rank_exited", [1])


def test_the_recorders_status_may_be_read_while_groups_start(job):
    source = """
    from safe_accelerate.compat import flight_recorder as recorder
    name, sizes, done = recorder.name_for(dist.group.WORLD._get_backend(a.device)), set(), threading.Event()
    def read():
        while not done.is_set():
            sizes.add(len(recorder.status(name)))
    (reader := threading.Thread(target=read)).start()
    sys.setswitchinterval(1e-4)
    for _ in range(100):
        dist.all_reduce(ones(1), group=dist.new_group())
    done.set()
    reader.join()
    assert len(sizes) > 20
    """
    job(source, ranks=2).assert_healthy()


def test_status_says_what_is_off(job):
    source = "assert not [state for state in safe_accelerate.status().values() if state.startswith('off')]"
    job(source, ranks=2).assert_healthy()
    source = "time.sleep(3 * rank); step(); assert 'BLOCKING_WAIT' in safe_accelerate.status()['hangs.recorder']"
    job(source, ranks=2, env={"TORCH_NCCL_BLOCKING_WAIT": 1}).assert_healthy()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it cannot compile a collective")
def test_our_hooks_and_guards_add_no_compiled_graph(job):
    source = """
    groups, graphs = [dist.new_group(), dist.new_group()], []
    def reduce(value):
        return dist.all_reduce(value, group=groups[0], async_op=True).wait()  # a graph break
    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def train(value):
        loss = (value * 2).sum()
        loss.backward()
        reduce(value.grad)
        return value.grad + 1
    for _ in range(3):
        train(ones(4).requires_grad_())
    print(f"checksum {rank} {len(graphs)}")
    """
    ours, upstream = (job(source, ranks=2, upstream=arm) for arm in (False, True))
    ours.assert_same_bits(upstream)


@pytest.mark.core
def test_the_same_bits_and_random_streams(job):
    source = """
        import hashlib
        for _ in range(12):
            step()
        torch.cuda.synchronize()  # On a simulated GPU, a queued randn has yet to draw from the CPU's generator.
        tensors = [*model.parameters(), torch.get_rng_state(), torch.cuda.get_rng_state()]
        bits = b"".join(each.detach().cpu().numpy().tobytes() for each in tensors)
        print(f"checksum {rank} {hashlib.sha256(bits).hexdigest()}\\n", end="")
    """
    job(source, ranks=2, STRICT=1).assert_same_bits(job(source, ranks=2, upstream=True))
