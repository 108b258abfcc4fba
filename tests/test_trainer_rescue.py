"""With RESCUE on, an unedited Trainer script saves before it dies. `nox -s preemptions` runs the seeded sweep whole."""

import functools

import pytest
from harness import Forker, needs, needs_recorder, programs
from harness.rescues import CRASH, KILL, LONE_GATHER, Rescued

pytestmark = [needs("peft"), needs_recorder, pytest.mark.xdist_group("trainer rescue")]


@pytest.fixture(scope="module")
def forker():
    forker = Forker(["safe_accelerate", programs.MODULES[0]])
    yield forker
    forker.close()


@pytest.fixture
def rescued(forker, tmp_path):
    return functools.partial(Rescued, forker, tmp_path, trainer=True, accumulation=2)


@pytest.mark.parametrize("fault", [("step", 12, 0), ("evaluation", 14, 1), ("save", 10, "all"), ("forward", 23, 0)])
def test_sigterm(rescued, fault):
    job = rescued()
    outcome = job.fail(*fault, "terminate(), time.sleep(0.6)")
    job.assert_preempted(outcome, range(fault[1], fault[1] + 2), exact=None if fault[1] == 23 else True)
    job.assert_resumes_exactly()


BEST = {"load_best_model_at_end": True, "eval_steps": 5, "metric_for_best_model": "runtime", "save_total_limit": 2}


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (("forward", 13, 0, KILL), "rank_exited"),
        (("step", 20, 0, KILL), "rank_exited"),
        (("save", 20, 0, KILL), "rank_exited"),
        (("evaluation", 14, 1, CRASH), "rank_exited"),
        (("step", 13, 0, LONE_GATHER), "collective_mismatch"),
    ],
    ids=["main rank killed", "before a save", "in a save", "in an evaluation", "mismatch"],
)
def test_one_survivor_saves_for_all(rescued, fault, kind):
    job = rescued()
    job.assert_saved(job.fail(*fault), kind, [fault[1]], exact=None)
    assert (job.folder / f"out/checkpoint-{fault[1]}/extra").exists()
    job.assert_resumes_exactly()


def test_the_best_checkpoint_is_kept_when_a_rank_dies_before_a_save(rescued):
    job = rescued(more=BEST | {"greater_is_better": True}, every=5)
    outcome = job.fail(
        "evaluation", 5, "all", f"time.sleep(0.5); given.fault = ['save', 20, 0, {KILL!r}]; has_failed = False"
    )
    job.assert_saved(outcome, "rank_exited", [20], exact=None)
    assert job.checkpoints == [5, 20]
    assert (
        '"best_model_checkpoint": "out/checkpoint-5"'
        in (job.folder / "out/checkpoint-20/trainer_state.json").read_text()
    )


def test_trainers_own_handler_does_not_end_training_as_if_it_were_done(rescued):
    job = rescued(more={"enable_jit_checkpoint": True})
    job.assert_preempted(job.fail("step", 13, "all", "terminate(), time.sleep(0.3)"), [13])


def test_it_is_off_unless_asked_for(rescued):
    job = rescued(env={"SAFE_ACCELERATE_RESCUE": ""})
    outcome = job.fail("step", 13, "all", "terminate()")
    assert outcome.codes == [-15, -15] and not outcome.reports and job.checkpoints == [10]
