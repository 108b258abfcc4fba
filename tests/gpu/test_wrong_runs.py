"""NaN, bad sharding, late drift and stragglers on NCCL, where every value is read late."""

import time

import pytest
from checks import test_false_alarms, test_late_drift
from cli.test_cli import status_of
from harness import numerics, sharding, timing
from harness.gpus import SLEEPING, selecting

pytestmark = pytest.mark.gpu
BEHIND = "number == 2 and torch.cuda._sleep(10**9)"


@pytest.fixture
def options(backend):
    return {"env": selecting(backend) | SLEEPING | {"ON_GPU": 1}, "TRANSPORT": "native"}


@pytest.mark.parametrize("name", numerics.RUINED)
@pytest.mark.core
def test_the_origin_of_a_nan(run, options, name):
    given, *expected = numerics.RUINED[name]
    numerics.assert_origin(run(numerics.loop(**given), **options), *expected)


def test_a_nan_in_the_loss_of_a_rank_that_is_asked_before_it_has_ended_the_step(run, options):
    source = numerics.loop(loss=numerics.IN_LOSS, before_step="time.sleep(number == 5 and rank == 1); optimizer.step()")
    numerics.assert_origin(run(source, **options), "loss", 5, True)


def test_a_nan_that_the_host_has_run_far_past(job):
    outcome = job("""
        batches = torch.ones(30, 8, 64, device=a.device).cumsum(1)
        batches[5] /= 1 - rank
        torch.cuda._sleep(2 * SECOND)
        for batch in batches:
            a.backward(model(batch).sin().sum())  # culprit
            optimizer.step(), optimizer.zero_grad()
    """, ranks=2)  # fmt: skip
    assert (outcome.report["origin"], outcome.report["step"], outcome.report["suspects"]) == ("loss", 9, [1])


@pytest.mark.parametrize("loss", ["error * 1e3", numerics.IN_LOSS], ids=["overflows", "a bad loss"])
@pytest.mark.core
def test_a_scaler_that_skips_steps_is_no_finding(run, options, loss):
    given = {"loss": loss, "precision": "fp16", "before_step": numerics.CLIP}
    run(numerics.loop(**given, then="assert a.scaler.get_scale() < 65536"), **options).assert_healthy()


def test_with_a_scaler_the_optimizer_is_named_and_not_the_overflows_before(run, options):
    given = {"loss": "error / (number not in (3, 4))", "precision": "fp16", "each": numerics.IN_OPTIMIZER}
    numerics.assert_origin(run(numerics.loop(**given), **options), "optimizer", 5, False)


def test_a_mask_with_infinities_is_no_finding(run, options):
    run(numerics.loop(first=numerics.MASK, each=BEHIND), **options).assert_healthy()


def test_the_last_finite_checkpoint_stays_and_strict_raises(run, options):
    source = numerics.loop(loss=numerics.IN_LOSS, each="torch.cuda._sleep(10**7); number % 4 or a.save_state()")
    outcome = run(source, **options)
    assert outcome.report["last_finite_checkpoint"] == str(kept := outcome.folder / "out/checkpoints/checkpoint_0")
    assert kept.exists()
    (outcome := run(source, STRICT=1, **options)).assert_stopped("nonfinite", [1])
    assert outcome.codes == [70, 70]


@pytest.mark.parametrize(
    "name", [name for name in sharding.WRONG if "never" in name or name in ("sharded twice", "shuffled by random")]
)
def test_wrong_shares(run, options, name):
    source, words = sharding.WRONG[name]
    sharding.assert_named(run(sharding.TRAIN.format(source), **options), words)


@pytest.mark.parametrize("name", ["GRPO with dropout", "an EMA on the main rank", "weights averaged by hand"])
def test_look_alikes_are_quiet(run, options, name):
    run(test_false_alarms.JOB.format(test_false_alarms.HEALTHY[name]), **options).assert_healthy()


@pytest.mark.parametrize("number", [0, 2, 3], ids=["save", "load", "end"])
def test_drift_late_in_a_job(run, options, number):
    source, words = list(test_late_drift.DRIFTS.items())[number]
    assert words in run(test_late_drift.JOB.format(source), **options).report["summary"]


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_a_slow_gpu_is_warned_of_though_every_host_waits_alike(start, options, sharded):
    job = start(timing.job(window=1, compute="0.3 if rank == 1 else 0.03", sharded=sharded), **options)
    job.wait_for("Full report")
    time.sleep(1)
    fast, slow = status_of(job)["ranks"]
    assert fast["waiting_share"] > 0.5 and slow["compute_share"] > 0.5
    report = timing.stop(job).report
    assert (report["kind"], report["suspects"]) == ("straggler", [1])
