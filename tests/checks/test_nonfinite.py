"""A NaN in the weights is traced to where it began, and the last finite checkpoint stays."""

import pytest
import torch
from checkpoints.test_trainer_checkpoints import TRAINER
from harness import Forker, needs, needs_torch_2_6, programs
from harness.checkpoints import names, set_aside
from harness.numerics import CLIP, HANDLED, IN_LOSS, IN_OPTIMIZER, RUINED, assert_origin, loop
from safetensors.torch import load_file


@pytest.mark.parametrize("name", [pytest.param(it, marks=[needs_torch_2_6] * (it == "FSDP2")) for it in RUINED])
def test_the_origin_is_named(run, name):
    given, *expected = RUINED[name]
    assert_origin(run(loop(**given)), *expected)


@pytest.mark.upstream
def test_upstream_ends_well_with_ruined_weights(run):
    run(loop(loss=IN_LOSS, then="assert model.module[0].weight.isnan().all()"), upstream=True).assert_healthy()


@pytest.mark.parametrize("name", HANDLED)
def test_what_leaves_the_weights_sound_is_no_finding(run, name):
    run(loop(**HANDLED[name])).assert_healthy()


def test_a_nan_that_was_handled_earlier_is_not_taken_for_the_origin(run):
    skip = "(number == 3 or optimizer.step())"
    outcome = run(loop(loss=f"{IN_LOSS} / (number != 3)", before_step=skip))
    assert_origin(outcome, "loss", 4, True)


def test_a_rank_that_is_asked_before_it_has_ended_the_step_still_tells_of_its_loss(run):
    outcome = run(loop(loss=IN_LOSS, before_step="time.sleep(number == 5 and rank == 1); optimizer.step()"))
    assert_origin(outcome, "loss", 5, True)


def test_a_rank_that_does_not_end_the_step_in_time_is_not_cleared(run):
    outcome = run(loop(loss=IN_LOSS, before_step="time.sleep(4 * (number == 5 and rank == 1)); optimizer.step()"))
    assert "the loss of another rank may be the cause" in " ".join(outcome.output.split()), outcome.output


def test_one_process_with_a_loader_that_is_not_prepared(run):
    outcome = run("""
        a, model = start(), torch.nn.Linear(1, 1)
        optimizer = a.prepare(torch.optim.SGD(model.parameters(), lr=0.1))
        options = dict(shuffle=True, num_workers=1, persistent_workers=True)
        loader = torch.utils.data.DataLoader(torch.arange(-30.0, 30)[:, None], 3, **options)
        next(iter(loader))
        for batch in loader:
            a.backward(model(1 / batch).sum())  # culprit
            optimizer.step(), optimizer.zero_grad()
    """, ranks=1)  # fmt: skip
    assert outcome.report["origin"] == "loss" and 30 in outcome.report["ranks"][0]["indices"]


BIG = """
    a = start()
    model = torch.nn.Sequential(*(torch.nn.Linear(80, 80) for _ in range(9)))
    model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01)) if {} else (
        a.prepare(model), torch.optim.SGD(model.parameters(), lr=0.01))
    for step in range(1, 30):
        a.backward(model(torch.ones(80)).mean())
        if step == 12:
            {}
        optimizer.step(), optimizer.zero_grad()
    a.end_training()
"""


def test_a_gradient_that_the_sample_misses_is_seen_in_the_norm(run):
    fault = "model.module[2].weight.grad[-1, -1] = float('inf'); a.clip_grad_norm_(model.parameters(), 1.0)"
    report = run(BIG.format(True, fault)).report
    assert (report["origin"], report["step"], report["suspects"]) == ("gradients", 12, [])


def test_an_optimizer_that_is_not_prepared(run):
    report = run(BIG.format(False, "a.backward(model(torch.ones(80)).sum() / (1 - rank))")).report
    assert (report["origin"], report["suspects"]) == ("loss", [1])


def test_a_weight_that_no_loss_shows_is_found_at_the_end(run):
    first = "model.spare = torch.nn.Parameter(torch.ones(5000))"
    outcome = run(loop(first=first, then="model.spare.data[-1] = float('nan')"), ranks=1)
    assert (outcome.report["origin"], outcome.report["tensor"]) == ("unknown", "spare")


def test_weights_that_were_ruined_from_the_start(run):
    report = run(loop(first="model[1].bias.data[0] = float('nan')")).report
    assert (report["origin"], report["tensor"]) == ("weights", "1.bias")


def test_compiled_code_is_not_compiled_again(run):
    each = "frames = torch._dynamo.utils.counters['frames']['total']; number == 2 and print('frames', frames)"
    outcomes = [
        run(loop(loss=IN_LOSS, compiled=True, each=each, then="print('frames', frames)"), upstream=arm)
        for arm in (False, True)
    ]
    assert_origin(outcomes[0], "loss", 5, True)
    counts = [{line for line in each.output.splitlines() if line.startswith("frames")} for each in outcomes]
    assert counts[0] == counts[1] and len(counts[0]) == 1


