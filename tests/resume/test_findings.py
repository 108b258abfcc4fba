"""What a resume leaves alone, and what it cannot repair and says."""

import re
import shutil
import textwrap

import accelerate
import pytest
from harness.programs import PRELUDE

pytestmark = pytest.mark.skipif(accelerate.__version__ < "1", reason="its checkpoints and loaders differ")
HEAD = """
from torch.utils.data import *
from torch.optim.lr_scheduler import *
IS_RESUMED = os.path.exists("checkpoint")
a = start()
set_seed({seed})
model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
optimizer, seen = torch.optim.{optimizer}(model.parameters(), 0.1), []
class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(64))
class Own(Sampler):
    def __init__(self, start=0):
        self.start, self.shuffler = start, __import__("random").Random(0)
    def __iter__(self):
        return iter(self.shuffler.sample(range(64), 64)[self.start:])
    def __len__(self):
        return 64 - self.start
{early}
model, optimizer = a.prepare(model, optimizer)
loader = a.prepare(DataLoader({loader}))
def train(batches, steps=None):
    for _, batch in zip(range(steps or 999), batches):
        a.backward(model(batch[:, None] / 64).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        seen.extend(a.gather(batch).tolist())
        {after_step}
if not IS_RESUMED:
    train(loader)
    train(batches := iter(loader), 3)
    a.save_state("checkpoint")
else:
{second}
    print("result", rank, seen, sum(each.sum().item() for each in model.parameters()), torch.rand(1).item(), "end")
a.wait_for_everyone()
a.end_training()
"""
SHUFFLED = "torch.arange(64), 4, shuffle=True"
LOAD = 'a.load_state("checkpoint", map_location="cpu")'
GO_ON = f"{LOAD}\ntrain(a.skip_first_batches(loader, 3))"


@pytest.fixture
def resume(forker, script):
    """Saves in the second epoch, after three batches. Returns a function that runs `second` on that checkpoint."""

    def resume(second, ranks=2, saved_by_upstream=False, **parts):
        parts = {"seed": 0, "optimizer": "AdamW", "loader": SHUFFLED, "early": "", "after_step": ""} | parts
        path = script(HEAD.format(second=textwrap.indent(textwrap.dedent(second), "    "), **parts), PRELUDE)
        forker.start(path, path.parent, ranks, upstream=saved_by_upstream).finish().assert_healthy()

        def again(upstream=False, ranks=ranks, **settings):
            env = {f"SAFE_ACCELERATE_{name}": value for name, value in settings.items()}
            outcome = forker.start(path, path.parent, ranks, env, upstream=upstream).finish()
            if not upstream:
                outcome.assert_names_culprits(path)
            return outcome

        return again

    return resume


def results(outcome):
    outcome.assert_finished()
    return sorted(re.findall(r"result .*? end", outcome.output)) or pytest.fail(outcome.output)


LEFT_ALONE = {
    "another seed": (GO_ON, {"seed": "int(IS_RESUMED)"}),
    "a seed after the load": (f"{LOAD}\nset_seed(7)\ntrain(loader)", {}),
    "a seed for NumPy after the load": (f"{LOAD}\n__import__('numpy').random.seed(7)\ntrain(loader)", {}),
    "other data": (GO_ON, {"loader": "torch.arange(64 + 8 * IS_RESUMED), 4, shuffle=True"}),
    "another batch size, from the start": (f"{LOAD}\ntrain(loader)", {"loader": "torch.arange(64), 4 + 4 * IS_RESUMED"}),
    "another generator": (GO_ON, {"loader": f"{SHUFFLED}, generator=torch.Generator().manual_seed(int(IS_RESUMED))"}),
    "another epoch": (f"{LOAD}\nloader.set_epoch(0)\ntrain(loader)", {}),
    "a sampler that goes on by itself": (f"{LOAD}\ntrain(loader)", {"loader": "torch.arange(64), 4, sampler=Own(24 * IS_RESUMED)"}),
    "inference": (f"{LOAD}\nmodel.eval()\nseen += [each.tolist() for each in loader]", {}),
    "inference without gradients": (f"{LOAD}\nwith torch.no_grad():\n    seen += [each.tolist() for each in loader]", {}),
    "going back during a run": (f"train(loader)\n{LOAD}\ntrain(loader)", {}),
}  # fmt: skip


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_job_is_left_as_upstream_has_it(resume, name):
    again = resume(LEFT_ALONE[name][0], **LEFT_ALONE[name][1])
    (ours := again()).assert_healthy()
    assert results(ours) == results(again(upstream=True))


