"""A report of exhausted memory says what holds it, whether it grew, and whether the batch was unusual."""

import os
import sys
from collections import UserDict

import pytest
import torch
from failures.test_failures import small_cgroup  # noqa: F401

from safe_accelerate.failures import growth
from safe_accelerate.failures.batch_sizes import BatchSizes

MIB = 2**20
# One row of a batch makes 2 KiB of activations. On the host, the address space is limited to 160 MiB more than is used.
LOOP = """
import psutil, resource
a = Accelerator(cpu=not torch.cuda.is_available())
model = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1))
model, optimizer = a.prepare(model, torch.optim.Adam(model.parameters()))
rows = lambda count: torch.ones(count, 4, device=a.device)
loader = lambda sizes: a.prepare(torch.utils.data.DataLoader([torch.ones(it, 4) for it in sizes]))
def step(batch):
    a.backward(loss := model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    return loss
step(rows(2048)), a.wait_for_everyone()
if a.device.type == "cpu":
    limit = psutil.Process().memory_info().vms + 160 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
total, kept = 0, []
"""
KEPT_LOSSES = "for _ in range(100):\n    step(rows(8))\n    total += model(rows(2048)).mean(){}"
EVALUATION = "for batch in loader([2048] * 100):\n    kept.append(model(batch).mean(){})"
NO_LOADER = "for _ in range(100):\n    total += model(rows(2048)).mean(){}"
LONG_SAMPLE = "for batch in loader([8, 16, 8, 12, 200_000]):\n    step(batch{})"
# By name: the script, the words that its report has and lacks, and the script with the advice followed.
CASES = {
    "kept losses": (
        KEPT_LOSSES.format(""), ["MiB a step", "`total`", "detach()"], ["workers"], KEPT_LOSSES.format(".detach()"),
    ),
    "an evaluation": (
        EVALUATION.format(""), ["MiB a batch", "`kept`", "no_grad()"], ["workers"], EVALUATION.format(".item()"),
    ),
    "a module's list": (
        "model.seen = []\nfor _ in range(100):\n    step(rows(8)), model.seen.append(model(rows(2048)))",
        ["graphs of earlier steps", "detach()"], ["through"], None,
    ),
    "no loader": (NO_LOADER.format(""), ["behind `total`", "detach()"], [], NO_LOADER.format(".detach()")),
    # The losses have graphs, but their backward passes have emptied those.
    "kept tensors": (
        "for _ in range(100):\n    total += step(rows(8))\n    kept.append(rows(2**18))",
        ["MiB a step", "Something that the script keeps"], ["detach", "workers"], None,
    ),
    "a long sample": (
        LONG_SAMPLE.format(""), ["unusually large", "1 x 200000 x 4, against 1 x 8 x 4", "optimizer state"],
        ["grew", "detach"], LONG_SAMPLE.format("[:, :512]"),
    ),
    "one large allocation": (
        "for number, batch in enumerate(loader([8] * 9)):\n    step(batch), number == 8 and rows(2**26)",
        ["no larger than earlier ones", "smaller batch"], ["grew", "detach"], None,
    ),
}  # fmt: skip


def assert_explained(outcome, what, says, never_says):
    outcome.assert_stopped("rank_exited")
    text = f"{outcome.report['summary']}\n{outcome.report['advice']}"
    assert all(each in text for each in [what, *says]) and not any(each in text for each in never_says), outcome.output
    assert set(outcome.codes) == {1}


def all_advice_followed():
    return LOOP + "\n".join(fixed for *_, fixed in CASES.values() if fixed)


@pytest.mark.parametrize("case", CASES)
def test_the_host(run, case):
    source, says, never_says, _ = CASES[case]
    if {"detach()", "no_grad()"} & set(says) and not hasattr(torch._C._autograd.SavedTensor, "data"):
        pytest.skip("this torch does not show what a graph has saved")
    assert_explained(run(LOOP + source, ranks=1), "ran out of host memory", says, never_says)


def test_the_advice_works(run):
    run(all_advice_followed(), ranks=1).assert_healthy()


@pytest.mark.parametrize("depth", [0, 20], ids=["at the top", "with no room for the traceback"])
def test_there_is_a_report_when_not_a_page_is_left(run, depth):
    if depth and sys.version_info < (3, 11):
        pytest.skip("this Python aborts if it has no room for the traceback")
    source = f"""
def fill(depth):
    global kept
    if depth:
        return fill(depth - 1)
    for size in (2**20, 2**12, 2**6, 1):
        try:
            while True:
                kept = [kept, bytearray(size)]
        except MemoryError:
            if size == 1:
                raise
fill({depth})
"""
    outcome = run(LOOP + source, ranks=1)
    assert_explained(outcome, "ran out of host memory", ["address space is limited", "weights"], ["detach"])


def test_a_rank_that_the_kernel_kills_is_said_to_have_grown(run, small_cgroup):  # noqa: F811
    join = f"open({str(small_cgroup / 'cgroup.procs')!r}, 'w').write(str(os.getpid()))"
    source = "while True:\n    step(rows(8)), kept.append(rows(2**19)), time.sleep(0.05)"
    outcome = run(join + LOOP.replace("160 *", "2**12 *") + source, ranks=1)
    assert "for lack of host memory" in outcome.report["summary"] and "MiB a step" in outcome.report["summary"]
    assert "workers" not in outcome.report["advice"]


@pytest.mark.upstream
def test_upstream_names_no_cause(run):
    outcome = run(LOOP + CASES["kept losses"][0], ranks=1, upstream=True)
    assert "can't allocate memory" in outcome.output and "detach" not in outcome.output


@pytest.mark.parametrize(
    ("used", "requested", "rate"),
    [
        (lambda step: 1000 + step, 0, 1),
        (lambda step: 1000 + 20 * max(step - 970, 0), 0, 20),
        (lambda step: 1000 + step + 900 * (step > 997), 0, 1),
        (lambda step: 1000 + step, 9000, None),
        (lambda step: 1000 + 20 * min(step, 100), 0, None),
        (lambda step: 1000 + 900 * (step > 990), 0, None),
        (lambda step: 1000 + step * 7919 % 11, 0, None),
    ],
    ids=[
        "a leak",
        "a late leak",
        "a leak and then a jump",
        "small beside the request",
        "a warm-up",
        "one jump",
        "noise",
    ],
)
def test_what_counts_as_growth(used, requested, rate):
    history = growth.History()
    for step in range(1, 1000):
        history.add("step", "cuda:0", growth.Sample(step, used(step) * MIB, 0))
    found = growth.find(history.on("cuda:0"), "cuda:0", requested * MIB)
    assert found is None if rate is None else found.rate / MIB == pytest.approx(rate, rel=0.5)


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: [1, it], lambda it: {"a": it}, lambda it: UserDict(a=it)])
def test_trainers_batch_is_found_among_those_that_it_has_fetched_ahead(wrap):
    sizes = BatchSizes()
    for backwards, length in [(0, 8), (0, 8), (2, 90), (2, 8)]:
        sizes.note(os, wrap(torch.ones(length)), backwards)
    assert [sizes.compare(done).is_unusual for done in (2, 3, None)] == [True, False, False]
