"""A dying loop saves first, and its restart has the bits of upstream's uninterrupted run."""

import functools
import random
import signal

import numpy as np
import pytest
import torch
from harness import needs_recorder
from harness.failures import ALERT, alerts
from harness.rescues import CRASH, HANG, KILL, LONE_GATHER, Rescued

import safe_accelerate
from safe_accelerate.tensors import rng

pytestmark = needs_recorder


@pytest.fixture
def rescued(forker, tmp_path):
    return functools.partial(Rescued, forker, tmp_path)


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (("step", 13, "all"), {"workers": 2}),
        (("forward", 13, 1), {"accumulation": 3}),
        (("evaluation", 14, 0), {}),
        (("save", 10, 1), {}),
        (("backward", 13, 0), {"ranks": 1, "workers": 1}),
        (("step", 12, 0), {"accumulation": 2, "store": "rank 0"}),
        (("step", 13, 1), {"sharded": True}),
    ],
    ids=["workers", "accumulation", "evaluation", "save", "one process", "end of an epoch", "FSDP2"],
)
def test_sigterm_is_saved_on_all_ranks(rescued, fault, options):
    job = rescued(**options)
    outcome = job.fail(*fault, "terminate(), time.sleep(0.6)")
    rescue = job.assert_preempted(outcome, range(fault[1], fault[1] + 2))
    assert rescue["ranks"] == list(range(job.ranks)) and outcome.output.count("finally on") == job.ranks
    job.assert_resumes_exactly()


@pytest.mark.upstream
@pytest.mark.parametrize("fault", ["terminate()", KILL, CRASH])
def test_upstream_goes_back_to_its_last_checkpoint(rescued, fault):
    (job := rescued()).fail("step", 13, 1, fault, upstream=True)
    assert job.checkpoints == [10]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_long_evaluation_is_cut_short(rescued, sharded):
    job = rescued(evaluation=40, sharded=sharded)
    outcome = job.fail("evaluation", 14, "all", "given.pause = 1; rank or terminate()")
    assert "evaluation" in job.assert_preempted(outcome, [14], has_caveats=True)["caveats"][0]
    job.assert_resumes_exactly()


def test_weights_that_an_evaluation_has_swapped_in_are_not_saved(rescued):
    job = rescued(evaluation=16, first="""
def evaluate(*args, original=evaluate):
    kept = [each.detach().clone() for each in model.parameters()]
    [each.data.zero_() for each in model.parameters()]
    original(*args)
    [each.data.copy_(old) for each, old in zip(model.parameters(), kept)]
""")  # fmt: skip
    job.assert_preempted(job.fail("evaluation", 14, "all", "given.pause = 0.25; terminate()"), [14])
    job.assert_resumes_exactly()


def test_a_step_longer_than_the_grace_leaves_the_one_before(rescued):
    job = rescued(ranks=1)
    outcome = job.fail("forward", 13, 0, f"terminate(), {HANG}")
    job.assert_saved(outcome, "preempted", [13])
    assert outcome.codes == [75]
    job.assert_resumes_exactly()


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_scripts_own_handler_runs_after_the_save(rescued, when):
    handler = "signal.signal(15, lambda *_: (say(f'handler saw {sorted(os.listdir(\"out\"))}'), sys.exit(0)))"
    job = rescued(first=handler + "; safe_accelerate.on_rescue(lambda: None)" * (when == "before"))
    outcome = job.fail("step", 13, "all", "terminate(), time.sleep(0.3)")
    job.assert_preempted(outcome, [13])
    assert outcome.output.count("handler saw ['checkpoint-10', 'checkpoint-13']") == 2


@pytest.mark.parametrize(
    ("fault", "kind", "options"),
    [
        (("forward", 13, 1, CRASH), "rank_exited", {"workers": 1}),
        (("forward", 13, 0, KILL), "rank_exited", {}),
        (("step", 13, 1, KILL), "rank_exited", {}),
        (("backward", 13, 0, CRASH), "rank_exited", {"ranks": 1}),
        (("step", 13, 0, LONE_GATHER), "collective_mismatch", {}),
        (("forward", 13, 0, HANG), "rank_late", {"env": {"SAFE_ACCELERATE_TIMEOUT": 2}, "accumulation": 2}),
    ],
    ids=["crash", "main rank killed", "killed after its step", "one process", "mismatch", "hang"],
)
def test_one_survivor_saves_for_all(rescued, fault, kind, options):
    job = rescued(**options | {"env": ALERT | options.get("env", {})})
    rescue = job.assert_saved(
        outcome := job.fail(*fault),
        kind,
        [13],
        has_caveats=None if fault[0] == "step" or "accumulation" in options else False,
    )
    assert len(rescue["ranks"]) == 1 and [each["rescue"] for each in alerts(outcome)] == [rescue]
    job.assert_resumes_exactly()


def test_a_rank_killed_just_after_one_of_many_fast_steps_keeps_a_recent_rng_state(rescued):
    job = rescued(steps=1005, every=2000)
    rescue = job.assert_saved(job.fail("step", 1000, 1, KILL), "rank_exited", [1000], has_caveats=True)
    assert "The RNG state of rank 1 is not from the saved step." in rescue["caveats"]
    assert not job.resume().reports