def test_the_settings_that_turn_the_repair_off(resume):
    again = resume(GO_ON, ranks=1)
    upstreams = results(again(upstream=True))
    assert results(again(DISABLE="resume")) == results(again(OBSERVE=1)) == upstreams != results(again())


def test_a_look_at_one_batch_does_not_use_the_repair_up(resume):
    looking = resume(GO_ON.replace("\n", "\nnext(iter(loader))\n"))()
    assert results(looking) == results(resume(GO_ON)())


CULPRIT = GO_ON.replace("\n", "  # culprit\n")
FINDINGS = {
    "a smaller batch": (CULPRIT, {"loader": "torch.arange(64), 4 - 2 * IS_RESUMED"}, "now takes 4, so the job repeats 12 samples"),
    "a larger batch": (CULPRIT, {"loader": "torch.arange(64), 4 + 4 * IS_RESUMED"}, "passes over 24 samples"),
    "a converted count on a shuffled loader": (CULPRIT.replace("3)", "6)"), {"loader": "torch.arange(64), 4 - 2 * IS_RESUMED, shuffle=True"}, "shuffle was not restored"),
    "too long a skip": (CULPRIT.replace("3)", "5)"), {}, "skips 16 samples too many"),
    "a sampler with state of its own": (CULPRIT, {"loader": "torch.arange(64), 4, sampler=Own()"}, "shuffled differently"),
    "no record": (CULPRIT, {"saved_by_upstream": True}, "shuffled differently"),
    "a stream that begins again": (f"{LOAD}  # culprit\ntrain(loader)", {"loader": "Stream(), 4"}, "repeats the 24 samples"),
    "a load before prepare": ("train(loader)", {"early": f"IS_RESUMED and {LOAD}  # culprit"}, "before the model and the optimizer were prepared"),
    "a warm-up that is not saved": (CULPRIT, {"early": "schedule = LambdaLR(optimizer, lambda step: min(step / 20, 1))", "after_step": "schedule.step()"}, "LambdaLR was at step 11"),
    "a step schedule that is not saved": (CULPRIT, {"early": "schedule = StepLR(optimizer, 8)", "after_step": "schedule.step()"}, "StepLR was at step 11"),
}  # fmt: skip


@pytest.mark.parametrize("name", FINDINGS)
def test_what_cannot_be_repaired_is_said_once(resume, name):
    second, parts, words = FINDINGS[name]
    (outcome := resume(second, **parts)()).assert_finished()
    assert outcome.report["kind"] == "checkpoint_fault" and words in outcome.report["summary"], outcome.output


STEPS = {"after_step": "schedule.step()"}
WARM_UP = "schedule = LambdaLR(optimizer, lambda step: min(step / 20, 1))"
HARMLESS = {
    "a converted count": (GO_ON.replace("3)", "6)"), {"loader": "torch.arange(64), 4 - 2 * IS_RESUMED"}),
    "no record, and no shuffle": (GO_ON, {"loader": "torch.arange(64), 4", "saved_by_upstream": True}),
    "a stream that is skipped": (GO_ON, {"loader": "Stream(), 4"}),
    "a second load after prepare": (GO_ON, {"early": f"IS_RESUMED and {LOAD}"}),
    "only the weights, for a new optimizer": ("train(loader)", {"early": f"IS_RESUMED and (a.prepare_model(model, evaluation_mode=True), {LOAD}, a.free_memory())"}),
    "a constant schedule": (GO_ON, {"early": "schedule = LambdaLR(optimizer, lambda step: 1.0)", **STEPS}),
    "an exponential schedule": (GO_ON, {"early": "schedule = ExponentialLR(optimizer, 0.9)", **STEPS}),
    "a schedule that is given its step": (GO_ON, {"early": WARM_UP, "after_step": "len(seen) % 8 or schedule.step(len(seen) // 4 + 50 * IS_RESUMED)"}),
    "a schedule that is registered": (GO_ON, {"early": f"{WARM_UP}\na.register_for_checkpointing(schedule)", **STEPS}),
    "a schedule that is wound on": (GO_ON.replace("\n", "\nfor _ in range(11): schedule.step()\n"), {"early": WARM_UP, **STEPS}),
    "the schedule of another stage": (GO_ON, {"early": "schedule = StepLR(optimizer, 8 + IS_RESUMED)", **STEPS}),
}  # fmt: skip


