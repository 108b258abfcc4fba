"""Checkpoints of Trainer and the model libraries, and a sample of the kills that `nox -s kill_points` makes."""

import json
import random
import textwrap

import pytest
from harness import Forker, needs, programs
from harness.checkpoints import TRAIN, names, tree
from sweeps import kill_points

pytestmark = [needs("peft"), needs("diffusers")]


@pytest.fixture(scope="module")
def forker():
    return Forker(programs.WITH_LIBRARIES)


@pytest.mark.parametrize("style", kill_points.STYLES)
def test_a_restart_after_a_kill_has_the_same_bits(forker, style):
    sweep = kill_points.Sweep(forker, style)
    results = [sweep.kill_at(point) for point in random.Random(0).sample(sweep.points[:12], 2)]
    assert {result for result, _ in results} <= {"ok", "not reached"}, results
    assert "ok" in dict(results)


@pytest.mark.upstream
@pytest.mark.parametrize("style", kill_points.STYLES)
def test_upstream_loses_work_to_some_kill(forker, style):
    sweep = kill_points.Sweep(forker, style, upstream=True)
    assert any(sweep.kill_at(point)[0] not in ("ok", "not reached") for point in sweep.points)


TRAINER = TRAIN + textwrap.dedent(programs.LANGUAGE_MODEL)
TRAINER += """
def make(kind=transformers.Trainer, **more):
    options = dict(per_device_train_batch_size=4, max_steps=4, save_steps=1, report_to=[], use_cpu=True)
    arguments = transformers.TrainingArguments("out", **options | more)
    return kind(model, arguments, train_dataset=data, eval_dataset=data[:4])
"""


