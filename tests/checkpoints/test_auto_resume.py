"""With RESUME, a plain `trainer.train()` goes on from the newest checkpoint of its own run."""

import json
import os
import shutil

import pytest
from harness import Forker, needs, programs
from harness.rescues import PREEMPT, checksums
from harness.supervised import JOB, steps_taken, unedited

pytestmark = needs("transformers")
STOP = {12: "os._exit(0)"}


@pytest.fixture(scope="module")
def forker():
    return Forker(programs.WITH_LIBRARIES)


@pytest.fixture
def train(forker, tmp_path):
    """Runs the unedited Trainer script. Returns the outcome, with the steps that this attempt took."""
    (folder := tmp_path / "job").mkdir()
    (script := tmp_path / "train.py").write_text(f"import safe_accelerate\n{JOB.read_text()}")

    def train(faults=None, ranks=1, setting="RESUME", edit=("", ""), options=(), **arguments):
        script.write_text(f"import safe_accelerate\n{JOB.read_text().replace(*edit)}")
        (folder / "steps.log").write_text("")
        shutil.rmtree(folder / "safe_accelerate_reports", ignore_errors=True)
        env = {f"SAFE_ACCELERATE_{setting}": 1, "ARGUMENTS": json.dumps(arguments)}
        outcome = forker.start(
            script, folder, ranks, env, [*unedited("trainer", faults)[1:], *options], store="torchrun"
        ).finish()
        outcome.steps = steps_taken(folder)
        return outcome

    train.out = folder / "out"
    return train


def test_it_goes_on_and_a_finished_run_is_not_trained_again(train):
    train(STOP, ranks=2)
    (resumed := train(ranks=2)).assert_finished()
    assert resumed.steps == list(range(11, 21)) and resumed.output.count("resuming out/checkpoint-10") == 1
    (again := train(ranks=2)).assert_finished()
    assert again.steps == [] and checksums(again) == checksums(resumed) and "not trained again" in again.output


def spoil(checkpoint):
    from safetensors.torch import load_file, save_file

    weights = load_file(checkpoint / "model.safetensors")
    save_file({name: each * float("nan") for name, each in weights.items()}, checkpoint / "model.safetensors")


def test_a_checkpoint_with_a_nan_or_a_torn_one_is_passed_over_and_never_all_of_them(train):
    train({17: "os._exit(0)"}, save_total_limit=None)
    spoil(train.out / "checkpoint-15")
    os.truncate(train.out / "checkpoint-10/optimizer.pt", 99)
    assert train({7: "os._exit(0)"}, save_total_limit=None).steps == [6, 7]
    spoil(train.out / "checkpoint-5")
    (refused := train()).assert_stopped("checkpoint_fault")
    assert "hold a NaN" in refused.report["summary"] and refused.steps == []


def test_another_runs_checkpoint_is_refused_and_kept(train):
    train(STOP)
    for change, words in [
        ({"learning_rate": 0.5}, "learning_rate was 5e-05, and is now 0.5"),
        ({"edit": ("randn(100", "randn(90")}, "the dataset's length was 100, and is now 90"),
        ({"options": ["--fold", "1", "--run_name", "b"]}, "the option --fold has changed"),
    ]:
        (refused := train(**change)).assert_stopped("checkpoint_fault")
        assert words in refused.report["summary"] and refused.codes == [70] and not refused.steps
    assert sorted(os.listdir(train.out)) == ["checkpoint-10", "checkpoint-5"]


def test_a_run_that_was_started_from_a_named_checkpoint_goes_on_from_its_own(train):
    train({7: "os._exit(0)"})
    named = {"edit": ("trainer.train()", "trainer.train('out/checkpoint-5')"), "learning_rate": 0.5}
    assert train({17: "os._exit(0)"}, **named).steps[0] == 6 and not (train.out / "checkpoint-5").exists()
    assert train(**named).steps == [16, 17, 18, 19, 20]


def test_two_folds_that_share_a_folder_are_both_trained(train):
    fold = "    trainer.train()\n"
    assert train(edit=(fold, fold * 2), max_steps=5).steps == [1, 2, 3, 4, 5] * 2


def test_ranks_that_see_different_checkpoints_take_the_newest_that_all_see(train):
    train(STOP, ranks=2)
    shutil.copytree(train.out, train.out.with_name("out1"))
    shutil.rmtree(train.out.with_name("out1") / "checkpoint-10")
    own_disk = ('TrainingArguments("out",', 'TrainingArguments("out" + "1" * rank,')
    assert train({6: "os._exit(0)"}, ranks=2, edit=own_disk).steps == [6]


def test_rescue_alone_resumes_only_what_a_rescue_wrote(train):
    train(STOP, setting="RESCUE")
    assert (anew := train({2: PREEMPT}, setting="RESCUE", save_total_limit=None)).steps[0] == 1
    for name in ("checkpoint-5", "checkpoint-10"):
        shutil.rmtree(train.out / name)
    assert train(setting="RESCUE").steps[0] == anew.report["rescue"]["step"] + 1
