"""Advice rests on evidence, and a report sees inside the loader and can be read as it is printed."""

import re

import pytest
from harness import needs_recorder, skips
from hypothesis import given
from hypothesis import strategies as st

from safe_accelerate.hangs.diagnosis import evidence
from safe_accelerate.hangs.diagnosis.snapshot import Issued, Snapshot
from safe_accelerate.report.schema import Place, Report, Row

LOOP = """
a = start()
model = a.prepare(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
def train(hook=None):
    output = model(torch.randn(4, 2))
    hook and output.register_hook(hook)
    a.backward(output.sum())
def overflow(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried")
"""
# The source, the words that the advice must hold, and those that it must not.
MISTAKES = {
    "a metric more": ("""
for step in range(5):
    train()
    for name in range(2 + (step == 2 and rank == 1)):
        a.gather(torch.ones(1))  # culprit
    a.gather(torch.ones(1))
    a.gather(torch.ones(1))
""", "more often than the others", "batch counts"),
    "a call more, that pairs with the next": ("""
for step in range(5):
    train()
    if step == 2 and rank == 1:
        a.gather(torch.ones(1))  # culprit
    a.gather(torch.ones(1))
    a.gather(torch.ones(1))
""", "pairs with the wrong call", "batch counts"),
    "a batch less": ("""
for step in range(4 - (rank == 1)):
    train()
a.wait_for_everyone()  # culprit
""", "unequal batch counts", "Ranks 0, 2"),
    "a swallowed error": ("""
for step in range(5):
    try:
        train(overflow if step == 2 and rank == 1 else None)
    except torch.OutOfMemoryError:
        continue
""", "Rank 1 caught torch.OutOfMemoryError", "join_uneven_inputs"),
    "a batch size found alone": ("""
from accelerate.utils import find_executable_batch_size
@find_executable_batch_size(starting_batch_size=8)
def run(size):
    for step in range(3):
        size == 8 and step == 2 and rank == 1 and overflow()
        train()
run()
a.wait_for_everyone()
""", "Rank 1 caught torch.OutOfMemoryError", "join_uneven_inputs"),
    "another place to resume": ("""
loader = a.prepare(torch.utils.data.DataLoader(range(18)))
for batch in a.skip_first_batches(loader, 3 if rank == 1 else 1):
    train()
a.wait_for_everyone()
""", "rank 1 skipped 3 batches", "join_uneven_inputs"),
    "a buffer that grows": ("""
for step in range(5):
    if step == 3 and rank == 1:
        model.module.register_buffer("positions", torch.ones(9))
    train()
""", "a buffer has changed its size", "memory"),
}  # fmt: skip
SHARDED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
a = start()
tower, decoder, mesh = torch.nn.Linear(8, 8), torch.nn.Linear(8, 2), init_device_mesh("cpu", (3,))
fully_shard(tower, mesh=mesh), fully_shard(decoder, mesh=mesh)
"""
STUCK_LOADER = """
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, index):
        if index > 9 and {}:
            threading.Event().wait()  # culprit
        return torch.ones(2)
a = start()
model, loader = a.prepare(torch.nn.Linear(2, 2), torch.utils.data.DataLoader(Samples(), num_workers=2))
for batch in loader:  # culprit
    a.backward(model(batch).sum())
