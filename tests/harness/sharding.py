"""Loaders that give the ranks the wrong samples, and unusual ones that do not. Each source ends by naming `loader`."""

TRAIN = """
import random
from torch.utils.data import *
a = Accelerator(cpu="ON_GPU" not in os.environ)
set_seed(0)
size, rows = a.num_processes, torch.randn(240, 4)
class Own(Sampler):
    def __init__(self, draw, length=240):
        self.draw, self.length = draw, length
    def __iter__(self):
        return iter(self.draw())
    def __len__(self):
        return self.length
class Strided(Own):
    def __iter__(self):
        return iter(range(dist.get_rank(), 240, size))
class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)
model = torch.nn.Linear(4, 4)
model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
{}
for epoch in range(2):
    for batch in loader:
        a.backward(model(batch.to(a.device)).square().mean())
        optimizer.step(), optimizer.zero_grad()
states = *torch.get_rng_state().tolist(), random.random(), model.module.bias.sum().item()
print("checksum", rank, hash(states) % 2**32)
a.wait_for_everyone()
a.end_training()
"""
WRONG = {
    "never sharded": ("loader = DataLoader(rows, 8, shuffle=True, num_workers=1)", "the same batches"),
    "a stream that is never sharded": ("loader = DataLoader(Stream(), 8)", "the same batches"),
    "never sharded, in batches that are large": (
        "loader = DataLoader(torch.randn(3000, 4), 300)",
        "the same batches",
    ),
    "never sharded, with dropout that differs by rank": (
        "model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 4)); model.bias = model[1].bias\n"
        "model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))\n"
        "set_seed(rank); loader = DataLoader(rows, 8)",
        "the same batches",
    ),
    "sharded twice by a sampler that does not keep its rank": (
        "loader = a.prepare(DataLoader(rows, 4, sampler=Own(lambda: range(rank, 240, size), 240 // size)))",
        "sharded twice",
    ),
    "sharded twice": ("loader = a.prepare(DataLoader(rows, 8, sampler=DistributedSampler(rows)))", "sharded twice"),
    "sharded twice by a sampler of its own": (
        "loader = a.prepare(DataLoader(rows, 4, sampler=Strided(None, 240 // size)))",
        "sharded twice",
    ),
    "sharded twice by a subset": (
        "loader = a.prepare(DataLoader(Subset(rows, range(rank, 240, size)), 8))",
        "sharded twice",
    ),
    "seeded by rank": (
        "loader = DataLoader(rows, 8, sampler=DistributedSampler(rows, seed=rank))",
        "shuffle the data differently",
    ),
    "shuffled by random": (
        "random.seed(rank)\n"
        "loader = a.prepare(DataLoader(rows, 8, sampler=Own(lambda: random.sample(range(240), 240))))",
        "shuffle the data differently",
    ),
}
RIGHT = {
    "prepared, with an uneven end": "loader = a.prepare(DataLoader(rows[:203], 8, shuffle=True, num_workers=1))",
    "a DistributedSampler": "loader = DataLoader(rows[:203], 8, sampler=DistributedSampler(rows[:203]))",
    "data of its own on each rank": "loader = DataLoader(rows[rank::size], 8)",
    "all of it, in an order of its own": "set_seed(rank); loader = DataLoader(rows, 8, shuffle=True)",
    "with replacement": "set_seed(rank); loader = DataLoader(rows, 8, sampler=RandomSampler(rows, replacement=True))",
    "a common half": "loader = a.prepare(DataLoader(rows, 8, sampler=Own(lambda: range(0, 240, 2), 120)))",
    "repeated augmentation": "thrice = [n // 3 for n in range(240)]\n"
    "loader = DataLoader(rows, 8, sampler=Own(lambda: thrice[rank::size], 120))",
    "one shard for all, on purpose": "from accelerate.data_loader import prepare_data_loader\n"
    "loader = prepare_data_loader(DataLoader(rows, 8), num_processes=1, process_index=0)",
    "each batch is cut by hand": "loader = (each[rank::size] for each in DataLoader(rows, 8))",
    "batches are taken in turn": "loader = __import__('itertools').islice(DataLoader(rows, 8), rank, None, size)",
    "a look at one batch": "next(iter(DataLoader(rows, 8))); loader = a.prepare(DataLoader(rows, 8))",
    "an evaluation that is left early": "list(zip(range(6), DataLoader(rows, 8)))\n"
    "loader = a.prepare(DataLoader(rows, 8))",
    "all evaluate on the same": "list(DataLoader(rows, 8)); loader = a.prepare(DataLoader(rows, 8))",
}


def assert_named(outcome, words):
    outcome.assert_finished()
    assert outcome.report["kind"] == "data_mismatch" and words in outcome.report["summary"], outcome.output
    assert all("loader" in entry["source"] for entry in outcome.report["ranks"])
