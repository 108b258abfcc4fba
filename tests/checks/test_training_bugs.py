"""Each bug that lets a job run and learn nothing is named, its advice mends it, and its look-alikes are quiet."""

import pytest
from harness import needs, needs_torch_2_6
from harness.training_bugs import BUGS, HEALTHY, HEALTHY_ON_TWO, JOB, assert_named

MENDED = [
    "an adapter after the optimizer",
    "sharding after the optimizer",
    "zero_grad opens accumulate",
    "accumulating by hand",
    "a scaled norm",
    "one cycle",
    "a progress bar of the schedule's length",
    "generated samples",
    "a file with prefixes",
]
FROM_TORCH_2_6 = ["sharding after the optimizer", "a scaled norm"]


def cases(names):
    return [pytest.param(name, marks=[needs_torch_2_6] * (name in FROM_TORCH_2_6)) for name in names]


@pytest.mark.parametrize("name", cases(BUGS))
def test_a_bug_is_named_once(run, name):
    assert_named(run(BUGS[name].job(), ranks=BUGS[name].ranks), BUGS[name])


@pytest.mark.parametrize("name", cases(MENDED))
def test_the_advice_mends_it(run, name):
    run(BUGS[name].job(is_mended=True), ranks=BUGS[name].ranks).assert_healthy()


@pytest.mark.parametrize("name", cases(BUGS))
@pytest.mark.upstream
def test_upstream_runs_it_without_an_error(run, name):
    run(BUGS[name].job(), ranks=BUGS[name].ranks, upstream=True).assert_healthy()


@pytest.mark.parametrize("name", HEALTHY | HEALTHY_ON_TWO)
def test_a_look_alike_is_quiet(run, name):
    run(JOB.format((HEALTHY | HEALTHY_ON_TWO)[name]), ranks=1 + (name in HEALTHY_ON_TWO)).assert_healthy()


@pytest.mark.parametrize("name", ["an adapter after the optimizer", "zero_grad opens accumulate"])
def test_strict_raises_on_a_bug_that_is_certain(run, name):
    outcome = run(BUGS[name].job(), STRICT=1)
    assert outcome.codes == [70, 70] and outcome.report["kind"] == "training_bug", outcome.output


def test_the_checks_retire_and_can_be_disabled(run):
    run(BUGS["zero_grad opens accumulate"].job().replace("# culprit", ""), ranks=1, DISABLE="training").assert_healthy()
    source = BUGS["a linear schedule"].job(is_mended=True) + (
        "from safe_accelerate.patching import call, table\n"
        "print('still on:', [each for each in vars(table) if each.startswith(('CHECKING', 'SCHEDULER'))"
        " and vars(table)[each] in call.conditions])"
    )
    assert run(source).output.count("still on: []") == 2


def test_a_scalers_error_gets_the_stale_optimizer_as_its_cause(run):
    source = BUGS["an adapter after the optimizer"].source.replace(
        "train(optimizer)",
        "scaler = torch.amp.GradScaler('cpu'); a.backward(scaler.scale(loss())); scaler.step(optimizer)",
    )
    outcome = run(JOB.format(f"MENDED = False\n{source}"), ranks=1)
    assert sorted(each["kind"] for each in outcome.reports) == ["rank_exited", "training_bug"], outcome.output


@needs("datasets")
@pytest.mark.parametrize(
    ("part", "is_dispatched", "says"),
    [("rank", True, "main rank's part"), ("rank", False, "each part"), (0, True, None)],
)
def test_a_stream_that_is_split_by_node_and_prepared(run, part, is_dispatched, says):
    outcome = run(f"""
        from accelerate import DataLoaderConfiguration
        from datasets import Dataset
        from datasets.distributed import split_dataset_by_node
        a = start(dataloader_config=DataLoaderConfiguration(dispatch_batches={is_dispatched}))
        stream = Dataset.from_dict({{"number": list(range(64))}}).to_iterable_dataset(num_shards=8)
        loader = torch.utils.data.DataLoader(split_dataset_by_node(stream, {part}, 2).map(dict), 4)
        seen = torch.cat([a.gather(batch["number"]) for batch in a.prepare(loader)])
        assert len(seen.unique()) == 32
        a.end_training()
    """)
    if says:
        assert "covers 50%" in outcome.report["summary"] and says in outcome.report["advice"], outcome.output
    else:
        outcome.assert_healthy()