"""


@needs_recorder
@pytest.mark.parametrize("name", MISTAKES)
def test_advice(run, name):
    source, says, never_says = MISTAKES[name]
    outcome = run(LOOP + source, ranks=3)
    assert not outcome.hung and outcome.report["kind"] == "collective_mismatch", outcome.output
    assert says in outcome.report["advice"] and never_says not in outcome.report["advice"], outcome.output
    assert outcome.report["suspects"] == [1]


@needs_recorder
@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("for step in range(150):\n    x = torch.ones(8)\n"
         "    x = x if step == 140 and rank == 1 else tower(x)  # culprit\n"
         "    a.backward(decoder(x).sum())", "ran different modules"),
        ("rank == 1 and tower.weight.full_tensor()  # culprit\na.wait_for_everyone()", "sharded state dict"),
    ],
    ids=["a skipped module", "a state dict"],
)  # fmt: skip
def test_sharded_models(run, source, says):
    pytest.importorskip("torch", "2.9")
    outcome = run(SHARDED + source, ranks=3)
    outcome.assert_stopped("collective_mismatch", [1])
    assert says in outcome.report["advice"], outcome.output


@needs_recorder
def test_a_skipped_block_of_the_same_size_is_named(run):
    pytest.importorskip("torch", "2.9")
    skips.assert_block_is_named(run(skips.BLOCK, ranks=3))
    run(skips.BLOCK, ranks=3, env={"MENDED": 1}).assert_healthy()


@needs_recorder
def test_ranks_that_count_steps_differently_did_not_gather_alone(run):
    for ranks in (2, 3):
        skips.assert_count_is_named(run(skips.COUNT, ranks=ranks))
    run(skips.COUNT, env={"MENDED": 1}).assert_healthy()


def issued(rank, lines):
    calls = [Issued(n, str(line), "all_gather", "gather", [], Place("t.py", line)) for n, line in enumerate(lines)]
    return Snapshot(rank, issued=calls)


def test_calls_on_two_branches_that_pair_up_are_no_evidence():
    assert evidence.extra_calls([issued(0, [1, 2, 5, 1, 2, 5, 7]), issued(1, [1, 4, 5, 1, 4, 5, 8])], [0]) is None


@pytest.mark.parametrize(("who", "kind"), [("rank == 1", "rank_late"), ("True", "stuck_call")])
def test_a_stuck_loader_worker_is_named_with_its_own_line(run, who, kind):
    outcome = run(STUCK_LOADER.format(who), TIMEOUT=3)
    outcome.assert_stopped(kind)
    assert "a loader worker is stuck at train.py" in outcome.report["summary"]
    assert outcome.report["ranks"][1]["phase"] == "data" and "patience" not in outcome.output


def test_a_stall_of_all_ranks_gets_a_notice_and_is_left_running(start):
    job = start("""
        safe_accelerate.settings.NOTICE_AFTER = 1
        from safe_accelerate.hangs import sampler
        sampler._LONE_STALL_SECONDS = 0.5
        a = start()
        while not os.path.exists("go"):
            time.sleep(0.2)
        a.wait_for_everyone()
        a.end_training()
    """)
    job.wait_for("no rank has worked for")
    (job.folder / "go").touch()
    (outcome := job.finish()).assert_finished()
    assert "time.sleep(0.2)" in outcome.output and not outcome.reports


def test_ranks_that_work_or_have_patience_or_idle_alone_are_not_stalled(run):
    run("""
        a = start()
        work(3) if rank else time.sleep(3)
        with safe_accelerate.patience("1m"):
            time.sleep(3)
        a.end_training()
        time.sleep(3)
    """, TIMEOUT=2).assert_healthy()  # fmt: skip


def test_the_headline_clears_a_progress_bar_and_has_one_prefix(run):
    outcome = run("""
        import logging
        logging.basicConfig()
        a = start()
        os.write(2, b"\\r 50%|###")
        a.wait_for_everyone()
        1 / 0
    """, ranks=1)  # fmt: skip
    assert re.search(r"^ERROR:safe_accelerate:rank 0", outcome.output, re.MULTILINE), outcome.output


def test_a_script_inside_a_framework_still_gets_its_line(run):
    run("""
        import accelerate
        a = start()
        accelerate.__file__ = os.path.join(os.path.dirname(__file__), "__init__.py")
        safe_accelerate.runtime.user_code.owner.cache_clear()
        def fail():
            1 / 0  # culprit
        fail()
    """, ranks=1).assert_stopped("rank_exited")  # fmt: skip


WORDS = st.text("ab é", min_size=1, max_size=200)


@given(st.lists(st.tuples(WORDS, st.text("abc", min_size=1, max_size=90), WORDS), min_size=1, max_size=14))
def test_rows_fit_120_columns_and_keep_the_line_the_host_the_pid_and_the_step(cells):
    rows = [
        Row(n, state, Place(f"/{file}.py", 77, source), "node07", "cuda:1", 4000 + n, 15)
        for n, (state, file, source) in enumerate(cells)
    ]
    report = Report.of("rank_late", "word " * 60, "word " * 60, rows, [len(rows) - 1])
    text = f"safe_accelerate: {report}"
    assert max(map(len, text.splitlines())) <= 120
    assert ":77" in text and f"step 15, node07, cuda:1, pid {3999 + len(rows)}" in text