@pytest.mark.parametrize("name", HARMLESS)
def test_a_change_that_loses_nothing_draws_no_warning(resume, name):
    (outcome := resume(HARMLESS[name][0], ranks=1, **HARMLESS[name][1])()).assert_finished()
    assert not outcome.reports, outcome.output


def test_an_rng_file_that_upstream_refuses(resume):
    spoil = """
        file = f"checkpoint/random_states_{rank}.pkl"
        torch.save(torch.load(file, weights_only=False) | {"when": timedelta(1)}, file)
        a.wait_for_everyone()
    """
    (outcome := resume(textwrap.dedent(spoil) + CULPRIT)()).assert_finished()
    assert "could not be loaded (it holds a datetime.timedelta" in outcome.report["summary"], outcome.output


@pytest.mark.parametrize(
    ("optimizer", "load", "words"),
    [
        ("AdamW", 'a.load_state(("checkpoint", "later")[rank == 2], map_location="cpu")', "rank 2 from step 8"),
        ("SGD", 'a.load_state(("checkpoint", "later")[rank == 2], map_location="cpu")', "rank 2 from step 8"),
        ("AdamW", f"rank == 2 or {LOAD}", "rank 2 from step 0"),
    ],
    ids=["another checkpoint", "an optimizer that counts no steps", "no checkpoint"],
)
def test_ranks_that_resume_from_different_steps_are_stopped(resume, optimizer, load, words):
    second = f"""
    if not os.path.exists("later"):
        {LOAD}
        train(loader, 2)
        a.wait_for_everyone()
        a.save_state("later")
    else:
        {load}
        for _ in range(600):
            a.backward(model(torch.ones(1, 1)).sum())
            optimizer.step()
            time.sleep(0.05)
    """
    again = resume(second, ranks=3, optimizer=optimizer, loader="torch.arange(36), 4")
    again().assert_finished()
    (outcome := again()).assert_stopped("checkpoint_fault", [2])
    assert words in outcome.report["summary"] and "result" not in outcome.output and not outcome.report["retryable"]


def test_a_dataset_that_restores_its_own_position_keeps_its_order(resume):
    outcome = resume(f"{LOAD}\ntrain(loader)", ranks=1, loader="torch.arange(64).roll(-12 * IS_RESUMED), 4")()
    assert str([*range(12, 64), *range(12)]) in outcome.output


BY_ITSELF = """
import shutil
a = start()
set_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
loader = torch.utils.data.DataLoader(torch.arange(80), 4, shuffle=True)
model, optimizer, loader = a.prepare(model, torch.optim.AdamW(model.parameters()), loader)
done, seen = int(os.environ.get("FROM", 0)), []
if done:
    a.load_state("checkpoint")
def step(*batches):
    global done
    for batch in batches:
        a.backward(model(batch[:, None] / 80).square().mean())
        seen.append(batch.tolist())
    optimizer.step()
    optimizer.zero_grad()
    done += 1
    if done == {stop}:
        a.save_state("checkpoint")
{loop}
print("result", seen[-9:], model[0].weight.sum().item(), "end")
"""
LOOPS = {
    "looks at a batch now and then": (14, "for batch in a.skip_first_batches(loader, done):\n    done % 3 == 1 and next(iter(loader))\n    step(batch)"),
    "goes back in the middle of its epoch": (9, "for batch in a.skip_first_batches(loader, done):\n    done == 3 and (a.save_state('early'), a.load_state('early'))\n    step(batch)"),
    "reads an epoch before it trains on one": (20, "for _ in range(done // 20, 2):\n    list(loader)\n    for batch in loader: step(batch)"),
    "takes several batches up to the epoch's end": (2, "for _ in range(2):\n    batches = iter(a.skip_first_batches(loader, done % 3 * 8))\n    while some := [*__import__('itertools').islice(batches, 8)]: step(*some)"),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOPS)