def is_finite(folder):
    return all(each.isfinite().all() for each in load_file(folder / "model.safetensors").values())


@pytest.mark.parametrize(
    ("save", "kept", "listed"),
    [
        ("a.save_state()", "out/checkpoints/checkpoint_1", ["checkpoints"]),
        ("a.save_state('out/latest')", "safe_accelerate_set_aside/*-latest", ["latest"]),
        (
            "rank or (__import__('shutil').rmtree(f'out/c{number - 2}', True), a.save_state(f'out/c{number}'))",
            "safe_accelerate_set_aside/*-c4",
            ["c16"],
        ),
    ],
    ids=["rotated", "saved over", "deleted by the script"],
)
def test_the_last_finite_checkpoint_is_named_and_kept(run, save, kept, listed):
    outcome = run(loop(loss=IN_LOSS, each=f"number % 2 or ({save})"))
    (folder,) = outcome.folder.glob(kept)
    assert outcome.report["last_finite_checkpoint"] == str(folder) and is_finite(folder)
    assert names(outcome.folder / "out") == listed and len(names(folder.parent)) == 1 + ("checkpoints" in listed)


def test_the_copy_of_the_last_finite_one_outlives_a_write_in_place_and_goes_once_the_script_has_recovered(run):
    each = """\
ema = lambda *_: rank or torch.save(torch.full((2**21,), number), 'out/latest/ema.pt')
number == 1 and a.register_save_state_pre_hook(ema)
number % 2 or a.save_state('out/latest')
if number == 9:
    a.wait_for_everyone()
    (kept,) = __import__('glob').glob('safe_accelerate_set_aside/*')
    assert torch.load(f'{kept}/ema.pt')[0] == 4
    a.load_state(kept, map_location='cpu')"""
    outcome = run(loop(loss=IN_LOSS, each=each))
    outcome.assert_finished()
    assert is_finite(outcome.folder / "out/latest") and not set_aside(outcome.folder)


def test_a_script_that_goes_back_to_a_finite_checkpoint_rotates_as_before(run):
    each = "number == 5 and a.load_state(map_location='cpu'); number % 2 or a.save_state()"
    outcome = run(loop(loss=IN_LOSS, each=each))
    (last,) = (outcome.folder / "out/checkpoints").iterdir()
    assert outcome.report["kind"] == "nonfinite" and last.name == "checkpoint_7" and is_finite(last)


@pytest.mark.parametrize("ranks", [1, 2])
def test_strict_raises_on_every_rank_before_anything_is_saved(run, ranks):
    outcome = run(loop(loss=IN_LOSS, each="a.save_state()"), ranks=ranks, STRICT=1)
    outcome.assert_stopped("nonfinite")
    assert outcome.codes == [70] * ranks and all(map(is_finite, (outcome.folder / "out/checkpoints").iterdir()))


@needs_torch_2_6
def test_strict_stops_all_when_one_rank_alone_is_ruined(run):
    edit = "number == 3 and rank and model[0].weight._local_tensor.data.fill_(float('inf')); time.sleep(0.05)"
    outcome = run(loop(sharded=True, before_step=f"{edit}; optimizer.step()"), STRICT=1)
    outcome.assert_stopped("nonfinite")
    assert outcome.codes == [70, 70]


@pytest.mark.parametrize("disabled", ["", "nonfinite"])
def test_ruined_weights_are_not_rescued(run, disabled):
    first = "safe_accelerate.on_rescue(lambda: a.save_state('out/rescued'))"
    source = loop(loss=IN_LOSS, first=first, each="number == 7 and (os.killpg(0, 15), time.sleep(0.5))")
    outcome = run(source, DISABLE=disabled)
    assert "hold a NaN" in outcome.reports[-1]["rescue"]["summary"] and not (outcome.folder / "out/rescued").exists()


def test_it_can_be_left_out(run):
    run(loop(loss=IN_LOSS), DISABLE="nonfinite").assert_healthy()


