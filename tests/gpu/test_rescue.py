"""Rescue on NCCL, where a stream stays blocked and the host runs ahead of its GPU."""

import functools
import re

import pytest
from harness import needs, programs
from harness.gpus import SLEEPING, GpuForker, selecting
from harness.rescues import (
    CRASH,
    EMA,
    FROZEN,
    HANG,
    KILL,
    KILL_SOON,
    LONE_GATHER,
    MAIN_IS_LATE,
    PREEMPT,
    Rescued,
    latest,
    step_in,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def rescued(forker, tmp_path, backend):
    def rescued(env=None, **options):
        env = selecting(backend) | SLEEPING | {"SAFE_ACCELERATE_TRANSPORT": "native"} | (env or {})
        return Rescued(forker, tmp_path, env=env, gpu=True, **options)

    return rescued


@pytest.mark.parametrize("options", [{"workers": 1, "accumulation": 2}, {"sharded": True}], ids=["DDP", "FSDP2"])
@pytest.mark.core
def test_sigterm_while_one_gpu_is_behind(rescued, options):
    job = rescued(**options)
    job.assert_preempted(job.fail("backward", 13, 1, "torch.cuda._sleep(10**9), terminate()"), range(14, 17))
    job.assert_resumes_exactly()


@pytest.mark.parametrize(
    ("fault", "kind", "options"),
    [
        (("forward", 13, 1, CRASH), "rank_exited", {}),
        (("forward", 13, 0, KILL), "rank_exited", {"sync": True}),
        (("forward", 13, 0, KILL), "rank_exited", {"precision": "fp16", "env": {"SIMULATED_NETWORK": 1}}),
        (("step", 13, 0, LONE_GATHER), "collective_mismatch", {}),
        (("forward", 13, 1, HANG), "rank_late", {"env": {"SAFE_ACCELERATE_TIMEOUT": 2}}),
    ],
    ids=["crash", "main rank killed", "with a scaler and an NCCL error", "mismatch", "hang"],
)
def test_one_survivor_saves_past_its_blocked_stream(rescued, fault, kind, options):
    job = rescued(**options)
    job.assert_saved(job.fail(*fault), kind, [13], has_caveats=None if kind == "collective_mismatch" else False)
    job.assert_resumes_exactly()


def test_a_host_that_has_queued_the_next_step_does_not_save(rescued):
    job = rescued()
    job.assert_nothing_saved(job.fail("forward", 13, 1, f"time.sleep(0.5), {KILL}"), "had queued a step")


@pytest.mark.simulated
def test_steps_get_no_added_collective_and_no_added_wait_for_the_gpu(rescued):
    # Steps alone: before a save and at the end of training, the checks do wait for the GPU.
    counting = "from simulator import counters as c; was, end = (c.collectives, c.host_waits), finish; "
    counting += "finish = lambda m: say(f'counted {rank} {c.collectives - was[0]} {c.host_waits - was[1]}') or end(m)"
    outcomes = [rescued(first=counting, every=100).start(upstream=each).finish() for each in (False, True)]
    ours, theirs = (sorted(re.findall(r"counted \d \d+ \d+", each.output)) for each in outcomes)
    assert ours == theirs and len(ours) == 2


@needs("peft")
class TestTrainer:
    @pytest.fixture(scope="class")
    @classmethod
    def forker(cls):
        return GpuForker(programs.WITH_LIBRARIES)

    @pytest.fixture
    def with_trainer(self, rescued):
        return functools.partial(rescued, trainer=True, accumulation=2)

    @pytest.mark.parametrize("sharded", [False, True])
    def test_sigterm(self, with_trainer, sharded):
        job = with_trainer(sharded=sharded)
        job.assert_preempted(job.fail("evaluation", 14, 1, "terminate(), time.sleep(0.6)"), [14, 15])
        job.assert_resumes_exactly()

    @pytest.mark.parametrize("fault", [("forward", 13, 0, KILL), ("step", 20, 0, KILL)], ids=["step", "save"])
    def test_a_kill(self, with_trainer, fault):
        job = with_trainer()
        job.assert_saved(job.fail(*fault), "rank_exited", [fault[1]], has_caveats=None)
        job.assert_resumes_exactly()


@pytest.mark.parametrize(
    ("given", "step", "words"),
    [
        ({"first": EMA, "each": "rank or ema.update_parameters(model)", "fault": KILL_SOON}, 4, "`AveragedModel"),
        ({"first": EMA, "each": "ema.update_parameters(model)", "fault": KILL_SOON}, 6, "Rescued: rank 1"),
        (FROZEN | {"who": "all"}, 4, "has changed its weights"),
    ],
    ids=["only the main rank's EMA", "every rank's EMA", "merged adapter"],
)
@pytest.mark.core
def test_a_regular_checkpoint_is_replaced_only_on_evidence(job, given, step, words):
    outcome = job(latest(**given), env={"ON_GPU": 1}, store="torchrun")
    assert step_in(outcome.folder / "out/latest") == step and words in outcome.report["rescue"]["summary"]


def test_the_regular_checkpoint_is_kept_although_the_main_rank_saves_last(job):
    outcome = job(latest(first=MAIN_IS_LATE, fault=PREEMPT), env={"ON_GPU": 1}, store="torchrun")
    assert step_in(outcome.folder / "out/latest") >= 6, outcome.output
    assert list(map(step_in, outcome.folder.glob("safe_accelerate_set_aside/*"))) == [4], outcome.output


@pytest.mark.simulated
def test_a_rescue_does_not_prolong_a_hang_that_holds_the_drivers_lock(job):
    source = latest(fault="a.gather(torch.ones(3, device=a.device))").replace(
        "    loss.item()", "    torch.empty(2**24, device=a.device), torch.cuda.empty_cache()"
    )
    outcome = job(source, env={"ON_GPU": 1, "SIMULATED_CONTEXT_LOCK": 1}, store="torchrun", TIMEOUT=4, after_fault=40)
    assert not outcome.hung and outcome.report["fatal"] and step_in(outcome.folder / "out/latest") in (4, 6)
