"""With RESCUE on, an unedited Trainer script saves before it dies. `nox -s preemptions` runs the seeded sweep whole."""

import functools
import os

import pytest
from harness import Forker, needs, needs_recorder, programs
from harness.rescues import CRASH, KILL, LONE_GATHER, Rescued, checksums

pytestmark = [needs("peft"), needs_recorder]


@pytest.fixture(scope="module")
def forker():
    return Forker(programs.WITH_LIBRARIES)


@pytest.fixture
def rescued(forker, tmp_path):
    return functools.partial(Rescued, forker, tmp_path, trainer=True, accumulation=2)


@pytest.mark.parametrize("fault", [("step", 12, 0), ("evaluation", 14, 1), ("save", 10, "all"), ("forward", 23, 0)])
def test_sigterm(rescued, fault):
    job = rescued()
    outcome = job.fail(*fault, "terminate(), time.sleep(0.6)")
    job.assert_preempted(outcome, range(fault[1], fault[1] + 2), has_caveats=None if fault[1] == 23 else False)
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
    job.assert_saved(job.fail(*fault), kind, [fault[1]], has_caveats=None)
    assert (job.folder / f"out/checkpoint-{fault[1]}/extra").exists()
    job.assert_resumes_exactly()


def test_the_best_checkpoint_is_kept_when_a_rank_dies_before_a_save(rescued):
    job = rescued(more=BEST | {"greater_is_better": True}, every=5)
    outcome = job.fail(
        "evaluation", 5, "all", f"time.sleep(0.5); given.fault = ['save', 20, 0, {KILL!r}]; has_failed = False"
    )
    job.assert_saved(outcome, "rank_exited", [20], has_caveats=None)
    assert job.checkpoints == [5, 15, 20]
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


PLAIN_TRAINER = """
    import hashlib, random, transformers
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2))
        def forward(self, features):
            return {{"loss": self.body(features).square().mean()}}
    class Preempt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 7 and "PREEMPT" in os.environ:
                os.kill(os.getpid(), 15)
    class Rollouts(transformers.Trainer):
        rollout = None
        def compute_loss(self, model, inputs, **_):
            if self.state.global_step % 2 == 0 or self.rollout is None:
                self.rollout = torch.randn(2, 4)
            return model(self.rollout)["loss"]
    class Stateless(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return 2 * model(**inputs)["loss"]
    class Taught(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.teacher = torch.ones(4)
        def compute_loss(self, model, inputs, **_):
            self.teacher.data.mul_(0.9)
            return model(inputs["features"] - self.teacher)["loss"]
    def noisy(rows, draw=random.Random(0)):
        return {{"features": torch.stack([each["features"] for each in rows]) + {draw}}}
    set_seed(0)
    rows = [{{"features": row}} for row in torch.randn(40, 4)]
    options = dict(max_steps=12, save_steps=4, save_total_limit=1, per_device_train_batch_size=2, use_cpu=True)
    arguments = transformers.TrainingArguments("out", report_to=[], disable_tqdm=True, **options)
    trainer = {kind}(model := Model(), arguments, noisy, rows, callbacks=[Preempt()])
    trainer.train(resume_from_checkpoint=transformers.trainer_utils.get_last_checkpoint("out"))
    print("checksum 0", hashlib.sha256(model.body[0].weight.detach().numpy().tobytes()).hexdigest())
"""


@pytest.mark.parametrize(
    ("kind", "draw", "is_exact"),
    [
        ("transformers.Trainer", "0", True),
        ("Stateless", "0", True),
        ("Taught", "0", False),
        ("Rollouts", "0", False),
        ("transformers.Trainer", "draw.random()", False),
        ("transformers.Trainer", "torch.rand(1)", True),
    ],
    ids=[
        "plain",
        "a subclass",
        "a teacher",
        "a rollout serves two steps",
        "the collator's own generator",
        "the collator draws",
    ],
)
def test_exact_is_true_only_if_the_resume_is(forker, script, kind, draw, is_exact):
    path, control = (script(PLAIN_TRAINER.format(kind=kind, draw=draw)) for _ in range(2))
    os.mkdir(path.parent / "out"), os.mkdir(control.parent / "out")
    rescue = forker.start(path, path.parent, 1, {"SAFE_ACCELERATE_RESCUE": 1, "PREEMPT": 1}).finish().report["rescue"]
    assert rescue["summary"] == f"Rescued: rank 0 saved step 7 to {path.parent}/out/checkpoint-7."
    assert sorted(os.listdir(path.parent / "out")) == ["checkpoint-4", "checkpoint-7"]
    resumed, uninterrupted = (checksums(forker.start(each, each.parent, 1).finish()) for each in (path, control))
    assert resumed and rescue["exact"] == is_exact == (resumed == uninterrupted)
    assert os.listdir(path.parent / "out") == ["checkpoint-12"]