@needs("peft")
class TestTrainer:
    @pytest.fixture(scope="class")
    @classmethod
    def forker(cls):
        return Forker(programs.WITH_LIBRARIES)

    def test_the_batch_among_those_fetched_together_and_the_checkpoint(self, run):
        outcome = run("""
            def spoil(module, args, kwargs, output):
                has_it = any(row.equal(data[17]["input_ids"]) for row in kwargs["input_ids"])
                if has_it and trainer.state.global_step > 2:
                    print("spoilt", rank, trainer.state.global_step + 1)
                    output.loss = output.loss * float("nan")
            model.register_forward_hook(spoil, with_kwargs=True)
            (trainer := make(max_steps=9, gradient_accumulation_steps=2, save_total_limit=1)).train()  # culprit
            dist.destroy_process_group()
        """, prelude=TRAINER)  # fmt: skip
        rank, step = map(int, outcome.output.partition("spoilt")[2].split()[:2])
        report, kept = outcome.report, outcome.folder / "out" / f"checkpoint-{step - 1}"
        assert (report["suspects"], report["step"], report["last_finite_checkpoint"]) == ([rank], step, str(kept))
        assert 17 in report["ranks"][rank]["indices"] and len(report["ranks"][rank]["indices"]) == 4
        assert is_finite(kept) and len(list(kept.parent.iterdir())) == 2


def test_a_scan_tells_nan_from_infinity_in_every_float_type():
    from safe_accelerate.checks.nonfinite.scan import Scan

    kinds = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
    large, nan, infinite = (
        [torch.tensor([1, it, 60000.0]).to(kind) for kind in kinds] for it in (6e4, torch.nan, -torch.inf)
    )
    assert Scan([*large, *nan, *infinite, torch.empty(0)], 0).found() == (set(map(id, nan)), set(map(id, infinite)))


LOOPS = """
    a = start()
    def build():
        model = torch.nn.Linear(1, 1)
        return a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.001))
    def load(bad=45, **options):
        return torch.utils.data.DataLoader(1 / (torch.arange(64.0)[:, None] - bad), **{{"batch_size": 4}} | options)
    def train(batch):
        a.backward(model(batch).sum()), optimizer.step(), optimizer.zero_grad()
    model, optimizer = build()
    {}
"""


@pytest.mark.parametrize(
    ("source", "index", "count"),
    [
        ("for batch, _ in __import__('itertools').pairwise(load()): train(batch)", 45, 8),
        ("for batch, _ in zip(load(), load(100)): train(batch)", 45, 8),
        ("for batch in load(): train(batch), list(load(100))", 45, 4),
        ("for bad in (99, 45): [*map(train, load(bad))], a.free_memory(); model, optimizer = build()", 45, 4),
        ("[*map(train, load(batch_size=1, sampler=torch.arange(64).view(16, 4).numpy()))]", "[44, 45, 46, 47]", 1),
    ],
    ids=["fetching ahead", "zip", "an evaluation between", "folds", "arrays as keys"],
)  # fmt: skip
def test_the_batch_in_other_loops(run, source, index, count):
    indices = run(LOOPS.format(source), ranks=1).report["ranks"][0]["indices"]
    assert index in indices and len(indices) == count


def test_a_compiled_optimizer_does_not_have_our_checks_compiled(run):
    source = """optimizer.step = torch.compile(lambda step=optimizer.step: step(), backend="eager")
    for number, batch in enumerate([*load(100)] * 7 + [*load()]):
        train(batch)
        number in (5, 111) and print("frames", torch._dynamo.utils.counters["frames"]["total"])"""
    outcome = run(LOOPS.format(source), ranks=1)
    assert len({line for line in outcome.output.splitlines() if line.startswith("frames")}) == 1
    assert outcome.report["kind"] == "nonfinite"


def test_a_step_that_is_compiled_whole(run):
    source = "train = torch.compile(train, backend='eager')\n    [train(batch) for batch in load()]"
    assert run(LOOPS.format(source), ranks=1).report["kind"] == "nonfinite"


def test_a_store_that_goes_as_a_rank_is_asked_is_no_internal_error(run):
    run("""
        from unittest import mock
        from safe_accelerate.runtime import events, state
        from safe_accelerate.store.client import StoreLost
        a = start()
        events.ASKED.emit(state.current.job, store := mock.Mock(**{"get.side_effect": StoreLost("gone")}))
        assert store.get.called
    """).assert_healthy()


PRUNED = "model.register_forward_hook(lambda _, __, out: out.softmax(-1))"
# The layer that is probed after each step gets positive inputs and a ReLU, so a weight of -inf turns one unit off.
ONE_UNIT_OFF = """
model[1].register_forward_pre_hook(lambda _, inputs: inputs[0].detach().abs() + 1)
model[1].register_forward_hook(lambda _, inputs, out: out.relu())
model.register_forward_hook(lambda module, inputs, out: out + module[0](inputs[0]))
"""


@pytest.mark.parametrize(("layer", "step"), [(4, 3), (4, 16), (1, 5), (1, 8)])
def test_an_infinity_that_does_no_harm_is_no_finding_and_changes_no_rotation(run, layer, step):
    edit = "bias.data[3] = float('-inf')" if layer == 4 else "weight.data[3, 0] = float('-inf')"
    first = PRUNED if layer == 4 else ONE_UNIT_OFF
    each = f"if number == {step}: model.module[{layer}].{edit}\nnumber % 4 or a.save_state()"
    (outcome := run(loop(first=first, each=each))).assert_healthy()
    assert [each.name for each in (outcome.folder / "out/checkpoints").iterdir()] == ["checkpoint_3"]