def test_unusual_loops_go_on_as_they_would_have(forker, script, name):
    stop, loop = LOOPS[name]
    path = script(BY_ITSELF.format(stop=stop, loop=loop))
    twin, resumed = (forker.start(path, path.parent, 1, {"FROM": first}).finish() for first in (0, stop))
    ends = [each[0].rpartition("], [")[2] for each in (results(twin), results(resumed))]
    assert ends[0] == ends[1] and not resumed.reports, resumed.output


def test_a_loader_that_is_read_twice_at_once_keeps_two_shuffles(forker, script):
    loop = "for first, second in zip(loader, loader):\n    assert not first.equal(second)\n    step(first)"
    path = script(BY_ITSELF.format(stop=5, loop=loop))
    for first in (0, 5):
        forker.start(path, path.parent, 1, {"FROM": first}).finish().assert_healthy()


def test_loaders_that_have_no_length_are_never_asked_for_one(run):
    run("""
        from torch.utils.data import DataLoader, Dataset, IterableDataset
        class Stream(IterableDataset):
            def __iter__(self):
                return iter(torch.ones(8, 1))
        class Rows(Dataset):
            def __getitem__(self, index):
                return torch.ones(1)
            def __len__(self):
                raise NotImplementedError
        a = start()
        model = torch.nn.Linear(1, 1)
        model, optimizer, *loaders = a.prepare(model, torch.optim.SGD(model.parameters()), *map(DataLoader, [Stream()] * 2))
        for loader in [*loaders, DataLoader(Rows(), batch_sampler=[[0], [1]])] * 2:
            for batch in loader:
                a.backward(model(batch).sum())
                optimizer.step()
                a.save_state("checkpoint")
    """, ranks=1).assert_healthy()  # fmt: skip


def test_ranks_still_agree_on_ddps_buckets_if_some_lose_the_store_for_a_moment(resume):
    second = f"""
    from safe_accelerate.store.all_gather import AllGather
    from safe_accelerate.store.client import StoreLost
    peek, failures = AllGather.peek, [1] * 20 * rank
    AllGather.peek = lambda self: (_ for _ in ()).throw(StoreLost("timed out")) if failures and failures.pop() else peek(self)
    {LOAD}
    train(a.skip_first_batches(loader, 3))
    assert not failures
    """
    (outcome := resume(second, ranks=3)()).assert_finished()
    assert not outcome.reports


# The save is at batch 1,900 of 2,000. The second attempt trains from batch FIRST on.
LONG_SKIP = """
a = start()
set_seed(0)
model = torch.nn.Linear(1, 1)
model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
loader = torch.utils.data.DataLoader(torch.arange(2000.0)[:, None], num_workers={workers})
loader = a.prepare(loader) if {is_prepared} else loader
first = int(os.environ.get("FIRST", 0))
if first:
    a.load_state("checkpoint")
for number, batch in enumerate(loader):
    if number < (first or 1898):
        continue
    a.backward(model(batch).sum() / (number != int(os.environ.get("NAN", -1))))
    optimizer.step(), optimizer.zero_grad()
    if number + 1 == int(os.environ["SAVE"]):
        a.save_state("checkpoint")
        break
a.end_training()
"""


@pytest.mark.parametrize(("is_prepared", "workers"), [(True, 0), (True, 1), (False, 0)])
def test_a_script_that_trains_in_the_middle_of_a_long_skip_is_followed_again(forker, script, is_prepared, workers):
    path = script(LONG_SKIP.format(is_prepared=is_prepared, workers=workers))

    def attempt(**env):
        shutil.rmtree(path.parent / "safe_accelerate_reports", ignore_errors=True)
        (outcome := forker.start(path, path.parent, 1, env).finish()).assert_finished()
        return {each["kind"]: each for each in outcome.reports}

    attempt(SAVE=1900)
    # The batch that ends the skip was not seen, so none is named. A later one is.
    for bad, indices in {500: None, 510: [510]}.items():
        shutil.copytree(path.parent / "checkpoint", path.parent / "kept", dirs_exist_ok=True)
        assert attempt(FIRST=500, NAN=bad, SAVE=520)["nonfinite"]["ranks"][0].get("indices") == indices
        shutil.copytree(path.parent / "kept", path.parent / "checkpoint", dirs_exist_ok=True)
