"""The link probe and its cures, in whole jobs. Unless a test takes `backend`, it runs on this torch's default."""

import os
import signal
import time

import psutil
import pytest
from harness import free_port
from harness.gpus import selecting

pytestmark = [pytest.mark.gpu, pytest.mark.simulated, pytest.mark.usefixtures("probes")]

# Its result is checked against the same arithmetic in one process.
TRAIN = """
accelerator = Accelerator()
torch.manual_seed(rank)  # so the weights must really be broadcast
model = torch.nn.Linear(512, 512)
torch.manual_seed(0)
reference, batches = torch.nn.Linear(512, 512), torch.randn(4, accelerator.num_processes, 8, 512)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
for batch in batches:
    accelerator.backward(model(batch[rank].to(accelerator.device)).square().mean())
    reference(batch).square().mean().backward()
    for each in (optimizer, torch.optim.SGD(reference.parameters(), lr=1.0)):
        each.step()
        each.zero_grad()
torch.testing.assert_close(model.module.state_dict(), reference.state_dict(), check_device=False)
cures = sorted(name for name in os.environ if name.startswith("NCCL_") and name != "NCCL_SOCKET_IFNAME")
print(f"trained on {dist.get_backend()} and {accelerator.state.backend} with {cures}")
accelerator.end_training()
"""
UNCHANGED = "trained on nccl and nccl with []"
WITHOUT_P2P = "trained on nccl and nccl with ['NCCL_P2P_DISABLE']"
# Tests of the last rungs rule out the first.
EARLY_RUNGS_PINNED = {
    "NCCL_P2P_DISABLE": "0",
    "NCCL_CUMEM_ENABLE": "1",
    "NCCL_CUMEM_HOST_ENABLE": "1",
    "NCCL_SHM_DISABLE": "0",
}


def link(fault, needs="NCCL_P2P_DISABLE"):
    return {"SIMULATED_LINK_FAULT": fault, "SIMULATED_LINK_NEEDS": needs}


def assert_unchanged(outcome, ranks=2):
    outcome.assert_healthy()
    assert outcome.output.count(UNCHANGED) == ranks, outcome.output


def assert_repaired(outcome, ranks=2):
    outcome.assert_finished()
    assert outcome.output.count(WITHOUT_P2P) == ranks, outcome.output
    assert outcome.output.count("export NCCL_P2P_DISABLE=1") == 1
    assert outcome.report["kind"] == "transport_fault" and "likely cost" in outcome.report["advice"]
    assert not outcome.leftovers


def cache_files(tmp_path):
    return list(tmp_path.glob("cache/safe_accelerate/*"))


@pytest.mark.parametrize("fault", ["hang", "oneway", "corrupt"])
@pytest.mark.upstream
def test_upstream_alone_fails(start, fault):
    source = TRAIN.replace("Accelerator()", 'Accelerator(); print("FAULT NOW")')
    outcome = start(source, env=link(fault), upstream=True).finish(after_fault=3)
    assert "FAULT NOW" in outcome.output and outcome.output.count("trained") < 2 and set(outcome.codes) != {0}


def test_two_jobs_share_a_cache_and_a_dying_link_drops_it(start, run, probes, tmp_path):
    for job in [start(TRAIN) for _ in range(2)]:
        assert_unchanged(job.finish(150))
        assert [path.name for path in job.folder.iterdir()] == ["train.py"]
    assert len(cache_files(tmp_path)) == 1
    probed = len(probes.pids)

    dies = """
    from simulator import break_link
    accelerator = Accelerator()
    accelerator.wait_for_everyone()
    break_link()
    accelerator.wait_for_everyone()  # culprit
    """
    outcome = run(dies, TIMEOUT=3)
    outcome.assert_stopped("transport_fault", [])
    assert outcome.codes == [75, 75]
    assert len(probes.pids) == probed >= 2
    assert not cache_files(tmp_path)


