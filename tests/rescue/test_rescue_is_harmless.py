"""A rescue destroys no checkpoint and prolongs no hang, and a save that makes progress is not cut off."""

import functools
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import needs_recorder
from harness.rescues import CRASH, EMA, FROZEN, KILL_SOON, MAIN_IS_LATE, PREEMPT, latest, step_in
from safetensors.torch import load_file

from safe_accelerate.rescue.reachable import Reachable, changed
from safe_accelerate.system import activity

pytestmark = needs_recorder

POSITION = """
class Position:
    def __init__(self): self.inner = {"seen": [0]}
    def state_dict(self): return self.inner
    def load_state_dict(self, inner): self.inner = inner
a.register_for_checkpointing(position := Position())
"""
MOVES = {"first": POSITION, "before": "position.inner['seen'][0] += 1"}
BY_HAND = """
def save():
    os.makedirs("out/latest", exist_ok=True)
    torch.save(optimizer.state_dict(), "{}")
    {}
"""
THROUGH_A_DRAFT = """
def save():
    a.save_state("out/draft")
    shutil.rmtree("out/latest", ignore_errors=True)
    os.rename("out/draft", "out/latest")
"""


def set_aside(outcome):
    return sorted((outcome.folder / "safe_accelerate_set_aside").glob("*"))


@pytest.mark.parametrize(
    ("given", "ranks"),
    [
        ({"fault": CRASH}, 1),
        (MOVES | {"fault": PREEMPT}, 2),
        ({"first": MAIN_IS_LATE, "fault": PREEMPT}, 2),
        ({"first": EMA, "each": "ema.update_parameters(model)", "fault": KILL_SOON}, 2),
        ({"first": THROUGH_A_DRAFT, "fault": CRASH}, 1),
        (FROZEN | {"fault": f"model[0].weight.data += 0.3; model[0].weight.data -= 0.3; {CRASH}"}, 1),
        (FROZEN | {"each": "model[0].weight.data *= 0.9", "fault": CRASH}, 1),
    ],
    ids=["crash", "preemption", "main is late", "stand-in", "a draft", "merged and unmerged", "a target network"],
)
def test_consistent_state_takes_the_name_and_the_regular_checkpoint_is_kept(run, given, ranks):
    outcome = run(latest(**given), ranks=ranks, store="torchrun")
    rescue, (kept,) = outcome.report["rescue"], set_aside(outcome)
    assert step_in(outcome.folder / "out/latest") == rescue["step"] >= 6 and not rescue["caveats"], outcome.output
    assert step_in(kept) == 4 and not rescue["exact"]


def test_a_rescue_that_writes_nothing_does_not_pass_the_regular_checkpoint_off_as_its_own(forker, script):
    """The next rescue would then replace it without keeping a copy."""
    first = "a.register_save_state_pre_hook(lambda *_: os.environ['ATTEMPT'] == '1' and done > 4 and 1 / 0)"
    path = script(latest(first=first, fault=CRASH).replace("done == 4", "done == 4 and os.environ['ATTEMPT'] == '1'"))
    failed, again = (forker.start(path, path.parent, 1, {"ATTEMPT": attempt}).finish() for attempt in (1, 2))
    assert not failed.report["rescue"]["saved"] and step_in(path.parent / "out/latest") == 6, again.output
    assert list(map(step_in, set_aside(again))) == [4]


def test_that_copy_goes_with_the_next_regular_save(forker, script):
    path = script(latest(fault=f"os.path.exists('again') and sys.exit(); open('again', 'w'); {CRASH}"))
    first = forker.start(path, path.parent, 1).finish()
    assert len(set_aside(first)) == 1
    assert not set_aside(forker.start(path, path.parent, 1).finish())