def test_rotation_the_best_checkpoint_and_a_subclass_are_as_upstreams(run):
    source = """
        class Own(transformers.Trainer):
            def save_model(self, output_dir, **options):
                super().save_model(output_dir, **options)
                if rank == 0:
                    Path(self._get_output_dir(None), f"checkpoint-{self.state.global_step}", "extra").write_text("x")
            def _push_from_checkpoint(self, folder):
                assert folder == f"out/checkpoint-{self.state.global_step}" and os.path.isdir(folder)
                print("pushed")
        trainer = make(Own, save_total_limit=2, eval_strategy="steps", eval_steps=1, load_best_model_at_end=True,
                       metric_for_best_model="loss", greater_is_better=True)
        trainer.args.push_to_hub = True
        trainer.train()
        print("best", trainer.state.best_model_checkpoint)
        finish(model.parameters())
    """
    ours, theirs = run(source, prelude=TRAINER), run(source, prelude=TRAINER, upstream=True)
    ours.assert_same_bits(theirs)
    assert names(ours.folder / "out") == ["checkpoint-1", "checkpoint-4"]
    assert tree(ours.folder).keys() == tree(theirs.folder).keys()
    assert (ours.output.count("best out/checkpoint-1"), ours.output.count("pushed")) == (2, 8)
    for name in names(ours.folder / "out"):
        state = json.loads((ours.folder / "out" / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == "out/checkpoint-1"


RESUME = """
    make(max_steps=2).train()
    {}
    make().train(resume_from_checkpoint=True)  # culprit
"""


@pytest.mark.parametrize(
    ("name", "words"), [("optimizer.pt", "has no optimizer file"), ("rng_state.pth", "rng_state.pth is missing")]
)
def test_a_resume_that_loses_state_warns(run, name, words):
    outcome = run(RESUME.format(f"os.remove('out/checkpoint-2/{name}')"), prelude=TRAINER, ranks=1)
    outcome.assert_finished()
    assert outcome.report["kind"] == "checkpoint_fault" and words in outcome.report["summary"]


@pytest.mark.parametrize(
    ("change", "warns"),
    [
        ("", True),
        ("gradient_accumulation_steps=2", False),
        ("per_device_train_batch_size=8", False),
        ("ignore_data_skip=True", False),
    ],
)
def test_a_resume_on_fewer_ranks_warns_only_of_another_global_batch(forker, script, change, warns):
    path = script("make(max_steps=2).train()", TRAINER)
    forker.start(path, path.parent, 2).finish().assert_healthy()
    path.write_text(f"{TRAINER}make({change}).train(resume_from_checkpoint=True)")
    (outcome := forker.start(path, path.parent, 1).finish()).assert_finished()
    words = "a step took 8 samples when out/checkpoint-2 was saved, and now takes 4, so the job repeats 8 samples"
    assert [report["summary"] for report in outcome.reports] == [words] * warns


def test_an_ema_that_the_main_rank_puts_in_as_trainer_ends_is_no_drift(run):
    run("""
        class Export(transformers.TrainerCallback):
            def on_train_end(self, *_, **__):
                rank or model.lm_head.weight.data.mul_(0.5)
        trainer = make()
        trainer.add_callback(Export)
        trainer.train()
        trainer.accelerator.end_training()
    """, prelude=TRAINER, STRICT=1).assert_healthy()  # fmt: skip


def test_best_weights_that_only_one_rank_loads_are_drift(run):
    outcome = run("""
        trainer = make(eval_strategy="steps", eval_steps=1, load_best_model_at_end=True,
                       metric_for_best_model="loss", greater_is_better=True)
        if rank:
            trainer._load_best_model = lambda: None
        trainer.train()
        trainer.accelerator.end_training()
    """, prelude=TRAINER)  # fmt: skip
    assert outcome.report["kind"] == "replica_drift" and "its best weights" in outcome.report["summary"]


@pytest.mark.parametrize(
    "damage",
    ["os.remove('{}/trainer_state.json')", "os.truncate('{}/model.safetensors', 3000)"],
    ids=["missing", "cut"],
)
def test_a_torn_checkpoint_is_named(run, damage):
    source = RESUME.replace("=True", "='out/checkpoint-2'").format(damage.format("out/checkpoint-2"))
    outcome = run(source, prelude=TRAINER, ranks=1)
    outcome.assert_stopped("checkpoint_fault")
    assert "torn checkpoint out/checkpoint-2" in outcome.report["summary"]
    assert "complete one is checkpoint-1" in outcome.report["summary"]


def test_a_failure_after_a_resume_has_the_true_step_and_phase(run):
    outcome = run("""
        make(max_steps=2).train()
        trainer = make(eval_strategy="steps", eval_steps=3, max_steps=3)
        trainer.compute_metrics = lambda _: 1 / 0  # culprit
        trainer.train(resume_from_checkpoint=True)
    """, prelude=TRAINER, ranks=1)  # fmt: skip
    outcome.assert_stopped("rank_exited")
    assert (outcome.report["step"], outcome.report["ranks"][0]["phase"]) == (3, "evaluate")


@pytest.mark.parametrize(
    "wrap", ["", "model = peft.get_peft_model(model, peft.LoraConfig(target_modules=['c_attn']))"], ids=["full", "LoRA"]
)
def test_save_pretrained_that_fails_gets_its_old_files_back(forker, script, wrap):
    path = script(f"""
        import peft
        {wrap}
        if not os.path.exists("before"):
            model.save_pretrained("model", max_shard_size="5KB")
            shutil.copytree("model", "before")
            model.config.n_inner = 7
            import safetensors.torch
            write = safetensors.torch.serialize_file
            safetensors.torch.serialize_file = lambda *args, **more: (limit_files(100), write(*args, **more))
            model.save_pretrained("model")
        shutil.copytree("model", "after")
        model.save_pretrained("model")
        assert not list(Path("model").glob("*-of-*")) and not list(Path().glob(".*"))
    """, TRAINER)  # fmt: skip
    failed, again = (forker.start(path, path.parent, 1).finish() for _ in range(2))
    assert failed.codes == [1]
    again.assert_finished()
    assert tree(path.parent / "after") == tree(path.parent / "before")


@pytest.mark.parametrize(("style", "victim"), programs.SHARDED_KILLS)
def test_sharded_state_under_DeepSpeed(forker, script, style, victim):
    programs.assert_restarts_after_a_kill(forker, script, "DeepSpeed", style, victim)
