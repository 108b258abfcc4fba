"""Which seeds and datasets count as different by accident."""

import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from safe_accelerate.checks import seeds
from safe_accelerate.checks.data import datasets
from safe_accelerate.checks.data.fingerprints import fingerprint

ABOUT = {"place": None, "host": "node", "device": "cpu"}


@pytest.mark.parametrize(
    "values",
    [[7, 7, 7], [42, 43, 44], [0, 1000, 2000], [9, 6, 3], [5, 6, 5, 6], [1, 1, 9, 9], [42, 7961], [123457, 246914]],
)
def test_deliberate_seeds(values):
    assert seeds.is_deliberate(values)


@pytest.mark.parametrize("values", [[1, 2, 4], [42, 42, 7], [3, 1, 2], [918273, 55511]])
def test_accidental_seeds(values):
    assert not seeds.is_deliberate(values)


class Files(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        raise AssertionError("no sample may be loaded")


class Holder(Files):
    """As long as the first thing that it holds."""

    def __init__(self, **held):
        vars(self).update(held)

    def __len__(self):
        return len(next(iter(vars(self).values())))


ROWS = torch.arange(360.0).view(90, 4)
NAMES = [f"{number}.png" for number in range(90)]


def shuffled(items, rank):
    return random.Random(rank).sample(items, len(items))


def seeded(rank):
    return torch.Generator().manual_seed(rank)


def verdict(build):
    loaders = [each if isinstance(each, DataLoader) else DataLoader(each) for each in map(build, range(3))]
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    values = {rank: json.loads(json.dumps(fingerprint(loader))) for rank, loader in enumerate(loaders)}
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert (states[2] == np.random.get_state()[1]).all()
    return datasets.explain(values, dict.fromkeys(values, ABOUT))


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda rank: Files(NAMES[: 90 - (rank == 1)]), "length"),
        (lambda rank: TensorDataset(torch.randn(50 + 10 * rank, 3)), "length"),
        (lambda rank: random_split(Files(NAMES), [70, 20], seeded(rank))[0], "splits"),
        (lambda rank: ConcatDataset([Files(NAMES), random_split(Files(NAMES), [70, 20], seeded(rank))[0]]), "splits"),
        (lambda rank: DataLoader(Files(NAMES), sampler=SubsetRandomSampler(shuffled(range(90), rank)[:70])), "splits"),
        (lambda rank: Subset(Files(NAMES), range(rank, 89, 3)), "sharded twice"),
        (lambda rank: random_split(Files(NAMES), [20, 30, 40], seeded(0))[rank], "sharded twice"),
        (lambda rank: Files(shuffled(NAMES, rank)), "order"),
        (lambda rank: Subset(Files(shuffled(NAMES, rank)), range(70)), "order"),
        (lambda rank: shuffled([{"text": name} for name in NAMES], rank), "order"),
        (
            lambda rank: TensorDataset(torch.arange(360.0).view(90, 2, 2)[torch.randperm(90, generator=seeded(rank))]),
            "order",
        ),
        (lambda rank: Files(np.array(shuffled(NAMES, rank))), "order"),
        (lambda rank: Holder(paths=shuffled(NAMES, rank), labels=["cat"] * 45 + ["dog"] * 45), "order"),
        (lambda rank: Holder(inner=random_split(Files(NAMES), [70, 20], seeded(rank))[0]), "splits"),
        (lambda rank: Holder(indices=shuffled(range(90), rank)[:70], paths=NAMES), "splits"),
        (lambda rank: Subset(Files(NAMES), shuffled(range(90), rank)), "order"),
    ],
)
def test_datasets_that_differ_by_accident(build, says):
    assert says in verdict(build).summary


@pytest.mark.parametrize(
    "build",
    [
        lambda rank: random_split(Files(NAMES), [70, 20], seeded(0))[0],
        lambda rank: DataLoader(Files(NAMES), shuffle=True, generator=seeded(rank)),
        lambda rank: Files([f"/scratch/node{rank}/{name}" for name in NAMES]),
        lambda rank: TensorDataset(torch.randn(50, 3)),
        lambda rank: Files(NAMES[:89][rank::3]),
        lambda rank: torch.arange(100.0).chunk(3)[rank],
        lambda rank: [],
        # Each of these pairs the same anchors with negatives of its own.
        lambda rank: Holder(rows=ROWS, negatives=torch.randperm(90, generator=seeded(rank))),
        lambda rank: Holder(rows=ROWS, indices=torch.randint(90, (90,), generator=seeded(rank))),
        lambda rank: Holder(partners=shuffled(range(90), rank)),
        lambda rank: Holder(anchors=NAMES, negatives=shuffled(NAMES, rank)),
        lambda rank: Holder(anchors=Files(NAMES), negatives=Subset(Files(NAMES), shuffled(range(90), rank))),
        lambda rank: Subset(Holder(anchors=NAMES, negatives=shuffled(NAMES, rank)), range(70)),
        lambda rank: TensorDataset(ROWS[shuffled(range(90), rank)], ROWS),
    ],
)
def test_datasets_that_are_alike_or_differ_on_purpose(build):
    assert verdict(build) is None