COUNTS_FIRST = """
class Run:
    step = 0
    def save(self):
        a.save_state("out/latest")
        json.dump(self.step, open("out/latest/step.json", "w"))
save = (counted := Run()).save
"""


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (MOVES, "`Position.inner['seen'][0]`"),
        (MOVES | {"DISABLE": "checkpoints"}, "`Position.inner['seen'][0]`"),
        ({"first": COUNTS_FIRST, "before": "counted.step += 1"}, "`Run.step`"),
        ({"first": "model.append(torch.nn.BatchNorm1d(4))"}, "The model's buffer `2.num_batches_tracked`"),
    ],
    ids=["a stream's position", "with checkpoints disabled", "a counter on an object", "buffers"],
)
def test_doubtful_state_is_saved_beside_the_regular_checkpoint(run, given, words):
    outcome = run(latest(fault=CRASH, **given), ranks=1, DISABLE=given.get("DISABLE", ""))
    rescue, (folder,) = outcome.report["rescue"], set_aside(outcome)
    assert rescue["summary"] == f"Rescued: rank 0 saved step 6 to {folder}." and words in rescue["caveats"][0]
    assert (step_in(outcome.folder / "out/latest"), step_in(folder)) == (4, 6) and words in outcome.output
    assert all(each.read_text() == "4" for each in outcome.folder.glob("out/latest/step.json"))


def test_all_ranks_agree_to_spare_it(run):
    evaluation = f"if done == 5:\n    {PREEMPT}\n    for _ in torch.utils.data.DataLoader(range(99)): time.sleep(0.2)"
    outcome = run(latest(each=evaluation), store="torchrun")
    (folder,) = set_aside(outcome)
    assert outcome.report["rescue"]["paths"] == [str(folder)] and len(list(folder.glob("random_states_*"))) == 2
    assert (step_in(outcome.folder / "out/latest"), step_in(folder)) == (4, 5)


@pytest.mark.parametrize(
    "save",
    [
        BY_HAND.format("out/latest/optimizer.bin", ""),
        BY_HAND.format("draft.pt", "os.replace('draft.pt', 'out/latest/optimizer.bin')"),
        THROUGH_A_DRAFT,
        BY_HAND.replace('"{}")', 'open("out/latest/optimizer.bin", "wb"))').format(""),
        BY_HAND.format("draft.pt", "shutil.copy('draft.pt', 'out/latest/optimizer.bin')"),
        BY_HAND.format("draft.pt", "SAFETENSORS; shutil.copy('draft.pt', 'out/latest/optimizer.bin')").replace(
            "SAFETENSORS", "__import__('safetensors.torch').torch.save_file({'n': torch.tensor(done)}, 'n.safetensors')"
        ),
        "def save():\n    done > 4 and open('out/latest/step', 'w').write('6'); a.save_state('out/latest')\n"
        "    open('out/latest/step', 'w').write('4')",
    ],
    ids=["torch.save", "os.replace", "rmtree and rename", "open", "copy", "safetensors", "a label first"],
)
def test_doubtful_state_replaces_nothing_that_is_saved_by_hand(run, save):
    outcome = run(latest(first=POSITION + save, before=MOVES["before"], fault=CRASH), ranks=1)
    assert step_in(outcome.folder / "out/latest") == 4 and outcome.report["rescue"]["caveats"], outcome.output
    assert "Traceback" not in outcome.output.partition("Full report:")[2]
    assert all(load_file(each)["n"] == 4 for each in outcome.folder.glob("n.safetensors"))
    assert all(each.read_text() == "4" for each in outcome.folder.glob("out/latest/step"))


def test_a_rank_whose_save_is_ended_leaves_no_other_waiting_in_a_barrier(run):
    save = "def save():\n    rank or torch.save(done, 'last.pt')\n    a.wait_for_everyone()"
    evaluation = f"if done == 5:\n    {PREEMPT}\n    for _ in torch.utils.data.DataLoader(range(99)): time.sleep(0.2)"
    outcome = run(
        latest(first=save, each=evaluation.replace(PREEMPT, f"print('FAULT NOW'), {PREEMPT}")), after_fault=25
    )
    assert outcome.codes == [75, 75] and "would have replaced" in outcome.report["rescue"]["summary"], outcome.output
    assert torch.load(outcome.folder / "last.pt") == 4


def test_a_name_with_a_digit_is_not_taken_for_a_numbered_one(run):
    save = THROUGH_A_DRAFT.replace("latest", "llama3-latest").replace("os.rename", "shutil.move")
    outcome = run(latest(first=save + "model.scheduler = 'cosine'", fault=CRASH), ranks=1)
    assert step_in(outcome.folder / "out/llama3-latest") == 6, outcome.output


