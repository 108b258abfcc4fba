"""Loads: the numbering goes on, lost state is warned of, and a torn checkpoint is named."""

import textwrap

import accelerate
import pytest
import torch
from harness import needs_accelerate_1
from harness.checkpoints import TRAIN, names


@pytest.fixture
def resume(forker, script):
    """Runs one script and then another in the same folder, and returns how the second ended."""

    def resume(first, second, ranks=(2, 2), saved_by_upstream=False, upstream=False):
        folder = (path := script(first, TRAIN)).parent
        forker.start(path, folder, ranks[0], upstream=saved_by_upstream).finish().assert_healthy()
        path.write_text(TRAIN + textwrap.dedent(second))
        outcome = forker.start(path, folder, ranks[1], upstream=upstream).finish()
        if not upstream:
            outcome.assert_names_culprits(path)
        return outcome

    return resume


SAVE = "begin(limit=2)\nfor _ in range(3):\n    a.save_state()\nend()"
LOAD = "begin(limit=2)\n{}\na.wait_for_everyone()\na.load_state()  # culprit\nstep()\nend()"
NEWEST = "out/checkpoints/checkpoint_2"


@pytest.mark.parametrize("saved_by_upstream", [False, True])
def test_numbering_goes_on_after_a_load(resume, saved_by_upstream):
    outcome = resume(SAVE, "begin(limit=2)\na.load_state()\na.save_state()\nend()", saved_by_upstream=saved_by_upstream)
    outcome.assert_healthy()
    assert names(outcome.folder / "out/checkpoints") == ["checkpoint_2", "checkpoint_3"]


def test_ours_load_without_us(resume):
    check = "\nassert int(optimizer.state_dict()['state'][0]['step']) == 2"
    resume(SAVE, LOAD.format("") + check, upstream=True).assert_finished()


@pytest.mark.parametrize(
    ("damage", "ranks", "saved_by_upstream", "words"),
    [
        (f"rank and os.remove('{NEWEST}/random_states_1.pkl')", (2, 2), False, "random_states_1.pkl is missing"),
        (f"rank and os.truncate('{NEWEST}/random_states_1.pkl', 99)", (2, 2), False, "_1.pkl is cut short"),
    ],
)
@needs_accelerate_1  # Before that, it raises a KeyError of its own for a lost RNG state.
def test_lost_state_is_warned_of_once(resume, damage, ranks, saved_by_upstream, words):
    load = LOAD.format(damage).replace("load_state()", f"load_state('{NEWEST}')")
    outcome = resume(SAVE, load, ranks, saved_by_upstream)
    outcome.assert_finished()
    assert outcome.report["kind"] == "checkpoint_fault" and words in outcome.report["summary"]


@pytest.mark.parametrize(("ranks", "saved_by_upstream"), [((1, 2), False), ((2, 1), True), ((2, 3), True)])
@needs_accelerate_1  # Before that, it raises a KeyError of its own for a lost RNG state.
def test_training_on_from_a_checkpoint_of_another_number_of_ranks_is_quiet(resume, ranks, saved_by_upstream):
    load = LOAD.format("").replace("load_state()  # culprit", f"load_state('{NEWEST}')")
    resume(SAVE, load, ranks, saved_by_upstream).assert_healthy()


def test_a_save_on_the_main_rank_alone_is_warned_of_and_its_advice_helps(resume):
    load = "begin()\na.load_state('c')\nprint('drew', rank, torch.rand(1).item())\nstep()\nend()"
    save = "begin()\nset_seed(5 + rank)\n{}a.save_state('c')\nend()"
    drawn = f"drew 1 {torch.rand(1, generator=torch.Generator().manual_seed(6)).item()}"
    if accelerate.__version__ >= "1":
        alone = resume(save.format("rank or "), load)
        assert "on every rank" in alone.report["advice"] and drawn not in alone.output
    (together := resume(save.format(""), load)).assert_healthy()
    assert drawn in together.output


def test_a_load_for_inference_is_quiet(resume):
    resume(SAVE, f"a = start()\na.prepare(torch.nn.Linear(64, 64))\na.load_state('{NEWEST}')", (2, 1)).assert_healthy()


def test_a_number_that_the_script_has_set_stays(resume):
    second = "begin(limit=3, iteration=7)\na.load_state()\na.save_state()\nend()"
    assert names(resume(SAVE, second).folder / "out/checkpoints")[-1] == "checkpoint_7"


DAMAGE = [
    (f"os.truncate('{NEWEST}/optimizer.bin', 999)", "optimizer.bin is cut short"),
    (f"os.truncate('{NEWEST}/model.safetensors', 999)", "model.safetensors is cut short"),
    (f"os.remove('{NEWEST}/optimizer.bin')", "optimizer.bin is missing"),
    (f"os.remove('{NEWEST}/model.safetensors')", "it has no weights"),
]


@pytest.mark.parametrize(("damage", "words"), DAMAGE)
def test_a_load_of_a_torn_checkpoint_names_it_and_the_newest_complete_one(resume, damage, words):
    load = LOAD.format(f"rank or {damage}").replace("load_state()", f"load_state('{NEWEST}')")
    outcome = resume(SAVE, load, saved_by_upstream=True)
    outcome.assert_stopped("checkpoint_fault")
    assert outcome.codes == [1, 1]
    assert all(each in outcome.report["summary"] for each in (NEWEST, words, "complete one is checkpoint_1"))


@pytest.mark.parametrize(("damage", "words"), DAMAGE)
def test_a_load_of_the_newest_passes_over_a_torn_one(resume, damage, words):
    load = LOAD.format(f"rank or {damage}").replace("  # culprit", "")
    (outcome := resume(SAVE, load, saved_by_upstream=True)).assert_finished()
    assert outcome.output.count(f"({words}), and checkpoint_1 is used instead") == 1


@needs_accelerate_1  # Before that, it raises a KeyError of its own for a lost RNG state.
def test_a_load_for_an_evaluation_is_not_told_of_a_lost_rng_state(run):
    run("""
        a = start()
        model, optimizer = a.prepare(it := torch.nn.Linear(2, 2), torch.optim.SGD(it.parameters()))
        rank or a.save_state("out")
        a.wait_for_everyone()
        a.load_state("out", map_location="cpu")
        a.gather(model(torch.ones(2)).detach())
        a.end_training()
    """).assert_healthy()
