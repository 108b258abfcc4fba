"""Exits and forked workers that are stuck, and ranks that skip a block, a call or a step, on NCCL."""

import textwrap

import pytest
from harness import exits, needs, programs, skips
from harness.gpus import SLEEPING, selecting

pytestmark = pytest.mark.gpu

TRAINER = """
        arguments = transformers.TrainingArguments("out", max_steps=2, report_to=[], save_strategy="no")
        def train():
            transformers.Trainer(model, arguments, train_dataset=data).train()
"""


@pytest.fixture
def on_gpus(run, backend):
    def on_gpus(source, env=None, **options):
        return run(
            source, env=selecting(backend) | SLEEPING | {"ON_GPU": 1} | (env or {}), TRANSPORT="native", **options
        )

    return on_gpus


def test_each_kind_of_stuck_exit_is_named(on_gpus):
    exits.assert_one_of_each_is_named(on_gpus(exits.STUCK + exits.ONE_OF_EACH, ranks=4, TIMEOUT=8))


def test_a_stuck_rank_waits_for_one_that_works_after_its_script(on_gpus):
    source = "threading.Thread(target=block if rank else lambda: (work(10), print('uploaded'))).start()"
    outcome = on_gpus(exits.STUCK + source, TIMEOUT=6, store="torchrun")
    outcome.assert_stopped("stuck_call", [1])
    assert "uploaded" in outcome.output


@needs("transformers")
@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("train()\nthreading.Thread(target=lambda: threading.Event().wait()).start()  # culprit", "stuck_call"),
        (
            exits.HELD_LOCK + "with arguments.main_process_first():\n    rank or preprocess(multiprocessing.Pool)",
            "rank_late",
        ),
    ],
    ids=["a thread", "forked workers"],
)
def test_under_trainer(on_gpus, source, kind):
    on_gpus(textwrap.dedent(programs.LANGUAGE_MODEL + TRAINER) + source, TIMEOUT=10).assert_stopped(kind)


def test_a_skipped_block_is_named(on_gpus):
    skips.assert_block_is_named(on_gpus(skips.BLOCK, ranks=3))
    on_gpus(skips.BLOCK, {"MENDED": 1}, ranks=3).assert_healthy()


def test_ranks_that_count_steps_differently(on_gpus):
    skips.assert_count_is_named(on_gpus(skips.COUNT, ranks=3))


def test_a_skipped_last_step(on_gpus):
    skips.assert_step_is_named(on_gpus(skips.STEP.format(steps=[69]), ranks=3))