def test_an_infinity_that_comes_just_before_a_save_costs_no_checkpoint(run):
    blow_up = "optimizer.step(); number == 4 and [p.data.fill_(float('inf')) for p in model.parameters()]"
    outcome = run(loop(before_step=blow_up, each="number % 2 or a.save_state()"))
    assert outcome.report["last_finite_checkpoint"] == str(folder := outcome.folder / "out/checkpoints/checkpoint_0")
    assert folder.exists()


def test_a_lazy_layer_is_left_alone(run):
    run("""
        a = start()
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LazyLinear(2))
        model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for _ in range(3):
            a.backward(model(torch.ones(4)).sum()), optimizer.step()
    """, ranks=1).assert_healthy()  # fmt: skip


SWEEP = """
    a = start()
    for trial, steps in enumerate([7, 5]):
        {between}
        model = torch.nn.Linear(4, 4 + trial)
        model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for step in range(1, steps + 1):
            a.backward(model(torch.ones(4)).sum() / torch.tensor((trial, step) != (1, 3)))
            optimizer.step(), optimizer.zero_grad()
        trial or a.save_state("first trial")
"""


@pytest.mark.parametrize("between", ["pass", "a.free_memory()", "a = start()"])
def test_a_sweeps_second_model_has_its_own_steps_and_checkpoints(run, between):
    outcome = run(SWEEP.format(between=between), ranks=1)
    assert (outcome.report["step"], outcome.report["last_finite_checkpoint"]) == (3, None), outcome.output
    assert "first trial" not in outcome.output


COUNTS_SCANS = """
    from safe_accelerate.checks.nonfinite import check, scan
    counts = {"scans": 0, "probes": 0}
    def counting(name, original):
        def counted(*args, **kwargs):
            counts[name] += 1
            return original(*args, **kwargs)
        return counted
    check.Scan, scan.Probe.take = counting("scans", scan.Scan), counting("probes", scan.Probe.take)
"""


def test_the_work_of_a_step_does_not_grow_with_the_optimizers(run):
    run(COUNTS_SCANS + """
    a = start()
    model = a.prepare(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(100))))
    optimizers = a.prepare(*(torch.optim.SGD([each], lr=0.01) for each in model.parameters()))
    for _ in range(10):
        a.backward(model(torch.ones(2)).sum())
        [each.step() for each in optimizers]
    assert counts["scans"] <= 3 and counts["probes"] <= 40, counts
    """, ranks=1).assert_healthy()  # fmt: skip


def test_two_accelerators_that_train_in_turn_share_one_run(run):
    outcome = run(COUNTS_SCANS + """
    pairs = [(a := start(), *a.prepare(it := torch.nn.Linear(2, 2), torch.optim.SGD(it.parameters()))) for _ in "GD"]
    for step in range(30):
        for a, model, optimizer in pairs:
            a.backward(model(torch.ones(2)).sum() / torch.tensor(step != 25 or a is pairs[1][0]))
            optimizer.step(), optimizer.zero_grad()
    assert counts["scans"] <= 8, counts
    """, ranks=1)  # fmt: skip
    outcome.assert_finished()
    assert outcome.report["origin"] == "loss"


@pytest.mark.parametrize("sampler", ["range(10**7)", "(torch.arange(10**5) for _ in range(99))"])
def test_large_batches_are_not_kept(run, sampler):
    run(f"""
        import psutil
        class Rows(torch.utils.data.Dataset):
            __getitems__ = __getitem__ = lambda self, indices: torch.ones(1)
        a = start()
        model, optimizer = a.prepare(it := torch.nn.Linear(1, 1), torch.optim.SGD(it.parameters()))
        size = 10**5 if type(sampler := {sampler}) is range else None
        loader = torch.utils.data.DataLoader(Rows(), size, sampler=sampler, collate_fn=torch.clone)
        for step, batch in enumerate(loader):
            a.backward(model(batch).sum()), optimizer.step()
            before = psutil.Process().memory_info().rss if step == 5 else locals().get("before")
        assert psutil.Process().memory_info().rss - before < 30 * 2**20
    """, ranks=1).assert_healthy()  # fmt: skip


def test_a_step_that_was_too_short_to_probe_is_named_as_a_possible_cause(run):
    spent = "from safe_accelerate.checks.nonfinite import check; "
    spent += "check.TimeBudget.charge = lambda self, *_: setattr(self, 'free_at', float('inf'))"
    outcome = run(loop(first=spent, each=IN_OPTIMIZER, before_step=CLIP))
    assert outcome.report["step"] == 6 and "that step's optimizer may be the cause" in outcome.report["advice"]
