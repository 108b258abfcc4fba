"""With rescue on, loader workers outlive SIGTERM however they were started. Python 3.14 takes a fork server."""

import os
import signal

import pytest

UNFORKED = ["forkserver", "spawn"]
# Six batches make a step, so the rank needs its worker for some time after the signal.
JOB = """
import multiprocessing
if __name__ == "__main__":
    context = multiprocessing.get_context({context!r})
    a = start(gradient_accumulation_steps=6)
    model = torch.nn.Linear(2, 2)
    loader = torch.utils.data.DataLoader(torch.ones(999, 2), num_workers=1, multiprocessing_context=context)
    model, optimizer, loader = a.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    {before}
    safe_accelerate.on_rescue(lambda: print("saved after batch", number))
    for number, batch in enumerate(loader):
        with a.accumulate(model):
            a.backward(model(batch).sum())
            optimizer.step()
        if number == 6:
            {then}
        time.sleep(0.3 * (number >= 6))
"""
WAIT = "print('running'); exec('while not os.path.exists(\"signalled\"): time.sleep(0.02)')"


def source(context, then=WAIT, before=""):
    return JOB.format(context=context, then=then, before=before)


def assert_saved_at_the_next_step(outcome, ranks):
    outcome.assert_stopped("preempted")
    assert outcome.codes == [75] * ranks and outcome.output.count("saved after batch 11") == ranks, outcome.output
    assert "Traceback" not in outcome.output, outcome.output


@pytest.mark.parametrize(
    ("context", "before"),
    [("forkserver", ""), ("spawn", ""), ("forkserver", "context.Process(target=int).start()")],
    ids=[*UNFORKED, "a fork server that is running already"],
)
def test_sigterm_to_the_ranks_process_groups(start, context, before):
    (job := start(source(context, before=before))).wait_for("running", 2, seconds=120)
    job.send(signal.SIGTERM)
    (job.folder / "signalled").touch()
    assert_saved_at_the_next_step(job.finish(), 2)


@pytest.mark.parametrize("context", UNFORKED)
def test_a_rank_that_signals_its_own_process_group(run, context):
    assert_saved_at_the_next_step(run(source(context, "os.killpg(0, signal.SIGTERM)"), ranks=1), 1)


@pytest.mark.parametrize("context", UNFORKED)
def test_a_worker_that_is_still_starting(run, context):
    """It sends the signal as it unpickles its dataset, which is before its loop."""
    dataset = """
class Samples(list):
    def __reduce__(self):
        return signal_and_make, ()
def signal_and_make():
    os.killpg(0, signal.SIGTERM)
    return range(3)
def start_a_worker(context):
    return iter(torch.utils.data.DataLoader(Samples(range(3)), num_workers=1, multiprocessing_context=context))
"""
    outcome = run(dataset + source(context, "print('got', next(batches := start_a_worker(context)))"), ranks=1)
    assert outcome.output.count("got tensor([0])") == 1, outcome.output
    outcome.assert_stopped("preempted")


@pytest.mark.parametrize("context", UNFORKED)
def test_the_script_can_terminate_its_own_children_and_its_workers(run, context):
    outcome = run(f"""
        import multiprocessing
        if __name__ == "__main__":
            start(), safe_accelerate.on_rescue(print)
            context = multiprocessing.get_context({context!r})
            next(batches := iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context=context)))
            (child := context.Process(target=time.sleep, args=[600])).start()
            for each in multiprocessing.active_children():
                each.terminate()
                each.join(30)
                assert each.exitcode == (-15 if each is child else 0), each
            assert child.exitcode and not multiprocessing.active_children()
            assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    """, ranks=1)  # fmt: skip
    outcome.assert_healthy()
    assert not outcome.leftovers


@pytest.mark.parametrize("context", UNFORKED)
def test_nothing_outlives_a_rank_that_is_killed(start, context):
    (job := start(source(context), ranks=1)).wait_for("running", seconds=120)
    os.kill(job.pids[0], signal.SIGKILL)
    job.wait_until_gone(seconds=30)
