"""Drift between the regular comparisons is found at a save, after a load and at the end."""

import time

import pytest
import torch
from harness import needs_accelerate_1, skips
from hypothesis import given
from hypothesis import strategies as st

from safe_accelerate.checks.drift.checksums import Checksums

JOB = """
    a = Accelerator(cpu="ON_GPU" not in os.environ)
    model = torch.nn.Linear(4, 4)
    model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
    def train(steps, pause=0):
        for _ in range(steps):
            a.backward(model(torch.ones(4, device=a.device)).sum())
            optimizer.step(), optimizer.zero_grad(), time.sleep(pause)
    def edit(on):
        model.module.weight.data[0, :2] += torch.tensor([0.125, -0.125], device=a.device) * (rank == on)
    train(12)
    {}
    a.wait_for_everyone()
    a.end_training()
"""
DRIFTS = {
    "edit(1), train(1), a.save_state('c')  # culprit": "before optimizer step 13",
    "edit(1), rank or a.save_state('c'), train(25, 0.05)": "before optimizer step 32",
    "a.save_state('c'), a.register_load_state_pre_hook(lambda models, _: rank and models.clear()), train(1), "
    "a.wait_for_everyone(), a.load_state('c', map_location='cpu'), train(3)": "before optimizer step 14",
    "edit(0), train(3)": "before optimizer step 15",
    "train(200), edit(0), train(20)": "before optimizer step 232",
}


@pytest.mark.parametrize("source", DRIFTS, ids=["save", "lone save", "load", "end", "end of a longer job"])
def test_it_is_found(run, source):
    (outcome := run(JOB.format(source))).assert_finished()
    assert outcome.report["kind"] == "replica_drift" and DRIFTS[source] in outcome.report["summary"]


@pytest.mark.parametrize("strict", [0, 1])
def test_the_main_rank_may_export_other_weights_alone_and_is_not_held_up(run, strict):
    source = """if rank == 0:
        model.module.weight.data.zero_()
        for number in range(12):
            a.save_model(model, "c")
        open("saved", "w").close()
    while not os.path.exists("saved"):
        time.sleep(0.05)"""
    run(JOB.format(source), STRICT=strict).assert_healthy()


@pytest.mark.parametrize("steps", [[69], range(40, 60)], ids=["the last", "many"])
def test_skipped_steps_are_found_without_a_later_sample_in_common(run, steps):
    skips.assert_step_is_named(run(skips.STEP.format(steps=steps), ranks=3))


def test_all_ranks_may_skip_a_step(run):
    run(skips.STEP.format(steps=[69]), env={"MENDED": 1}).assert_healthy()


def test_the_main_rank_may_go_on_to_train_alone(run):
    run(JOB.format("model = model.module; rank or train(40)")).assert_healthy()


@needs_accelerate_1  # Before that, end_training does not leave the group, so the comparison comes at the exit.
def test_strict_raises_at_the_end(run):
    run(JOB.format("edit(1), train(1)"), ranks=3, STRICT=1).assert_stopped("replica_drift", [1])


def test_a_model_that_the_script_has_dropped_is_still_judged(run):
    outcome = run(JOB.format("edit(1), train(1), a.free_memory(); del model, optimizer; __import__('gc').collect()"))
    assert outcome.report["kind"] == "replica_drift"


def test_a_model_that_outlives_its_group_is_left_alone(run):
    source = """group = dist.new_group()
    earlier = torch.nn.parallel.DistributedDataParallel(model.module, process_group=group)
    dist.destroy_process_group(group)
    train(100), a.save_state("c")"""
    run(JOB.format(source)).assert_healthy()


def checksum(values):
    return Checksums({"weight": values}).read()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@given(st.lists(st.integers(0, 35), min_size=4, max_size=4, unique=True))
def test_opposite_changes_do_not_cancel(dtype, places):
    values = (1 + torch.arange(36) / 64).to(dtype)
    changed = [values.clone() for _ in range(4)]
    changed[0][places[:2]] += torch.tensor([1 / 64, -1 / 64], dtype=dtype)
    changed[1][places] += torch.tensor([1, -1, -1, 1], dtype=dtype) / 64
    changed[2][places[:2]] *= -1
    changed[3][places[:2]] = values[places[1::-1]]
    assert checksum(values.view(6, 6)) == checksum(values.clone().view(6, 6))
    assert all(checksum(each.view(6, 6)) != checksum(values.view(6, 6)) for each in [*changed, -values])


def test_chunks_that_change_places_do_not_cancel():
    values = torch.arange(2.0**21)
    assert checksum(values) != checksum(values.roll(2**20))


def test_the_time_for_checksums_does_not_grow_with_a_model_on_the_cpu():
    values = torch.empty(2**28, dtype=torch.float16)  # its pages take no memory until they are written
    began = time.process_time()
    assert Checksums({"weight": values}).read()
    assert time.process_time() - began < 1


def test_a_model_that_is_bypassed_beside_one_that_is_not(run):
    outcome = run("""
        a = start()
        first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)
        first, _wrapper, optimizer = a.prepare(first, second, optimizer)
        for _ in range(4):
            state = first(torch.randn(4))
            a.backward(second(state).sum())  # culprit
            optimizer.step(), optimizer.zero_grad()
        a.end_training()
    """)
    assert "called the unwrapped model" in outcome.report["advice"], outcome.output