def test_a_link_that_hangs_is_repaired_even_with_a_short_timeout(start, backend):
    fault, store = ("hang", "rank 0") if backend == "ProcessGroupNCCL" else ("oneway", "launcher")
    source = TRAIN.replace("Accelerator()", "Accelerator(); safe_accelerate.configure(timeout=600)")
    outcome = start(source, env=link(fault) | selecting(backend), store=store, PROBE_TIMEOUT=4, TIMEOUT=3).finish(170)
    assert_repaired(outcome)
    assert [each["result"] for each in outcome.report["tried"]] == ["timeout", "passed", "timeout"]


def test_a_repair_is_remembered_and_keeps_the_weights_off_the_link(start, run, probes):
    env = link("corrupt") | {"SIMULATED_LINK_LEAST_BYTES": 100_000}
    first = start(TRAIN, ranks=3, env=env).finish(150)
    assert_repaired(first, ranks=3)
    assert "16 MiB delivered wrong values on ranks 1-2" in first.output
    two_models = """
from simulator import counters
for _ in range(2):
    Accelerator().prepare(torch.nn.Linear(256, 256))
assert counters.collective_bytes < 4096
"""
    second = run(two_models + TRAIN, ranks=3, env=env)
    assert_repaired(second, ranks=3)
    assert second.report["cached"] and len(probes.pids) == 6


def test_a_verdict_that_only_one_rank_holds_is_not_trusted(run, probes, tmp_path):
    (tmp_path / "a file").touch()
    unwritable_on_rank_1 = f"if rank: os.environ['XDG_CACHE_HOME'] = '{tmp_path}/a file'"
    for _ in range(2):
        assert_unchanged(run(unwritable_on_rank_1 + TRAIN))
    assert len(probes.pids) == 4


def test_gloo_is_the_last_resort_and_holds_for_a_second_group(start, probes):
    again = """
assert os.environ["NCCL_P2P_DISABLE"] == "0"
if dist.is_initialized():
    dist.destroy_process_group()
dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{os.environ['SECOND_PORT']}", rank=rank, world_size=2)
assert dist.get_backend() == "gloo"
dist.barrier()
dist.destroy_process_group()
"""
    env = link("corrupt") | {"NCCL_IB_DISABLE": "0", "SECOND_PORT": free_port()} | EARLY_RUNGS_PINNED
    outcome = start(TRAIN + again, env=env, store="rank 0").finish(150)
    outcome.assert_finished()
    assert outcome.output.count("trained on gloo and gloo") == 2 and len(probes.pids) == 4
    assert "export SAFE_ACCELERATE_TRANSPORT=gloo" in outcome.report["advice"]
    assert "you set them yourself: NCCL_P2P_DISABLE" in outcome.report["advice"]


def test_across_machines_it_stops_and_names_the_setting(run, tmp_path):
    source = """
    import socket
    socket.gethostname = lambda: f"host{rank}"
    Accelerator()  # culprit
    """
    outcome = run(source, env=link("corrupt", "NCCL_IB_DISABLE") | EARLY_RUNGS_PINNED)
    outcome.assert_stopped("transport_fault")
    assert outcome.codes == [75, 75] and "export NCCL_IB_DISABLE=1" in outcome.output
    assert [row["host"] for row in outcome.report["ranks"]] == ["host0", "host1"]
    assert not cache_files(tmp_path)


def test_a_sharded_job_is_not_moved_to_gloo_and_every_callback_runs(run):
    source = """
    safe_accelerate.on_failure(lambda report: print(f"callback for {report.kind}"))
    PartialState()  # culprit
    """
    env = link("corrupt") | {"NCCL_IB_DISABLE": "0", "ACCELERATE_USE_FSDP": "true"} | EARLY_RUNGS_PINNED
    outcome = run(source, env=env, store="rank 0")
    outcome.assert_stopped("transport_fault")
    assert "FSDP needs NCCL" in outcome.output and outcome.output.count("callback for transport_fault") == 2


def test_a_cold_start_is_not_taken_for_a_broken_link(start, probes, tmp_path):
    outcome = start(TRAIN, env={"PROBE_COLD": tmp_path}, PROBE_TIMEOUT=5).finish(170)
    outcome.assert_finished()
    assert outcome.output.count(UNCHANGED) == 2 and not outcome.reports and len(probes.pids) >= 6


