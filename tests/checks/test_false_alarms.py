"""Each warning's nearest healthy look-alikes get none, and its advice mends the job that draws it."""

import re
import time

import pytest
from harness import needs_recorder, timing

JOB = """
import copy, random
from torch.utils.data import *
a = Accelerator(cpu="ON_GPU" not in os.environ)
set_seed(0)
size, rows = a.num_processes, torch.randn(240, 4)
def build(*first):
    global model, optimizer
    model = torch.nn.Sequential(*first, torch.nn.Linear(4, 4))
    model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
def update(loss):
    a.backward(loss)
    optimizer.step(), optimizer.zero_grad()
def train(batches):
    for batch in batches:
        update(model(batch.to(a.device)).square().mean())
def own(steps):
    return (rows[step * size + rank] for step in range(steps))
def count_seen(loader):
    seen = []
    for batch in loader:
        train([rows[batch]]), seen.append(a.gather(batch))
    print("seen", len(torch.cat(seen)), len(torch.cat(seen).unique()))
def are_equal():
    both = a.gather(model.module[-1].weight.detach()[None])
    print("equal", torch.equal(both[0], both[1]))
class Own(Sampler):
    def __init__(self, draw, length, **kept):
        self.draw, self.length = draw, length
        vars(self).update(kept)
    def __iter__(self):
        return iter(self.draw())
    def __len__(self):
        return self.length
build()
{}
a.wait_for_everyone()
a.end_training()
"""
PPO = """
rollouts = torch.randn(240, 4, generator=torch.Generator().manual_seed(rank))
set_seed({seed})
train(rollouts[each{part}] for each in DataLoader({indices}, 16, shuffle=True))"""
HEALTHY = {
    "PPO with a seed for each rank": PPO.format(seed="rank", indices="range(240)", part=""),
    "PPO with one seed": PPO.format(seed=0, indices="torch.arange(240)", part=""),
    "PPO with dropout": "build(torch.nn.Dropout())"
    + PPO.format(seed=0, indices="TensorDataset(torch.arange(240))", part="[0]"),
    "GRPO with dropout": """
build(torch.nn.Dropout())
set_seed(0, device_specific=True)
for prompts in DataLoader(rows[:, :2], 8):
    update(model(input=torch.cat([prompts, torch.randn(8, 2)], 1).to(a.device)).square().mean())""",
    "actions sampled from equal outputs": """
set_seed(0, device_specific=True)
for prompts in DataLoader(rows, 8):
    policy = torch.distributions.Categorical(logits=model(prompts))
    actions = policy.sample()
    update(-(policy.log_prob(actions) * actions).mean())""",
    "a loss whose value is always zero": """
for prompts in DataLoader(rows, 8):
    scores = model(prompts)[:, rank]
    update((scores - scores.detach()).mean())""",
    "a loss over all ranks' samples": """
for indices in DataLoader(range(120), 8):
    loss = model(rows[rank::size][indices]).square().mean()
    update(loss - loss.detach() + a.reduce(loss.detach()))""",
    "sequences split by hand": "train(each[:, rank::size] for each in DataLoader(torch.randn(99, 6, 4), 8))",
    "a curriculum of one rank's size": """
easiest = rows.norm(dim=1).argsort().tolist()
sampler = Own(lambda: easiest[:120], 120, difficulty_rank=easiest, rank=rank)
train(a.prepare(DataLoader(rows, 4, sampler=sampler)))""",
    "a curriculum of strides, in split batches": """
a.dataloader_config.split_batches = True
train(a.prepare(DataLoader(rows, 2, sampler=Own(lambda: range(0, 240, 2), 120, max_rank=3))))""",
    "a sampler that seeds a whole epoch by rank": """
sampler = Own(lambda: random.Random(rank).sample(range(240), 240), 240, rank=rank)
train(DataLoader(rows, 8, sampler=sampler))""",
    "an EMA on the main rank": """
for step in range(3):
    train(own(25))
    trained = copy.deepcopy(model.state_dict())
    rank or model.module[0].weight.data.mul_(0.5)
    a.save_state("c")
    model.load_state_dict(trained)""",
    "each rank exports weights of its own": """
train(own(12))
model.module[0].bias.data += rank
a.save_model(model, f"own{rank}")""",
    "each rank scores another checkpoint": """
for number in range(3):
    train(own(4)), a.save_state(f"c{number}"), a.wait_for_everyone()
a.load_state(f"c{rank}"), a.load_state("c2"), train(own(4))
a.load_state(f"c{rank}")""",
    "weights averaged by hand": """
for step in range(150):
    with a.no_sync(model):
        train([rows[step + rank]])
    for weight in model.parameters() if step % 16 == 15 else ():
        weight.data = a.reduce(weight.data, "mean")
    step % 50 == 5 and a.save_state("c")""",
    "seeds that are a hash of the rank": """
import numpy as np, zlib
def derived(base):
    return zlib.crc32(f"{base} {a.process_index}".encode())
seed = derived(1)
set_seed(seed)
a.wait_for_everyone()
streams = np.random.SeedSequence(7).spawn(size)
stream = streams[a.process_index]
set_seed(int(stream.generate_state(1)[0]))""",
}
# A job with a blank, what makes it faulty, the advice and how to follow it, and what the job prints once it is mended.
ADVICE = {
    "never sharded": (
        "count_seen({}(DataLoader(range(240), 8)))", "", "accelerator.prepare()", "a.prepare", "seen 240 240",
    ),
    "sharded twice": (
        "count_seen(a.prepare(DataLoader(range(240), 8, {})))",
        "sampler=DistributedSampler(range(240))", "drop the DistributedSampler", "", "seen 240 240",
    ),
    "shuffled differently": (
        "count_seen(DataLoader(range(240), 8, sampler=DistributedSampler(range(240), seed={})))",
        "rank", "Seed the sampler alike", "0", "seen 240 240",
    ),
    "split differently": (
        "set_seed(rank)\ncount_seen(a.prepare(DataLoader(random_split(range(240), [192, 48], {})[0], 8)))",
        "", "manual_seed(0)", "generator=torch.Generator().manual_seed(0)", "seen 192 192",
    ),
    "in another order": (
        "count_seen(a.prepare(DataLoader({}(random.Random(rank).sample(range(240), 240)), 8)))",
        "list", "Sort", "sorted", "seen 240 240",
    ),
    "seeds from the process id": (
        "def main():\n    print(rank)\n    set_seed({})\nmain()\na.wait_for_everyone()\n"
        "print('draws', len(a.gather(torch.rand(1)).unique()))",
        "os.getpid() ** 5 % 1000000007", "the same seed", "7", "draws 1",
    ),
    "the unwrapped model": (
        "for batch in own(12):\n    update({}(batch).square().mean())\nare_equal()",
        "model.module", "the model that prepare() returned", "model", "equal True",
    ),
    "a step that one rank skips": (
        "for step, batch in enumerate(own(45)):\n    a.backward(model(batch).square().mean())\n"
        "    spike = torch.tensor(float(step == 36 and rank == 1))\n"
        "    {}(spike) or optimizer.step()\n    optimizer.zero_grad()\nare_equal()",
        "", "accelerator.reduce()", "a.reduce", "equal True",
    ),
    "rates that differ": (
        "optimizer.param_groups[0]['lr'] *= {}\ntrain(own(3)), are_equal()",
        "1 + rank", "Build the optimizer alike", "2", "equal True",
    ),
    "a size from each rank's data": (
        "labels = torch.tensor([5 + rank])\n"
        "print('outputs', a.prepare(torch.nn.Linear(4, int({}))).module.out_features)",
        "labels", "from the whole data", "a.gather(labels).max()", "outputs 6",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", HEALTHY)
def test_look_alikes_are_quiet(run, name):
    run(JOB.format(HEALTHY[name])).assert_healthy()


def test_a_lazy_layer_troubles_no_comparison(run):
    source = """
lazy = torch.nn.LazyLinear(2)
optimizer = a.prepare(torch.optim.SGD([*model.parameters(), *lazy.parameters()], lr=0.1))
train(own(3))
for batch in a.prepare(DataLoader(rows, 8)):
    update(lazy(model(batch)).sum())"""
    run(JOB.format(source)).assert_healthy()


@pytest.mark.parametrize("name", ADVICE)
def test_advice_mends_the_job_that_draws_it(run, name):
    source, fault, advice, mend, result = ADVICE[name]
    faulty = run(JOB.format(source.format(fault)))
    assert advice in faulty.report["advice"] and result not in faulty.output, faulty.output
    (mended := run(JOB.format(source.format(mend)))).assert_healthy()
    assert result in mended.output


@pytest.mark.parametrize("way", ["its own inputs", "the advice"])
def test_slurm_tasks_that_know_their_place_are_quiet(forker, script, way):
    from_slurm = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_ID": 0, "SLURM_JOB_ID": 8}
    if way == "the advice":
        path = script("a = start()\nprint('ranks', a.num_processes)\na.end_training()")
        jobs, words = [forker.start(path, path.parent, 2, from_slurm | {"SLURM_PROCID": 0})], "ranks 2"
    else:
        path = script("Accelerator()\nprint('part', os.environ['SLURM_PROCID'])")
        jobs = [forker.start(path, path.parent, 1, from_slurm | {"SLURM_PROCID": task}) for task in range(2)]
        words = "part"
    for job in jobs:
        (outcome := job.finish()).assert_healthy()
        assert words in outcome.output


@needs_recorder
def test_a_rank_that_works_or_has_asked_for_patience_gets_no_notice(run):
    outcome = run("""
        from safe_accelerate.hangs import detector
        for module in list(sys.modules.values()):
            if module.__name__.startswith("safe_accelerate") and hasattr(module, "NOTICE_AFTER"):
                module.NOTICE_AFTER = 3
        a = start()
        rank or work(5)
        a.wait_for_everyone()
        with safe_accelerate.patience("1m"):
            rank or time.sleep(5)
        a.wait_for_everyone()
        rank or time.sleep(5.5)
        a.wait_for_everyone()
        a.end_training()
    """)
    outcome.assert_finished()
    (notice,) = [line for line in outcome.output.splitlines() if "safe_accelerate" in line]
    assert "rank 0 (not working" in notice


@needs_recorder
def test_loader_workers_mend_a_rank_whose_data_is_slow(start):
    source = timing.job(window=0.5, data="0.25 if rank == 1 else 0", compute="0.05")
    job = start(source)
    job.wait_for("Full report")
    assert "its loader's workers" in timing.stop(job).report["advice"]
    job = start(source.replace("collate_fn=load", "collate_fn=load, num_workers=6"))
    job.wait_for("running", 2)
    time.sleep(5)
    timing.stop(job).assert_healthy()


def test_the_drift_check_costs_no_more_for_hundreds_of_optimizers(run):
    outcome = run("""
        from safe_accelerate.checks.drift import replicas
        a = start()
        model = a.prepare(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(300))))
        optimizers = [a.prepare(torch.optim.SGD([each], lr=0.01)) for each in model.parameters()]
        profile = __import__("cProfile").Profile()
        for step in range(11):
            step == 9 and rank and model.module[299].bias.data.add_(1)
            a.backward(model(torch.ones(2)).sum())
            profile.runcall(lambda: [optimizer.step() for optimizer in optimizers])
        calls = [each for each in profile.getstats() if each.code is replicas._shared.__code__]
        print("walks", calls[0].callcount)
        a.end_training()
    """, DISABLE="nonfinite,straggler")  # fmt: skip
    assert outcome.report["summary"] == "replicas differ before optimizer step 10: 299.bias"
    assert re.findall(r"walks (\d+)", outcome.output) == ["11", "11"]


def test_the_check_on_indices_keeps_few_of_a_large_batch(run):
    outcome = run(JOB.format("""
import tracemalloc
class Ratings(Dataset):
    __len__ = lambda self: 10**7
    __getitems__ = lambda self, indices: rows[: 1 + rank]
batches = [range(start, start + 200_000) for start in range(0, 10**7, 200_000)]
tracemalloc.start()
train(DataLoader(Ratings(), batch_sampler=batches, collate_fn=lambda batch: batch))
print("megabytes", tracemalloc.get_traced_memory()[1] // 2**20)"""), DISABLE="nonfinite")  # fmt: skip
    outcome.assert_healthy()
    assert max(map(int, re.findall(r"megabytes (\d+)", outcome.output))) < 6
