"""How long a stop waits for a rank that is saving."""

import pytest
from harness.checkpoints import STATE, TRAIN, names

STALLS_IN_A_SAVE = """
    begin(timeout={timeout})
    hook(lambda _: rank or (print("FAULT NOW"), {stall}))  # culprit
    a.save_state("out/checkpoint-1")
    step()
"""


@pytest.mark.parametrize(
    ("stall", "kind"), [("time.sleep(600)", "rank_late"), ("ctypes.PyDLL(None).sleep(600)", "rank_frozen")]
)
def test_a_rank_that_hangs_in_a_save_ends_the_job_at_the_scripts_timeout(start, stall, kind):
    job = start(STALLS_IN_A_SAVE.format(timeout=6, stall=stall), prelude=TRAIN, store="torchrun")
    (outcome := job.finish(after_fault=30)).assert_stopped(kind, [0])  # A save would otherwise get a minute.
    if kind == "rank_late":
        outcome.assert_names_culprits(job.script)


@pytest.mark.parametrize(
    ("timeout", "options"),
    [(6, {}), (600, {"TIMEOUT": 6, "store": "torchrun"})],
    ids=["no launcher would end it", "the script's own timeout is not over"],
)
def test_a_stalled_save_finishes_wherever_it_would_without_us(run, timeout, options):
    outcome = run(STALLS_IN_A_SAVE.format(timeout=timeout, stall="time.sleep(18)"), prelude=TRAIN, **options)
    outcome.assert_stopped("rank_late", [0])
    assert names(outcome.folder / "out/checkpoint-1") == STATE


FAILS_DURING_A_SAVE = """
    import atexit
    begin(timeout={timeout})
    hook(lambda _: (Path("saving").touch(), {save}))
    if rank == 0:
        a.save_state("out/checkpoint-1")
    while not os.path.exists("saving"):
        time.sleep(0.02)
    print("FAULT NOW")
    {fault}
    a.wait_for_everyone()
"""
# With each of these, upstream raises on a rank that does not save, and torchrun then ends the job.
FAULTS = {
    "a rank leaves": (600, "rank == 1 and sys.exit()", "rank_exited"),
    "a slow exit": (600, "rank == 1 and (atexit.register(work, 5), time.sleep(2), sys.exit())", "rank_exited"),
    "a mismatch, and then the timeout": (8, "rank == 1 and a.gather(torch.ones(1))", "collective_mismatch"),
}


@pytest.fixture
def fails_during(run):
    """Runs three ranks under torchrun, of which the first is in `save` when the others meet the fault."""

    def fails_during(save, name, **options):
        timeout, fault, kind = FAULTS[name]
        source = FAILS_DURING_A_SAVE.format(timeout=timeout, save=save, fault=fault)
        # The deadline is below the minute that a save may get.
        return run(source, prelude=TRAIN, ranks=3, store="torchrun", after_fault=40, **options), kind

    return fails_during


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("stall", ["time.sleep(600)", "ctypes.PyDLL(None).sleep(600)"], ids=["asleep", "with the GIL"])
def test_a_hung_save_does_not_keep_a_job_that_upstream_would_have_ended(fails_during, name, stall):
    outcome, kind = fails_during(stall, name)
    outcome.assert_stopped(kind)


@pytest.mark.parametrize("name", ["a rank leaves", "a mismatch, and then the timeout"])
def test_a_save_that_works_finishes_where_upstream_would_have_ended_the_job(fails_during, name):
    outcome, kind = fails_during("work(16)", name)
    outcome.assert_stopped(kind)
    assert names(outcome.folder / "out/checkpoint-1") == STATE[:3]


@pytest.mark.upstream
@pytest.mark.parametrize("name", FAULTS)
def test_upstream_ends_those_jobs_and_loses_the_save(fails_during, name):
    outcome, _ = fails_during("work(16)", name, upstream=True)
    assert not outcome.hung and outcome.codes[0] == -15, outcome.output
    assert "optimizer.bin" not in names(outcome.folder / "out/checkpoint-1")


def test_a_stop_does_not_wait_for_a_saving_rank_that_has_died_since(run):
    run("""
        begin()
        print("FAULT NOW")
        if rank == 0:
            def die_during_the_stop(_):
                while not os.path.exists("safe_accelerate_reports"):
                    work(0.1)
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGKILL)
            hook(die_during_the_stop)
            a.save_state("out/a")
        a.gather(torch.ones(rank))
    """, prelude=TRAIN, ranks=3, after_fault=40).assert_stopped("collective_mismatch")  # fmt: skip