def test_when_the_store_goes_with_the_main_rank(rescued):
    job = rescued(ranks=3, store="rank 0")
    rescue = job.assert_saved(job.fail("forward", 13, 0, KILL), "rank_exited", [13], has_caveats=True)
    assert "lacks the RNG state of" in rescue["caveats"][-1]
    assert "began at step 13" in job.resume().output


def test_a_rank_dies_in_an_ordinary_save(rescued):
    job = rescued(first="a.register_save_state_pre_hook(lambda *_: at('hook'))", evaluation=1, every=7)
    job.assert_saved(job.fail("hook", 14, 0, KILL), "rank_exited", [14], has_caveats=None)
    job.assert_resumes_exactly()


IN_A_STEP = "optimizer.optimizer.register_step_post_hook(lambda *_: at('inside'))"


@pytest.mark.parametrize(
    ("fault", "options", "words"),
    [
        (("forward", 13, 1, KILL), {"sharded": True}, "only a shard"),
        (("inside", 13, "all", CRASH), {"first": IN_A_STEP}, "inside an optimizer step"),
        (("step", 13, "all", CRASH), {}, "has not fetched a batch"),
    ],
    ids=["sharded", "half a step", "before the fetch"],
)
def test_state_that_is_not_provably_whole_is_not_saved(rescued, fault, options, words):
    job = rescued(**options)
    job.assert_nothing_saved(job.fail(*fault), words)


def test_a_save_that_raises_is_said_and_the_job_still_ends(rescued):
    job = rescued(first="a.register_save_state_pre_hook(lambda *_: done > 10 and rank and 1 / 0)")
    outcome = job.fail("step", 13, "all", "terminate(), time.sleep(0.3)")
    rescue = outcome.report["rescue"]
    assert not outcome.hung and not rescue["saved"] and "raised on rank 1: ZeroDivisionError" in rescue["summary"]
    restart = job.start(pause=0, first="").finish()  # The main rank's files are left, as upstream leaves them.
    assert "began at step 10" in restart.output and "checkpoint-13 is torn" in restart.output
    assert outcome.codes == [75, 75]


LOOP = """
    from accelerate.utils import ProjectConfiguration
    a = start(project_config=ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=1))
    model = torch.nn.Linear(2, 2)
    model, optimizer = a.prepare(model, torch.optim.AdamW(model.parameters()))
    def save():
        {save}
    safe_accelerate.on_rescue(save)
    a.save_state()
    for step, _ in enumerate({batches}):
        time.sleep(step == 4)  # On a busy machine the watchdogs need a moment to compare the ranks' state.
        if step == 5 and rank == 0:
            {fault}
        a.backward(model(torch.ones(2)).sum())
        optimizer.step()
    print("went on")
"""
PLAIN = "torch.utils.data.DataLoader(range(10**6))"


@pytest.mark.parametrize("batches", [PLAIN, "range(10**6)"], ids=["unprepared loader", "no loader"])
@pytest.mark.parametrize("fault", ["os.killpg(0, 15), time.sleep(0.6)", KILL], ids=["SIGTERM", "kill"])
def test_numbered_checkpoints_and_barriers_in_the_save(run, batches, fault):
    save = "a.wait_for_everyone(), a.save_state(), dist.barrier(), a.gather(torch.ones(1))"
    outcome = run(LOOP.format(save=save, batches=batches, fault=fault), store="torchrun", DISABLE="data")
    regular, folder = sorted((outcome.folder / "out/checkpoints").iterdir())
    assert regular.name == "checkpoint_0" and (regular / "optimizer.bin").exists()
    rescue = outcome.report["rescue"]
    assert rescue["paths"] == [str(folder)] and folder.name == "checkpoint_1" and "went on" not in outcome.output
    assert torch.load(folder / "optimizer.bin")["state"][0]["step"] == rescue["step"] >= 5


def test_a_save_by_hand_is_found_and_is_not_called_exact(run):
    save = "a.is_main_process and torch.save(model.state_dict(), 'weights.pt')"
    rescue = (
        outcome := run(LOOP.format(save=save, batches=PLAIN, fault=KILL), store="torchrun", DISABLE="data")
    ).report["rescue"]
    assert rescue["paths"] == [str(outcome.folder / "weights.pt")] and not rescue["exact"]


def test_a_replica_that_ddp_does_not_keep_equal_does_not_save_for_the_main_rank(run):
    source = LOOP.format(save="a.save_state()", batches=PLAIN, fault=KILL)
    source = source.replace("model, optimizer = a.prepare(model, ", "optimizer = a.prepare(")
    source = source.replace("optimizer.step()", "dist.barrier(), optimizer.step()")
    outcome = run(source, store="torchrun")
    assert "DDP does not keep equal" in outcome.report["rescue"]["summary"]


def test_sigterm_before_the_first_step(start):
    job = start("safe_accelerate.on_rescue(lambda: print('saved')), start(), print('ready'), time.sleep(60)", ranks=1)
    job.wait_for("ready")
    job.send(signal.SIGTERM)
    outcome = job.finish()
    assert outcome.codes == [75] and "no optimizer step" in outcome.report["rescue"]["summary"]
    assert "saved\n" not in outcome.output