def test_a_registered_stateful_loader_that_has_moved_on_is_doubted(run):
    pytest.importorskip("torchdata")
    first = "from torchdata.stateful_dataloader import StatefulDataLoader\n"
    first += "a.register_for_checkpointing(other := StatefulDataLoader(range(99))); others = iter(other)"
    outcome = run(latest(first=first, before="next(others)", fault=CRASH), ranks=1)
    assert "StatefulDataLoader" in outcome.report["rescue"]["caveats"][0], outcome.output


def test_the_scripts_own_rotation_deletes_only_what_rescues_have_saved(forker, script):
    save = """
def save():
    for name in os.listdir("out") if os.path.isdir("out") else []:
        shutil.rmtree(f"out/{name}")
    a.save_state(f"out/checkpoint-{int(os.environ['BEGAN']) + done}")
"""
    path = script(latest(first=save, fault=CRASH).replace("done == 4", "done == 4 and os.environ['BEGAN'] == '0'"))
    for began in (0, 10):
        forker.start(path, path.parent, 1, {"BEGAN": began}).finish()
        assert set(os.listdir(path.parent / "out")) == {"checkpoint-4", f"checkpoint-{began + 6}"}


BEST = "best = 9.0\ndef save():\n    a.save_state('out/latest'), rank or json.dump(best, open('out/best.json', 'w'))"
HOOK = "ema = copy.deepcopy(model)\na.register_save_state_pre_hook(lambda *_: ema.state_dict())"


@pytest.mark.parametrize(
    ("given", "words", "store"),
    [
        ({"first": EMA, "each": "rank or ema.update_parameters(model)"}, "`AveragedModel", "torchrun"),
        ({"first": EMA, "each": "rank or ema.update_parameters(model)"}, "`AveragedModel", "rank 0"),
        ({"first": f"if rank == 0: {EMA}"}, "`AveragedModel", "torchrun"),
        ({"first": HOOK, "each": "rank or ema[1].bias.data.mul_(0.9)"}, "`ema.parameters`", "torchrun"),
        ({"first": BEST, "each": "if rank == 0 and done == 4: best = 1.0"}, "`best`", "torchrun"),
        (
            {
                "first": "ema = a.prepare_model(copy.deepcopy(model).requires_grad_(False), evaluation_mode=True)",
                "each": "rank or ema[1].bias.data.mul_(0.9)",
            },
            "the weights that are not trained",
            "torchrun",
        ),
    ],
    ids=["EMA", "the store goes too", "registered on the main rank", "in a hook", "best score", "a prepared EMA"],
)
def test_no_rank_stands_in_for_state_that_only_the_main_one_keeps(run, given, words, store):
    outcome = run(latest(fault=KILL_SOON, **given), store=store)
    assert f"rank 1 had other values than the main rank in {words}" in " ".join(outcome.output.split())
    assert step_in(outcome.folder / "out/latest") == 4 and not set_aside(outcome)


def test_weights_with_an_adapter_merged_in_are_not_saved(run):
    outcome = run(latest(**FROZEN), ranks=1)
    assert "an adapter is merged" in outcome.report["rescue"]["summary"] and step_in(outcome.folder / "out/latest") == 4


def test_a_loop_that_fetches_before_it_steps_its_scheduler_is_doubted(run):
    first = "schedule = None"
    before = "schedule = schedule or a.prepare(torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 2)); "
    outcome = run(latest(first=first, before=before + "done and schedule.step()", fault=PREEMPT), ranks=1)
    assert "before it steps its scheduler" in outcome.report["rescue"]["caveats"][0]
    assert step_in(outcome.folder / "out/latest") == 4


# Time.

HOOKED = "a.register_save_state_pre_hook(lambda _, __, folder: done > 4 and a.is_main_process and ({}))"
SHORT_LIMITS = """
from safe_accelerate import settings
from safe_accelerate.rescue import alone
from safe_accelerate.runtime.records import StopRequest
from safe_accelerate.system import gil_guard
StopRequest.save_limit = 2
settings.CALLBACK_SECONDS = alone._IDLE_SECONDS = gil_guard._FROZEN_SECONDS = 2
def write_slowly(folder):
    with open(f"{folder}/large", "wb", buffering=0) as file:
        for _ in range(10):
            file.write(bytes(2**20)), time.sleep(0.5)
def write_with_the_gil(folder):
    ctypes.PyDLL(None).system(f"for i in $(seq 10); do head -c 1000000 /dev/zero; sleep 0.5; done >{folder}/a".encode())
def flush_slowly(_folder, fsync=os.fsync):
    os.fsync = lambda descriptor: (setattr(os, "fsync", fsync), time.sleep(5))
"""


