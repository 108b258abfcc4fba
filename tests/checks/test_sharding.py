"""What the ranks really take from their loaders."""

import pytest
from harness.sharding import RIGHT, TRAIN, WRONG, assert_named


@pytest.mark.parametrize("name", WRONG)
def test_wrong_shares(run, name):
    source, words = WRONG[name]
    assert_named(run(TRAIN.format(source)), words)


@pytest.mark.parametrize("name", RIGHT)
def test_unusual_shares_that_are_right(run, name):
    run(TRAIN.format(RIGHT[name])).assert_healthy()


def test_no_random_number_is_drawn_and_no_sample_is_loaded(run):
    source = TRAIN.format("""
class Noisy(Dataset):
    __len__ = lambda self: 240
    __getitem__ = lambda self, index: rows[index] + random.random() + torch.rand(1)
loader = DataLoader(Noisy(), 8, sampler=DistributedSampler(Noisy()))""")
    run(source).assert_same_bits(run(source, upstream=True))


def test_pairs_of_ranks_that_share_a_batch_on_purpose(run):
    source = "loader = DataLoader(rows, 8, sampler=DistributedSampler(rows, num_replicas=2, rank=rank // 2))"
    run(TRAIN.format(source), ranks=4).assert_healthy()


def test_ranks_that_do_not_average_gradients_may_share_every_batch(run):
    source = "import types; inner = model.module; model = lambda x: inner(x); model.module = inner\n"
    run(TRAIN.format(source + "__import__('gc').collect(); loader = DataLoader(rows, 8)")).assert_healthy()


def test_unlike_shuffles_of_a_large_dataset_show_early_in_the_epoch(run):
    source = """
rows = torch.zeros(1, 4).expand(300_000, 4)
loader = DataLoader(rows, 128, sampler=DistributedSampler(rows, seed=rank))
whole, loader = loader, __import__("itertools").islice(loader, 40)"""
    assert_named(run(TRAIN.format(source)), "shuffle the data differently")


def test_strict_raises(run):
    outcome = run(TRAIN.format(WRONG["never sharded"][0]), STRICT=1)
    outcome.assert_stopped("data_mismatch")
    assert outcome.codes == [70, 70]