def test_a_healthy_job_is_as_upstreams(rescued):
    job = rescued(workers=1, accumulation=2)
    job.resume().assert_healthy()
    job.assert_resumes_exactly()
    assert job.checkpoints == [10, 20]


def test_children_and_workers_can_still_be_ended(run):
    run("""
        import multiprocessing
        start(), safe_accelerate.on_rescue(print)
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])).start()
        child.terminate(), child.join()
        def own_child(_):
            (child := subprocess.Popen(["sleep", "60"])).terminate()
            return child.wait()
        loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True, collate_fn=own_child)
        assert (child.exitcode, list(loader)) == (-15, [-15, -15])
    """, ranks=1).assert_healthy()  # fmt: skip


@pytest.mark.parametrize("setting", [{}, {"OBSERVE": 1}], ids=["not asked for", "OBSERVE"])
def test_sigterm_is_upstreams_while_rescue_is_off(run, setting):
    source = f"{bool(setting)} and safe_accelerate.on_rescue(print), start(), os.kill(os.getpid(), 15), time.sleep(9)"
    outcome = run(source, ranks=1, **setting)
    assert outcome.codes == [-15] and not outcome.reports


@pytest.mark.parametrize("wrong", ["out", lambda step: None])
def test_on_rescue_refuses_what_it_could_not_call(wrong):
    with pytest.raises(TypeError, match="no arguments"):
        safe_accelerate.on_rescue(wrong)


def test_rng_states_survive_the_store_and_a_torn_one_is_dropped():
    taken = rng.States.take(3, 1, torch.device("cpu"))
    slot = taken.as_slot().ljust(rng.SLOT_BYTES, b"\0")
    assert list(rng.read_slots(slot + slot[:5000].ljust(rng.SLOT_BYTES, b"\1") + bytes(rng.SLOT_BYTES))) == [taken]
    assert taken.put_into({"cpu": None, "other": 1})["cpu"].equal(torch.get_rng_state())


SCRIPT = """
    a = start()
    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    optimizer, second = (a.prepare(each, torch.optim.AdamW(each.parameters()))[1] for each in (model, other))
    loader = a.prepare(torch.utils.data.DataLoader(range(10**5), generator=torch.Generator()))
    safe_accelerate.on_rescue(lambda: a.save_state(f"c{{step}}"))
    def train(model=model, optimizer=optimizer):
        a.backward(model(torch.ones(2)).sum()), optimizer.step(), time.sleep(0.01)
    def terminate():
        step == 5 and os.kill(os.getpid(), 15)
    def swap():
        model.weight.data.zero_()
    step = 0
    {}
"""


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("next(iter(loader))\n    for step in range(10**5): train(), terminate()", "no data loader"),
        ("for step, _ in enumerate(loader): 1 / (5 - step), train()", "`step`, which has changed"),
        ("try: [(1 / (5 - n), train()) for n, _ in enumerate(loader)]\n    finally: swap()", "changed its"),
        ("for _ in loader: train(), swap(); step += 1; terminate()", ""),
        ("for _ in (it := iter(loader)): train(), terminate(), next(it), train(other, second); step += 1",
         ""),
    ],
    ids=["one fetch", "enumerate", "swapped in finally", "clipped after each step", "two optimizers"],
)  # fmt: skip
def test_the_report_names_what_may_be_inconsistent(run, source, words):
    outcome = run(SCRIPT.format(source), ranks=1)
    rescue = outcome.report["rescue"]
    assert words in " ".join([rescue["summary"], *rescue["caveats"]]) and not rescue["exact"], outcome.output
    assert words or (rescue["saved"] and not rescue["caveats"]), outcome.output


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_workers_that_are_left_at_the_exit_end_at_once(start, context):
    job = start(f"""
        if __name__ == "__main__":
            start(), safe_accelerate.on_rescue(print)
            options = dict(num_workers=1, persistent_workers=True, multiprocessing_context={context!r})
            list(loader := torch.utils.data.DataLoader(range(2), **options))
            print("FAULT NOW")
            {context == "fork"} and os.kill(os.getpid(), 15)
    """, ranks=1, RESCUE=1)  # fmt: skip
    assert not job.finish(after_fault=15).hung


def test_numpys_state_is_followed_through_a_kept_variate():
    for draw in (np.random.rand, np.random.randn, np.random.randn, np.random.rand, bool):
        draw()
        taken, now = (
            rng.States.take(0, 0, torch.device("cpu")).put_into({"numpy": None})["numpy"],
            np.random.get_state(),
        )
        assert taken[2:] == now[2:] and (taken[1] == now[1]).all()


def test_pythons_state_is_followed_through_a_seed_and_a_kept_variate():
    gauss = functools.partial(random.gauss, 0, 1)
    for draw in (random.random, gauss, gauss, functools.partial(random.seed, 3), random.random, bool):
        draw()
        assert rng.States.take(0, 0, torch.device("cpu")).put_into({"python": None})["python"] == random.getstate()