@pytest.mark.parametrize("fault", [PREEMPT, CRASH], ids=["together", "alone"])
@pytest.mark.parametrize("slow", ["write_slowly", "write_with_the_gil", "flush_slowly"])
def test_a_save_that_makes_progress_on_one_rank_outlasts_every_limit(run, slow, fault):
    outcome = run(latest(first=SHORT_LIMITS + HOOKED.format(f"{slow}(folder)"), fault=fault), store="torchrun")
    rescue = outcome.report["rescue"]
    assert rescue["saved"] and rescue["ranks"] == ([0, 1] if fault == PREEMPT else [0]), outcome.output
    assert step_in(outcome.folder / "out/latest") == rescue["step"]


@pytest.mark.parametrize("fault", [PREEMPT, CRASH], ids=["together", "alone"])
@pytest.mark.parametrize(
    ("stuck", "words"),
    [("ctypes.PyDLL(None).sleep(600)", "keeps the GIL"), ("time.sleep(600)", "did nothing for 2 s")],
    ids=["with the GIL", "without it"],
)
def test_a_save_that_hangs_does_not_keep_the_job_alive(run, stuck, words, fault):
    outcome = run(latest(first=SHORT_LIMITS + HOOKED.format(stuck), fault=fault), store="torchrun", after_fault=45)
    assert not outcome.hung and words in outcome.output and not outcome.leftovers, outcome.output
    assert step_in(outcome.folder / "out/latest") == 4


def test_activity_is_seen_whatever_the_other_counters_are_called(monkeypatch):
    """gVisor has had `char` for `rchar`."""
    original, written = activity._read, iter(range(0, 2**30, 2**20))

    def read(folder, name):
        return b"char: 1\nwchar: %d\n" % next(written) if name == "io" else original(folder, name)

    monkeypatch.setattr(activity, "_read", read)
    monkeypatch.setattr(activity, "_SAMPLE_SECONDS", 0)
    process = activity.Activity(os.getpid())
    assert process.signs() < process.signs()


# What a save can read.


class Run:
    def __init__(self):
        self.step, self.loss, self.options = 0, 0.0, SimpleNamespace(folder=Path("out"), noise=0)

    @property
    def name(self):
        return f"checkpoint-{self.step}"

    def save(self):
        return self.options.folder / self.name

    def __getattr__(self, name):
        raise AssertionError(f"{name} was asked for")


@pytest.mark.parametrize(
    "wrap", [lambda run: run.save, lambda run: lambda: run.save(), lambda run: functools.partial(Run.save, run)]
)
def test_only_what_the_code_names_is_followed(wrap):
    save = wrap(run := Run())
    before = Reachable({"save": save}, {}, ()).values
    run.loss = run.options.noise = 1.0
    assert not changed(before, Reachable({"save": save}, {}, ()).values)
    run.step += 1
    assert [path.rpartition(".")[2] for path in changed(before, Reachable({"save": save}, {}, ()).values)] == ["step"]


@pytest.mark.parametrize(
    ("value", "change"),
    [
        (torch.zeros(2), lambda it: it.add_(1)),
        (list(range(1000)), lambda it: it.__setitem__(-1, 0)),
        (random.Random(0), lambda it: it.random()),
        (torch.Generator(), lambda it: torch.rand(1, generator=it)),
        (torch.nn.BatchNorm1d(2), lambda it: it(torch.randn(4, 2))),
    ],
    ids=["tensor", "list", "Random", "Generator", "module"],
)
def test_a_change_inside_a_registered_object_is_seen(value, change):
    registered = {"it": SimpleNamespace(inner={"value": value, "nan": float("nan")})}
    before = Reachable({}, registered, ()).values
    assert not changed(before, Reachable({}, registered, ()).values)
    change(value)
    assert changed(before, Reachable({}, registered, ()).values)


@pytest.mark.parametrize("value", [iter(range(3)), [[list(range(99))] * 99 + [[n] * 99] for n in range(99)]])
def test_what_cannot_be_read_within_the_budget_is_not_vouched_for(value):
    found = Reachable({}, {"it": SimpleNamespace(value=value)}, ())
    assert not found.is_complete and len(found.values) <= 2000