def test_a_slow_start_of_nccl_is_waited_for(start, probes, backend):
    env = {"SIMULATED_START_SECONDS": 7, "SIMULATED_LINK_NEEDS": "NCCL_P2P_DISABLE", "SIMULATED_LINK_FAULT": "none"}
    outcome = start(TRAIN, env=env | selecting(backend), PROBE_TIMEOUT=4, TIMEOUT=4).finish(150)
    outcome.assert_finished()
    assert outcome.output.count(UNCHANGED) == 2 and not outcome.reports and len(probes.pids) == 2


def test_the_clock_starts_only_when_every_probe_is_ready(start, probes):
    outcome = start(TRAIN, env={"PROBE_START": 7}, PROBE_TIMEOUT=5).finish(150)
    outcome.assert_finished()
    assert outcome.output.count(UNCHANGED) == 2 and not outcome.reports and len(probes.pids) == 2


def test_a_probe_that_crashes_at_its_start_changes_nothing(run, probes, tmp_path):
    outcome = run(TRAIN, env={"PROBE_START": "crash"})
    assert_unchanged(outcome)
    assert probes.pids and not cache_files(tmp_path) and not outcome.leftovers


def test_nccl_running_out_of_memory_in_the_probe_is_no_fault_of_the_link(run, probes, tmp_path):
    source = "dist.init_process_group('nccl')\nos._exit(0)"
    outcome = run(source, env={"SIMULATED_START_ERROR": "Failed to CUDA calloc 6291456 bytes"})
    assert len(probes.pids) == 2 and not outcome.reports and not cache_files(tmp_path)


def test_a_host_that_has_passed_is_not_probed_again_among_other_hosts(run, probes, tmp_path):
    def job(*hosts):
        return run(f"import socket; socket.gethostname = lambda: {hosts}[rank]" + TRAIN)

    for hosts in ("ab", "cd", "ad"):
        assert_unchanged(job(*hosts))
    assert len(probes.pids) == 4


def test_a_killed_rank_leaves_no_probe_behind_and_is_named(start, probes):
    job = start(TRAIN, env={"PROBE_START": 600})
    deadline = time.monotonic() + 60
    while len(probes.pids) < 2:
        assert time.monotonic() < deadline, job.output
        time.sleep(0.05)
    assert {psutil.Process(pid).ppid() for pid in probes.pids} == set(job.pids)
    os.kill(job.pids[1], signal.SIGKILL)
    job.finish().assert_stopped("rank_exited", [1])


@pytest.mark.parametrize(
    "rank_1_does",
    [
        "safe_accelerate.uninstall()",
        "safe_accelerate.configure(disable=['transport'])",
        "safe_accelerate.configure(observe=True)",
        "time.sleep(13)",
    ],
)
def test_a_rank_that_takes_no_part_means_no_probe(run, probes, rank_1_does):
    source = f"if rank: {rank_1_does}" + TRAIN.replace(
        "Accelerator()", "Accelerator(); safe_accelerate.configure(timeout=600)"
    )
    assert_unchanged(run(source, TIMEOUT=10))
    assert not probes.pids


def test_a_rank_0_that_runs_without_us_is_not_made_to_time_out(run, probes):
    short = "Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=20))])"
    source = "if not rank: safe_accelerate.uninstall()" + TRAIN.replace("Accelerator()", short)
    assert_unchanged(run(source, store="rank 0"))
    assert not probes.pids


@pytest.mark.parametrize("setting", [{"TRANSPORT": "native"}, {"OBSERVE": 1, "TRANSPORT": "gloo"}])
def test_native_and_observe_leave_everything_to_nccl(run, probes, setting):
    on_the_link = "from simulator import counters; assert counters.collective_bytes > 5 * 2**20"
    assert_unchanged(run(TRAIN + on_the_link, **setting))
    assert not probes.pids


@pytest.mark.parametrize("first", ["", "dist.init_process_group('nccl')"])
def test_gloo_on_request_needs_no_probe_and_takes_all_ranks_along(run, probes, first):
    source = f"safe_accelerate.configure(transport='gloo' if rank else 'auto')\n{first}{TRAIN}"
    outcome = run(source, env=link("hang"))
    outcome.assert_healthy()
    assert outcome.output.count("trained on gloo and gloo") == 2 and not probes.pids
